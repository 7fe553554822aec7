"""The one account of how a sum becomes an output, and of which shortcuts a layer's constants allow.

With `y = (sum << left) * multiplier / 2^31`, the output is `clamp(y / 2^right + zero_point)`.
TFLM's 32-bit rule rounds `y` half up, then the quotient half away from zero. Its 64-bit rule, like
ONNX and NNEF, rounds once, which is the same as flooring `y` and rounding the quotient half up.
docs/kernels.md derives each shortcut.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, INT32, Format
from tvm_cmsis_ext.layers import BatchMatMul, Interval, WeightedLayer

INT32_MAX = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Requantization:
    """Arrays have one entry for each output channel."""

    filters: np.ndarray
    bias: np.ndarray  # with the input's zero point folded in
    left: np.ndarray
    multipliers: np.ndarray  # from 2^30 to 2^31 - 1
    right: np.ndarray
    least: np.ndarray  # the extremes of the sum, bias included, over every possible input
    greatest: np.ndarray
    rounds_twice: bool
    zero_point: int
    activation: Interval
    output: Format
    encoding: Format = INT8  # of the weights

    @classmethod
    def of(cls, layer: WeightedLayer) -> "Requantization | None":
        """A layer's plan; None if 8-bit weights and a 32-bit sum, perhaps saturated, cannot compute it."""
        rescale, wide = layer.rescale.broadcast(layer.output.channels), layer.has_wide_sums
        filters, bias, (least, greatest) = layer.filters, layer.folded_bias, layer.sum_bounds()
        multipliers = rescale.short_multipliers << rescale.dropped_bits if wide else rescale.multipliers
        shifts = rescale.shifts

        # A channel that no input can change often has wild constants: give it tame ones.
        codes, highest_codes = layer.output_bounds(least, greatest)
        constant = (codes == highest_codes) & (np.abs(codes) < 2**22)
        if not (rescale.is_uniform and multipliers[0]):
            tame_sums = (codes - layer.output.zero_point) << 8
            filters = np.where(constant[:, None], 0, filters)
            bias, least, greatest = (np.where(constant, tame_sums, sums) for sums in (bias, least, greatest))
            multipliers, shifts = np.where(constant, 2**30, multipliers), np.where(constant, -7, shifts)

        rounds_twice = not (wide or rescale.rounds_once)
        right = np.maximum(-shifts, int(not rounds_twice))
        found = cls(
            filters, bias, shifts + right, multipliers, right, least, greatest, rounds_twice,
            layer.output.zero_point, layer.activation, Format.of(layer.output.dtype),
        )  # fmt: skip
        lowest, highest = Interval.of_type(found.encoding.dtype)
        fits_weights = filters.min() >= lowest and filters.max() <= highest
        fits_sums = not found.needs_saturation or (wide and found._may_saturate())
        return found if fits_weights and fits_sums else None

    @classmethod
    def of_raw_sums(cls, filters: np.ndarray, codes: Interval) -> "Requantization":
        """For a caller that finishes the sums itself: they are stored as they are, in 32 bits."""
        zeros, bound = np.zeros(len(filters), np.int64), -codes.low * np.abs(filters).sum(axis=1)
        int32 = Interval.of_type("int32")
        return cls(filters, zeros, zeros, zeros, zeros, -bound, bound, True, 0, int32, INT32)

    @classmethod
    def of_products(cls, layer: BatchMatMul) -> "Requantization | None":
        """The plan of an int8 matmul, as one channel with no bias; None if a sum could overflow."""
        rescale, bound = layer.rescale, np.array([255 * 255 * layer.depth])
        right = np.maximum(-rescale.shifts, int(rescale.rounds_once))
        found = cls(
            np.zeros((1, 0)), 0 * bound, rescale.shifts + right, rescale.multipliers, right, -bound, bound,
            not rescale.rounds_once, layer.output.zero_point, layer.output.limits, INT8,
        )  # fmt: skip
        return None if layer.input.dtype != "int8" or found.is_raw or found.needs_saturation else found

    @cached_property
    def limits(self) -> Interval:
        return Interval.of_type(self.output.dtype)

    @property
    def is_raw(self) -> bool:
        return not self.multipliers.any()

    @cached_property
    def magnitudes(self) -> np.ndarray:
        return np.maximum(-self.least, self.greatest)

    @cached_property
    def avoids_lowest_weight(self) -> np.ndarray:
        """For each channel: are its weights symmetric about 0, as TFLite's specification has them?"""
        return self.filters.min(axis=1) > Interval.of_type(self.encoding.dtype).low

    @cached_property
    def fits_nibbles(self) -> bool:
        return bool(self.filters.min() >= -8 and self.filters.max() <= 7)

    def fits(self, shift: int | np.ndarray) -> np.ndarray:
        """For each channel: does every sum, shifted left, fit 32 bits?"""
        return self.magnitudes <= INT32_MAX >> shift

    @cached_property
    def needs_saturation(self) -> bool:
        """The rule keeps 64 bits, and 32 could overflow."""
        return not self.rounds_twice and not self.fits(self.left).all()

    def _may_saturate(self) -> bool:
        """A sum cut off at 32 bits, before or after its bias is added, still clamps the output."""
        smallest_cut = (INT32_MAX - np.abs(self.bias)) >> (self.right + 1)
        clamps = smallest_cut > self.limits.high + 1 + abs(self.zero_point)
        return not self.left.any() and bool((self.fits(0) | clamps).all())

    @cached_property
    def has_negative_ties(self) -> np.ndarray:
        """For each channel: could rounding the quotient half up, not away from zero, change an output?"""
        shows_negatives = self.rounds_twice and self.activation.low < self.zero_point
        return shows_negatives & (self.right > 0) & ((self.least < 0) | ~self.fits(self.left))

    @cached_property
    def largest_unclamped(self) -> int:
        """A bound on the size of an output before it is clamped. Each rounding adds at most a half."""
        scales = self.multipliers * 2.0 ** (self.left - self.right - 31)
        return int((self.magnitudes * scales).max()) + abs(self.zero_point) + 1

    @property
    def unclamped_fits_16_bits(self) -> bool:
        return self.largest_unclamped < 2**15 and bool(self.fits(self.left).all())

    @cached_property
    def is_uniform(self) -> bool:
        return not (np.ptp(self.multipliers) or np.ptp(self.left) or np.ptp(self.right))

    def fractions(self) -> tuple[int, np.ndarray] | None:
        """One left shift for all sums, and multipliers whose rounding high product then is the whole rule.

        There are such if the rule rounds once and adds no zero point, and no multiplier loses a bit.
        """
        shift = max(int((self.left - self.right).max()), 0)
        fractions, lost = np.divmod(self.multipliers, 1 << (shift + self.right - self.left))
        is_exact = not (self.rounds_twice or self.zero_point or lost.any()) and self.fits(shift).all()
        return (shift, fractions) if is_exact else None

    def divisors(self) -> np.ndarray | None:
        """Multipliers whose rounding high product divides `y` by 2^right as the rule does, if any do.

        2^(31 - right) rounds half up. One more tips ties away from zero, and moves nothing else while
        |y| stays below 2^(31 - right), as it must until the output clamps.
        """
        if self.left.any():
            return None
        exact, tipped = 2**31 >> self.right, self.has_negative_ties
        span = max(self.zero_point - self.activation.low, self.activation.high - self.zero_point)
        largest = np.minimum(self.magnitudes, (span + 1) << self.right)
        return None if (tipped & (largest >= exact)).any() else np.minimum(exact + tipped, INT32_MAX)

    def offsets(self, scale: int | np.ndarray) -> np.ndarray | None:
        """For sums that arrive shifted left by `scale`: one addend for both roundings and the
        zero point. The output is then `((sum * multiplier >> 32) + addend) >> (right + scale - 1)`.
        """
        shift = self.right + scale - 1
        most = 30 - max(abs(self.zero_point), 128).bit_length()
        if self.is_raw or self.left.any() or self.has_negative_ties.any() or (shift > most).any():
            return None
        if np.any(scale + self.right * (not self.rounds_twice) < 2):  # a half would be lost
            return None
        first_half = int(self.rounds_twice) << scale >> 2
        second_half = (1 << self.right >> 1) << scale >> 1
        return first_half + second_half + (self.zero_point << shift)
