"""Softmax as the formats have it that round only at their quantizers."""

import math

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import VectorLayer, rule
from tvm_cmsis_ext.layers.rows import Taps
from tvm_cmsis_ext.layers.rules import Int8Layer
from tvm_cmsis_ext.layers.tensor import Interval


class RescaledSoftmax(VectorLayer, Int8Layer):
    """Softmax over the last axis, rounded once to the output's scale. A mask may hide each vector's ends."""

    spans: np.ndarray | None = None  # the first visible value and their count, for vectors in rotation

    def taps(self, axis: int) -> list[Taps | None] | None:
        return super().taps(axis) if self.spans is None else None

    @property
    def steps(self) -> float:
        """The steps of the output from 0 to 1."""
        return 1 / self.output.scale

    def formula(self, code: Formula) -> Formula:
        """One division a vector, by the top 16 bits of its sum, and one product a value."""
        place = code + (255 - code.across("maximum"))
        power = place.known_within(Interval(0, 255)).look_up(self.exponentials())
        total = power.across("add", self.input.channels)
        headroom, (fraction, exponent) = total.leading_zeros(), math.frexp(self.steps)
        top = ((total << headroom) >> 16) & 0xFFFF
        quotient = Formula(
            "unsigned_divide", (Formula.of(int(fraction * 2**32)), top), Interval(0, 2**17 - 1)
        )
        shift = (31 - exponent - headroom).known_within(Interval(2, 31))
        steps = power.high_multiply((quotient << 14) >> shift).known_within(
            Interval(0, math.ceil(self.steps - 0.4))
        )
        return (steps + self.output.zero_point).clamp(self.output.limits)

    def exponentials(self) -> np.ndarray:
        """exp of each distance below the largest code, from 255 to 0. A vector's sum fits 31 bits."""
        bits = min(20, 31 - math.ceil(math.log2(self.input.channels + 1)))
        return np.rint(np.exp(np.arange(-255, 1) * self.input.scale) * 2**bits).astype(np.int32)

    @rule
    def sum_fits(self) -> str | None:
        """A vector has at most 4,096 values."""
        return None if self.input.channels <= 2**12 else f"{self.input.channels}"

    @rule
    def output_scale_is_in_range(self) -> str | None:
        """The output's scale is from 2^-15 to 1."""
        return None if 1 <= self.steps <= 2**15 else f"scale {self.output.scale:g}"
