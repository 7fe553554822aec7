"""A formula applied to runs of values: the shape of every elementwise loop."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import Count, scaled, total
from tvm_cmsis_ext.layers.formula import Formula

AnyFormula = TypeVar("AnyFormula", bound=Formula)


@dataclass(frozen=True)
class Stream:
    """A buffer as a sweep sees it. Steps count values."""

    pointer: str
    dtype: str
    step: int = 1  # within a run: 1, or 0 for a value that holds throughout
    run_step: int = 0  # from the start of one run to the start of the next

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    def element(self, has_runs: bool) -> str:
        """In C, value `i` of `run`."""
        pointer = self.pointer if self.pointer.isidentifier() else f"({self.pointer})"
        return f"{pointer}[{total(scaled('run', self.run_step * has_runs), scaled('i', self.step))}]"


@dataclass(frozen=True)
class Sweep(Generic[AnyFormula]):
    """`runs` runs of `length` values. The length is fixed, unless there is just one run."""

    stem: str
    formula: AnyFormula
    output: Stream
    operands: tuple[Stream, ...]
    length: Count
    runs: Count = Count(1)  # noqa: RUF009

    @property
    def streams(self) -> tuple[Stream, ...]:
        return (self.output, *self.operands)

    @property
    def has_runs(self) -> bool:
        return self.runs != Count(1)

    @property
    def lookups(self: "Sweep[Formula]") -> list[Formula]:
        return [node for node in self.formula.nodes() if node.table is not None]
