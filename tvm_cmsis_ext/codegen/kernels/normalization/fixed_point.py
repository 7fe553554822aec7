"""A normalization in integers, so that every core gives the same codes.

A group of n codes has the *spread* n^2 * variance, a whole number. That gives a *factor*, which makes a code
less the mean into its *score*. Score times gain, plus offset, is the output with some fraction bits.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.layers import Normalize
from tvm_cmsis_ext.layers.rescale import quantize_multiplier

MEAN_BITS = 23
# 2^15 / sqrt(x), in the middle of each 64th of x from 1/4 to 1.
ROOT_GUESSES = np.rint(2**15 / np.sqrt(np.arange(16.5, 64) / 64)).astype(np.uint16)


@dataclass(frozen=True, eq=False)
class FixedPoint:
    """What ends in `_bits` counts fraction bits."""

    layer: Normalize

    @cached_property
    def score_bits(self) -> int:
        return 30 - math.ceil(math.log2(self.layer.largest_score))

    @cached_property
    def output_bits(self) -> int:
        """Few enough that a gain, too, fits 32 bits."""
        return min(30 - math.ceil(math.log2(self.layer.largest_steps + 256)), self._gain_room)

    @property
    def _gain_room(self) -> int:
        largest = np.abs(self.layer.gains).max() / self.layer.output.scale
        return self.score_bits - 2 - math.ceil(math.log2(max(largest, 2**-20)))

    @property
    def parameters(self) -> np.ndarray:
        """A row of gains, for the high word of a product, and a row of offsets that round too."""
        layer = self.layer
        gains = layer.gains / layer.output.scale * 2.0 ** (32 + self.output_bits - self.score_bits)
        offsets = (layer.offsets / layer.output.scale + layer.output.zero_point + 0.5) * 2**self.output_bits
        return np.rint([gains, offsets]).astype(np.int32)

    @property
    def mean_rescale(self) -> tuple[int, int]:
        """A multiplier and a right shift, from the sum to the mean."""
        return _rescale(2**MEAN_BITS / self.layer.group_size)

    @property
    def _spread_unit(self) -> float:
        """The variance, in real numbers, at a spread of 1."""
        return (self.layer.input.scale / self.layer.group_size) ** 2

    @property
    def spread_bits(self) -> int:
        """An even number, for the square root."""
        largest = (255 * self.layer.group_size) ** 2 + self.layer.epsilon / self._spread_unit
        return (63 - math.ceil(math.log2(largest))) & ~1

    @property
    def epsilon(self) -> int:
        return round(self.layer.epsilon / self._spread_unit * 2**self.spread_bits)

    @property
    def factor_rescale(self) -> tuple[int, int]:
        """The rescale of `inverse_root`, which is 2^62 / sqrt(spread) for a spread that fills 64 bits."""
        return _rescale(self.layer.group_size * 2.0 ** (self.score_bits + self.spread_bits // 2 - 62))

    @property
    def factors(self) -> np.ndarray:
        return np.rint(self.layer.factors * 2**self.score_bits).astype(np.int32)

    @property
    def thresholds(self) -> np.ndarray:
        """For a rounded variance: the least spread that has each code."""
        assert self.layer.rounded_variance
        quantization = self.layer.rounded_variance.quantization
        variances = (np.arange(-128.5, 127) - quantization.zero_point) * quantization.scale
        largest = (255 * self.layer.group_size) ** 2
        spreads = np.ceil(variances / self._spread_unit).clip(0, 2 * largest)
        return spreads.astype(np.uint32 if largest < 2**31 else np.uint64)


def _rescale(real: float) -> tuple[int, int]:
    fraction, exponent = math.frexp(real)
    multiplier, carry = quantize_multiplier(fraction)
    return multiplier, 31 - exponent - carry
