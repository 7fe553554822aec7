"""Reads the chains that compute: weighted layers, pools, elementwise layers and activations."""

from typing import Any

import numpy as np
from tvm import relay

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.layers import Layer, Sides, Tensor
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relay.chains import Match
from tvm_cmsis_ext.relay.expressions import operator_of
from tvm_cmsis_ext.relay.movement import read_pad


def read_convolution(match: Match) -> Layer:
    call = match.find("qnn.conv2d")
    matching.require_nhwc(call.attrs.data_layout)
    operands = _weighted_operands(match, call)
    added = _spatial_padding(match, operands[0]) if match.find("nn.pad") else None
    return matching.convolution(*operands, call.attrs, added, activation=match.activation)


def read_transposed_convolution(match: Match) -> Layer:
    operands = _weighted_operands(match, match.first)
    return matching.transposed_convolution(*operands, attrs=match.first.attrs, activation=match.activation)


def read_fully_connected(match: Match) -> Layer:
    return matching.weighted_layer(
        layers.FullyConnected, *_weighted_operands(match, match.first), activation=match.activation
    )


def _spatial_padding(match: Match, source: Tensor) -> Sides:
    pad = read_pad(Match(match.calls[:1], match.tensor(match.first), match.tensors))
    batch, (top, bottom), (left, right), channels = pad.widths
    is_spatial = batch == channels == (0, 0) and pad.value == source.zero_point
    Requirement.FUSED_PAD.check(is_spatial, f"widths {pad.widths} and value {pad.value}")
    return Sides(top, left, bottom, right)


def _weighted_operands(
    match: Match, product: relay.Call
) -> tuple[Tensor, Tensor, matching.Weights, np.ndarray | None]:
    """The input, output, weights and bias of a product, its bias_add and its requantize."""
    _, codes, input_zero, weight_zero, input_scale, weight_scale = product.args
    requantize, bias_add = match.find("qnn.requantize"), match.find("nn.bias_add")
    source = match.quantized(match.input, input_scale, input_zero)
    output = match.quantized(match.output, *requantize.args[3:])
    sums = match.quantized(match.tensor(product), input_scale, requantize.args[2])
    Requirement.SUM_ZERO_POINT.check(sums.zero_point == 0, f"zero point {sums.zero_point}")
    for call in filter(None, (bias_add, requantize)):
        axis, varies = int(call.attrs.axis), match.tensor(call.args[1]).size > 1
        Requirement.CHANNEL_AXIS.check(axis in (-1, len(sums.shape) - 1) or not varies, f"axis {axis}")

    scales = _weight_scales(source.scale, match.constant(weight_scale), match.constant(requantize.args[1]))
    weights = matching.Weights(match.constant(codes), scales, match.constant(weight_zero))
    return source, output, weights, match.constant(bias_add.args[1]) if bias_add else np.zeros(1, sums.dtype)


def _weight_scales(
    input_scale: float, declared: np.ndarray | None, sum_scales: np.ndarray | None
) -> np.ndarray | None:
    """The weights' scales. In Relay only the sums' scale counts, but that is rounded to float32.

    TFLM starts from the weights' own scales, so those are used wherever the two agree.
    """
    if declared is None or sum_scales is None:
        return None
    with np.errstate(all="ignore"):  # the layer's rules refuse a bad scale
        implied = sum_scales.astype(np.float64).ravel() / input_scale
    agree = np.allclose(np.resize(declared, max(declared.size, implied.size)), implied, rtol=1e-6, atol=0)
    return declared if agree else implied


def read_pool(kind: type[layers.Pool], match: Match) -> Layer:
    if is_average := kind is layers.AveragePool:
        _require_wide_sums(match)
    attrs = match.find("nn.avg_pool2d" if is_average else "nn.max_pool2d").attrs
    window = matching.pool_window(match.input.shape, match.output.shape, attrs, is_average)
    return match.layer(kind, window=window, activation=match.activation)


def read_mean(match: Match) -> Layer:
    _require_wide_sums(match)
    _, mean, requantize = match.calls
    source = match.quantized(match.input, *requantize.args[1:3])
    output = match.quantized(match.output, *requantize.args[3:])
    return layers.Mean(inputs=(source,), output=output, axes=_reduced_axes(mean.attrs, source)).checked()


def read_reduce_max(match: Match) -> Layer:
    axes = _reduced_axes(match.first.attrs, match.input)
    return match.layer(layers.ReduceMax, axes=axes)


def read_arg_max(match: Match) -> Layer:
    attrs = match.first.attrs
    axes, takes_last = _reduced_axes(attrs, match.input), bool(int(attrs.select_last_index))
    Requirement.ARG_MAX.check(len(axes) == 1 and not takes_last, f"axes {axes}, last index {takes_last}")
    return match.layer(layers.ArgMax, axes=axes)


def _require_wide_sums(match: Match) -> None:
    dtype = match.first.attrs.dtype
    Requirement.WIDE_SUMS.check(dtype in ("int32", "int64"), dtype)


def _reduced_axes(attrs: Any, source: Tensor) -> tuple[int, ...]:
    every = range(len(source.shape))
    if attrs.axis is None:
        return tuple(every)
    listed = {int(axis) % len(every) for axis in attrs.axis}
    return tuple(axis for axis in every if (axis in listed) != bool(int(attrs.exclude)))


def read_binary(kind: type[layers.BinaryLayer], match: Match) -> Layer:
    left, right, *constants = match.first.args
    tensors = [match.tensor(left), match.tensor(right), match.output]
    if constants:
        tensors = list(map(match.quantized, tensors, constants[::2], constants[1::2]))
    Requirement.COMPUTED_OPERAND.check(any(tensor.data is None for tensor in tensors[:2]), "two constants")
    return kind(inputs=(tensors[0], tensors[1]), output=tensors[2], activation=match.activation).checked()


def read_prelu(match: Match) -> Layer:
    source, slopes, output = _product_operands(match)
    trailing = len(source.shape) - 1 - int(match.calls[1].attrs.axis)
    slopes = slopes.reshaped(slopes.shape + (1,) * trailing)
    return layers.PRelu(inputs=(source, slopes), output=output, activation=output.limits).checked()


def read_batch_matmul(match: Match) -> Layer:
    first, second, output = _product_operands(match)
    attrs = match.calls[1].attrs
    Requirement.FIRST_FACTOR.check(not int(attrs.transpose_a), "transpose_a")
    is_transposed = bool(int(attrs.transpose_b))
    return match.layer(layers.BatchMatMul, first, second, output=output, second_is_transposed=is_transposed)


def _product_operands(match: Match) -> tuple[Tensor, Tensor, Tensor]:
    """Both operands and the result of an operator on two dequantized tensors."""
    first, product, result = match.calls
    second = product.args[1]
    Requirement.CODES.check(operator_of(second) == "qnn.dequantize", "an operand in float")
    return (
        match.quantized(match.input, *first.args[1:]),
        match.quantized(match.tensor(second.args[0]), *second.args[1:]),
        match.quantized(match.output, *result.args[1:]),
    )


def read_clip(match: Match) -> Layer:
    Requirement.CODES.check("int" in match.input.dtype, match.input.dtype)
    return match.layer(layers.Clamp, activation=match.activation)


def read_unary(kind: type[Layer], match: Match, **options: Any) -> Layer:
    """A chain that opens with its input's scale and zero point, and closes with its output's."""
    source, output = match.input, match.output
    if kind is not layers.Quantize:
        source = match.quantized(source, *match.first.args[1:3])
    if kind is not layers.Dequantize:
        output = match.quantized(output, *match.calls[-1].args[-2:])
    return kind(inputs=(source,), output=output, **options).checked()


def read_leaky_relu(match: Match) -> Layer:
    return read_unary(layers.LeakyRelu, match, alpha=float(match.calls[1].attrs.alpha))


def read_resize_bilinear(match: Match) -> Layer:
    return read_unary(layers.ResizeBilinear, match, **matching.resize_options(match.calls[1].attrs, "linear"))


def read_softmax(match: Match) -> Layer:
    axis = int(match.find("nn.softmax").attrs.axis)
    Requirement.SOFTMAX_AXIS.check(axis in (-1, len(match.input.shape) - 1), f"axis {axis}")
    scaling = match.find("multiply")
    beta = match.constant(scaling.args[1]) if scaling else np.ones(())
    if beta is None or beta.size != 1:
        raise Requirement.SOFTMAX_BETA.broken_by("a tensor")
    return read_unary(layers.Softmax, match, beta=float(beta.item()))
