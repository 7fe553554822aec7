"""Counts runs, and takes a new value in those that are due."""

from tvm_cmsis_ext.codegen.row_copy import counted_copy
from tvm_cmsis_ext.layers.periodic import CountRun, WhenDue
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class Counter(Kernel[CountRun]):
    name = "count_run"
    takes_row_ranges = False

    def write(self, unit: Unit) -> str:
        return f"*output = *input0 == {self.layer.period - 1} ? 0 : *input0 + 1;"


class CopyWhenDue(Kernel[WhenDue]):
    name = "copy_when_due"
    takes_row_ranges = False

    def write(self, unit: Unit) -> str:
        size, copy = self.layer.output.nbytes, counted_copy(unit, self.layer.output.nbytes)
        return f"if (!*input0 || output != input2) {copy}(output, *input0 ? input2 : input1, {size});"
