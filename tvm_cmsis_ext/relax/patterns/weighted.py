"""Convolutions and matrix products."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax.dpl import DFPattern, is_const, wildcard

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.layers import BatchMatMul, FullyConnected, Layer
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.constants import along
from tvm_cmsis_ext.relax.expressions import (
    array_of,
    is_constant,
    operator_of,
    shape_of,
    values_of,
)
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.patterns.vocabulary import (
    activated_codes,
    call,
    codes,
    optional,
    pattern,
    plain,
    real,
)
from tvm_cmsis_ext.relax.rewriting import axes_of

SCALE_TOLERANCE = 1e-6  # a few float32 roundings


def _weighted(operator: str) -> DFPattern:
    bias = real() | call("multiply", call("astype", is_const()), is_const()) | wildcard()
    sums = optional("add", call(operator, real(), real()), bias)
    return activated_codes(sums) | optional("clip", call("astype", call("round", sums)))


@pattern("nn.conv2d", _weighted("nn.conv2d"))
def qnn_conv2d(match: Match) -> Layer:
    """quantize(clip?(add?(nn.conv2d(dequantize(x), dequantize(weights)), bias))), then clip?"""
    return _convolution(match, match.call("nn.conv2d"), matching.convolution)


@pattern("nn.conv2d_transpose", _weighted("nn.conv2d_transpose"))
def qnn_conv2d_transpose(match: Match) -> Layer:
    """As qnn_conv2d, with nn.conv2d_transpose."""
    return _convolution(match, match.call("nn.conv2d_transpose"), matching.transposed_convolution)


def _convolution(match: Match, product: relax.Call, read: Callable[..., Layer]) -> Layer:
    source, attrs = match.operand(product.args[0]), product.attrs
    weights, bias = _constants(match, product, str(attrs.kernel_layout).find("O"))
    return read(
        source, match.output, weights, bias, attrs, activation=match.activation, rounding=match.rounding
    )


@pattern("matmul", _weighted("matmul"))
def qnn_fully_connected(match: Match) -> Layer:
    """As qnn_conv2d, with matmul and weights of shape (depth, outputs)."""
    product = match.call("matmul")
    Requirement.MATRIX_WEIGHTS.check(len(shape_of(product.args[1])) == 2, shape_of(product.args[1]))
    weights, bias = _constants(match, product, channel_axis=1)
    source = match.operand(product.args[0])
    weights = replace(weights, values=weights.codes().T)
    return matching.weighted_layer(
        FullyConnected, source, match.output, weights, bias, match.rounding, activation=match.activation
    )


@pattern("matmul", codes(call("matmul", real(), call("dequantize", call("permute_dims")))))
def qnn_batch_matmul_transposed(match: Match) -> Layer:
    """quantize(matmul(dequantize(x), dequantize(permute_dims(y)))), with y's last two axes swapped"""
    swap = match.call("permute_dims")
    *batch, rows, columns = range(max(swap.ty.ndim, 2))
    Requirement.FORMULA.check(axes_of(swap) == (*batch, columns, rows), "others")
    return match.layer(BatchMatMul, *match.call("matmul").args, second_is_transposed=True)


qnn_batch_matmul = plain(
    BatchMatMul,
    "matmul",
    codes(call("matmul", real(), real())),
    "quantize(matmul(dequantize(x), dequantize(y)))",
)


def _constants(
    match: Match, product: relax.Call, channel_axis: int
) -> tuple[matching.Weights, np.ndarray | None]:
    """The weights and the bias."""
    matching.require_nhwc(getattr(product.attrs, "data_layout", "NHWC"))
    dequantize = match.value_of(product.args[1])
    weights = matching.Weights(*map(array_of, dequantize.args))
    shape = weights.codes().shape
    scales = weights.channel_scales(match.output.channels)
    axis = dequantize.attrs.axis % len(shape)
    Requirement.WEIGHT_SCALES.check(scales.size == 1 or axis == channel_axis, f"scales along axis {axis}")
    return weights, _bias_codes(match, product, scales)


def _bias_codes(match: Match, product: relax.Call, weight_scales: np.ndarray) -> np.ndarray | None:
    """The bias in whole units of the layer's sums; None if it is not a constant."""
    source, addition = match.operand(product.args[0]), match.find("add")
    dtype = np.int64 if source.dtype == "int16" else np.int32
    if addition is None:
        return np.zeros(1, dtype)
    Requirement.BIAS_SHAPE.check(shape_of(addition) == shape_of(product), "a bias that widens the output")
    bias = next(term for term in map(match.value_of, addition.args) if not term.same_as(product))
    units = np.float32(source.scale) * weight_scales
    if is_constant(bias):
        values, scales = values_of(bias), np.ones(1)
    elif operator_of(bias) == "multiply":
        scale, cast = sorted(map(match.value_of, bias.args), key=operator_of)
        values, scales = values_of(cast.args[0]), values_of(scale)
    elif operator_of(bias) == "dequantize" and all(map(is_constant, bias.args)):
        values, scales, points = map(values_of, bias.args)
        scales, points = (along(part, bias.attrs.axis, values.ndim) for part in (scales, points))
        values = values.astype(np.int32) - points.astype(np.int32)
    else:
        return None
    is_channel_last = values.size == 1 or values.size == values.shape[-1]
    Requirement.BIAS_SHAPE.check(is_channel_last, f"shape {values.shape}")
    if values.dtype.kind == "i" and np.allclose(scales, units, SCALE_TOLERANCE, 0):
        return values
    with np.errstate(all="ignore"):
        steps = values.astype(np.float64) * scales / units
    is_whole = np.allclose(steps, np.rint(steps), SCALE_TOLERANCE, 0) and np.abs(steps).max() < 2**31
    Requirement.BIAS_SCALE.check(is_whole, "a bias between two steps")
    return np.rint(steps).astype(dtype)
