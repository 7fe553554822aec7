"""Reads the operators that move codes without changing them."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relay.chains import Match

RESHAPES = ("reshape", "squeeze", "expand_dims", "nn.batch_flatten")
SELECTIONS = (*RESHAPES, "nn.max_pool2d", "transpose", "strided_slice")  # they only pick values


def read_pad(match: Match) -> layers.Pad:
    attrs, source, value = match.first.attrs, match.input, match.constant(match.first.args[1])
    widths = tuple((int(before), int(after)) for before, after in attrs.pad_width)
    if attrs.pad_mode != "constant" or value is None or value.size != 1 or np.min(widths) < 0:
        raise Requirement.CONSTANT_PAD.broken_by(f"mode {attrs.pad_mode}, value {value} and widths {widths}")
    code = int(value.astype(source.dtype).item())
    return match.layer(layers.Pad, widths=widths, value=code)


def read_concatenate(match: Match) -> Layer:
    call, output = match.first, match.output
    parts = tuple(match.tensors(call.args[0]))
    if call.op.name == "qnn.concatenate":
        scales, zero_points = (match.tensors(each) for each in call.args[1:3])
        known = (
            matching.quantization(scale.data, zero.data)
            for scale, zero in zip(scales, zero_points, strict=True)
        )
        parts = tuple(replace(part, quantization=each) for part, each in zip(parts, known, strict=True))
        output = match.quantized(output, *call.args[3:])
    axis = int(call.attrs.axis) % len(output.shape)
    return layers.Concatenate(inputs=parts, output=output, axis=axis).checked()


def read_transpose(match: Match) -> Layer:
    rank, order = len(match.input.shape), match.first.attrs.axes
    axes = tuple(int(axis) % rank for axis in order or reversed(range(rank)))
    return match.layer(layers.Transpose, axes=axes)


def read_tile(match: Match) -> Layer:
    shape = (1,) * (len(match.output.shape) - len(match.input.shape)) + match.input.shape
    return layers.Tile(inputs=(replace(match.input, shape=shape),), output=match.output).checked()


def read_slice(match: Match) -> Layer:
    attrs, shape = match.first.attrs, match.input.shape
    starts, steps = [0] * len(shape), [1] * len(shape)
    for position, axis in enumerate(map(int, attrs.axes or range(len(attrs.begin)))):
        if attrs.slice_mode == "end" and position < len(attrs.strides or ()):
            steps[axis] = int(attrs.strides[position])
        starts[axis], _, _ = slice(int(attrs.begin[position]), None, steps[axis]).indices(shape[axis])
    lengths = match.output.shape
    ranges = tuple(range(at, at + n * step, step) for at, n, step in zip(starts, lengths, steps, strict=True))
    return match.layer(layers.Slice, ranges=ranges)


def read_resize_nearest(match: Match) -> Layer:
    options = matching.resize_options(match.first.attrs, "nearest_neighbor")
    return match.layer(layers.ResizeNearest, **options)
