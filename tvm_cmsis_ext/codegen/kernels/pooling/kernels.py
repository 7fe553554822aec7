"""Max and average pooling, and the reductions that are the same thing."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes import Cells, Stream, Sweep, write_in_c, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, block
from tvm_cmsis_ext.codegen.kernels.pooling.geometry import PoolGeometry
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers import AveragePool, FloatPool, FloatReduce, Interval, MaxPool, ReduceMax
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.pooling import SummingReduction, reciprocal_of
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import ROWS, Unit

PoolingLayer = AveragePool | MaxPool | SummingReduction | ReduceMax | FloatPool | FloatReduce
_LONGEST_TABLE = 256
_SHORTEST_RUN = 8  # of neighbouring cells, that is worth taking along the lanes
_CLIPPED_SIZES = Stream("&cells", "int32", step=0), Stream("&reciprocal", "int32", step=0)


class Pooling(TunedKernel[PoolingLayer]):
    """Whole windows run unrolled. Those that padding clips take their size at run time."""

    @classmethod
    def ways(cls, layer: PoolingLayer, cpu: Cpu) -> list[Kernel]:
        can_accumulate = PoolGeometry.of(layer).can_accumulate(layer.input.rows)
        return [cls(layer, cpu), AccumulatingPooling(layer, cpu)] if can_accumulate else [cls(layer, cpu)]

    def __init__(self, layer: PoolingLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.geometry = PoolGeometry.of(layer)
        self.is_sum = isinstance(layer, AveragePool | SummingReduction)
        if isinstance(layer, FloatPool | FloatReduce):
            self.operator = f"{layer.operation}{'_pool' * isinstance(layer, FloatPool)}_f32"
            self.is_sum = layer.operation != "max"
        elif self.geometry.channels % 16:
            self.overread_bytes = {Isa.HELIUM: 15, Isa.DSP: 3}.get(cpu.isa, 0)
        self.cell = Formula.operand(0, None if self.is_real else layer.input.limits)
        self.operation = "add" if self.is_sum else "maximum"

    def write(self, unit: Unit) -> str:
        add_arithmetic(unit)
        g, spans = self.geometry, self.geometry.spans()
        # One entry for each call of a routine, in one image.
        calls = np.array([(pixels, rows, columns) for rows in g.heights for _, pixels, columns in spans])
        whole_size = calls[:, 1:].max(axis=0).tolist()
        is_whole = (calls[:, 1:] == whole_size).all(axis=1)

        sides = (len(spans) > 1) + int((g.heights[[0, -1]] < whole_size[0]).sum())

        def call(sizes: np.ndarray, is_clipped: bool) -> tuple[Sweep, str]:
            pixels, *lengths = (
                Count(1, name, limit, usual=usual)
                for name, limit, usual in zip(
                    ("pixels", "height", "width"),
                    (sizes[:, 0].sum(), *whole_size),
                    sizes.mean(axis=0).tolist(),
                    strict=True,
                )
            )
            window = g.cells(*(lengths if is_clipped else map(Count, whole_size)))
            sweep = self._windows(pixels, window, is_clipped)
            if sizes[:, 0].max() == 1:  # a loop over one window would only cost
                sweep = replace(sweep, runs=Count(1), calls=len(sizes))
            with unit.repeated((ROWS if g.row_is == "image" else ROWS / self.layer.output.rows) * len(sizes)):
                unit.compiled(guesses.POOLED_SPAN)
                unit.compiled(guesses.CLIPPED_SIDE, sides)
                return sweep, write_sweep(unit, sweep)

        clipped, clipped_call = (None, "") if is_whole.all() else call(calls[~is_whole], True)
        sizes = [clipped.operands[node.value] for node in clipped.having("operand")] if clipped else []
        has_table = (
            _CLIPPED_SIZES[1] in sizes and g.most_cells <= _LONGEST_TABLE
        )  # or a division hardly shows
        return render(
            "kernels/pooling/windows.c.j2",
            g=g,
            element=c_type(self.layer.input.dtype),
            spans=spans,
            span_table=len(spans) > 1 and unit.constant("spans", np.array(spans, np.int32)),
            whole_size=whole_size,
            whole=call(calls[is_whole], False)[1],
            clipped=clipped_call,
            sizes=[stream.pointer for stream in sizes if not stream.step],
            reciprocals=has_table
            and unit.constant("reciprocals", reciprocal_of(np.arange(g.most_cells) + 1)),
        )

    def _windows(self, pixels: Count, window: tuple[Cells, ...], is_clipped: bool) -> Sweep:
        g, layer = self.geometry, self.layer
        output = Stream("output", layer.output.dtype, run_step=g.channels)
        source = Stream("corner", layer.input.dtype, run_step=g.window.stride[1] * g.channels)
        if window == (Cells(Count(g.most_cells), 1),) and g.most_cells >= _SHORTEST_RUN:
            formula = self._finish(self.cell.across(self.operation, g.most_cells))
            return Sweep(
                self.operator, formula, replace(output, step=0), (source,), Count(g.most_cells), pixels
            )
        formula = self._finish(self.cell.pooled(self.operation, g.most_cells), is_clipped)
        sweep = Sweep(
            self.operator, formula, output, (source, *_CLIPPED_SIZES), Count(g.channels), pixels, window
        )
        return sweep.without_unread()

    def _finish(self, total: Formula, is_clipped: bool = False) -> Formula:
        layer, most = self.layer, self.geometry.most_cells
        cells = Formula.operand(1, Interval(1, most))
        match layer:
            case FloatPool() | FloatReduce():
                share = Formula.real(1) / cells.as_real() if is_clipped else 1 / most
                return (total * share if layer.operation == "mean" else total).clamp(layer.activation)
            case AveragePool() if is_clipped:
                return layer.formula(total, cells, Formula.operand(2, Interval(0, INT32.high)))
            case AveragePool():
                return layer.formula(total, Formula.of(most), Formula.of(int(reciprocal_of(most))))
            case SummingReduction():
                return layer.formula(total)
        return total.clamp(layer.activation) if isinstance(layer, MaxPool) else total


class AccumulatingPooling(Pooling):
    """A global pool that takes its input a few rows at a time, and keeps its totals in scratch."""

    accumulates_rows = True
    variant = "_accumulating"

    def __init__(self, layer: PoolingLayer, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.whole = self.cell.pooled(self.operation, self.geometry.most_cells)
        sums = "int16" if self.whole.is_within(Interval.of_type("int16")) else "int32"
        self.totals = Stream("totals", sums if self.is_sum and not self.is_real else layer.input.dtype)
        size = self.geometry.channels * self.totals.itemsize
        self.scratch_bytes = size if self.is_real else size + -size % 16

    def write(self, unit: Unit) -> str:
        layer, channels, cells = self.layer, Count(self.geometry.channels), self.geometry.most_cells
        width = cells // layer.input.rows
        window = (
            Cells(Count(1, "rows", layer.input.rows), width * channels.factor),
            Cells(Count(width), channels.factor),
        )
        so_far = Formula.operand(1, None if self.is_real else self.whole.bounds)
        operands = Stream("input0", layer.input.dtype), self.totals
        formula = self.cell.pooled(self.operation, cells, start=so_far)
        accumulate = write_sweep(
            unit, Sweep(self.operator, formula, self.totals, operands, channels, window=window)
        )
        output, finish = Stream("output", layer.output.dtype), self._finish(replace(so_far, value=0))
        with unit.repeated(ROWS / layer.input.rows):  # only the first call starts, and the last finishes
            start = write_in_c(unit, Sweep("start", self.whole.identity, self.totals, (), channels))
            end = write_sweep(unit, Sweep(f"{self.operator}_end", finish, output, (self.totals,), channels))
        return (
            f"{c_type(self.totals.dtype)} *const totals = scratch;\n"
            + block("if (first_row == 0)", start)
            + accumulate
            + block(f"if (first_row + rows == {layer.input.rows})", end)
        )
