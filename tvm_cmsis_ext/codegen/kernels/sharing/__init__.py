"""Kernels that share each call between two cores. See docs/two-cores.md."""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.kernels.sharing.channels import by_channels
from tvm_cmsis_ext.codegen.kernels.sharing.kernel import ByChannels, ByRows
from tvm_cmsis_ext.machine.kernel import Kernel


def with_shared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """A layer's kernels for one core, and the ways to share them, cheapest first."""
    shared: list[Kernel] = [ByRows(kernel) for kernel in kernels if ByRows.suits(kernel)]
    shared += map(ByChannels, by_channels(kernels))
    return sorted([*kernels, *shared], key=lambda way: (way.accumulates_rows, way.cost().price))
