"""Bilinear resizing: two input rows are blended into a line, then two of its pixels for each output."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_in_c, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Interval, ResizeBilinear
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import ROWS, Unit

_WEIGHT = Interval(0, 1023)


def write_blends(
    unit: Unit,
    layer: ResizeBilinear | FloatResizeBilinear,
    element: str,
    down: Callable[[], str],
    across: Callable[[], str],
) -> str:
    """The loops. `down` blends the two rows in `row` into `line`, and `across` its two pixels in `column`."""
    _, _, width, channels = layer.input.shape

    def places(axis: int, stride: int) -> str:
        table = np.stack(layer.sources(axis), 1) * (stride, stride, 1)
        return unit.constant("neighbours", table.astype(np.int32))

    pixels = ROWS * (layer.output.size // channels // layer.output.rows)
    with unit.repeated(1 if layer.output.row_axis == 2 else pixels / layer.output.shape[2]):
        each_line = down()
    with unit.repeated(pixels):
        each_pixel = across()
    return render(
        "kernels/movement/bilinear.c.j2",
        layer=layer,
        element=element,
        rows=places(1, width * channels),
        columns=places(2, channels),
        down=each_line,
        across=each_pixel,
    )


def neighbours(source: Stream, places: str) -> list[Stream]:
    return [replace(source, pointer=f"{source.pointer} + {places}[{side}]") for side in (0, 1)]


class Bilinear(TunedKernel[ResizeBilinear]):
    def __init__(self, layer: ResizeBilinear, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.line = Count(layer.input.shape[2] * layer.input.channels)
        self.scratch_bytes = 4 * self.line.factor

    def write(self, unit: Unit) -> str:
        layer, dtype, channels = self.layer, self.layer.input.dtype, self.layer.input.channels

        def blend(
            stem: str, formula: Formula, target: Stream, source: Stream, places: str, count: Count
        ) -> Sweep:
            ends = neighbours(source, places)
            return Sweep(stem, formula, target, (*ends, Stream(f"{places} + 2", "int32", step=0)), count)

        line = Stream("line", "int32")
        down = blend(
            "blend_rows", _blend(layer.input.limits), line, Stream("input0", dtype), "row", self.line
        )
        across = blend(
            "blend_pixels", self._across(), Stream("output", dtype), line, "column", Count(channels)
        )
        write = write_sweep if channels >= 4 else write_in_c  # a call costs too much for a few channels
        return write_blends(
            unit,
            layer,
            "int32_t",
            lambda: write_sweep(unit, down),
            lambda: write(unit, across),
        )

    def _across(self) -> Formula:
        """Blends 1024ths into 2**20ths, and rounds ties away from zero."""
        bounds = Interval(*(1024 * limit for limit in self.layer.input.limits))
        if self.layer.input.dtype == "int8":
            blend = _blend(bounds)
            return (blend + (blend >> 31)).rounding_shift(20)
        left, right, weight = (
            Formula.operand(0, bounds),
            Formula.operand(1, bounds),
            Formula.operand(2, _WEIGHT),
        )
        rise = right - left
        coarse, fine = (rise >> 10) * weight + left, (rise & 1023) * weight  # the blend would not fit 32 bits
        return (coarse + ((fine + ((coarse + (fine >> 10)) >> 31)) >> 10)).rounding_shift(10)


def _blend(bounds: Interval) -> Formula:
    """1024 times the point between two values that a weight picks."""
    first, second = Formula.operand(0, bounds), Formula.operand(1, bounds)
    return (second - first) * Formula.operand(2, _WEIGHT) + first * 1024
