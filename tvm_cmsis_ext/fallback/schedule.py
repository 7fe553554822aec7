"""Arranges a fused operator's loops so that it needs few temporary tensors, and sums in a register."""

import math
from collections.abc import Callable
from typing import Any

_REDUCTION = 2  # the kind of an iteration variable


def schedule_for_small_memory(schedule: Any, root: Any) -> None:
    """Transforms a TIR `Schedule`, given its function's root block. Sums keep their order."""
    blocks = list(schedule.get_child_blocks(root))
    kept = [block for block in blocks[:-1] if not _attempt(schedule.compute_inline, block)] + blocks[-1:]
    sums = [block for block in kept if _REDUCTION in _kinds(schedule, block)]
    if sums and sums[-1] is kept[-1]:
        kept.append(schedule.cache_write(kept[-1], 0, "global"))
    feeds_output = sums and sums[-1] is kept[-2] and _size(schedule, sums[-1]) == _size(schedule, kept[-1])
    if feeds_output and (loops := schedule.get_loops(kept[-1])):
        _attempt(schedule.compute_at, sums[-1], loops[-1], True)
    for block in sums:
        if _REDUCTION in (kinds := _kinds(schedule, block)) and (loops := schedule.get_loops(block)):
            _attempt(schedule.decompose_reduction, block, loops[max(-kinds.count(_REDUCTION), -len(loops))])


def count_products(schedule: Any, root: Any) -> int:
    """The multiply-accumulates of a function that is not yet scheduled: sums that read two tensors."""
    sums = [block for block in schedule.get_child_blocks(root) if _REDUCTION in _kinds(schedule, block)]
    return sum(
        math.prod(int(variable.dom.extent) for variable in block.iter_vars)
        for block in map(schedule.get, sums)
        if len(block.reads) == 2
    )


def _kinds(schedule: Any, block: Any) -> list[int]:
    return [int(variable.iter_type) for variable in schedule.get(block).iter_vars]


def _size(schedule: Any, block: Any) -> int:
    """The number of values that a block computes."""
    variables = schedule.get(block).iter_vars
    return math.prod(int(variable.dom.extent) for variable in variables if variable.iter_type != _REDUCTION)


def _attempt(primitive: Callable[..., Any], *arguments: Any) -> bool:
    """Applies a schedule primitive, unless TVM finds that it would change the result."""
    try:
        primitive(*arguments)
    except RuntimeError:
        return False
    return True
