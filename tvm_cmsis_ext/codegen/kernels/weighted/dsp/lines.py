"""Finds a finish of one multiply and one shift for a whole layer.

`smmla` makes the line whose slope is a multiplier shortened to suit the layer's least shift, and whose height
is an addend in whole units of 2^32 plus the multiplier times a nudge.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.lines import is_line, multiples_near, steps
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
    if not (lines := _lines(plan)) or np.abs(around).max() > 2**28:
        return None
    multipliers, lowest, highest = lines.multipliers, lines.lowest << scale, (lines.highest + 1 << scale) - 1
    reach = (highest - lowest) // 2
    nudges = around + multiples_near(multipliers, lowest + reach - around * multipliers, reach, 2**32)
    offsets = (highest - nudges * multipliers) >> 32
    is_on_line = nudges * multipliers + (offsets << 32) >= lowest
    if not (is_on_line & ((plan.magnitudes << scale) + np.abs(nudges) <= INT32_MAX)).all():
        return None
    shifts = np.full_like(offsets, plan.right.min() + scale - 1)
    return ScaledFinish(plan, np.full_like(offsets, scale), multipliers, offsets, shifts, nudges)


@lru_cache(maxsize=8)
def _lines(plan: Requantization) -> _Lines | None:
    least, right = int(plan.right.min()), plan.right
    if not is_line(plan) or right.max() > min(least + _WIDEST_SPREAD, _LONGEST_SHIFT):
        return None
    codes, sums = steps(plan)

    def with_slope(multipliers: np.ndarray) -> _Lines:
        heights = (codes << least + 31) - sums * multipliers
        return _Lines(multipliers, heights.max(axis=0), heights.min(axis=0) + multipliers - 1)

    below = with_slope(plan.multipliers >> right - least)
    above = with_slope(below.multipliers + (right > least))
    best = _Lines(*np.where(above.highest - above.lowest > below.highest - below.lowest, above, below))
    return best if (best.lowest <= best.highest).all() else None
