"""Operators that move values without changing them."""

from functools import reduce

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw import indexing
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import reshape, transpose


def _pad(node: OnnxNode) -> Expr:
    pads, axes = node.setting(1, "pads"), node.setting(3, "axes") or range(len(node.shape))
    if len(pads) != 2 * len(axes):
        raise ModelError(f"padding {pads} does not fit shape {node.shape}")
    widths = [(0, 0)] * len(node.shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[node.axis(axis)] = before, after
    mode, value = node.get("mode", "constant"), node.optional(2)
    if value is None or Constant.of(value):
        return indexing.pad(node.data, widths, mode, *node.setting(2, "value"))
    padded = indexing.pad(node.data, widths, mode)
    places = [
        np.arange(length) - before for length, (before, _) in zip(shape_of(padded), widths, strict=True)
    ]
    inside = ((each >= 0) & (each < length) for each, length in zip(np.ix_(*places), node.shape, strict=True))
    is_kept = constant(reduce(np.logical_and, inside))
    return op.where(is_kept, padded, reshape(value, ())) if mode == "constant" else padded


def _concat(node: OnnxNode) -> Expr:
    parts = [part for part in node.inputs if 0 not in shape_of(part)]
    return parts[0] if len(parts) == 1 else op.concat(parts, node.axis(node.get("axis")))


def _unsqueeze(node: OnnxNode) -> Expr:
    return reshape(node.data, np.expand_dims(np.broadcast_to(0, node.shape), node.setting(1, "axes")).shape)


def _slice(node: OnnxNode) -> Expr:
    starts, ends = node.setting(1, "starts"), node.setting(2, "ends")
    axes, steps = node.setting(3, "axes") or range(len(starts)), node.setting(4, "steps") or [1] * len(starts)
    data = node.data
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        data = indexing.gather(data, range(node.shape[axis])[start:end:step], axis)
    return data


def _split(node: OnnxNode) -> list[Expr]:
    axis = node.axis(node.get("axis", 0))
    length, share = node.shape[axis], -(-node.shape[axis] // node.output_count)
    even = [min(share, length - start) for start in range(0, length, share)]
    return indexing.split(node.data, node.setting(1, "split") or even, axis)


def _gather(node: OnnxNode) -> Expr:
    axis, indices = node.axis(node.get("axis", 0)), node.operand(1)
    length = node.shape[axis]
    if known := Constant.of(indices):
        return indexing.take(node.data, np.where(known.values < 0, known.values + length, known.values), axis)
    # Negative indices count from the end, and no index may reach outside the tensor.
    return op.take(node.data, indices, axis, "wrap")


def _space_to_depth(node: OnnxNode) -> Expr:
    (images, channels, height, width), block = node.shape, node.get("blocksize")
    blocks = reshape(node.data, (images, channels, height // block, block, width // block, block))
    order = (0, 1, 3, 5, 2, 4) if node.get("mode") == "CRD" else (0, 3, 5, 1, 2, 4)
    return reshape(transpose(blocks, order), (images, channels * block**2, height // block, width // block))


CONVERTERS: dict[str, Converter] = {
    "Pad": _pad,
    "Concat": _concat,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "SpaceToDepth": _space_to_depth,
    "Tile": lambda node: op.tile(node.data, node.setting(1, "repeats")),
}
