"""Layers that map each value on its own: activations and changes of quantization."""

import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.layers import functions
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, VectorLayer, rule, typed
from tvm_cmsis_ext.layers.rescale import Rescale, rounding_shift
from tvm_cmsis_ext.layers.rows import Taps
from tvm_cmsis_ext.layers.rules import RatioLayer, ScaledLayer, beyond, unless_output_has
from tvm_cmsis_ext.layers.tensor import Interval


class UnaryLayer(VectorLayer):
    def formula(self, code: Formula) -> Formula:
        """The output code for an input code."""
        raise NotImplementedError

    def taps(self, axis: int) -> list[Taps | None] | None:
        return Taps.one_each(self.input, axis, self.output.shape)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.formula(Formula.operand(0, self.input.limits)).evaluate(inputs)

    @property
    def input_codes(self) -> np.ndarray:
        return np.arange(self.input.limits.low, self.input.limits.high + 1)

    def _tabulated(self, code: Formula, outputs: np.ndarray) -> Formula:
        table = np.clip(outputs, *self.output.limits).astype(self.output.dtype)
        return (code - self.input.limits.low).look_up(table)

    @rule
    def size_is_kept(self) -> str | None:
        """The output has as many values as the input."""
        return None if self.input.size == self.output.size else f"{self.input.shape} and {self.output.shape}"


class Lookup(UnaryLayer):
    """Any function of an 8-bit code, as a table of outputs from the lowest code to the highest."""

    table: np.ndarray

    def formula(self, code: Formula) -> Formula:
        return self._tabulated(code, self.table)

    @rule
    def types_are_narrow(self) -> str | None:
        """The input is int8 or uint8, and an output value has at most 32 bits."""
        fits = self.input.dtype in ("int8", "uint8") and self.output.itemsize <= 4
        return None if fits else f"{self.input.dtype} to {self.output.dtype}"


class Clamp(UnaryLayer, IntegerLayer):
    """Limits codes to `activation`, as ReLU6 does."""

    activation: Interval

    def formula(self, code: Formula) -> Formula:
        return code.clamp(self.activation)


class RescalingLayer(UnaryLayer, RatioLayer):
    def _rescale(self, factor: float = 1.0) -> Rescale:
        return self.rescale_by(self.input.scale * float(np.float32(factor)) / self.output.scale)


class Relu(RescalingLayer, IntegerLayer):
    """ReLU, requantized."""

    def formula(self, code: Formula) -> Formula:
        zero_point = self.output.zero_point
        limits = Interval(zero_point, self.output.limits.high)
        return (code - self.input.zero_point).requantize(self._rescale(), zero_point, limits)


class Absolute(RescalingLayer, IntegerLayer):
    """The absolute value, requantized."""

    def formula(self, code: Formula) -> Formula:
        distance = abs(code - self.input.zero_point)
        return distance.requantize(self._rescale(), self.output.zero_point, self.output.limits)


class LeakyRelu(RescalingLayer, IntegerLayer):
    """Leaky ReLU."""

    alpha: float

    def formula(self, code: Formula) -> Formula:
        value = code - self.input.zero_point
        positive = value.maximum(0).rescale(self._rescale())
        negative = value.minimum(0).rescale(self._rescale(abs(self.alpha)))
        total = positive - negative if self.alpha < 0 else positive + negative
        return (total + self.output.zero_point).clamp(self.output.limits)

    @rule
    def slope_is_in_range(self) -> str | None:
        """The slope times the input's scale is below 2^30 times the output's."""
        return beyond(self.alpha * self.input.scale / self.output.scale, 30)


class SigmoidLayer(UnaryLayer, IntegerLayer, ScaledLayer):
    """An S-shaped curve, whose output has a fixed quantization."""

    _plain_shifts: ClassVar[tuple[int, ...]]  # at a scale of 2^(shift - 12), TFLM multiplies by 3 << shift

    def _int8_curve(self, code: Formula, function: Callable[[np.ndarray], np.ndarray], bits: int) -> Formula:
        to_q4 = Rescale.of(self.input.scale * 2**27)
        steps = self.input_codes - self.input.zero_point
        radius = functions.input_radius(4, int(to_q4.shifts[0]))
        inside = rounding_shift(function(to_q4.apply(steps)), 31 - bits) + self.output.zero_point
        return self._tabulated(code, np.where(steps <= -radius, -128, np.where(steps >= radius, 127, inside)))

    def _int16_curve(self, code: Formula, fraction_bits: int, last: int) -> Formula:
        """logistic - 1/2, interpolated, with 16 + `fraction_bits` bits; one less for negative inputs.

        All of the table's piece `last` rounds to TFLM's saturated output, so it stands for those beyond.
        """
        multiplier, shift = self._int16_scaling()
        position = (code * multiplier + (1 << shift >> 1)) >> shift
        distance = abs(position)
        heights = functions.sigmoid_table() - 2**15
        slopes = np.append(np.diff(functions.sigmoid_table()), 0)
        index, fraction = (distance >> fraction_bits).minimum(last), distance & (2**fraction_bits - 1)
        rise = index.look_up(slopes.astype(np.uint16)) * fraction
        return (index.look_up(heights.astype(np.uint16)) * 2**fraction_bits + rise) ^ (position >> 31)

    def _int16_scaling(self) -> tuple[int, int]:
        """The multiplier and right shift that take a code to steps of 1 / (3 * 4096)."""
        for shift in self._plain_shifts:
            if abs(math.log2(self.input.scale) - (shift - 12)) < 1e-3:
                return 3 << shift, 0
        multiplier, shift = self.input.scale * 4096 * 3, 0
        while multiplier <= 32767 / 2 and shift <= 30:
            multiplier, shift = multiplier * 2, shift + 1
        return int(multiplier), shift

    def _output_is(self, int8_steps: int, int8_zero_point: int) -> str | None:
        steps, zero_point = (int8_steps, int8_zero_point) if self.output.dtype == "int8" else (32768, 0)
        return unless_output_has(self, steps, zero_point)

    @rule
    def input_scale_is_in_range(self) -> str | None:
        """The input's scale is below 4."""
        return None if self.input.scale < 4 else f"scale {self.input.scale:g}"


class Logistic(SigmoidLayer):
    """The logistic sigmoid."""

    _plain_shifts = (0,)

    def formula(self, code: Formula) -> Formula:
        if self.input.dtype == "int8":
            return self._int8_curve(code, functions.logistic, 8)
        return (self._int16_curve(code, 9, 254) + (2**24 + 2**9)) >> 10

    @rule
    def output_spans_zero_to_one(self) -> str | None:
        """The output has scale 1/256 and zero point -128 in int8, or scale 1/32768 in int16."""
        return self._output_is(256, -128)


class Tanh(SigmoidLayer):
    """The hyperbolic tangent."""

    _plain_shifts = (0, 1)

    def formula(self, code: Formula) -> Formula:
        if self.input.dtype == "int8":
            return self._int8_curve(code, functions.tanh, 7)
        return (self._int16_curve(code, 8, 255) + 2**7) >> 8

    @rule
    def output_spans_minus_one_to_one(self) -> str | None:
        """The output has zero point 0, and scale 1/128 in int8 or 1/32768 in int16."""
        return self._output_is(128, 0)


class HardSwish(UnaryLayer, IntegerLayer, ScaledLayer):
    """x * relu6(x + 3) / 6."""

    def formula(self, code: Formula) -> Formula:
        values = self.input_codes - self.input.zero_point
        steps = functions.hard_swish(values, self.input.scale, self.output.scale)
        return self._tabulated(code, steps + self.output.zero_point)

    types_are_int8_or_int16 = typed("int8")

    @rule
    def scale_ratio_is_in_range(self) -> str | None:
        """The input's scale is below 128 times the output's."""
        return beyond(self.input.scale / self.output.scale, 7)


class Requantize(RescalingLayer):
    """From one integer type and quantization to another."""

    def formula(self, code: Formula) -> Formula:
        value = code - self.input.zero_point
        return value.requantize(self._rescale(), self.output.zero_point, self.output.limits)

    types_are_integers = typed("int8 uint8 int16 uint16 int32")


class Quantize(UnaryLayer, ScaledLayer):
    """From float32 to codes. Ties round away from zero, as in TFLM, or to even, as in ONNX."""

    @property
    def ties_to_even(self) -> bool:
        return self.rounding.ties_to_even

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.output.codes(inputs[0], self.ties_to_even)

    types_are_float32_to_codes = typed("float32", "int8 uint8 int16")


class Dequantize(UnaryLayer, ScaledLayer):
    """From codes to float32."""

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.input.real(inputs[0])

    types_are_codes_to_float32 = typed("int8 uint8 int16", "float32")
