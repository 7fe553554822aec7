"""Writes quantized layers in the forms that the pattern table reads.

Relax has no quantized operators. A layer is a float operator between `dequantize` and `quantize`:

    real = qdq.conv2d(qdq.dequantize(x, source), qdq.weights(filters, scales), window)
    real = real + qdq.bias(offsets, source.scale, scales)
    y = qdq.quantize(qdq.clip(real, 0, 6), target, "int8")

Operators that only move or compare codes take them as they are.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from tvm import relax

from tvm_cmsis_ext.layers import Quantization, Window
from tvm_cmsis_ext.relax.expressions import constant


def dequantize(codes: relax.Expr, quantization: Quantization) -> relax.Expr:
    return relax.op.dequantize(codes, *_parameters(quantization.scale, quantization.zero_point))


def quantize(real: relax.Expr, quantization: Quantization, dtype: str = "int8") -> relax.Expr:
    return relax.op.quantize(real, *_parameters(quantization.scale, quantization.zero_point), out_dtype=dtype)


def quantize_to_int32(real: relax.Expr, quantization: Quantization) -> relax.Expr:
    """A quantize to int32, spelt out because Relax's refuses the type."""
    scale, zero_point = _parameters(quantization.scale, quantization.zero_point)
    return relax.op.add(relax.op.astype(relax.op.round(relax.op.divide(real, scale)), "int32"), zero_point)


def to_float(codes: relax.Expr, quantization: Quantization) -> relax.Expr:
    """A conversion that is a layer of its own: the cast keeps it out of any match with its readers."""
    return relax.op.astype(dequantize(codes, quantization), "float32")


def from_float(real: relax.Expr, quantization: Quantization, dtype: str = "int8") -> relax.Expr:
    """A quantize that is a layer of its own: the cast keeps it out of any match with its source."""
    return quantize(relax.op.astype(real, "float32"), quantization, dtype)


def weights(codes: np.ndarray, scales: ArrayLike, zero_points: ArrayLike = 0, axis: int = 0) -> relax.Expr:
    """A quantized constant, with one scale and zero point, or one for each index of `axis`."""
    return relax.op.dequantize(constant(codes), *_parameters(scales, zero_points), axis=axis)


def bias(codes: np.ndarray, input_scale: float, weight_scales: ArrayLike) -> relax.Expr:
    """A bias in units of the layer's sums. An int64 one is cast and scaled, since dequantize refuses it."""
    with np.errstate(all="ignore"):  # the layer's rules refuse such scales
        scales = np.float32(input_scale) * np.asarray(weight_scales, np.float32)
    if codes.dtype == np.int64:
        return relax.op.multiply(relax.op.astype(constant(codes), "float32"), constant(scales))
    return weights(codes, scales)


def clip(real: relax.Expr, low: float, high: float) -> relax.Expr:
    """A fused activation. Either bound may be infinite."""
    if (low, high) == (-math.inf, math.inf):
        return real
    if (low, high) == (0, math.inf):
        return relax.op.nn.relu(real)
    return relax.op.clip(real, float(low), float(high))


def conv2d(images: relax.Expr, filters: relax.Expr, window: Window, groups: int = 1) -> relax.Expr:
    """NHWC images by OHWI filters."""
    return relax.op.nn.conv2d(
        images, filters, window.stride, tuple(window.padding), window.dilation, groups, "NHWC", "OHWI"
    )


def pool_attributes(window: Window) -> dict[str, object]:
    """The keyword arguments of nn.max_pool2d or nn.avg_pool2d, for NHWC images."""
    return {
        "pool_size": window.kernel,
        "strides": window.stride,
        "padding": tuple(window.padding),
        "dilation": window.dilation,
        "layout": "NHWC",
    }


def hard_swish(real: relax.Expr) -> relax.Expr:
    gate = relax.op.clip(relax.op.add(real, relax.const(3.0)), 0.0, 6.0)
    return relax.op.divide(relax.op.multiply(real, gate), relax.const(6.0))


def prelu(real: relax.Expr, slopes: relax.Expr) -> relax.Expr:
    """Unlike nn.prelu, this form lets the slopes broadcast in any way."""
    return relax.op.where(relax.op.less(real, relax.const(0.0)), relax.op.multiply(real, slopes), real)


def lookup(codes: relax.Expr, table: np.ndarray, lowest_code: int) -> relax.Expr:
    """Any function of 8-bit codes, as a table that starts at the lowest code of their type."""
    indices = relax.op.subtract(relax.op.astype(codes, "int32"), relax.const(lowest_code))
    return relax.op.take(constant(table), indices, mode="clip")


def _parameters(scales: ArrayLike, zero_points: ArrayLike) -> tuple[relax.Expr, relax.Expr]:
    scales, zero_points = np.asarray(scales, np.float32), np.asarray(zero_points, np.int32)
    return constant(scales.squeeze()), constant(zero_points.squeeze())
