"""Quotients and inverse square roots, which TFLM finds by Newton's method."""

import math

import numpy as np

from tvm_cmsis_ext.layers import functions
from tvm_cmsis_ext.layers.elementwise import BinaryLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, rule, typed
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import ScaledLayer, beyond
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.unary import UnaryLayer

_CODES = np.arange(-128, 128)
_STEPS = np.arange(-255, 256)
_HEADROOMS = 31 - functions.bit_length(np.maximum(_STEPS, ~_STEPS))  # a word's spare sign bits
_POWERS = (1 << np.arange(32)).astype(np.int32)  # the last wraps, as its product with -1 does again


class Divide(BinaryLayer, ScaledLayer):
    """The first operand over the second. Over zero it saturates, unless it is zero too."""

    @property
    def ratio(self) -> float:
        return self.input.scale / (self.inputs[1].scale * self.output.scale)

    def formula(self, first: Formula, second: Formula) -> Formula:
        """The dividend, shifted to the top of a word, times the divisor's reciprocal."""
        divisors, divisor = _CODES - self.inputs[1].zero_point, second + 128
        reciprocals = functions.reciprocal(np.maximum(abs(divisors), 1)).astype(np.int32)
        dividend, shift = self._dividend_and_shift(first, second)
        headroom = (dividend + 255).look_up(_HEADROOMS.astype(np.int8))
        quotient = (dividend * headroom.look_up(_POWERS)).high_multiply(divisor.look_up(reciprocals))
        quotient = quotient.high_multiply(int(Rescale.of(self.ratio).multipliers[0]))
        factors = (2**31 >> np.arange(1, 33)).astype(np.int32)
        factor = (shift - 1).clamp(Interval(0, 31)).look_up(factors)
        steps = (quotient + (quotient >> 31)).high_multiply(factor)
        return (steps + self.output.zero_point).clamp(self.activation)

    def is_undefined_in_tflm(self, dividends: np.ndarray, divisors: np.ndarray) -> np.ndarray:
        """Where TFLM divides by zero, or shifts a quotient that rounds to zero by more than 31 bits."""
        operands = (Formula.operand(index, each.limits) for index, each in enumerate(self.inputs))
        shifts = self._dividend_and_shift(*operands)[1].evaluate([dividends, divisors])
        return (shifts > 31) | (divisors == self.inputs[1].zero_point)

    def _dividend_and_shift(self, first: Formula, second: Formula) -> tuple[Formula, Formula]:
        """The dividend, with the sign of the quotient, and the last shift to the right."""
        divisors, divisor = _CODES - self.inputs[1].zero_point, second + 128
        signs = np.where(divisors < 0, -1, 1).astype(np.int8)
        dividend = (first - self.input.zero_point) * divisor.look_up(signs)
        shifts = functions.bit_length(abs(divisors)) - 1 - int(Rescale.of(self.ratio).shifts[0])
        shift = divisor.look_up(np.where(divisors, shifts, -32).astype(np.int8))
        return dividend, shift + (dividend + 255).look_up(_HEADROOMS.astype(np.int8))

    types_are_int8_or_int16 = typed("int8")

    @rule
    def scale_ratio_is_in_range(self) -> str | None:
        """The dividend's scale is below 2^22 times the product of the other two, and above 2^-31 times."""
        return beyond(self.ratio, 22) if self.ratio > 2**-31 else f"a ratio of {self.ratio:g}"


class InverseRoot(UnaryLayer, IntegerLayer, ScaledLayer):
    """1 / sqrt(x). It saturates at zero and below."""

    @property
    def ratio(self) -> float:
        return 1 / (math.sqrt(self.input.scale) * self.output.scale)

    def formula(self, code: Formula) -> Formula:
        steps = code - self.input.zero_point
        power = _normalising_power(value := steps.clamp(Interval(1, 2**15 - 1)))
        root = functions.newton_inverse_root((value * power * power) >> 2)
        root = root.high_multiply(functions.HALF_ROOT_TWO).high_multiply(power * 512)
        excess = ((steps - 1) >> 31) * -(2**16)
        scaled = root.rescale(Rescale.of(self.ratio / 2**20))
        return (scaled + excess + self.output.zero_point).clamp(self.output.limits)

    @rule
    def scale_ratio_is_in_range(self) -> str | None:
        """The output's scale times the root of the input's is above 2^-30."""
        return beyond(self.ratio, 30)


def _normalising_power(value: Formula) -> Formula:
    """The power of two whose square takes a value of up to 15 bits to 28 or 29 bits."""
    typical = np.append(np.arange(128), np.arange(1, 256) << 7).clip(1)
    powers = (1 << (29 - functions.bit_length(typical)) // 2).astype(np.int16)
    return (value.clamp(Interval(0, 127)) + (value >> 7)).look_up(powers)
