"""Any weighted layer in plain C, with the general arithmetic."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.lanes.expressions import (
    c_statements,
    instructions_of,
    instructions_per_float,
)
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.to_float import finish_of
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Conv2D, FloatConv2D, FloatFullyConnected, FullyConnected, WeightedLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.unquantized import Conv2DToFloat, FullyConnectedToFloat
from tvm_cmsis_ext.layers.weighted import Convolution, FilterLayer
from tvm_cmsis_ext.layers.window import window_cells
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import ROWS, Unit


class PortableConvolution(Kernel[Conv2D | FullyConnected]):
    def __init__(self, layer: Conv2D | FullyConnected, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.geometry = Geometry.of(layer)
        self.name = f"portable_conv_{self.geometry.activation}"

    def write(self, unit: Unit) -> str:
        layer = self.layer
        _count_products(unit, layer, guesses.PORTABLE_FINISH)
        with unit.repeated(ROWS * layer.output.size / layer.output.rows):
            unit.compiled(guesses.PORTABLE_CARRY, _taps(layer) * layer.has_wide_sums)
        return render(
            "kernels/weighted/portable.c.j2",
            weight_zero_point=layer.weight_zero_point,
            g=self.geometry,
            element=f"{layer.input.dtype}_t",
            finish=None,
            sum_type="uint64_t" if layer.has_wide_sums else "uint32_t",
            weights=unit.constant("weights", layer.weights),
            bias=unit.constant("bias", layer.bias),
            requantized=requantized_in_c(layer, unit, "sum", "channel"),
        )


class PortableFloatConvolution(TunedKernel[FloatConv2D | FloatFullyConnected]):
    """For cores with no FPU. Those cannot convert halves either, so the weights are widened here."""

    operator = "conv_f32"

    def __init__(self, layer: FloatConv2D | FloatFullyConnected, cpu: Cpu, cores: int = 1) -> None:
        """On two `cores`, its C does every other channel."""
        super().__init__(layer, cpu)
        self.cores, self._saved_share = cores, layer.input_zeros * guesses.ZERO_OPERAND

    @property
    def worst_surplus(self) -> float:
        products = self.layer.output.size * _taps(self.layer) / self.cores
        return 2 * products * self.cpu.compiled(instructions_per_float(self.cpu)) * self._saved_share

    def write(self, unit: Unit) -> str:
        layer = self.layer
        add_arithmetic(unit)
        per_product = 2 * instructions_per_float(self.cpu) * (1 - self._saved_share)
        finish = Formula.operand(0).clamp(layer.activation)
        with unit.repeated(1 / self.cores):
            _count_products(
                unit, layer, per_product * _taps(layer) + instructions_of(finish.nodes(), self.cpu)
            )
        return render(
            "kernels/weighted/portable.c.j2",
            g=Geometry.of(layer),
            element="float",
            takes_turns=self.cores > 1,
            weights=unit.constant("weights", layer.weights.astype(np.float32)),
            bias=unit.constant("bias", layer.bias),
            finish=c_statements(unit, finish, ["sum"]),
        )


class PortableToFloat(TunedKernel[Conv2DToFloat | FullyConnectedToFloat]):
    operator = "conv_to_f32"

    def write(self, unit: Unit) -> str:
        layer = self.layer
        add_arithmetic(unit)
        finish = finish_of(layer)
        _count_products(unit, layer, instructions_of(finish.nodes(), self.cpu))
        constants = {"gains": layer.gains, "bias": layer.bias}
        gain, bias = (unit.constant(name, each.astype(np.float32)) for name, each in constants.items())
        return render(
            "kernels/weighted/portable.c.j2",
            g=Geometry.of(layer),
            element=f"{layer.input.dtype}_t",
            weight_zero_point=0,
            sum_type="int32_t",
            weights=unit.constant("weights", layer.weights),
            finish=c_statements(unit, finish, ["(float)sum", f"{gain}[channel]", f"{bias}[channel]"]),
        )


def _taps(layer: FilterLayer) -> float:
    """The products of an average output. Those of the padding are skipped."""
    if not isinstance(layer, Convolution):
        return layer.weights[0].size
    rows, columns = (window_cells(layer.window, axis, layer.input.shape[1 + axis]) for axis in range(2))
    return float(rows.mean() * columns.mean()) * layer.weights.shape[-1]


def _count_products(unit: Unit, layer: FilterLayer, per_output: guesses.Guess | float) -> None:
    with unit.repeated(ROWS * layer.output.size / layer.output.rows):
        unit.compiled(guesses.PORTABLE_PRODUCT, _taps(layer))
        unit.compiled(guesses.PORTABLE_CELL, layer.weights[0].size / layer.weights.shape[-1])
        unit.compiled(per_output)
    # Each pixel but the first fetches the weights that it meets again, unless the cache holds them all.
    pixels, stored = layer.output.size / layer.output.channels, 4 if layer.input.dtype == "float32" else 1
    stalls = unit.cpu.part.constants.repeated_stalls(stored * layer.weights.size)
    with unit.repeated(ROWS * (pixels - 1) / layer.output.rows):
        unit.wait(stalls * _taps(layer) / layer.weights[0].size)


def requantized_in_c(layer: WeightedLayer, unit: Unit, total: str, channel: str) -> str:
    """The C expression for the output code of `channel`, from its unsigned `total`."""
    add_arithmetic(unit)
    rescale, zero_point = layer.rescale, layer.output.zero_point
    if layer.has_wide_sums:
        call, multipliers = "rescale_wide((int64_t)", rescale.short_multipliers
        shifts = rescale.shifts - (16 - rescale.dropped_bits)
    elif rescale.rounds_once:  # the same rule, with a multiplier 16 bits longer
        call, multipliers, shifts = "rescale_wide((int32_t)", rescale.multipliers, rescale.shifts - 16
    else:
        call, multipliers, shifts = "rescale((int32_t)", rescale.multipliers, rescale.shifts
    if rescale.is_uniform:
        constants = f"{multipliers[0]}, {shifts[0]}"
    else:
        tables = (
            unit.constant("multipliers", multipliers.astype(np.int32)),
            unit.constant("shifts", shifts.astype(np.int8)),
        )
        constants = ", ".join(f"{table}[{channel}]" for table in tables)
    low, high = (bound - zero_point for bound in layer.activation)
    return f"({layer.output.dtype}_t)(clamp({call}{total}, {constants}), {low}, {high}) + ({zero_point}))"
