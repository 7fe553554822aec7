"""Running sums in C, one line of values at a time."""

import math

from tvm_cmsis_ext.codegen.kernels.lanes.expressions import c_statements, instructions_of
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import CumulativeSum, Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class RunningSums(Kernel[CumulativeSum]):
    def __init__(self, layer: CumulativeSum, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.is_float = layer.input.dtype == "float32"
        self.name = f"portable_cumulative_sum_{'f' if self.is_float else 's'}{8 * layer.input.itemsize}"
        self.call_depth = 2 if self.is_float else 1  # the soft-float routines

    def write(self, unit: Unit) -> str:
        layer, shape = self.layer, self.layer.input.shape
        blocks = Count(math.prod(shape[: layer.axis]))
        if layer.reach(0):
            blocks = Count.rows_of(layer.output) * (blocks.factor // layer.output.rows)
        length, lines = shape[layer.axis], math.prod(shape[layer.axis + 1 :])
        finish, values = "", blocks.amount * length * lines
        if layer.input.quantization:
            formula = layer.finish(Formula.operand(0, Interval(-255 * length, 255 * length)))
            finish = c_statements(unit, formula, ["sum"])
            unit.compiled(instructions_of(formula.nodes(), self.cpu), values)
        elif self.is_float and not self.cpu.has_fpu:
            unit.compiled(guesses.SOFT_FLOAT, values)
        unit.compiled(guesses.RUNNING_SUM, values)
        return render(
            "kernels/scan/sums.c.j2", layer=layer, blocks=blocks, length=length, lines=lines, finish=finish
        )
