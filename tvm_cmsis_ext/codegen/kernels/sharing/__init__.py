"""Kernels that share each call between two cores. See docs/two-cores.md."""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.kernels.elementwise.kernel import Elementwise
from tvm_cmsis_ext.codegen.kernels.sharing.kernel import ByRows, ByValues, SharedKernel
from tvm_cmsis_ext.codegen.kernels.sharing.turns import InTurns
from tvm_cmsis_ext.codegen.kernels.sharing.weighted import halved
from tvm_cmsis_ext.codegen.kernels.weighted.choice import worthwhile
from tvm_cmsis_ext.codegen.kernels.weighted.portable import PortableFloatConvolution
from tvm_cmsis_ext.machine.kernel import Kernel


def every_shared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Each way to share one of a layer's kernels."""
    first, layer, cpu = kernels[0], kernels[0].layer, kernels[0].cpu
    ways: list[Kernel] = [ByRows(kernel, cpu) for kernel in kernels if ByRows.suits(kernel)]
    halves = list(halved(kernels))
    ways += (SharedKernel(half, cpu, half.halves.name.lower()) for half in halves if half.halves)
    ways += (InTurns(half, cpu) for half in halves if InTurns.suits(half))
    if isinstance(first, PortableFloatConvolution):
        ways.append(SharedKernel(PortableFloatConvolution(layer, cpu, cores=2), cpu, "channels"))
    if half := ByValues.half_of(layer):
        ways += (ByValues(layer, kernel) for kernel in Elementwise.ways(half, cpu))
    return ways


def with_shared(kernels: Sequence[Kernel]) -> list[Kernel]:
    """A layer's kernels for one core, and the ways to share them that are worth having, cheapest first."""
    ways = [*kernels, *worthwhile(every_shared(kernels))]
    return sorted(ways, key=lambda way: (way.accumulates_rows, way.cost().price))
