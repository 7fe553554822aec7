"""Kernel generators, and the choice among them."""

from tvm_cmsis_ext.codegen.kernels import (
    cmsis_nn,
    detection,
    elementwise,
    fallback,
    floats,
    indices,
    input_rows,
    matmul,
    movement,
    normalization,
    pooling,
    recurrent,
    scan,
    sharing,
    signal,
    softmax,
    user,
    weighted,
)
from tvm_cmsis_ext.codegen.kernels.loop import LoopKernel
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Fallback, InputRows, Layer, Loop, UserFunction
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel

LIBRARIES = ("generated", "cmsis-nn")
_FAMILIES = (
    weighted,
    elementwise,
    pooling,
    softmax,
    normalization,
    movement,
    matmul,
    recurrent,
    scan,
    detection,
    indices,
    signal,
    floats,
    fallback,
    user,
    input_rows,
)


def kernels_for(layer: Layer, cpu: Cpu, library: str = "generated") -> list[Kernel]:
    """Every way to run `layer`, the cheapest in one call first."""
    if library not in LIBRARIES:
        raise Error(f"unknown kernels {library!r}: choose {' or '.join(LIBRARIES)}")
    if library == "cmsis-nn" and (calls := cmsis_nn.candidates(layer, cpu)):
        return calls
    kernels = [kernel for family in _FAMILIES for kernel in family.candidates(layer, cpu)]
    if isinstance(layer, Loop):
        kernels.append(LoopKernel(layer, cpu, kernels_for))
    assert kernels, f"no kernel computes {type(layer).__name__}"
    if library == "cmsis-nn" and not isinstance(layer, Fallback | InputRows | UserFunction):
        for kernel in kernels:
            kernel.note = cmsis_nn.refusal(layer, cpu)
    return sharing.with_shared(kernels) if cpu.cores > 1 else kernels
