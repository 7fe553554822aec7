"""Finds Helium's finish of one multiply, which leaves each output with a few bits of fraction.

The narrowing that follows shifts and clamps the low half of each lane, and ignores the rest. So a nudge may
be huge, and a line's height need only be right modulo 2^16 of the product.
"""

from dataclasses import dataclass, field, fields

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.lines import is_line, multiples_near, steps
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import INT32_MAX, Requantization

_HALF = 1 << 15 + 31  # of the heights that a halfword can tell apart
_USUAL_BITS, _MOST_BITS = 3, 8  # of fraction; layers with the same number can share a routine
_SLOPES = sorted(range(-7, 9), key=lambda change: abs(change - 0.4))  # beside the one that is rounded down


@dataclass(frozen=True, eq=False)
class LinePlan(Requantization):
    """The low half of `(sum + nudge) * slope >> 31`, less its `fraction_bits` and rounded, is the output."""

    fraction_bits: int = field(kw_only=True)
    nudges: np.ndarray = field(kw_only=True)
    slopes: np.ndarray = field(kw_only=True)


def on_line(plan: Requantization) -> Requantization:
    """The same plan with a line, if every channel has one."""
    if not is_line(plan):
        return plan
    most = min(16 - (2 * plan.largest_unclamped).bit_length(), _MOST_BITS, int(plan.right.min()))
    for bits in sorted({min(_USUAL_BITS, most), most}):
        if bits >= 0 and (found := _search(plan, bits)):
            same = {each.name: getattr(plan, each.name) for each in fields(Requantization)}
            return LinePlan(**same, fraction_bits=bits, nudges=found[0], slopes=found[1])
    return plan


def _search(plan: Requantization, bits: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Each channel's nudge and slope."""
    codes, sums = steps(plan)
    levels = (codes << bits) - (1 << bits >> 1) << 31
    least, greatest = plan.least, plan.greatest
    if plan.is_uniform:  # one slope for all can stay in a register
        least, greatest = (np.full_like(least, bound) for bound in (least.min(), greatest.max()))
    nudges, slopes = np.zeros_like(least), np.zeros_like(least)
    for change in _SLOPES:
        left = np.flatnonzero(slopes == 0)
        slope = np.clip((plan.multipliers >> plan.right - bits)[left] + change, 1, INT32_MAX)
        lowest, highest = _heights(levels, sums[:, left], least[left], greatest[left], slope)
        reach = np.maximum(highest - lowest, 0) // 2
        nudges[left] = nudge = multiples_near(slope, lowest + reach, reach, 2 * _HALF)
        is_on_line = (nudge * slope - lowest) % (2 * _HALF) <= highest - lowest
        fits = np.abs(nudge) <= INT32_MAX - np.maximum(-least, greatest)[left]
        slopes[left] = slope * (is_on_line & fits)
        if slopes.all():
            return nudges, slopes
    return None


def _heights(
    levels: np.ndarray, sums: np.ndarray, least: np.ndarray, greatest: np.ndarray, slope: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest line that passes each level at its sum, and stays within a halfword.

    Only sums from `least` to `greatest` occur.
    """
    touching = levels - np.clip(sums, least, greatest + 1) * slope
    lowest = np.where(sums <= greatest, touching, -_HALF - least * slope).max(axis=0)
    highest = np.where(sums > least, touching + slope, _HALF - greatest * slope).min(axis=0)
    return np.maximum(lowest, -_HALF - least * slope), np.minimum(highest, _HALF - greatest * slope) - 1
