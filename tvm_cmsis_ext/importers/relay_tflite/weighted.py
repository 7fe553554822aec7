"""Convolutions and matrix products. Each conversion says what TVM's own gets wrong."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from tvm import relay

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.relay_tflite.node import RelayNode, activated, qnn_operands, reshaped
from tvm_cmsis_ext.importers.tflite import reading
from tvm_cmsis_ext.relay.expressions import constant


def convolution(node: RelayNode) -> relay.Expr:
    """TVM needs a bias of the widest type, and knows no dilation that arrives as SPACE_TO_BATCH_ND."""
    form = reading.convolution_of(node)
    images = node.input() if form.unit_axis is None else relay.expand_dims(node.input(), form.unit_axis)
    weights, layout = node.array(1).transpose(form.to_ohwi).transpose(1, 2, 3, 0), "HWIO"
    if form.groups > 1 and weights.shape[2] == 1:  # the only depthwise layout that TVM itself compiles
        weights, layout = weights.reshape(*form.window.kernel, form.groups, -1), "HWOI"
    attributes = {
        "kernel_size": form.window.kernel,
        "strides": form.window.stride,
        "dilation": form.window.dilation,
        "padding": tuple(form.window.padding),
        "groups": form.groups,
        "channels": form.filters,
        "data_layout": "NHWC",
        "kernel_layout": layout,
    }
    sums = _sums(node, "conv2d", images, weights, form.filters, form.options, attributes)
    result = activated(sums, form.options.FusedActivationFunction(), node.output)
    return result if form.unit_axis is None else relay.squeeze(result, [form.unit_axis])


def transposed_convolution(node: RelayNode) -> relay.Expr:
    """TVM ignores the fused activation, and the output's size."""
    options, filters = node.operator.options("TransposeConvOptions"), node.shape(1)[0]
    window, spare = reading.transposed_window(node, options)
    attributes = {
        "kernel_size": window.kernel,
        "strides": window.stride,
        "padding": tuple(window.padding),
        "output_padding": spare,
        "channels": filters,
        "data_layout": "NHWC",
        "kernel_layout": "IOHW",
    }
    weights = node.array(1).transpose(3, 0, 1, 2)
    if node.is_quantized:
        sums = _sums(node, "conv2d_transpose", node.input(2), weights, filters, options, attributes, 2, 3)
    else:  # TVM compiles no other layout
        planes = relay.transpose(node.input(2), (0, 3, 1, 2))
        planes = relay.nn.conv2d_transpose(planes, constant(weights), **{**attributes, "data_layout": "NCHW"})
        sums = _with_bias(node, relay.transpose(planes, (0, 2, 3, 1)), 3)
    return activated(sums, options.FusedActivationFunction(), node.output)


def fully_connected(node: RelayNode) -> relay.Expr:
    """TVM takes one weight scale only, and a bias of the widest type."""
    options = node.operator.options("FullyConnectedOptions")
    *leading, depth = reading.vectors_shape(node, options)
    units, flat = node.shape(1)[0], (math.prod(leading), depth)
    vectors = reshaped(node.input(), node.shape(), flat)
    sums = _sums(node, "dense", vectors, node.array(1), units, options, {"units": units})
    result = activated(sums, options.FusedActivationFunction(), node.output)
    return reshaped(result, (flat[0], units), (*leading, units))


def batch_matmul(node: RelayNode) -> relay.Expr:
    """TVM ignores the scales."""
    options = node.operator.options("BatchMatMulOptions")
    batch = np.broadcast_shapes(node.shape(0)[:-2], node.shape(1)[:-2])
    factors, lengths = [], []
    for position, is_swapped in enumerate((options.AdjX(), not options.AdjY())):
        stack, shape = node.input(position), node.shape(position)
        if math.prod(shape[:-2]) not in (1, math.prod(batch)):  # Relay broadcasts a single matrix only
            stack, shape = relay.broadcast_to(stack, batch + shape[-2:]), batch + shape[-2:]
        stack = reshaped(stack, shape, (math.prod(shape[:-2]), *shape[-2:]))
        factors.append(node.reals(relay.transpose(stack, (0, 2, 1)) if is_swapped else stack, position))
        lengths.append(shape[-1 if is_swapped else -2])
    product = node.quantized(relay.nn.batch_matmul(*factors))
    return reshaped(product, (math.prod(batch), *lengths), (*batch, *lengths))


def _sums(
    node: RelayNode,
    operator: str,
    source: relay.Expr,
    weights: np.ndarray,
    channels: int,
    options: Any,
    attributes: Mapping[str, Any],
    input_position: int = 0,
    bias_position: int = 2,
) -> relay.Expr:
    """The products of `operator` and the bias, requantized to the output."""
    filters = constant(weights)
    if not node.is_quantized:
        return _with_bias(node, getattr(relay.nn, operator)(source, filters, **attributes), bias_position)

    given, kernel = node.tensor(input_position).quantization, node.tensor(1)
    if kernel.scales.size not in (1, channels):
        raise ModelError(f"it has {channels} filters, but {kernel.scales.size} weight scales")
    bias, scales = reading.bias_codes(node, options, channels, bias_position), kernel.scales.squeeze()
    scale, zero_point = qnn_operands(given)
    weight_zero = relay.const(matching.Weights(weights, scales, kernel.zero_points).zero_point(), "int32")
    sums = getattr(relay.qnn, operator)(
        source,
        filters,
        zero_point,
        weight_zero,
        scale,
        relay.const(scales),
        out_dtype=bias.dtype.name,
        **attributes,
    )
    return relay.qnn.requantize(
        relay.nn.bias_add(sums, constant(bias), axis=-1),
        relay.const(scales * np.float32(given.scale)),
        relay.const(0, "int32"),
        *qnn_operands(node.output.quantization),
        out_dtype=node.output.dtype,
    )


def _with_bias(node: RelayNode, sums: relay.Expr, position: int) -> relay.Expr:
    return relay.nn.bias_add(sums, node.input(position), axis=-1) if node.has_input(position) else sums
