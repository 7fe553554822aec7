"""Operators that blend the values of one quantized tensor: average pools, sums, resizing and softmax."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form import weighted
from tvm_cmsis_ext.relax.normal_form.images import resize_images, window_of
from tvm_cmsis_ext.relax.operands import Coding, Quantized
from tvm_cmsis_ext.relax.rewriting import axes_of, channels_last, emit

_COARSE_SHARES, _FINE_SHARES = Coding(1 / 256, -128, "int8"), Coding(1 / 65536, -32768, "int16")


def lower(call: Call, target: Coding) -> Quantized | None:
    """The result in `target`, or in an int8 quantization from which a table gets there."""
    name, source = operator_of(call), Quantized.of(call.args[0]) if call.args else None
    if source is None:
        return None
    has_int16 = "int16" in (source.coding.dtype, target.dtype)
    if has_int16 and name not in (
        "sum",
        "nn.avg_pool2d",
    ):  # TFLM's int16 softmax and resize are steps from exact
        return None
    if name == "nn.softmax":
        return _softmax(source, axes_of(call)[0], target)
    if name == "sum":
        count = math.prod(shape_of(source.codes)[axis] for axis in axes_of(call))
        scaled = Quantized(
            source.codes, replace(source.quantization, scale=source.quantization.scale * count)
        )
        codes = emit(target.quantize(op.mean(scaled.real, axes_of(call), bool(call.attrs.keepdims))))
    elif name == "nn.avg_pool2d":
        codes = channels_last(source.codes, lambda x: _pool(source.with_codes(x), window_of(call), target))
    elif name == "image.resize2d" and call.attrs.method == "linear":
        codes = channels_last(
            source.codes,
            lambda x: _blend(source.with_codes(x), lambda real: resize_images(call, real), target),
        )
    else:
        return None
    return Quantized(codes, target)


def _pool(source: Quantized, window: Window, target: Coding) -> Expr:
    _, height, width, channels = shape_of(source.codes)
    pool = partial(op.nn.avg_pool2d, **qdq.pool_attributes(window))
    if source.coding == target or (window.needs_pad and "int16" in (source.coding.dtype, target.dtype)):
        return target.quantize(pool(source.real))
    if window.needs_pad:
        return _blend(source, pool, target)
    if window.kernel == window.extent == (height, width):
        return target.quantize(op.mean(source.real, [1, 2], keepdims=True))
    filters = weighted.Filters.uniform(channels, window.kernel, 1 / math.prod(window.kernel))
    return weighted.convolve(source, filters, window, target)


def _blend(source: Quantized, blend: Callable[[Expr], Expr], target: Coding) -> Expr:
    """Applies a layer that keeps its quantization, in int16 where `target` may need the fractions."""
    if source.coding == target:
        return target.quantize(blend(source.real))
    fine = Coding(source.quantization.scale / 128, 0, "int16")
    blended = fine.quantize(blend(qdq.dequantize(fine.quantize(source.real), fine)))
    return target.quantize(qdq.dequantize(blended, fine))


def _softmax(source: Quantized, axis: int, target: Coding) -> Quantized:
    """A softmax, whose output has a fixed scale in either type: int8 serves unless `target` is finer."""
    fixed = _COARSE_SHARES if target.scale >= _COARSE_SHARES.scale else _FINE_SHARES
    codes = channels_last(
        source.codes, lambda x: fixed.quantize(op.nn.softmax(source.with_codes(x).real)), axis
    )
    if fixed is _COARSE_SHARES:
        return Quantized(codes, fixed)
    return Quantized(emit(target.quantize(qdq.dequantize(codes, fixed))), target)
