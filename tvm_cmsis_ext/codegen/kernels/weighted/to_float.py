"""Products of codes with a float result. The tiles leave raw sums where the floats go."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Order
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.unquantized import ToFloatLayer
from tvm_cmsis_ext.machine.unit import Unit


def finish_of(layer: ToFloatLayer) -> Formula:
    """The formula for an output, from its sum and its channel's gain and bias."""
    total, gain, bias = map(Formula.operand, range(3))
    return (total * gain + bias).clamp(layer.activation)


class Conversion(TunedKernel[ToFloatLayer]):
    """Turns the sums of raw codes at `reals` into the layer's outputs, in place."""

    operator = "scale_f32"

    def write(self, unit: Unit) -> str:
        layer, output = self.layer, self.layer.output
        offsets = layer.bias - layer.gains * layer.input.zero_point * layer.filters.sum(axis=1)
        constants = {"gains": layer.gains, "offsets": offsets}
        operands = (
            Stream("(const int32_t *)reals", "int32", run_step=output.channels),
            *(
                Stream(unit.constant(name, each.astype(np.float32)), "float32", is_constant=True)
                for name, each in constants.items()
            ),
        )
        pixels = output.size // output.channels
        runs = Count.rows_of(output) * (pixels // output.rows) if layer.reach(0) else Count(pixels)
        reals = Stream("reals", "float32", run_step=output.channels)
        return write_sweep(
            unit, Sweep(self.operator, finish_of(layer), reals, operands, Count(output.channels), runs)
        )


class BandedToFloat(BandedConvolution):
    def __init__(self, conversion: Conversion, tiles: Tiles, run: int, order: Order) -> None:
        super().__init__(conversion.layer, tiles, run, order)
        self.conversion, self.name = conversion, f"{self.name}_to_f32"
        self.stack_bytes = max(self.stack_bytes, conversion.stack_bytes)
        self.call_depth = max(self.call_depth, conversion.call_depth)
        self.code_bytes += conversion.code_bytes
        self.constant_bytes += conversion.constant_bytes

    def cycles(self, rows: int) -> float:
        return super().cycles(rows) + self.conversion.cycles(rows)

    def write(self, unit: Unit) -> str:
        return render(
            "kernels/weighted/to_float.c.j2",
            counts_images=self.geometry.row_is == "image",
            sums=super().write(unit),
            conversion=self.conversion.write(unit),
        )
