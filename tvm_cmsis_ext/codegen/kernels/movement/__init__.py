"""Kernels that move or resize values."""

from tvm_cmsis_ext.codegen.kernels.movement.bilinear import Bilinear
from tvm_cmsis_ext.codegen.kernels.movement.blocks import Blocks
from tvm_cmsis_ext.codegen.kernels.movement.indexed import GatherKernel, UpdateSliceKernel
from tvm_cmsis_ext.codegen.kernels.movement.kernel import Copy, CopyOfManyRows
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer
from tvm_cmsis_ext.layers import Duplicate, Gather, History, Layer, ResizeBilinear, Transpose, UpdateSlice
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, ResizeBilinear | FloatResizeBilinear):
        return [Bilinear(layer, cpu)]
    if isinstance(layer, Gather):
        return [GatherKernel(layer, cpu)]
    if isinstance(layer, UpdateSlice):
        return [UpdateSliceKernel(layer, cpu)]
    if isinstance(layer, Duplicate | History):
        return [Blocks(layer, cpu)]
    if isinstance(layer, Transpose):
        return sorted([Copy(layer, cpu), CopyOfManyRows(layer, cpu)], key=lambda kernel: kernel.cost().cycles)
    return [Copy(layer, cpu)] if isinstance(layer, CopyingLayer) else []
