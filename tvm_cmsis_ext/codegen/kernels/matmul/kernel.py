"""Batch matmul of two activations. The second is stored transposed, so each output is one dot product."""

from abc import abstractmethod

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, broadcast_loops, nested, stepped, turns
from tvm_cmsis_ext.codegen.kernels.matmul.routines import dot_products_routine, row_counts
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel, has_assembly
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import BatchMatMul, Interval
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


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
        add_arithmetic(unit)
        terms = []
        if is_int8 := layer.input.dtype == "int8":
            p, q = (
                unit.constant("zero_point", np.full(layer.depth, x.zero_point, "i1")) for x in layer.inputs
            )
            terms = [
                self._dots(unit, "by_column", p, "second", width),
                self._dots(unit, "by_row", q, "first", height),
            ]
        with unit.repeated(height):
            unit.compiled(guesses.MATMUL_WIDE_FINISH, 0 if is_int8 else width)
            return render(
                "kernels/matmul/matrices.c.j2",
                layer=layer,
                pointers=pointers,
                terms=terms,
                dots=self._dots(unit, "dots", "first + y * DEPTH", "second", width),
                requantize=is_int8 and write_sweep(unit, self._requantization()),
            )

    def _dots(self, unit: Unit, dots: str, vector: str, matrix: str, rows: int) -> str:
        """Multiplies a vector by each row of a matrix."""
        source, depth = self.layer.input, self.layer.depth
        if has_assembly(self.isa):
            routine = dot_products_routine(depth, source.itemsize, self.isa)
            return unit.call(routine, dots, vector, matrix, rows, **row_counts(rows, source.itemsize))
        if source.dtype == "int16":
            unit.compiled(guesses.MATMUL_WIDE_PRODUCT, rows * depth)
            return render("kernels/matmul/dot_products.c.j2")
        formula = (Formula.operand(0, source.limits) * Formula.operand(1, source.limits)).across("add", depth)
        streams = (
            Stream(dots, "int32", 0, 1),
            (Stream(vector, "int8"), Stream(matrix, "int8", run_step=depth)),
        )
        return write_sweep(
            unit,
            Sweep(
                "dot_products",
                formula,
                *streams,
                Count(depth),
                Count(rows),
            ),
        )

    def _requantization(self) -> Sweep:
        """(a - p) . (b - q) = a . b - p . b - a . q + p . q, where p and q are the zero points."""
        layer, (p, q) = self.layer, (tensor.zero_point for tensor in self.layer.inputs)
        dot, by_column, by_row = (Formula.operand(index, INT32) for index in range(3))
        bounds = Interval(-255 * 255 * layer.depth, 255 * 255 * layer.depth).then(INT32)
        total = (dot - by_column - by_row + p * q * layer.depth).known_within(bounds)
        formula = total.requantize(layer.rescale, layer.output.zero_point, layer.output.limits)
        operands = (
            Stream("dots", "int32"),
            Stream("by_column", "int32"),
            Stream("by_row + y", "int32", step=0),
        )
        products = Stream("products", "int8")
        return Sweep(f"{self.operator}_end", formula, products, operands, Count(layer.output.channels))
