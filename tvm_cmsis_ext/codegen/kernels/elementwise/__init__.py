"""Kernels for the layers that work value by value."""

from tvm_cmsis_ext.codegen.kernels.elementwise.float_unit import on_float_unit
from tvm_cmsis_ext.codegen.kernels.elementwise.floats import FloatConversion, has_integer_form
from tvm_cmsis_ext.codegen.kernels.elementwise.kernel import Elementwise, TabulatedTanh
from tvm_cmsis_ext.codegen.kernels.elementwise.tanh_table import has_tanh
from tvm_cmsis_ext.layers import Dequantize, FloatElementwise, Layer, PointwiseLayer, Quantize, UnaryLayer
from tvm_cmsis_ext.machine.cost import undominated
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, Quantize | Dequantize) and not has_integer_form(layer, cpu.isa):
        return [on_float_unit(FloatConversion(layer, cpu))]
    if isinstance(layer, FloatElementwise) and cpu.has_fpu and has_tanh(layer.formula):
        return undominated([Elementwise(layer, cpu), TabulatedTanh(layer, cpu)], Kernel.cost)
    if isinstance(layer, UnaryLayer | PointwiseLayer | FloatElementwise):
        return [on_float_unit(Elementwise(layer, cpu))]
    return []
