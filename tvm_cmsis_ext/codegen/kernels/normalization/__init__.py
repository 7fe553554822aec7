"""The kernels for normalization."""

from tvm_cmsis_ext.codegen.kernels.normalization.groups import NormalizeGroups, NormalizeVectors
from tvm_cmsis_ext.codegen.kernels.softmax.kernel import Shares
from tvm_cmsis_ext.layers import L2Normalize, Layer, Normalize
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, Normalize):
        is_vectors = layer.positions == layer.groups == 1
        return [(NormalizeVectors if is_vectors else NormalizeGroups)(layer, cpu)]
    return [Shares(layer, cpu)] if isinstance(layer, L2Normalize) else []
