"""Operators that move values without changing them."""

from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax.dpl import wildcard

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.layers import Interval, Layer
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.constants import RESHAPES
from tvm_cmsis_ext.relax.expressions import dtype_of, operator_of, shape_of, slices_of
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.patterns.vocabulary import call, codes, pattern, plain, real
from tvm_cmsis_ext.relax.rewriting import axes_of

_RESHAPES = " ".join(RESHAPES)


reshape = plain(
    layers.Reshape, _RESHAPES, call(_RESHAPES), "reshape(x), flatten(x), squeeze(x) or expand_dims(x)"
)


@pattern("permute_dims", call("permute_dims"))
def transpose(match: Match) -> Layer:
    """permute_dims(x)"""
    transposition = match.call("permute_dims")
    return match.layer(layers.Transpose, *transposition.args, axes=axes_of(transposition))


@pattern("nn.pad", call("nn.pad"))
def pad(match: Match) -> Layer:
    """nn.pad(x) of codes or float32, with a constant"""
    padding = match.call("nn.pad")
    attrs, dtype = padding.attrs, dtype_of(padding)
    is_code = "int" in dtype and Interval.of_type(dtype).clamp(attrs.pad_value) == attrs.pad_value
    found = f"{attrs.pad_mode} padding of {dtype} with {attrs.pad_value}"
    Requirement.CONSTANT_PAD.check(attrs.pad_mode == "constant" and (is_code or dtype == "float32"), found)
    widths = np.reshape([int(width) for width in attrs.pad_width], (-1, 2)).tolist()
    return match.layer(
        layers.Pad,
        *padding.args,
        widths=tuple(map(tuple, widths)),
        value=(int if is_code else float)(attrs.pad_value),
    )


@pattern("concat", call("concat"))
def concatenate(match: Match) -> Layer:
    """concat((x, y, ...))"""
    parts, axis = match.call("concat").args[0], match.call("concat").attrs.axis
    Requirement.CONCATENATION.check(isinstance(parts, relax.Tuple) and axis is not None, "a flattened tuple")
    return match.layer(layers.Concatenate, *parts.fields, axis=int(axis) % len(match.output.shape))


@pattern("strided_slice flip", call("strided_slice flip"))
def strided_slice(match: Match) -> Layer:
    """strided_slice(x) or flip(x). Each part of a split becomes one."""
    cut = match.calls[0]
    slices = {int(cut.attrs.axis): slice(None, None, -1)} if operator_of(cut) == "flip" else slices_of(cut)
    ranges = [range(length) for length in shape_of(cut.args[0])]
    for axis, part in slices.items():
        ranges[axis] = ranges[axis][part]
    return match.layer(layers.Slice, cut.args[0], ranges=tuple(ranges))


@pattern("tile broadcast_to", call("tile broadcast_to"))
def tile(match: Match) -> Layer:
    """tile(x) or broadcast_to(x)"""
    source, output = match.operand(match.calls[0].args[0]), match.output
    shape = (1,) * (len(output.shape) - len(source.shape)) + source.shape
    return layers.Tile(inputs=(source.reshaped(shape),), output=output).checked()


@pattern("take", call("take", real() | wildcard(), wildcard()))
def gather(match: Match) -> Layer:
    """take(x, indices, axis), in mode clip or wrap"""
    take = match.call("take")
    (source, indices), axis = map(match.operand, take.args), take.attrs.axis
    is_plain = take.attrs.mode in ("clip", "wrap") and axis is not None and match.find("dequantize") is None
    Requirement.GATHER.check(is_plain, "another form")
    column = replace(indices, shape=(*indices.shape, 1))  # so that each index may be a row
    axis = int(axis) % len(source.shape)
    return layers.Gather(
        inputs=(source, column), output=match.output, axis=axis, wraps=take.attrs.mode == "wrap"
    ).checked()


where = plain(
    layers.Select,
    "where",
    call("where", wildcard(), wildcard(), wildcard()),
    "where(condition, x, y) of codes",
)


@pattern("image.resize2d", codes(call("image.resize2d", real())))
def qnn_resize_bilinear(match: Match) -> Layer:
    """quantize(image.resize2d(dequantize(x), method="linear"))"""
    return _read_resize(
        match, layers.ResizeBilinear, "linear", exact_places=match.rounding is not Rounding.TFLM
    )


@pattern("image.resize2d", call("image.resize2d"))
def resize_nearest(match: Match) -> Layer:
    """image.resize2d(x, method="nearest_neighbor") of codes"""
    return _read_resize(match, layers.ResizeNearest, "nearest_neighbor")


def _read_resize(match: Match, kind: type[layers.Resize], method: str, **fields: bool) -> Layer:
    resize = match.call("image.resize2d")
    return match.layer(kind, resize.args[0], **matching.resize_options(resize.attrs, method), **fields)
