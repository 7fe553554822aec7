"""Kernels for softmax."""

from tvm_cmsis_ext.codegen.kernels.softmax.kernel import MaskedShares, PairShares, Shares, SoftmaxLayer
from tvm_cmsis_ext.layers import Layer, RescaledSoftmax, Softmax
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, RescaledSoftmax) and layer.spans is not None:
        return [MaskedShares(layer, cpu)]
    if isinstance(layer, Softmax) and layer.input.channels == 2 and layer.input.dtype == "int8":
        return [PairShares(layer, cpu)]
    return [Shares(layer, cpu)] if isinstance(layer, SoftmaxLayer) else []
