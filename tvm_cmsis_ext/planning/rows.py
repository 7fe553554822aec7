"""How a kernel's work divides into rows."""

from collections.abc import Sequence

from tvm_cmsis_ext.layers import Reach
from tvm_cmsis_ext.machine.kernel import Kernel

BATCH_ROWS = 4


def reach_of(kernel: Kernel, position: int) -> Reach | None:
    """The rows of an input that a kernel reads. None if it needs all, which a stride of 0 also says."""
    reach = Reach() if kernel.accumulates_rows and not position else kernel.layer.reach(position)
    return reach if reach and reach.stride else None


def takes_batches(kernel: Kernel) -> bool:
    """Whether a call on one row takes nearly as long as one on a batch, and a batch is worth waiting for."""
    is_long = kernel.layer.macs and kernel.stepped_rows > BATCH_ROWS
    return bool(is_long and kernel.call_cycles(1) > 0.75 * kernel.call_cycles(BATCH_ROWS))


def stepping_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    """The kernels of one layer that can be called on a few rows."""
    layer = kernels[0].layer
    if not layer.inputs or any(layer.reach(position) for position in range(len(layer.inputs))):
        usable = [kernel for kernel in kernels if kernel.takes_row_ranges and not kernel.accumulates_rows]
    else:
        usable = [kernel for kernel in kernels if kernel.accumulates_rows][:1]
    return [kernel for kernel in usable if kernel.stepped_rows > 1]
