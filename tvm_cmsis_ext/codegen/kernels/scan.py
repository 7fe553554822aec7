"""Running sums in C, one line of values at a time."""

import math

from tvm_cmsis_ext.codegen.kernels.lanes.expressions import c_statements
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import CumulativeSum, Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.unit import Unit


class RunningSums(TunedKernel[CumulativeSum]):
    named_input = 0
    call_depth = 2  # floats may call the library

    def write(self, unit: Unit) -> str:
        layer, shape = self.layer, self.layer.input.shape
        blocks = Count(math.prod(shape[: layer.axis]))
        if layer.reach(0):
            blocks = Count.rows_of(layer.output) * (blocks.factor // layer.output.rows)
        length, lines = shape[layer.axis], math.prod(shape[layer.axis + 1 :])
        finish = ""
        if layer.input.quantization:
            formula = layer.finish(Formula.operand(0, Interval(-255 * length, 255 * length)))
            finish = c_statements(unit, formula, ["sum"])
        sums = render(
            "kernels/scan.c.j2", layer=layer, blocks=blocks, length=length, lines=lines, finish=finish
        )
        return self.priced(unit, sums)
