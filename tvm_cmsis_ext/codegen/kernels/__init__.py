"""Kernel generators, and the choice among them."""

from tvm_cmsis_ext.codegen.kernels import weighted
from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.targets.cpu import Cpu

LIBRARIES = ("generated", "cmsis-nn")
_FAMILIES = (weighted,)


def kernels_for(layer: Layer, cpu: Cpu, library: str = "generated") -> list[Kernel]:
    """Every way to run `layer`, fastest first. The later ones need less scratch."""
    kernels = [kernel for family in _FAMILIES for kernel in family.candidates(layer, cpu.isa)]
    assert kernels, f"no kernel computes {type(layer).__name__}"
    return kernels
