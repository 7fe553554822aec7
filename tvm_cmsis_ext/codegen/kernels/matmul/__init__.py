"""Batch matmul of two activations. The second is stored transposed, so each output is one dot product."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.elementwise.sweep import Stream, Sweep
from tvm_cmsis_ext.codegen.kernels.elementwise.writer import write_sweep
from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.loops import Count, Loop, broadcast_strides, merged, nested, stepped
from tvm_cmsis_ext.codegen.kernels.matmul.routines import dot_products_routine
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.unit import Unit
from tvm_cmsis_ext.layers import BatchMatMul, Interval, Layer
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.targets.cpu import Isa


class MatMul(TunedKernel[BatchMatMul]):
    cycles_per_value = 0.3, 1.8, 8
    takes_row_ranges = False

    def __init__(self, layer: BatchMatMul, isa: Isa) -> None:
        assert layer.second_is_transposed
        self.has_routine = layer.input.dtype == "int8" and isa in (Isa.HELIUM, Isa.DSP)
        super().__init__(layer, isa if self.has_routine else Isa.HOST)
        self.height, self.width = layer.output.shape[-2:]
        self.scratch_bytes = 4 * (2 * self.width + self.height) * self.has_routine

    @property
    def values_per_row(self) -> float:
        return super().values_per_row * (self.layer.depth + 16)

    def write(self, unit: Unit) -> str:
        layer = self.layer
        shape = layer.output.shape
        strides = [broadcast_strides(tensor.shape, len(shape)) for tensor in (layer.output, *layer.inputs)]
        loops = merged(map(Loop, map(Count, shape[:-2]), zip(*strides, strict=True)))
        add_arithmetic(unit)
        product = render(
            f"kernels/matmul/{'routine' if self.has_routine else 'portable'}.c.j2",
            layer=layer,
            pointers=stepped(loops, ("output", "input0", "input1")),
            **(self._routines(unit) if self.has_routine else {}),
        )
        return nested(loops, product)

    def _routines(self, unit: Unit) -> dict[str, object]:
        """(a - p) . (b - q) = a . b - p . b - a . q + p . q, where p and q are the zero points."""
        layer, (p, q) = self.layer, (tensor.zero_point for tensor in self.layer.inputs)
        dot, by_column, by_row = (Formula.operand(index, INT32) for index in range(3))
        bound = 255 * 255 * layer.depth
        total = (dot - by_column - by_row + p * q * layer.depth).known_within(
            Interval(-bound, bound).then(INT32)
        )
        formula = total.requantize(layer.rescale, layer.output.zero_point, layer.output.limits)
        operands = (
            Stream("dots", "int32"),
            Stream("by_column", "int32"),
            Stream("by_row + y", "int32", step=0),
        )
        sweep = Sweep(
            f"{self.operator}_end", formula, Stream("products", "int8"), operands, Count(self.width)
        )
        return {
            "dot_products": unit.routine(dot_products_routine(layer.depth, self.isa)),
            "zero_points": [
                unit.constant("zero_point", np.full(layer.depth, point, np.int8)) for point in (p, q)
            ],
            "requantize": write_sweep(unit, sweep, self.isa),
        }


def candidates(layer: Layer, isa: Isa) -> list[Kernel]:
    return [MatMul(layer, isa)] if isinstance(layer, BatchMatMul) else []
