"""A rough estimate of what a plan loses to banks of RAM that have wait states."""

from collections.abc import Mapping, Sequence

from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.effort import lost_share
from tvm_cmsis_ext.planning.flow import Buffer, Flow
from tvm_cmsis_ext.planning.stage import Stage

_CYCLES_PER_READ = 4  # of its band or its input, by a kernel's inner loop
_SCRATCH_BYTES_PER_CYCLE = 4  # that tiles fetch anew, as each few filters go over a band that the cache loses
_BYTES_PER_ACCESS = 2  # as a tensor is staged or stored


def stage_stalls(
    flow: Flow, stage: Stage, cycles: float, workspace: Bank, whole: Mapping[Buffer, Bank]
) -> float:
    """Given the bank of its workspace, and that of each whole tensor that it reads or writes."""
    if not any(bank.slowness for bank in (workspace, *whole.values())):
        return 0
    cache, own = stage.kernels[0].cpu.part.constants, stage.workspace.size
    constants = sum(kernel.constant_bytes for kernel in stage.kernels)
    cached = sum(buffer.size for buffer, bank in whole.items() if bank.fill_cycles)
    # Even a tensor that the cache could hold is mostly written to lines that are not in it yet.
    passes = (1 + lost_share(cache, constants + cached + own * bool(workspace.fill_cycles))) / 2
    again = refetched_bytes(flow, stage.kernels, stage.steps)
    if stage.side:
        again[stage.side] = stage.kernels[0].side_refetches
    fills = sum(
        (buffer.size * passes + again.get(buffer, 0)) * bank.fill_cycles for buffer, bank in whole.items()
    )

    own_passes = 1 + (stage.steps - 1) * lost_share(cache, constants + own + cached // stage.steps)
    thrashing = lost_share(cache, max(kernel.scratch_bytes for kernel in stage.kernels))
    bands = sum((kernel.with_side() or kernel).side_refetches for kernel in stage.kernels)
    fills += (
        own * own_passes + max(bands, thrashing * cycles * _SCRATCH_BYTES_PER_CYCLE)
    ) * workspace.fill_cycles

    busiest = workspace if own else next(iter(whole.values()), workspace)
    waits = sum(buffer.size / _BYTES_PER_ACCESS * bank.wait_cycles for buffer, bank in whole.items())
    return fills / cache.line_bytes + waits + cycles / _CYCLES_PER_READ * busiest.wait_cycles


def refetched_bytes(flow: Flow, kernels: Sequence[Kernel], steps: int) -> dict[Buffer, float]:
    """What the kernels of a stage fetch of each buffer beyond one pass, if it lies behind the cache."""
    found: dict[Buffer, float] = {}
    for kernel in kernels:
        layer, extra = kernel.layer, kernel.refetches(-(-kernel.stepped_rows // steps))
        for tensor, times in zip((*layer.inputs[:1], layer.output), extra, strict=False):
            if times and tensor.data is None:
                found[flow.buffer(tensor)] = found.get(flow.buffer(tensor), 0) + times * tensor.nbytes
    return found
