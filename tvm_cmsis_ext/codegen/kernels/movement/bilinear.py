"""Bilinear resizing: two input rows are blended into a line, then two of its pixels for each output."""

import math
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_in_c, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers import Interval, ResizeBilinear
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import ROWS, Unit

_WEIGHT = Interval(0, 1023)
_REAL_BLEND = (Formula.operand(1) - Formula.operand(0)) * Formula.operand(2) + Formula.operand(0)


class Bilinear(TunedKernel[ResizeBilinear | FloatResizeBilinear]):
    def __init__(self, layer: ResizeBilinear | FloatResizeBilinear, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.wide = "float32" if self.is_real else "int32"  # the type of the line, and of the weights
        self.scratch_bytes = 4 * layer.input.shape[2] * layer.input.channels

    def write(self, unit: Unit) -> str:
        layer, (_, _, width, channels) = self.layer, self.layer.input.shape

        def places(axis: int, stride: int) -> str:
            """For each output index: where its two neighbours are, and the bits of the second's weight."""
            first, second, weights = layer.sources(axis)
            table = np.stack([first * stride, second * stride, weights.astype(self.wide).view(np.int32)], 1)
            return unit.constant("neighbours", table.astype(np.int32))

        def blend(formula: Formula, target: Stream, source: Stream, entry: str, length: int) -> Sweep:
            ends = (replace(source, pointer=f"{source.pointer} + {entry}[{side}]") for side in (0, 1))
            operands = *ends, Stream(f"{entry} + 2", self.wide, 0)
            calls = math.prod(layer.output.shape[: 2 if entry == "row" else 3])
            return Sweep("blend", formula, target, operands, Count(length), calls=calls)

        formulas = (
            (_REAL_BLEND, _REAL_BLEND) if self.is_real else (_blend(layer.input.limits), self._across())
        )
        source, line = Stream("input0", layer.input.dtype), Stream("line", self.wide)
        pixels = ROWS * (layer.output.size // channels // layer.output.rows)
        with unit.repeated(1 if layer.output.row_axis == 2 else pixels / layer.output.shape[2]):
            down = write_sweep(unit, blend(formulas[0], line, source, "row", width * channels))
        write = write_sweep if channels >= 4 or self.is_real else write_in_c  # a call would cost too much
        with unit.repeated(pixels):
            unit.compiled(guesses.NEIGHBOURS)
            across = write(
                unit, blend(formulas[1], replace(source, pointer="output"), line, "column", channels)
            )
        return render(
            "kernels/movement/bilinear.c.j2",
            layer=layer,
            element=c_type(self.wide),
            rows=places(1, width * channels),
            columns=places(2, channels),
            down=down,
            across=across,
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
