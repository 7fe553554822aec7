"""A normalization in integers, so that every core gives the same codes.

A group of n codes has the *spread* n^2 * variance, a whole number. That gives a *factor*, which makes a code
less the mean into its *score*. Score times gain, plus offset, is the output with some fraction bits.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Interval, Normalize
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.rescale import quantize_multiplier, wrap32

_MEAN_BITS, _FINE_BITS = 23, 30
_SHIFTS = Interval(0, 31)
# 2^15 / sqrt(x), in the middle of each 64th of x from 1/4 to 1.
_ROOT_GUESSES = np.rint(2**15 / np.sqrt(np.arange(16.5, 64) / 64)).astype(np.uint16)


class _Spread(NamedTuple):
    """A whole number of up to 61 bits. One that cannot reach 2^31 is all in its fine part."""

    word: Formula  # its lowest 32 bits
    coarse: Formula | None = None  # all but its lowest 30

    @property
    def fine(self) -> Formula:
        return self.word & 2**_FINE_BITS - 1 if self.coarse else self.word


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
        largest = np.abs(self.layer.gains).max() / self.layer.output.scale
        gain_room = self.score_bits - 2 - math.ceil(math.log2(max(largest, 2**-20)))
        return min(30 - math.ceil(math.log2(self.layer.largest_steps + 256)), gain_room)

    @property
    def parameters(self) -> np.ndarray:
        """A row of gains, for the high word of a product, and a row of offsets that round too."""
        layer = self.layer
        gains = layer.gains / layer.output.scale * 2.0 ** (32 + self.output_bits - self.score_bits)
        offsets = (layer.offsets / layer.output.scale + layer.output.zero_point + 0.5) * 2**self.output_bits
        return np.rint([gains, offsets]).astype(np.int32)

    def mean_times(self, total: Formula, slope: Formula) -> Formula:
        """A group's mean times `slope`, rounded down. `total` is the sum of its codes."""
        if not self.layer.is_centred:
            return slope * self._zero_point
        fraction, exponent = _split(2**_MEAN_BITS / self.layer.group_size)
        mean = _times_fraction(total << exponent, fraction).known_within(Interval(-(2**30) - 1, 2**30))
        return slope * mean.rounding_shift(_MEAN_BITS) + slope.high_word(mean << 32 - _MEAN_BITS)

    def factor(self, total: Formula, squares: Formula, sixteenths: Formula | None = None) -> Formula:
        """A group's factor, from its sums of codes and of squares. It is 0 if all the codes are equal.

        Where the sum of squares wraps, `sixteenths` must estimate a sixteenth of it.
        """
        count, is_centred = self.layer.group_size, self.layer.is_centred
        centres = total if is_centred else self._zero_point * count
        weight = total if is_centred else total * 2 - centres
        word = squares * count - centres * weight
        if self._largest_spread + self._epsilon[0] < INT32.high:
            spread = _Spread(word.known_within(Interval(0, self._largest_spread)))
        else:
            sixteenths = _corrected(sixteenths, squares, 4) if sixteenths and squares.wraps else squares >> 4
            estimate = sixteenths.high_word(count << 6) - (centres << 2).high_word(weight)
            spread = _Spread(word, _corrected(estimate, word, _FINE_BITS))
        mask = -(spread.fine + (spread.coarse or 0)) >> 31  # 0 for a spread of 0, and otherwise all ones
        return self._looked_up(spread) & mask if self.layer.rounded_variance else self._by_root(spread, mask)

    @cached_property
    def _zero_point(self) -> Formula:
        return _from_table(self.layer.input.zero_point)[0]

    @property
    def _spread_unit(self) -> float:
        """The variance, in real numbers, at a spread of 1."""
        return (self.layer.input.scale / self.layer.group_size) ** 2

    @property
    def _largest_spread(self) -> int:
        distance = 128 if self.layer.is_centred else 128 + abs(self.layer.input.zero_point)
        return (distance * self.layer.group_size) ** 2

    @property
    def _epsilon(self) -> tuple[int, int]:
        """What epsilon adds to a spread: a whole number, and 30 bits of a fraction. Their sum has 63 bits."""
        epsilon = self.layer.epsilon / self._spread_unit
        bits = (63 - math.ceil(math.log2((255 * self.layer.group_size) ** 2 + epsilon))) & ~1
        return divmod(round(epsilon * 2**bits) << _FINE_BITS >> bits, 2**_FINE_BITS)

    def _by_root(self, spread: _Spread, mask: Formula) -> Formula:
        """Shifts the spread with its epsilon by an even number of bits, until it fills a word."""
        (whole, fraction), count, dropped = self._epsilon, self.layer.group_size, Formula.of(0)
        # 0 has no root, so a spread that could occur stands in for it.
        raised, fine_epsilon = _from_table(whole + 2 ** count.bit_length(), fraction)
        word = spread.word + (mask << count.bit_length()) + raised
        if spread.coarse:
            coarse = _corrected(spread.coarse + (whole >> _FINE_BITS), word, _FINE_BITS)
            room = (coarse - (coarse - 1 >> 31)).leading_zeros() & 30  # counts 0 as 1
            dropped = _FINE_BITS - room
            word = (coarse << room) + (_Spread(word, coarse).fine >> dropped)
        room = word.leading_zeros() & 30
        unused = _FINE_BITS - room
        root = _inverse_root((word << room) + (fine_epsilon >> unused), mask)
        scale, exponent = _split(count * 2.0 ** (self.score_bits - 46 + _FINE_BITS // 2))
        return _times_fraction(root, scale) >> ((unused + dropped >> 1) - exponent).known_within(_SHIFTS)

    def _looked_up(self, spread: _Spread) -> Formula:
        """Estimates the code of a rounded variance. The least spread that has the next code decides."""
        assert self.layer.rounded_variance
        quantization = self.layer.rounded_variance.quantization
        step, zero_point = quantization.scale, quantization.zero_point
        variances = (np.arange(-127.5, 127) - zero_point) * step
        thresholds = np.ceil(variances / self._spread_unit).clip(0, self._largest_spread + 1)
        parts = np.divmod(thresholds.astype(np.int64), 2**_FINE_BITS if spread.coarse else 2**31)
        coarse, fine = np.array(parts, np.int32)
        per_spread = 4 * self._spread_unit / step
        quarters = _scaled(spread.fine, per_spread, zero_point + 128 << 2)
        quarters += _scaled(spread.coarse, per_spread * 2**_FINE_BITS) if spread.coarse else 0
        lower = (quarters >> 2).clamp(Interval(0, 254))
        borrow = spread.fine - lower.look_up(fine) >> 31
        borrow = spread.coarse - lower.look_up(coarse) + borrow >> 31 if spread.coarse else borrow
        factors = np.rint(self.layer.factors * 2**self.score_bits).astype(np.int32)
        return (lower + borrow + 1).known_within(Interval(0, 255)).look_up(factors)


def _from_table(*numbers: int) -> list[Formula]:
    """Constants that stay out of the code, so that layers of one shape share a routine."""
    table = wrap32(numbers).astype(np.int32)
    return [Formula.of(index).look_up(table).known_within(INT32) for index in range(len(table))]


def _corrected(estimate: Formula, word: Formula, bits: int) -> Formula:
    """A number >> `bits`, from its lowest word and an estimate that is off by less than 2^(31 - `bits`)."""
    return estimate + (word - (estimate << bits) >> bits)


def _scaled(x: Formula, real: float, offset: int = 0) -> Formula:
    """About x * `real` + `offset`, for a positive x. A product of over 2^11 may be cut to that."""
    most = min(math.ceil(2**11 / real), INT32.high)
    room = 31 - most.bit_length()
    cap, shift, multiplier, addend = _from_table(
        most, room, round(min(real, 2**11) * 2 ** (32 - room)), offset
    )
    return (x.minimum(cap) << shift.known_within(_SHIFTS)).high_word(multiplier) + addend


def _inverse_root(x: Formula, mask: Formula) -> Formula:
    """2^46 / sqrt(x), for an unsigned x of at least 2^30: a guess and two Newton steps. 0 if `mask` is."""
    root = mask & ((x >> 26 & 63) - 16).known_within(Interval(0, 47)).look_up(_ROOT_GUESSES) << 15
    for _ in range(2):
        square = root.high_word(root)
        root = root.high_word((3 << 28) - (square.high_word(x) + (square & x >> 31))) << 3
    return root


def _split(real: float) -> tuple[int, int]:
    """A fraction above 1/2 and up to 1, in 31 bits, and the power of two that makes it `real`."""
    fraction, exponent = quantize_multiplier(real)
    return (2**31, exponent - 1) if fraction == 2**30 else (fraction, exponent)


def _times_fraction(x: Formula, fraction: int) -> Formula:
    """x * fraction / 2^31, rounded down. Read as signed, twice the fraction falls short by 2^32."""
    return x + x.high_word(2 * fraction)
