"""Two channels' weights in one halfword, which saves one unpacking in two.

halfword = 256 * upper + lower        smlad on its sxtb16  ->  sum of the lower channel
                                      smlad on the word    ->  256 * upper sum + lower sum
"""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Register


def may_share_halfwords(plan: Requantization, uppers: list[int] | slice) -> bool:
    """No halfword and no sum of the upper channels can overflow, whatever the input."""
    return bool((plan.fits(8) & plan.avoids_lowest_weight)[uppers].all()) and not plan.needs_saturation


def with_shared_halfwords(bias: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The biases that the sums start from, and the bytes to store. Both come by pair, then lower or upper."""
    bias, weights = bias.copy(), weights.copy()
    bias[..., 1] = 256 * bias[..., 1] + bias[..., 0]
    weights[..., 1, :] -= weights[..., 0, :] < 0  # the lower byte borrows
    return bias, weights


def shared_finishes(plan: Requantization) -> tuple[ScalarFinish, ScalarFinish]:
    """The finishes of the lower channel and of the upper one, whose sum arrives shifted."""
    return ScalarFinish(plan), ScaledFinish.of(plan, 8) or ScalarFinish(plan)


def part_shared_sums(code: Routine, sums: Sequence[Register], upper_finish: ScalarFinish) -> None:
    """Leaves each channel's own sum, scaled as its finish expects."""
    for lower, upper in zip(sums[::2], sums[1::2], strict=False):
        code.sub(upper, upper, lower)
        if not isinstance(upper_finish, ScaledFinish):
            code.asr(upper, upper, 8)
