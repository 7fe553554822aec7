"""A formula applied to runs of values: the description of every kernel that has no weights."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.layers.formula import Formula

UNROLLED_CELLS = 9


@dataclass(frozen=True)
class Stream:
    """A buffer as a sweep sees it. Steps count values."""

    pointer: str
    dtype: str
    step: int = 1  # within a run: 1, or 0 for one value that stands for the whole run
    run_step: int = 0  # from the start of one run to the start of the next
    is_constant: bool = False  # so it lies in flash
    beyond: int = 0  # if not 0, it shares the pointer of the stream before it, and starts so far past that

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize


class Cells(NamedTuple):
    """One axis of a window."""

    length: Count
    step: int


class SweepPass(NamedTuple):
    """One walk along a run. A number is a place in `Sweep.streams`."""

    uniforms: list[Formula]  # what it needs beforehand, being the same in every lane
    loads: dict[Formula, int]
    nodes: list[Formula]  # what it computes in each lane, the loads included
    stores: list[tuple[Formula, int]]
    reductions: list[Formula]

    @property
    def pooled(self) -> list[Formula]:
        return [node for node in self.nodes if node.operation == "pooled"]


@dataclass(frozen=True)
class Sweep:
    """`runs` runs of `length` values. The length is fixed, unless there is just one run.

    Every reduction in the formula also covers the cells of `window`, by which the first operand moves.
    """

    stem: str
    formula: Formula
    output: Stream
    operands: tuple[Stream, ...]
    length: Count
    runs: Count = Count(1)  # noqa: RUF009
    window: tuple[Cells, ...] = ()  # the outermost axis first
    more_outputs: tuple[Stream, ...] = ()  # if so, the formula is `several`
    calls: float = 1  # in one run of the layer, which its unrolling is chosen for

    @property
    def has_runs(self) -> bool:
        return self.runs != Count(1)

    @property
    def outputs(self) -> tuple[Stream, ...]:
        return self.output, *self.more_outputs

    @cached_property
    def nodes(self) -> list[Formula]:
        return self.formula.nodes()

    @cached_property
    def streams(self) -> tuple[Stream, ...]:
        """The outputs, the operands, and the output again if a kept value is read back from it."""
        return *self.outputs, *self.operands, *(self.output for _ in self.having("kept"))

    @cached_property
    def counts(self) -> dict[str, Count]:
        """The numbers that its routine takes. A lone run with no reduction has a routine for any length."""
        is_open = self.length.variable or not self.having("across", "pooled")
        count = {"count": self.runs} if self.has_runs else {"count": self.length} if is_open else {}
        return count | {length.variable: length for length, _ in self.window if length.variable}

    def without_unread(self) -> "Sweep":
        """The same sweep, with only the operands that its formula reads."""
        read = sorted({node.value for node in self.having("operand")})
        formula = self.formula.rewritten(
            lambda node: replace(node, value=read.index(node.value)) if node.operation == "operand" else node
        )
        return replace(self, formula=formula, operands=tuple(self.operands[index] for index in read))

    def has_few_cells(self, axis: int = 0) -> bool:
        """Whether the window, from this axis on, is small enough to unroll."""
        lengths = (math.inf if length.variable else length.factor for length, _ in self.window[axis:])
        return math.prod(lengths) <= UNROLLED_CELLS

    @property
    def is_load_bound(self) -> bool:
        """Whether a pass after a reduction loads several streams. Overlapping those loads takes a long turn,
        and the registers that constants would have."""
        return any(len(step.loads) > 1 for step in self.passes[1:])

    def having(self, *operations: str) -> list[Formula]:
        return [node for node in self.nodes if node.operation in operations]

    def place_of(self, node: Formula) -> int:
        """The place in `streams` of an operand or a kept value."""
        return len(self.outputs) + (node.value if node.operation == "operand" else len(self.operands))

    @cached_property
    def varies(self) -> Callable[[Formula], bool]:
        """Whether a node differs from lane to lane."""
        return _depending(lambda node: bool(self.operands[node.value].step), on_reductions=False)

    @cached_property
    def lasts_one_run(self) -> Callable[[Formula], bool]:
        """Whether a node must be computed again for the next run."""
        return _depending(lambda node: self.varies(node) or bool(self.operands[node.value].run_step), True)

    @cached_property
    def passes(self) -> list[SweepPass]:
        """A pass for the reductions that need no other, one for those that need these, and so on. A result is
        stored by the first that can."""
        depths: dict[Formula, int] = {}
        for node in self.nodes:
            depths[node] = max(map(depths.__getitem__, node.arguments), default=0) + (
                node.operation == "across"
            )
        kept, passes = list[Formula](), []
        every_result = self.formula.arguments if self.formula.operation == "several" else [self.formula]

        def is_leaf(node: Formula) -> bool:
            return node in kept or not self.varies(node)

        for depth in range(depths[self.formula] + 1):
            reductions = [node for node in self.having("across") if depths[node] == depth + 1]
            results = [(node, place) for place, node in enumerate(every_result) if depths[node] == depth]
            roots = *(node for node, _ in results), *(term for node in reductions for term in node.arguments)
            nodes = nodes_of(roots, is_leaf)
            loaded = [node for node in nodes if node in kept or node.operation == "operand"]
            keeps = [node for node in nodes if node.operation == "kept" and node not in kept]
            uniforms = [node for node in nodes if not self.varies(node) and not node.is_constant]
            loads = {node: self.place_of(node) for node in filter(self.varies, loaded)}
            stores = [(node, 0) for node in keeps] + results
            passes.append(SweepPass(uniforms, loads, list(filter(self.varies, nodes)), stores, reductions))
            kept += keeps
        return passes


def several(*formulas: Formula) -> Formula:
    """One graph with a result for each output."""
    return Formula("several", formulas)


def nodes_of(roots: Iterable[Formula], is_leaf: Callable[[Formula], bool]) -> list[Formula]:
    """The nodes of several formulas, each once and after its arguments."""
    return list(dict.fromkeys(node for root in roots for node in root.nodes(is_leaf)))


def _depending(is_source: Callable[[Formula], bool], on_reductions: bool) -> Callable[[Formula], bool]:
    """Tests whether a node depends on an operand that `is_source`. A reduction is one too, or hides them."""
    found: dict[Formula, bool] = {}

    def depends(node: Formula) -> bool:
        if node.operation == "across":
            return on_reductions
        if node not in found:
            found[node] = (
                is_source(node) if node.operation == "operand" else any(map(depends, node.arguments))
            )
        return found[node]

    return depends
