"""Convolutions and matrix products. Each function returns real values, which the converter quantizes."""

import math

import numpy as np
import tflite
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.dilation import DilatedConvolution
from tvm_cmsis_ext.importers.tflite.node import Node, activation_bounds, window_of
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.relax import qdq


def convolution(node: Node) -> relax.Expr:
    is_depthwise = node.operator.name == "DEPTHWISE_CONV_2D"
    options = node.operator.options("DepthwiseConv2DOptions" if is_depthwise else "Conv2DOptions")
    to_ohwi = (3, 1, 2, 0) if is_depthwise else (0, 1, 2, 3)
    filters, *kernel, depth = (node.shape(1, rank=4)[axis] for axis in to_ohwi)
    unit_axis = None
    if isinstance(node.operator, DilatedConvolution):
        unit_axis = node.operator.unit_axis
        window = Window.of((), kernel, 1, node.operator.dilation, node.operator.padding)
    else:
        dilation = (options.DilationHFactor(), options.DilationWFactor())
        window = window_of(options, node.shape(rank=4)[1:3], kernel, dilation)
    channels = node.shape()[-1]
    if channels % depth or filters % (channels // depth) or (is_depthwise and depth != 1):
        raise ModelError(f"its weights of shape {node.shape(1)} do not fit its input of shape {node.shape()}")
    images = node.real() if unit_axis is None else relax.op.expand_dims(node.real(), unit_axis)
    sums = qdq.conv2d(images, node.weights(1, to_ohwi, 0), window, groups=channels // depth)
    return _finished(node, sums, filters, options)


def transposed_convolution(node: Node) -> relax.Expr:
    options = node.operator.options("TransposeConvOptions")
    (filters, *kernel, _), size = node.shape(1, rank=4), node.integers(0)[1:3]
    forward = window_of(options, size, kernel)  # TFLite pads as the convolution that this one undoes
    if forward.output_size(size) != node.shape(2, rank=4)[1:3]:
        raise ModelError(f"its output size {tuple(size)} does not fit its input of shape {node.shape(2)}")
    spare = [
        (size[axis] + sum(forward.padding[axis::2]) - kernel[axis]) % forward.stride[axis] for axis in (0, 1)
    ]
    geometry = (forward.stride, tuple(forward.padding), spare, (1, 1), 1)
    if node.is_quantized:
        weights = node.weights(1, (0, 1, 2, 3), 0)
        sums = relax.op.nn.conv2d_transpose(node.real(2), weights, *geometry, "NHWC", "OHWI")
    else:  # TVM compiles no other layout
        planes = relax.op.permute_dims(node.real(2), [0, 3, 1, 2])
        planes = relax.op.nn.conv2d_transpose(
            planes, node.weights(1, (3, 0, 1, 2), 1), *geometry, "NCHW", "IOHW"
        )
        sums = relax.op.permute_dims(planes, [0, 2, 3, 1])
    return _finished(node, sums, filters, options, input_position=2, bias_position=3)


def fully_connected(node: Node) -> relax.Expr:
    options = node.operator.options("FullyConnectedOptions")
    (units, depth), shape, vectors = node.shape(1, rank=2), node.shape(), node.real()
    if options.WeightsFormat() != tflite.FullyConnectedOptionsWeightsFormat.DEFAULT:
        raise ModelError("shuffled weights are not supported")
    if math.prod(shape) % depth:
        raise ModelError(f"its weights of shape {(units, depth)} do not fit its input of shape {shape}")
    keeps_axes = options.KeepNumDims() or len(shape) == 2 or len(shape) == len(node.output.shape)
    if not (keeps_axes and shape[-1:] == (depth,)):
        vectors = relax.op.reshape(vectors, (math.prod(shape) // depth, depth))
    return _finished(node, relax.op.matmul(vectors, node.weights(1, (1, 0), 1)), units, options)


def batch_matmul(node: Node) -> relax.Expr:
    options = node.operator.options("BatchMatMulOptions")
    factors = []
    for position, is_adjoint in enumerate((options.AdjX(), options.AdjY())):
        *batch, rows, columns = range(len(node.shape(position)))
        factor = node.real(position)
        factors.append(relax.op.permute_dims(factor, [*batch, columns, rows]) if is_adjoint else factor)
    return relax.op.matmul(*factors)


def _finished(
    node: Node,
    sums: relax.Expr,
    channels: int,
    options: tflite.Conv2DOptions,
    input_position: int = 0,
    bias_position: int = 2,
) -> relax.Expr:
    """Adds the bias and the fused activation."""
    has_bias = node.has_input(bias_position)
    if has_bias and math.prod(node.shape(bias_position)) != channels:
        raise ModelError(f"it has {channels} filters, but a bias of shape {node.shape(bias_position)}")
    if not node.is_quantized:
        sums = relax.op.add(sums, node.input(bias_position)) if has_bias else sums
    else:
        stored = (
            node.array(bias_position).ravel() if has_bias else np.zeros(channels, _sum_type(node, options))
        )
        if stored.dtype.kind != "i":
            raise ModelError(f"its bias must be an integer, but is {stored.dtype}")
        codes = stored.astype(np.int64) if _always_sums_wide(node) else stored
        scale = node.tensor(input_position).quantization.scale
        sums = relax.op.add(
            sums, qdq.bias(codes, scale, node.tensor(1).scales)
        )  # TFLM ignores a stored scale
    return qdq.clip(sums, *activation_bounds(options.FusedActivationFunction()))


def _always_sums_wide(node: Node) -> bool:
    return node.output.dtype == "int16" and node.operator.name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")


def _sum_type(node: Node, options: tflite.Conv2DOptions) -> str:
    """The type in which TFLM sums a layer that has no bias."""
    if node.output.dtype != "int16":
        return "int32"
    is_narrow = not _always_sums_wide(node) and options.QuantizedBiasType() == tflite.TensorType.INT32
    return "int32" if is_narrow else "int64"
