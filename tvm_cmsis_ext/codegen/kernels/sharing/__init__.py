"""Kernels that share each call between two cores. See docs/two-cores.md."""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.kernels.sharing.kernel import ByRows, SharedKernel
from tvm_cmsis_ext.codegen.kernels.sharing.weighted import halved
from tvm_cmsis_ext.codegen.kernels.weighted.choice import worthwhile
from tvm_cmsis_ext.machine.kernel import Kernel


def every_shared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Each way to share one of a layer's kernels."""
    cpu = kernels[0].cpu
    by_rows = (ByRows(kernel, cpu) for kernel in kernels if ByRows.suits(kernel))
    return [
        *by_rows,
        *(SharedKernel(half, cpu, half.halves.name.lower()) for half in halved(kernels) if half.halves),
    ]


def with_shared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """A layer's kernels for one core, and the ways to share them that are worth having, cheapest first."""
    ways = [*kernels, *worthwhile(every_shared(kernels))]
    return sorted(ways, key=lambda way: (way.accumulates_rows, way.cost().price))
