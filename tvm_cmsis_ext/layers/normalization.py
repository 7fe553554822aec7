"""Scaling vectors to unit length, and groups of values to unit variance."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import functions
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import VectorLayer, rule
from tvm_cmsis_ext.layers.rows import Taps
from tvm_cmsis_ext.layers.rules import Int8Layer, beyond
from tvm_cmsis_ext.layers.tensor import Interval, Quantization
from tvm_cmsis_ext.layers.window import Reach


class L2Normalize(VectorLayer, Int8Layer):
    """Divides each vector along the last axis by its length."""

    def formula(self, code: Formula) -> Formula:
        steps = code - self.input.zero_point
        squares = (
            (steps * steps).known_within(Interval(0, 255**2)).across("add", self.input.channels).maximum(1)
        )
        fours = squares.leading_zeros() - 3 >> 1  # the power of four that takes it to 28 or 29 bits
        normal = (squares << fours.maximum(0) * 2 >> (-fours).maximum(0) * 2).known_within(
            Interval(2**27, 2**29)
        )
        root = functions.newton_inverse_root((normal >> 1).rounding_shift(1))
        scaled = (steps << (fours - 4).maximum(0)).high_multiply(root.high_multiply(functions.HALF_ROOT_TWO))
        right = (4 - fours).maximum(0)
        half = (Formula.of(1) << right) >> 1
        away = (scaled >> 31) & -right.minimum(1)  # turns a negative tie away from zero
        return ((scaled + away + half) >> right).clamp(self.output.limits)

    @rule
    def output_spans_minus_one_to_one(self) -> str | None:
        """The output has scale 1/128 and zero point 0."""
        fits = self.output.quantization == Quantization(1 / 128, 0)
        return None if fits else f"scale {self.output.scale:g} and zero point {self.output.zero_point}"

    @rule
    def sum_of_squares_fits(self) -> str | None:
        """A vector has at most 32,768 values."""
        return None if self.input.channels <= 2**15 else f"{self.input.channels}"


class RoundedVariance(NamedTuple):
    """A variance that the model itself quantizes to int8."""

    quantization: Quantization
    factors: np.ndarray  # for each of its codes, from the lowest: what stands for 1 / sqrt(variance)


class Normalize(Int8Layer):
    """Layer, RMS, group or instance normalization: (x - mean) / sqrt(variance + epsilon) * gain + offset.

    The input is read as (items, positions, channels). A group is some neighbouring channels of one item,
    at all its positions.
    """

    gains: np.ndarray  # one for each channel, like the offsets
    offsets: np.ndarray
    positions: int = 1
    groups: int = 1
    is_centred: bool = True  # if not, the mean counts as zero
    epsilon: float = 0
    rounded_variance: RoundedVariance | None = None  # takes epsilon's place

    @property
    def item_size(self) -> int:
        return self.positions * len(self.gains)

    @property
    def group_size(self) -> int:
        return self.item_size // self.groups

    def reach(self, index: int) -> Reach | None:
        return None if self.output.size // self.output.rows % self.item_size else Reach()

    def taps(self, axis: int) -> list[Taps | None] | None:
        shape = self.output.shape
        return (
            None if math.prod(shape[axis + 1 :]) % self.item_size else Taps.one_each(self.input, axis, shape)
        )

    @cached_property
    def factors(self) -> np.ndarray:
        """A rounded variance's factors, for codes. One that divides by zero is cut to where all saturate."""
        assert self.rounded_variance
        most = 256 * self.output.scale / (np.abs(self.gains).max() or 1)
        return np.nan_to_num(self.rounded_variance.factors * self.input.scale).clip(-most, most)

    @cached_property
    def largest_score(self) -> float:
        """A bound on (x - mean) / sqrt(variance)."""
        if not self.rounded_variance:
            return math.sqrt(self.group_size)
        step, zero_point = (
            self.rounded_variance.quantization.scale,
            self.rounded_variance.quantization.zero_point,
        )
        variances = np.append(np.arange(-127.5, 127) - zero_point, np.inf).clip(0) * step
        deviations = np.minimum(np.sqrt(self.group_size * variances) / self.input.scale, 255)
        return max(float((np.abs(self.factors) * deviations.clip(1)).max()), 1)

    @property
    def largest_steps(self) -> float:
        """A bound on an output before it saturates."""
        return (
            float((self.largest_score * np.abs(self.gains) + np.abs(self.offsets)).max()) / self.output.scale
        )

    @rule
    def sums_fit(self) -> str | None:
        """There are at most 65,536 positions and as many channels, and 2^20 values in a group."""
        fits = max(self.positions, len(self.gains)) <= 2**16 and self.group_size <= 2**20
        return None if fits else f"{self.positions} positions and {len(self.gains)} channels"

    @rule
    def epsilon_is_in_range(self) -> str | None:
        """Epsilon is from 0 to 2^20 times the square of the input's scale."""
        return f"{self.epsilon:g}" if self.epsilon < 0 else beyond(self.epsilon / self.input.scale**2, 20)

    @rule
    def gains_are_in_range(self) -> str | None:
        """No input could give more than 2^18 steps of the output."""
        return beyond(self.largest_steps, 18) or beyond(self.largest_score, 18)
