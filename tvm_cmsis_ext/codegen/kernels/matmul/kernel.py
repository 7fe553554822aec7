"""Batch matmul of two activations. The second is stored transposed, so each output is one dot product."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, several, write_in_c, write_sweep
from tvm_cmsis_ext.codegen.kernels.lanes.helium import Helium
from tvm_cmsis_ext.codegen.kernels.loops import Count, broadcast_loops, nested, stepped, total, turns
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import BatchMatMul, Interval
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.unit import Unit

# The rows that share each load of the vector: as many as the registers have room for.
_TOGETHER = {
    (Isa.HELIUM, "int8"): 4,
    (Isa.HELIUM, "int16"): 4,
    (Isa.DSP, "int8"): 3,
    (Isa.DSP, "int16"): 2,
    (Isa.THUMB2, "int8"): 2,
    (Isa.THUMB2, "int16"): 2,
    (Isa.THUMB1, "int8"): 2,
}
_FEWEST_CALLED = 4  # sums of 64 bits in a row, whose finish is worth a call
_NEAR_BYTES = 64  # of a row, up to which the offsets of byte loads reach the next few


class MatMul(TunedKernel[BatchMatMul]):
    """Loops over the stack of matrices."""

    call_depth = 2

    def __init__(self, layer: BatchMatMul, cpu: Cpu) -> None:
        assert layer.second_is_transposed
        super().__init__(layer, cpu)
        self.height, self.width = layer.output.shape[-2:]

    def write(self, unit: Unit) -> str:
        layer = self.layer
        counts = list(map(Count, layer.output.shape[:-2]))
        if layer.reach(0) or layer.reach(1):
            counts[layer.output.row_axis or 0] = Count.rows_of(layer.output)
        loops = broadcast_loops(counts, layer.output, layer.inputs)
        with unit.repeated(turns(loops)):
            return nested(loops, self._product(unit, stepped(loops, ("output", "input0", "input1"))))

    @abstractmethod
    def _product(self, unit: Unit, pointers: list[str]) -> str:
        """The statements for one matrix of the output, of the first input and of the second."""


class MatMulByRows(MatMul):
    """Any shape and type: a row of dot products, and then a sweep over them."""

    def __init__(self, layer: BatchMatMul, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = 8 * self.width + 4 * self.height

    def _product(self, unit: Unit, pointers: list[str]) -> str:
        layer, height, width = self.layer, self.height, self.width
        terms = []
        if is_int8 := layer.input.dtype == "int8":
            p, q = (
                unit.constant("zero_point", np.full(layer.depth, x.zero_point, "i1")) for x in layer.inputs
            )
            terms = [
                self._dots(unit, "by_column", p, "second", width),
                self._dots(unit, "by_row", q, "first", height),
            ]
        finish = write_sweep if is_int8 or width >= _FEWEST_CALLED else write_in_c
        with unit.repeated(height):
            return render(
                "kernels/matmul/matrices.c.j2",
                layer=layer,
                pointers=pointers,
                terms=terms,
                dots=self._dots(unit, "dots", "first + y * DEPTH", "second", width),
                requantize=finish(unit, self._requantization() if is_int8 else self._wide_requantization()),
            )

    def _dots(self, unit: Unit, dots: str, vector: str, matrix: str, rows: int) -> str:
        """Multiplies a vector by each row of a matrix."""
        source, depth = self.layer.input, self.layer.depth
        calls = self.height if self.isa is Isa.HELIUM else 1  # elsewhere unrolling saves little
        operation, dtype = ("add", "int32") if source.dtype == "int8" else ("wide_add", "int64")
        vector_of = Formula.operand(0, source.limits)

        def sweep(first: int, together: int, runs: int) -> Sweep:
            members = range(together)
            terms = (Formula.operand(1 + row, source.limits) * vector_of for row in members)
            formula = several(*(term.across(operation, depth) for term in terms))
            output, *others = (Stream(total(dots, first), dtype, 0, together, beyond=row) for row in members)
            each_row = Stream(total(matrix, first * depth), source.dtype, run_step=together * depth)
            operands = Stream(vector, source.dtype), *(self._moved(each_row, row * depth) for row in members)
            return Sweep(
                "dots", formula, output, operands, Count(depth), Count(runs), (), tuple(others), calls
            )

        is_held = self.isa is Isa.HELIUM and depth * source.itemsize <= 16 * Helium.most_held
        together = 1 if is_held else min(_TOGETHER.get((self.isa, source.dtype), 1), rows)
        together = max(range(together, (together - 1) // 2, -1), key=lambda size: rows % size == 0)
        parts = (0, together, rows // together), (rows - rows % together, rows % together, 1)
        return "".join(write_sweep(unit, sweep(*part)) for part in parts if part[1])

    def _moved(self, stream: Stream, values: int) -> Stream:
        """Rows share a pointer, unless that would move to and fro and there are registers for more."""
        if self.layer.depth <= _NEAR_BYTES or self.isa is Isa.DSP or stream.dtype == "int16":
            return replace(stream, beyond=values)
        return replace(stream, pointer=total(stream.pointer, values))

    def _requantization(self) -> Sweep:
        """(a - p) . (b - q) = a . b - p . b - a . q + p . q, where p and q are the zero points."""
        layer, (p, q) = self.layer, (tensor.zero_point for tensor in self.layer.inputs)
        dot, by_column, by_row = (Formula.operand(index, INT32) for index in range(3))
        bounds = Interval(-255 * 255 * layer.depth, 255 * 255 * layer.depth).then(INT32)
        exact = (dot - by_column - by_row + p * q * layer.depth).known_within(bounds)
        formula = exact.requantize(layer.rescale, layer.output.zero_point, layer.output.limits)
        operands = (
            Stream("dots", "int32"),
            Stream("by_column", "int32"),
            Stream("by_row + y", "int32", step=0),
        )
        products = Stream("products", "int8")
        return Sweep(f"{self.operator}_end", formula, products, operands, Count(layer.output.channels))

    def _wide_requantization(self) -> Sweep:
        """A sum of 64 bits meets its multiplier, of 15, in three parts that lie 16 bits apart."""
        rescale, low, high = self.layer.rescale, Formula.operand(0, INT32), Formula.operand(1, INT32)
        shift, multiplier = 15 - int(rescale.shifts[0]), int(rescale.short_multipliers[0])
        total, *upper = (part * multiplier for part in (low & 0xFFFF, low >> 16, high - (low >> 31)))
        while shift > 16:
            total, shift = upper.pop(0) + (total >> 16), shift - 16
        steps = sum(
            (part << 16 * at - shift for at, part in enumerate(upper, 1)), total.rounding_shift(shift)
        )
        words = tuple(Stream("(int32_t *)dots", "int32", 0, 2, beyond=word) for word in (0, 1))
        formula, products = steps.clamp(self.layer.output.limits), Stream("products", "int16", 0, 1)
        return Sweep(f"{self.operator}_end", formula, products, words, Count(1), Count(self.width))
