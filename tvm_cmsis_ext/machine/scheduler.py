"""Orders instructions for a core: so that they overlap, pair up, and do not wait for results.

Generators write code in its natural order, inside `Routine.reorderable`. Only registers, the flags and the
stack frame order it, and scalar stores keep their order. Outside the frame, a store must not feed a load of
the same block, nor overwrite what a load reads unless that store or an earlier one depends on the load.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.effects import Effects
from tvm_cmsis_ext.machine.opcodes import Kind
from tvm_cmsis_ext.machine.pipeline import Pipeline

_WINDOW = 24  # how far ahead to look for an instruction that can issue
_LEAD_IN = 4  # the instructions at the end of a loop's body that its start may wait for
_BEAM = 12  # partial orders that a search keeps
_LONGEST_SEARCH = 150  # instructions


@dataclass(eq=False, slots=True)
class _Node:
    index: int
    effects: Effects
    multiplies: bool
    needs: int = 0  # a bit for each node that must come before it
    later: list["_Node"] = field(default_factory=list)
    height: int = 0  # the cycles of the longest chain that waits for it


_Fits = Callable[[int, _Node], bool]  # whether there are registers for a node, after those with a bit set

# Ranks the instructions that could issue at once, given whether they would open a pair. The multiplier is the
# scarcest unit. Where two issue together it goes second, since the other completes sooner or must go first.
_Priority = Callable[[_Node, bool], tuple[int, int]]
_PRIORITIES: tuple[_Priority, ...] = (
    lambda node, opens: (node.multiplies == opens, node.index),
    lambda node, opens: (node.multiplies == opens, -node.height),
    lambda node, opens: (0, -node.height),
)


class Limit(Hashable, Protocol):
    """Keeps code whose registers are not chosen yet within those that there are. Its own order fits."""

    def admits(self, done: int, index: int) -> bool:
        """Whether an instruction may follow those that have a bit in `done`."""


@lru_cache(maxsize=4096)
def order_for(
    block: tuple[Effects, ...], core: Core, lead_out: tuple[Effects, ...] = (), limits: tuple[Limit, ...] = ()
) -> Sequence[int]:
    """The fastest order found for straight-line code that runs into `lead_out`. It may be the one it has."""

    def cycles(order: Sequence[int]) -> int:
        return _cycles(block, order, core, lead_out)

    best: Sequence[int] = range(len(block))
    fewest, least_possible = cycles(best), -(-(len(block) + len(lead_out)) // (1 + core.is_dual_issue))
    nodes = _dependency_graph(block, core) if fewest > least_possible else []
    is_vector_code = any(core.timings[each.kind].busy > 1 for each in block)

    def fits(done: int, node: _Node) -> bool:
        return done & (before := (1 << node.index) - 1) == before or all(
            limit.admits(done, node.index) for limit in limits
        )

    for priority in _PRIORITIES[: 1 if limits and not (core.is_dual_issue or is_vector_code) else None]:
        if fewest <= least_possible:
            break
        order = _list_schedule(nodes, core, priority, [block[index] for index in best[-_LEAD_IN:]], fits)
        if (found := cycles(order)) < fewest:
            best, fewest = order, found
    if (
        is_vector_code
        and fewest > max(least_possible, *_work(block, core).values())
        and len(block) <= _LONGEST_SEARCH
    ):
        orders = _beam_search(nodes, core, [block[index] for index in best[-_LEAD_IN:]], fits)
        return min(best, *orders, key=cycles)
    return best


def _cycles(
    block: Sequence[Effects], order: Sequence[int], core: Core, lead_out: Sequence[Effects] = ()
) -> int:
    pipeline = Pipeline(core)
    pipeline.run(block[index] for index in order[-_LEAD_IN:])
    return pipeline.run([block[index] for index in order]) + pipeline.run(lead_out)


def _dependency_graph(block: Sequence[Effects], core: Core) -> list[_Node]:
    nodes = [
        _Node(index, each, "multiply" in core.timings[each.kind].unit) for index, each in enumerate(block)
    ]
    writer: dict[str, _Node] = {}
    readers: dict[str, list[_Node]] = defaultdict(list)
    governed = 0
    for node in nodes:
        reads, writes = (*node.effects.reads, "barrier"), node.effects.writes
        if node.effects.kind is Kind.STORE:
            writes += ("stores",)
        if governed or node.effects.is_barrier:
            writes += ("barrier",)
        governed = node.effects.governs or max(governed - 1, 0)
        earlier = {writer[name] for name in reads + writes if name in writer}
        for name in writes:
            earlier.update(readers.pop(name, ()))
            writer[name] = node
        for each in earlier:
            node.needs |= 1 << each.index
            each.later.insert(0, node)
        for name in reads:
            if name not in writes:
                readers[name].append(node)
    for node in reversed(nodes):
        waiting = max([later.height for later in node.later], default=0)
        node.height = core.timings[node.effects.kind].latency + waiting
    return nodes


def _list_schedule(
    nodes: list[_Node], core: Core, priority: _Priority, lead_in: list[Effects], fits: _Fits
) -> list[int]:
    pipeline, waiting, order = Pipeline(core), list(nodes), []
    pipeline.run(lead_in)

    def rank(node: _Node) -> tuple[int, tuple[int, int]]:
        start = pipeline.start_of(node.effects)
        opens_a_pair = core.is_dual_issue and start >= pipeline.now
        return start - pipeline.chains(node.effects), priority(node, opens_a_pair)

    done = 0
    while waiting:
        ready = [node for node in waiting[:_WINDOW] if node.needs & done == node.needs]
        node = (
            ready[0]
            if len(ready) == 1
            else next(each for each in sorted(ready, key=rank) if fits(done, each))
        )
        done |= 1 << node.index
        waiting.remove(node)
        pipeline.issue(node.effects)
        order.append(node.index)
    return order


def _work(block: Sequence[Effects], core: Core) -> dict[str, int]:
    """The cycles for which it holds each unit."""
    work = Counter[str]()
    for timing in (core.timings[each.kind] for each in block):
        work[timing.unit] += timing.busy
    return work


class _Partial(NamedTuple):
    rank: tuple[int, int, int]
    pipeline: Pipeline
    order: tuple[int, ...]
    done: int  # a bit for each node
    ready: list[_Node]
    work: dict[str, int]  # that is left


def _beam_search(nodes: list[_Node], core: Core, lead_in: list[Effects], fits: _Fits) -> list[Sequence[int]]:
    """Where instructions hold their units, taking whatever can issue leaves stalls for later."""
    pipeline, work = Pipeline(core), dict(_work([node.effects for node in nodes], core))
    pipeline.run(lead_in)
    beam = [_Partial((0, 0, 0), pipeline, (), 0, [node for node in nodes if not node.needs], work)]
    for left in reversed(range(len(nodes))):
        moves = []
        for partial in beam:
            for node in partial.ready:
                timing, start = core.timings[node.effects.kind], partial.pipeline.start_of(node.effects)
                ends = [
                    (start if unit == timing.unit else start + 1) + cycles - 1
                    for unit, cycles in partial.work.items()
                    if cycles
                ]
                rank = max([start + left + 1, *ends]), start, partial.rank[2] - node.height
                moves.append((rank, timing, partial, node))
        moves.sort(key=lambda move: move[0])
        kept: dict[tuple[int, str], _Partial] = {}
        for rank, timing, partial, node in moves:
            done = partial.done | 1 << node.index
            if (done, timing.unit) not in kept and fits(partial.done, node):
                pipeline = partial.pipeline.fork()
                pipeline.issue(node.effects)
                ready = [each for each in partial.ready if each is not node]
                ready += [later for later in node.later if not later.needs & ~done]
                work = partial.work | {timing.unit: partial.work[timing.unit] - timing.busy}
                kept[done, timing.unit] = _Partial(
                    rank, pipeline, (*partial.order, node.index), done, ready, work
                )
                if len(kept) == _BEAM:
                    break
        beam = list(kept.values())
    return [partial.order for partial in beam]
