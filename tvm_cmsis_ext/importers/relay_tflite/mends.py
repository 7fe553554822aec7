"""The conversions that replace TVM's own. Each says what TVM's gets wrong."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import relay

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite import reading
from tvm_cmsis_ext.importers.tflite.model import Model, TensorInfo
from tvm_cmsis_ext.layers import Quantization, Tensor
from tvm_cmsis_ext.relay.expressions import describe


@dataclass(frozen=True, eq=False)
class Node(reading.Reading):
    operands: Mapping[TensorInfo, relay.Var | relay.Constant]
    model: Model

    def input(self, position: int = 0) -> relay.Expr:
        return self.operands[self.tensor(position)]

    def shape_of(self, tensor: TensorInfo) -> reading.Shape:
        return self._described(tensor).shape

    def array_of(self, tensor: TensorInfo) -> np.ndarray | None:
        return self._described(tensor).data

    def _described(self, tensor: TensorInfo) -> Tensor:
        return describe(self.operands[tensor])

    def on_reals(self, function: Callable[[relay.Expr], relay.Expr]) -> relay.Expr:
        if not self.is_quantized:
            return function(self.input())
        reals = function(relay.qnn.dequantize(self.input(), *constants(self.tensor(0).quantization)))
        return relay.qnn.quantize(reals, *constants(self.output.quantization), out_dtype=self.output.dtype)


def constants(quantization: Quantization) -> tuple[relay.Constant, relay.Constant]:
    return relay.const(quantization.scale, "float32"), relay.const(quantization.zero_point, "int32")


def activated(expr: relay.Expr, function: int, output: TensorInfo) -> relay.Expr:
    """TVM rounds a bound in double precision with ties to even; TFLM in float32, away from zero."""
    low, high = reading.activation_bounds(function)
    if low == -math.inf:
        return expr
    if output.is_quantized:
        return relay.clip(expr, *matching.code_bounds(low, high, output.quantization, output.dtype))
    return relay.nn.relu(expr) if high == math.inf else relay.clip(expr, low, high)


def convolution(node: Node) -> relay.Expr:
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
    result = _weighted(node, "conv2d", images, weights, form.filters, form.options, attributes)
    return result if form.unit_axis is None else relay.squeeze(result, [form.unit_axis])


def transposed_convolution(node: Node) -> relay.Expr:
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
    return _weighted(node, "conv2d_transpose", node.input(2), weights, filters, options, attributes, 2, 3)


def fully_connected(node: Node) -> relay.Expr:
    """TVM takes one weight scale only, and a bias of the widest type."""
    options = node.operator.options("FullyConnectedOptions")
    *leading, depth = reading.vectors_shape(node, options)
    units, flat = node.shape(1)[0], (math.prod(leading), depth)
    vectors = node.input() if node.shape() == flat else relay.reshape(node.input(), flat)
    result = _weighted(node, "dense", vectors, node.array(1), units, options, {"units": units})
    return result if len(leading) == 1 else relay.reshape(result, (*leading, units))


def _weighted(
    node: Node,
    operator: str,
    source: relay.Expr,
    weights: np.ndarray,
    channels: int,
    options: Any,
    attributes: Mapping[str, Any],
    input_position: int = 0,
    bias_position: int = 2,
) -> relay.Expr:
    filters = relay.const(np.ascontiguousarray(weights))
    if not node.is_quantized:
        result = getattr(relay.nn, operator)(source, filters, **attributes)
        if node.has_input(bias_position):
            result = relay.nn.bias_add(result, node.input(bias_position), axis=-1)
        return activated(result, options.FusedActivationFunction(), node.output)

    given, kernel = node.tensor(input_position).quantization, node.tensor(1)
    if kernel.scales.size not in (1, channels):
        raise ModelError(f"it has {channels} filters, but {kernel.scales.size} weight scales")
    bias, scales = reading.bias_codes(node, options, channels, bias_position), kernel.scales.squeeze()
    scale, zero_point = constants(given)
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
    result = relay.qnn.requantize(
        relay.nn.bias_add(sums, relay.const(bias), axis=-1),
        relay.const(scales * np.float32(given.scale)),
        relay.const(0, "int32"),
        *constants(node.output.quantization),
        out_dtype=node.output.dtype,
    )
    return activated(result, options.FusedActivationFunction(), node.output)


def softmax(node: Node) -> relay.Expr:
    """TVM ignores beta."""
    beta = node.operator.options("SoftmaxOptions").Beta()
    return node.on_reals(lambda reals: relay.nn.softmax(reals if beta == 1 else reals * relay.const(beta)))


def relu(node: Node) -> relay.Expr:
    """TVM's clip and requantize would be taken for a fused activation and a QUANTIZE, which rounds otherwise."""
    return node.on_reals(relay.nn.relu)


def relu6(node: Node) -> relay.Expr:
    """TVM requantizes, where TFLM keeps the input's codes."""
    bounds = (
        matching.code_bounds(0, 6, node.tensor(0).quantization, node.output.dtype)
        if node.is_quantized
        else (0, 6)
    )
    return relay.clip(node.input(), *bounds)


def hard_swish(node: Node) -> relay.Expr:
    """TVM spells it out in float."""
    if node.is_quantized:
        ends = (*constants(node.tensor(0).quantization), *constants(node.output.quantization))
        return relay.qnn.op.hardswish(node.input(), *ends)
    return node.input() * relay.clip(node.input() + relay.const(3.0), 0, 6) / relay.const(6.0)


def quantize(node: Node) -> relay.Expr:
    """Operators that the model keeps in float must not be matched as integer layers: the copy prevents it."""
    ends = constants(node.output.quantization)
    if node.tensor(0).dtype != "float32":
        source = constants(node.tensor(0).quantization)
        return relay.qnn.requantize(node.input(), *source, *ends, out_dtype=node.output.dtype)
    reals = node.input() if node.tensor(0) in node.model.inputs else relay.copy(node.input())
    return relay.qnn.quantize(reals, *ends, out_dtype=node.output.dtype)


def dequantize(node: Node) -> relay.Expr:
    """TVM takes per-channel scales to run along the last axis."""
    source = node.tensor(0)
    if source.dtype == "float16":
        return relay.cast(node.input(), "float32")
    scales, zero_points = source.scales.squeeze(), source.zero_points.squeeze().astype(np.int32)
    axis = source.channel_axis if scales.ndim else -1
    return relay.qnn.dequantize(node.input(), relay.const(scales), relay.const(zero_points), axis)


def shape(node: Node) -> relay.Expr:
    """TVM leaves it to run time."""
    return relay.const(np.array(node.shape(), node.output.dtype))


def strided_slice(node: Node) -> relay.Expr:
    """TVM drops an element under a negative stride, and ignores the offset option."""
    index = reading.slice_index(node)
    sliced = relay.strided_slice(node.input(), *reading.slice_bounds(node.shape(), index))
    return relay.reshape(sliced, node.outline()[tuple(index)].shape)  # type: ignore[index]


def gather(node: Node) -> relay.Expr:
    """TVM would read outside the tensor for a wild index."""
    options = node.operator.options("GatherOptions")
    return relay.take(node.input(), node.input(1), options.Axis(), options.BatchDims(), mode="clip")


def space_to_batch(node: Node) -> relay.Expr:
    """TVM pads with the code 0."""
    zero = node.output.quantization.zero_point if node.is_quantized else 0
    return relay.nn.space_to_batch_nd(node.input(), node.integers(1), node.array(2).tolist(), zero)


def resize_nearest(node: Node) -> relay.Expr:
    """TVM rounds ties the wrong way under align_corners."""
    options = node.operator.options("ResizeNearestNeighborOptions")
    wanted = ("nearest_neighbor", options.AlignCorners(), options.HalfPixelCenters())
    for mode, flags in matching.RESIZE_MODES.items():
        if (mode[0], *flags) == wanted:
            return relay.image.resize2d(node.input(), node.integers(1), None, "NHWC", *mode)
    raise ModelError("it cannot have both align_corners and half_pixel_centers")


def arg_extreme(node: Node) -> relay.Expr:
    """TVM's indices are always int32."""
    search = relay.argmax if node.operator.name == "ARG_MAX" else relay.argmin
    return relay.cast(search(node.input(), node.integers(1)), node.output.dtype)


MENDS: dict[str, Callable[[Node], relay.Expr]] = {
    "CONV_2D": convolution,
    "DEPTHWISE_CONV_2D": convolution,
    "TRANSPOSE_CONV": transposed_convolution,
    "FULLY_CONNECTED": fully_connected,
    "SOFTMAX": softmax,
    "RELU": relu,
    "RELU6": relu6,
    "HARD_SWISH": hard_swish,
    "QUANTIZE": quantize,
    "DEQUANTIZE": dequantize,
    "SHAPE": shape,
    "STRIDED_SLICE": strided_slice,
    "GATHER": gather,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "RESIZE_NEAREST_NEIGHBOR": resize_nearest,
    "ARG_MAX": arg_extreme,
    "ARG_MIN": arg_extreme,
}
