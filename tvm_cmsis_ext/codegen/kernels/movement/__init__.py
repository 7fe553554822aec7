"""Kernels that move or resize values."""

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.kernels.movement.bilinear import Bilinear
from tvm_cmsis_ext.codegen.kernels.movement.kernel import Copy
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer
from tvm_cmsis_ext.layers import Layer, ResizeBilinear
from tvm_cmsis_ext.targets.cpu import Isa


def candidates(layer: Layer, isa: Isa) -> list[Kernel]:
    if isinstance(layer, ResizeBilinear):
        return [Bilinear(layer, isa)]
    return [Copy(layer, isa)] if isinstance(layer, CopyingLayer) else []
