"""Finds a finish of one multiply and one shift for a whole layer.

Without negative ties, an int8 output is the floor of a line in the sum, and any line that steps at the same
sums will do. `smmla` makes the one whose slope is a multiplier shortened to suit the layer's least shift, and
whose height is an addend in whole units of 2^32 plus the multiplier times a *nudge*, which is added to the
sum.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import INT32_MAX, Requantization

_LONGEST_SHIFT = 14  # with 8 more for a scaled sum, the heights still fit 64 bits
_WIDEST_SPREAD = 8  # of the shifts: past it a line is hardly ever found


class _Lines(NamedTuple):
    """`sum * multiplier + height >> 31 + least shift` is the output, for any height in these bounds."""

    multipliers: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def line_finish(plan: Requantization, scale: int = 0, around: np.ndarray | int = 0) -> ScaledFinish | None:
    """For sums that arrive shifted left by `scale`, and then nudged by about `around`."""
    if not (lines := _lines(plan)) or not plan.fits(scale).all() or np.abs(around).max() > 2**28:
        return None
    multipliers, lowest, highest = lines.multipliers, lines.lowest << scale, (lines.highest + 1 << scale) - 1
    reach = (highest - lowest) // 2
    nudges = around + _multiples_near(multipliers, lowest + reach - around * multipliers, reach)
    offsets = (highest - nudges * multipliers) >> 32
    is_on_line = nudges * multipliers + (offsets << 32) >= lowest
    if not (is_on_line & ((plan.magnitudes << scale) + np.abs(nudges) <= INT32_MAX)).all():
        return None
    shifts = np.full_like(offsets, plan.right.min() + scale - 1)
    return ScaledFinish(plan, np.full_like(offsets, scale), multipliers, offsets, shifts, nudges)


@lru_cache(maxsize=8)
def _lines(plan: Requantization) -> _Lines | None:
    least, (low, high) = int(plan.right.min()), plan.activation
    is_line = plan.output is INT8 and not (plan.is_raw or plan.left.any() or plan.has_negative_ties.any())
    if not (
        is_line
        and low < high
        and least > 0
        and plan.right.max() <= min(least + _WIDEST_SPREAD, _LONGEST_SHIFT)
    ):
        return None
    codes, right = np.arange(low + 1, high + 1)[:, None], plan.right
    rounding = (int(plan.rounds_twice) << 30) + (1 << right + 30)
    steps = -(
        (rounding - (codes - plan.zero_point << right + 31)) // plan.multipliers
    )  # the least sum of each

    def with_slope(multipliers: np.ndarray) -> _Lines:
        heights = (codes << least + 31) - steps * multipliers
        return _Lines(multipliers, heights.max(axis=0), heights.min(axis=0) + multipliers - 1)

    below = with_slope(plan.multipliers >> right - least)
    above = with_slope(below.multipliers + (right > least))
    best = _Lines(*np.where(above.highest - above.lowest > below.highest - below.lowest, above, below))
    return best if (best.lowest <= best.highest).all() else None


def _multiples_near(factors: np.ndarray, targets: np.ndarray, reach: np.ndarray) -> np.ndarray:
    """Small numbers whose products with `factors` come within `reach` of `targets`, modulo 2^32, if any do.

    Euclid's algorithm gives ever finer steps that a product can take, and each corrects what is left.
    """
    found, miss = np.zeros_like(factors), (targets + 2**31) % 2**32 - 2**31
    coarse, fine = np.stack([found + 2**32, found]), np.stack([factors, found + 1])  # a step, and its number
    while (is_open := (np.abs(miss) > reach) & (fine[0] != 0)).any():
        times, turns = np.rint(np.stack([miss, coarse[0]]) / np.where(is_open, fine[0], np.inf)).astype(
            np.int64
        )
        found, miss = found + times * fine[1], miss - times * fine[0]
        coarse, fine = fine, (coarse - turns * fine) * is_open
    return found
