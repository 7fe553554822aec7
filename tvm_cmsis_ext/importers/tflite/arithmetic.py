"""Pools, activations and conversions, where TVM's converter lacks them or differs from TFLM."""

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.formulas import reduced
from tvm_cmsis_ext.importers.tflite.model import TensorInfo
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.importers.tflite.reading import activation_bounds, window_of
from tvm_cmsis_ext.matching import code_bounds
from tvm_cmsis_ext.relax import constants, qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant


def pool(node: RelaxNode) -> relax.Expr:
    options, source, output = node.operator.options("Pool2DOptions"), node.input(), node.output
    window = window_of(options, node.shape(rank=4)[1:3], (options.FilterHeight(), options.FilterWidth()))
    attributes, bounds = qdq.pool_attributes(window), activation_bounds(options.FusedActivationFunction())
    is_average = node.operator.name == "AVERAGE_POOL_2D"
    pooling = relax.op.nn.avg_pool2d if is_average else relax.op.nn.max_pool2d
    if not node.is_quantized:
        return qdq.clip(pooling(source, **attributes), *bounds)
    given, wanted = node.tensor(0).quantization, output.quantization
    if abs(given.scale - wanted.scale) > 1e-6 or given.zero_point != wanted.zero_point:  # TFLM's tolerance
        raise ModelError(f"its input and output must be quantized alike, but have {given} and {wanted}")
    if is_average:
        means = pooling(qdq.dequantize(source, wanted), **attributes)
        return qdq.quantize(qdq.clip(means, *bounds), wanted, output.dtype)
    return relax.op.clip(pooling(source, **attributes), *code_bounds(*bounds, wanted, output.dtype))


def elu(node: RelaxNode) -> relax.Expr:
    below = relax.op.subtract(relax.op.exp(node.input()), relax.const(1.0))
    return relax.op.where(relax.op.less(node.input(), relax.const(0.0)), below, node.input())


def gelu(node: RelaxNode) -> relax.Expr:
    is_approximate = node.operator.options("GeluOptions").Approximate()
    return (relax.op.nn.gelu_tanh if is_approximate else relax.op.nn.gelu)(node.input())


def subtract(node: RelaxNode) -> relax.Expr:
    function = node.operator.options("SubOptions").FusedActivationFunction()
    return qdq.clip(_difference(node), *activation_bounds(function))


def squared_difference(node: RelaxNode) -> relax.Expr:
    return relax.op.square(_difference(node))


def _difference(node: RelaxNode) -> relax.Expr:
    if node.tensor(0) is node.tensor(1) and node.output.dtype == "float32":  # TVM takes inf - inf for 0
        return relax.op.add(node.input(), relax.op.negative(node.input()))
    return relax.op.subtract(node.real(0), node.real(1))


def l2_normalization(node: RelaxNode) -> relax.Expr:
    real = node.real()
    length = relax.op.sqrt(relax.op.sum(relax.op.square(real), -1, keepdims=True))
    return relax.op.divide(real, length if node.is_quantized else relax.op.maximum(length, relax.const(1e-6)))


def prelu(node: RelaxNode) -> relax.Expr:
    return qdq.prelu(node.real(0), node.real(1))


def reduce_extreme(node: RelaxNode) -> relax.Expr:
    return requantized(reduced(node, node.input()), node.tensor(0), node.output)


def quantize(node: RelaxNode) -> relax.Expr:
    source, target = node.tensor(0), node.output
    if source.dtype == "float32" and (values := array_of(node.input())) is not None:
        # Relax would fold it with ties to even.
        return constant(target.quantization.codes(values, target.dtype, ties_to_even=False))
    if source.dtype == "float32":
        return qdq.from_float(node.input(), target.quantization, target.dtype)
    real = qdq.dequantize(node.input(), source.quantization)
    if target.dtype == "int32":
        return qdq.quantize_to_int32(real, target.quantization)
    return qdq.quantize(real, target.quantization, target.dtype)


def dequantize(node: RelaxNode) -> relax.Expr:
    source, values = node.tensor(0), array_of(node.input())
    if source.dtype == "float16":
        return relax.op.astype(node.input(), "float32")
    if values is None:
        return qdq.to_float(node.input(), source.quantization)
    axis, rank = source.channel_axis, values.ndim
    steps = values.astype(np.int64) - constants.along(source.zero_points, axis, rank)
    return constant((steps * constants.along(source.scales, axis, rank)).astype(np.float32))


def requantized(codes: relax.Expr, source: TensorInfo, target: TensorInfo) -> relax.Expr:
    """Rescales 8-bit codes whose quantization differs, which TFLM would refuse. It copies int16 as it is."""
    if not (source.is_quantized and target.holds_codes) or target.dtype == "int16":
        return codes
    if source.quantization == target.quantization:
        return codes
    return qdq.quantize(qdq.dequantize(codes, source.quantization), target.quantization, target.dtype)


def reduce_truths(node: RelaxNode) -> relax.Expr:
    return node.cast(reduced(node, node.cast(node.input(), "int8")), "bool")
