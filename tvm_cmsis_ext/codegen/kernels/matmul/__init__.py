"""The kernel for a batch matmul of two activations."""

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.matmul.kernel import MatMul
from tvm_cmsis_ext.layers import BatchMatMul, Layer
from tvm_cmsis_ext.targets.cpu import Isa


def candidates(layer: Layer, isa: Isa) -> list[Kernel]:
    return [MatMul(layer, isa)] if isinstance(layer, BatchMatMul) else []
