"""Bilinear resizing: for each output pixel, a sweep over the channels of its four neighbours."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.elementwise.sweep import Stream, Sweep
from tvm_cmsis_ext.codegen.kernels.elementwise.writer import write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.unit import Unit
from tvm_cmsis_ext.layers import Interval, ResizeBilinear
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.targets.cpu import Isa


class Bilinear(TunedKernel[ResizeBilinear]):
    cycles_per_value = 8, 25, 30

    def __init__(self, layer: ResizeBilinear, isa: Isa) -> None:
        """A call for each pixel pays only if it fills a vector."""
        super().__init__(layer, isa if isa is Isa.HELIUM and layer.input.channels >= 4 else Isa.HOST)

    def write(self, unit: Unit) -> str:
        layer, dtype = self.layer, self.layer.input.dtype
        _, _, width, channels = layer.input.shape
        corners = [Stream(f"{row} + column[{side}]", dtype) for row in ("upper", "lower") for side in (0, 1)]
        weights = [Stream(f"{axis} + 2", "int32", step=0) for axis in ("column", "row")]
        sweep = Sweep(
            self.operator, self._formula(), Stream("output", dtype), (*corners, *weights), Count(channels)
        )

        def table(axis: int, stride: int) -> str:
            return unit.constant(
                "neighbours", (np.stack(layer.sources(axis), 1) * (stride, stride, 1)).astype(np.int32)
            )

        return render(
            "kernels/movement/bilinear.c.j2",
            layer=layer,
            rows=table(1, width * channels),
            columns=table(2, channels),
            pixel=write_sweep(unit, sweep, self.isa),
        )

    def _formula(self) -> Formula:
        """Blends across, then down, in 2**20ths; ties round away from zero."""
        codes = [Formula.operand(index, self.layer.input.limits) for index in range(4)]
        across, down = (Formula.operand(index, Interval(0, 1023)) for index in (4, 5))
        upper, lower = ((right - left) * across + left * 1024 for left, right in (codes[:2], codes[2:]))
        rise = lower - upper
        if self.layer.input.dtype == "int8":
            blend = rise * down + upper * 1024
            return (blend + (blend >> 31)).rounding_shift(20)
        coarse, fine = (rise >> 10) * down + upper, (rise & 1023) * down  # the blend would not fit 32 bits
        return (coarse + ((fine + ((coarse + (fine >> 10)) >> 31)) >> 10)).rounding_shift(10)
