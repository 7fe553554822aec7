"""The kernel for L2 normalization."""

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.normalization.kernel import PortableL2Normalize
from tvm_cmsis_ext.layers import L2Normalize, Layer
from tvm_cmsis_ext.targets.cpu import Isa


def candidates(layer: Layer, isa: Isa) -> list[Kernel]:
    return [PortableL2Normalize(layer)] if isinstance(layer, L2Normalize) else []
