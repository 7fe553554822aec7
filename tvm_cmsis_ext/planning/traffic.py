"""A rough estimate of what a plan loses to banks of RAM that have wait states."""

from collections.abc import Sequence

from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.effort import lost_share
from tvm_cmsis_ext.planning.stage import Stage

_CYCLES_PER_READ = 4  # of its band or its input, by a kernel's inner loop
_SCRATCH_BYTES_PER_CYCLE = 0.5  # that tiles read anew, as each few filters go over the whole band
_BYTES_PER_ACCESS = 2  # as a tensor is staged or stored


def stage_stalls(stage: Stage, cycles: float, workspace: Bank, tensors: Sequence[tuple[int, Bank]]) -> float:
    """Given the bank of its workspace, and the size and bank of each whole tensor that it reads or writes."""
    cache, own = stage.kernels[0].cpu.part.constants, stage.workspace.size
    constants = sum(kernel.constant_bytes for kernel in stage.kernels)
    cached = sum(size for size, bank in (*tensors, (own, workspace)) if bank.fill_cycles)
    # Even a tensor that the cache could hold is mostly written to lines that are not in it yet.
    tensor_passes = (1 + lost_share(cache, constants + cached)) / 2
    own_passes = 1 + (stage.steps - 1) * lost_share(cache, constants + own + cached // stage.steps)
    rereading = (
        cycles
        * _SCRATCH_BYTES_PER_CYCLE
        * lost_share(cache, max(each.scratch_bytes for each in stage.kernels))
    )
    lines = (own * own_passes + rereading) * workspace.fill_cycles
    lines += sum(size * tensor_passes * bank.fill_cycles for size, bank in tensors)
    busiest = workspace if own or not tensors else tensors[0][1]
    waits = cycles / _CYCLES_PER_READ * busiest.wait_cycles
    waits += sum(size / _BYTES_PER_ACCESS * bank.wait_cycles for size, bank in tensors)
    return lines / cache.line_bytes + waits
