"""What the finishes of one multiply share.

Without negative ties, an int8 output is the floor of a line in the sum, and any line that steps at the same
sums will do. Such a line's height needs a fraction, which a *nudge* supplies: a number that is added to the
sum, and whose product with the slope is that height plus something that the finish drops.
"""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization

_LONGEST_SHIFT = 22  # a code, shifted by this and 31 more, fits 64 bits


def is_line(plan: Requantization) -> bool:
    is_plain = plan.output is INT8 and not (plan.left.any() or plan.has_negative_ties.any())
    shifts = plan.right.min() > 0 and plan.right.max() <= _LONGEST_SHIFT
    return bool(is_plain and shifts) and plan.activation.low < plan.activation.high


def steps(plan: Requantization) -> tuple[np.ndarray, np.ndarray]:
    """A row for each code but the lowest: the code, and each channel's least sum that reaches it."""
    codes = np.arange(plan.activation.low + 1, plan.activation.high + 1)[:, None]
    rounding = (int(plan.rounds_twice) << 30) + (1 << plan.right + 30)
    return codes, -((rounding - (codes - plan.zero_point << plan.right + 31)) // plan.multipliers)


def multiples_near(factors: np.ndarray, targets: np.ndarray, reach: np.ndarray, modulus: int) -> np.ndarray:
    """Small numbers whose products with `factors` come within `reach` of `targets`, but for the `modulus`.

    Euclid's algorithm gives ever finer steps that a product can take, and each corrects what is left.
    Where it runs out of steps, the number is wrong.
    """
    found, miss = np.zeros_like(factors), (targets + modulus // 2) % modulus - modulus // 2
    coarse, fine = np.stack([found + modulus, found]), np.stack([factors, found + 1])  # a step, its number
    while (is_open := (np.abs(miss) > reach) & (fine[0] != 0)).any():
        quotients = np.stack([miss, coarse[0]]) / np.where(is_open, fine[0], np.inf)
        times, turns = np.rint(quotients).astype(np.int64)
        found, miss = found + times * fine[1], miss - times * fine[0]
        coarse, fine = fine, (coarse - turns * fine) * is_open
    return found
