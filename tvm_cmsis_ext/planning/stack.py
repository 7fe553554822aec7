"""An upper bound for the stack that a run uses, at any optimisation level of gcc and clang.

The C frames are the compiler's to choose, so these are the largest that were measured, with a margin.
"""

from collections.abc import Iterable

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.planning.stage import Stage

RUN_FRAME = 48
STAGE_FRAME = 80
STAGE_FRAME_PER_LAYER = 12  # for addresses that the compiler computes ahead of the step loop
KERNEL_FRAME = 256  # with the leaf functions of the C library that it may call
HELPER_FRAME = 96
ARGUMENT = 8  # passed on the stack, and copied by unoptimised code


def kernel_stack(kernel: Kernel) -> int:
    frames = KERNEL_FRAME + (kernel.call_depth - 1) * HELPER_FRAME
    return frames + ARGUMENT * len(kernel.layer.inputs) + kernel.stack_bytes


def stack_bound(stages: Iterable[Stage]) -> int:
    return RUN_FRAME + -(-max(map(_stage_stack, stages), default=0) // 8) * 8


def _stage_stack(stage: Stage) -> int:
    frame = STAGE_FRAME + STAGE_FRAME_PER_LAYER * len(stage.kernels) if stage.steps > 1 else 0
    return frame + max(map(kernel_stack, stage.kernels))
