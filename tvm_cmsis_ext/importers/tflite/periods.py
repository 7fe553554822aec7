"""A CIRCULAR_BUFFER with a period ends most of TFLM's runs early. What follows it then changes nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.model import OperatorInfo
from tvm_cmsis_ext.layers.periodic import CountRun, WhenDue
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import dtype_of, shape_of
from tvm_cmsis_ext.relax.memory import Memory


class Periods:
    """Follows the operators in the file's order."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self.period = memory, 1
        self.count: relax.Expr | None = None  # 0 in the runs that get as far as the current operator
        self.unmarked = 0  # buffers with no period of their own, since the last whose period was 1

    @contextmanager
    def around(self, operator: OperatorInfo) -> Iterator[None]:
        """Undoes what the operator does to any state, in the runs that end before it."""
        before = {cell: cell.value for cell in self.memory.cells} if self.period > 1 else {}
        yield
        for cell in self.memory.cells if self.period > 1 else ():
            if not cell.value.same_as(old := before.get(cell, cell.start)):
                cell.value = self._when_due(cell.value, old)

    def held(self, output: relax.Expr) -> relax.Expr:
        """A model's output, which keeps its last value when a run ends early."""
        if self.period == 1:
            return output
        last = self.memory.cell("held output", np.zeros(shape_of(output), dtype_of(output)))
        last.value = self._when_due(output, last.value)
        return last.value

    def go_past(self, operator: OperatorInfo) -> None:
        if operator.name != "'CIRCULAR_BUFFER'" or (own := self._period_of(operator)) == 1:
            return
        self.period *= own
        if self.period > np.iinfo(np.int32).max:
            raise ModelError(f"the operators after it would run once in {self.period:,} runs")
        runs = self.memory.cell("count of runs", np.zeros(1, np.int32))
        (runs.value,) = emit_layer(CountRun, [runs.value], [runs.value.ty], period=self.period)
        self.count = runs.value

    def _period_of(self, buffer: OperatorInfo) -> int:
        """A buffer's `cycles_max`. Without that, TFLM knows the buffers of two models by their shapes."""
        if (given := int(buffer.custom_options.get("cycles_max", 0))) > 0:
            return given
        self.unmarked += 1
        _, slots, *row = buffer.outputs[0].shape
        if slots in (5, 13, 25) or (self.unmarked, row) == (5, [2, 96]):
            self.unmarked = 0
        return 2 if self.unmarked else 1

    def _when_due(self, new: relax.Expr, old: relax.Expr) -> relax.Expr:
        return emit_layer(WhenDue, [self.count, new, old], [old.ty])[0]
