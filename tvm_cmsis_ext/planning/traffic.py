"""A rough estimate of what a plan loses to banks of RAM that have wait states."""

from collections.abc import Iterator, Mapping, Sequence

from tvm_cmsis_ext.layers import Tensor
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
    """The cycles that a stage loses, given the banks of its workspace and of its whole tensors."""
    if not any(bank.slowness for bank in (workspace, *whole.values())):
        return 0
    cache, own = stage.kernels[0].cpu.part.constants, stage.workspace.size
    constants = sum(kernel.constant_bytes for kernel in stage.kernels)
    cached = sum(buffer.size for buffer, bank in whole.items() if bank.fill_cycles)
    # Even a tensor that the cache could hold is mostly written to lines that are not in it yet.
    passes = (1 + lost_share(cache, constants + cached + own * bool(workspace.fill_cycles))) / 2
    again = refetched_bytes(flow, stage.kernels, stage.steps, bool(workspace.fill_cycles))
    if stage.side:
        again[stage.side] = stage.kernels[0].side_refetches
    fills = sum(
        (buffer.size * passes + again.get(buffer, 0)) * bank.fill_cycles for buffer, bank in whole.items()
    )

    own_passes = 1 + (stage.steps - 1) * lost_share(cache, constants + own + cached // stage.steps)
    lines = sum(again.get(flow.buffer(line.tensor), 0) for line in stage.lines)
    fills += (own * own_passes + lines + sum(map(_scratch_refetches, stage.kernels))) * workspace.fill_cycles

    busiest = workspace if own else next(iter(whole.values()), workspace)
    waits = sum(buffer.size / _BYTES_PER_ACCESS * bank.wait_cycles for buffer, bank in whole.items())
    return fills / cache.line_bytes + waits + cycles / _CYCLES_PER_READ * busiest.wait_cycles


def cached_bytes(kernel: Kernel, rows: int) -> float:
    """What its calls on `rows` rows fetch beyond one pass, if all of RAM lies behind the cache."""
    return sum(size for _, size in _tensor_refetches(kernel, rows, True)) + _scratch_refetches(kernel)


def _scratch_refetches(kernel: Kernel) -> float:
    """Only a kernel with a band knows how often it reads that. For the rest of scratch it is a guess."""
    rest = kernel.with_side() or kernel
    lost = lost_share(kernel.cpu.part.constants, kernel.scratch_bytes) * rest.scratch_bytes
    cycles = lost and lost / kernel.scratch_bytes * kernel.call_cycles(kernel.stepped_rows)
    return (rest is not kernel) * rest.side_refetches + cycles * _SCRATCH_BYTES_PER_CYCLE


def _tensor_refetches(kernel: Kernel, rows: int, is_scratch_cached: bool) -> Iterator[tuple[Tensor, float]]:
    tensors = zip(
        (*kernel.layer.inputs[:1], kernel.layer.output),
        kernel.refetches(rows, is_scratch_cached),
        strict=False,
    )
    return ((tensor, times * tensor.nbytes) for tensor, times in tensors if times and tensor.data is None)


def refetched_bytes(
    flow: Flow, kernels: Sequence[Kernel], steps: int, is_scratch_cached: bool = False
) -> dict[Buffer, float]:
    """What the kernels of a stage fetch of each buffer beyond one pass, if it lies behind the cache."""
    found: dict[Buffer, float] = {}
    for kernel in kernels:
        for tensor, size in _tensor_refetches(kernel, -(-kernel.stepped_rows // steps), is_scratch_cached):
            found[flow.buffer(tensor)] = found.get(flow.buffer(tensor), 0) + size
    return found
