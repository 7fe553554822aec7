"""Issues instructions, in order, on a model of a core. The scheduler, the costs and the profiler share it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from tvm_cmsis_ext.machine.core import Core, Slot
from tvm_cmsis_ext.machine.effects import Effects
from tvm_cmsis_ext.machine.opcodes import Kind

_LOADS = (Kind.LOAD, Kind.NARROW_LOAD)
_SINGLE_ACCESSES = (*_LOADS, Kind.STORE)
_EITHER, _ALONE = Slot.EITHER, Slot.ALONE  # an enum's members are slow to look up


def _longest_lead(register: str) -> int:
    """The cycles for which a result that is ready may still hold up an instruction that needs it early."""
    return 5 if register[0] == "q" else 2


def _is_indexed_store(effects: Effects) -> bool:
    return effects.kind is Kind.STORE and len(effects.early) > 1


@lru_cache(maxsize=1 << 16)
def _writes_address(first: Effects, second: Effects) -> bool:
    return not set(second.early).isdisjoint(first.writes)


class Pending(NamedTuple):
    """What earlier instructions leave for the next to wait on, in cycles from now."""

    ready: frozenset[tuple[str, int]] = frozenset()
    completed: int = -1
    unpaired: Effects | None = None
    previous: Effects | None = None  # on a core that chains loads


@lru_cache(maxsize=1 << 16)
def advance(core: Core, pending: Pending, block: tuple[Effects, ...], branches: bool) -> tuple[int, Pending]:
    """The cycles of a block, whose last instruction may branch, and what it leaves pending."""
    pipeline = Pipeline(core, pending, is_wary=False)
    start = pipeline.now
    pipeline.run(block)
    if branches:
        pipeline.take_branch(block[-1])
    return pipeline.now - start, pipeline.pending


class Pipeline:
    def __init__(self, core: Core, pending: Pending | None = None, is_wary: bool = True) -> None:
        """llvm-mca holds an M7's access that moves its base until earlier results are complete, and silicon
        does not. A schedule `is_wary` of that, which loses nothing. A price follows silicon.
        """
        self.core, self._holds_moves = core, is_wary or not core.stagger
        self.now = _longest_lead("q") if pending else 0  # the first cycle in which nothing has issued
        ready, completed, unpaired, self._previous = pending or Pending()
        self._unpaired = unpaired  # what issued in the cycle before now, with a slot to spare
        self._ready = defaultdict(int, {name: self.now + wait for name, wait in ready})  # by register or unit
        self._completed = self.now + completed

    @property
    def pending(self) -> Pending:
        waits = ((name, cycle - self.now) for name, cycle in self._ready.items())
        ready = frozenset((name, wait) for name, wait in waits if wait + _longest_lead(name) > 0)
        return Pending(ready, max(self._completed - self.now, -1), self._unpaired, self._previous)

    def fork(self) -> "Pipeline":
        other = Pipeline.__new__(Pipeline)
        vars(other).update(vars(self), _ready=self._ready.copy())
        return other

    def start_of(self, effects: Effects) -> int:
        """The first cycle in which an instruction could issue."""
        core, ready = self.core, self._ready
        timing = core.timings[effects.kind]
        start = self.now
        if (first := self._unpaired) and timing.slot is _EITHER:
            start -= core.is_dual_issue or (effects.size == 2 and (first.is_light or effects.is_light))
        for name in effects.sources:
            if ready[name] > start:
                start = ready[name]
        for name in effects.early:
            lead = timing.lead if name[0] == "q" and ready[name] else core.stagger
            if ready[name] + lead > start:
                start = ready[name] + lead
        for name in effects.late:
            if ready[name] - (timing.lag or core.stagger) > start:
                start = ready[name] - (timing.lag or core.stagger)
        if timing.unit and ready[timing.unit] > start:
            start = ready[timing.unit]
        if self._previous and self._previous.kind not in _LOADS and self._awaits_address(effects):
            start += 1
        is_held = effects.moved and self._holds_moves
        if core.completes_in_order and (is_held or effects.results):
            start = max(start, self._completed - (1 - core.stagger if is_held else timing.latency))
        return start

    def chains(self, effects: Effects) -> bool:
        """Whether the instruction is an access that would take a cycle less by following a load."""
        if not self._previous or self._previous.kind not in _LOADS or self._awaits_address(effects):
            return False
        return effects.kind in _LOADS or _is_indexed_store(effects)

    def _awaits_address(self, effects: Effects) -> bool:
        """Whether the instruction is an access whose address the one just before it has written."""
        assert self._previous
        return effects.kind in _SINGLE_ACCESSES and _writes_address(self._previous, effects)

    def issue(self, effects: Effects) -> None:
        timing, start, ready = self.core.timings[effects.kind], self.start_of(effects), self._ready
        extra = effects.units and math.ceil(timing.each * effects.units)
        if timing.unit:
            ready[timing.unit] = start + timing.busy + extra
        for name in effects.results:
            ready[name] = self._completed = start + timing.latency
        for name in effects.moved:
            ready[name] = start + 1 - self.core.stagger
        cycles = timing.issue + (0 if timing.unit else extra) - self.chains(effects)
        if cycles := cycles + (self.core.chains_loads and _is_indexed_store(effects)):
            opens_a_pair = start >= self.now and timing.slot is not _ALONE
            can_pair = self.core.is_dual_issue or (self.core.pairs_narrow and effects.size == 2)
            self._unpaired = effects if opens_a_pair and can_pair else None
            self.now = start + cycles
        self._previous = effects if self.core.chains_loads else None

    def take_branch(self, branch: Effects) -> None:
        """The instruction just issued has branched. A hardware loop's end does so for nothing."""
        if branch.kind is not Kind.LOOP_END and self.core.taken_branch:
            self.now += self.core.taken_branch
            self._unpaired = self._previous = None

    def run(self, block: Iterable[Effects]) -> int:
        """Issues straight-line code, and returns the cycles that it added."""
        before = self.now
        for effects in block:
            self.issue(effects)
        return self.now - before
