"""Arranges a fused operator's loops so that it needs few temporary tensors, and sums in a register."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any

import tvm

from tvm_cmsis_ext.fallback.source import FUNCTION

_REDUCTION = 2  # the kind of an iteration variable


def lowered(
    schedule: Any, root: Any, blocks: ModuleType, loops: ModuleType, simplify: Any
) -> tuple[Any, int]:
    """A TIR `Schedule`'s function as plain loops for the C back end, and its multiply-accumulates.

    `root` is its root block. `blocks` and `loops` hold the installed TVM's passes on those.
    """
    products = _count_products(schedule, root)
    _schedule_for_small_memory(schedule, root)
    # The passes of TVM's own build that a single-threaded loop nest needs, and none that call its runtime.
    passes = [
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.LowerOpaqueBlock(),
        loops.FlattenBuffer(),
        loops.NarrowDataType(32),
        simplify(),
        loops.RemoveNoOp(),
        loops.LowerIntrin(),
    ]
    target = tvm.target.Target("c", host="c")
    function = schedule.mod["main"].with_attr({"global_symbol": FUNCTION, "target": target})
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"], products


def _schedule_for_small_memory(schedule: Any, root: Any) -> None:
    """Inlines blocks, and computes the last sum where it is read. Sums keep the order of their terms."""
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


def _count_products(schedule: Any, root: Any) -> int:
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
