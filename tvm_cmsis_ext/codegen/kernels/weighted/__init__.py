"""Kernels for convolution, depthwise convolution and fully connected layers."""

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.portable import PortableConvolution
from tvm_cmsis_ext.layers import Conv2D, FullyConnected, Layer
from tvm_cmsis_ext.targets.cpu import Isa


def candidates(layer: Layer, isa: Isa) -> list[Kernel]:
    if not isinstance(layer, Conv2D | FullyConnected):
        return []
    return [PortableConvolution(layer, Geometry.of(layer))]
