"""The kernels that pick the best boxes or scores."""

from tvm_cmsis_ext.codegen.kernels.detection.kernel import DetectKernel
from tvm_cmsis_ext.codegen.kernels.detection.ranking import SuppressKernel, TopKernel
from tvm_cmsis_ext.layers import Detect, Layer, Suppress, TopK
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, TopK):
        return [TopKernel(layer, cpu)]
    if isinstance(layer, Suppress):
        return [SuppressKernel(layer, cpu)]
    return [DetectKernel(layer, cpu)] if isinstance(layer, Detect) else []
