"""How a kernel's work divides into rows."""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.layers import Reach


def stepped_rows(kernel: Kernel) -> int:
    """The rows that the calls of a kernel share out."""
    return (kernel.layer.input if kernel.folds_rows else kernel.layer.output).rows


def reach_of(kernel: Kernel, position: int) -> Reach | None:
    """None if every call needs the whole input, which a stride of 0 also says."""
    reach = Reach() if kernel.folds_rows else kernel.layer.reach(position)
    return reach if reach and reach.stride else None


def stepping_kernels(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Those of a layer's kernels that can be called on a few rows."""
    layer = kernels[0].layer
    if any(layer.reach(position) for position in range(len(layer.inputs))):
        usable = [kernel for kernel in kernels if kernel.takes_row_ranges and not kernel.folds_rows]
    else:
        usable = [kernel for kernel in kernels if kernel.folds_rows][:1]
    return [kernel for kernel in usable if stepped_rows(kernel) > 1]
