"""Operators that TVM's converters spell as opaque functions, or in forms that would keep them in float."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw import indexing, operators
from tvm_cmsis_ext.importers.nchw.builder import floats, reshape, transpose
from tvm_cmsis_ext.importers.nchw.operands import Constant
from tvm_cmsis_ext.importers.onnx.node import Converter, Node
from tvm_cmsis_ext.relax.expressions import shape_of


def _gemm(node: Node) -> Expr:
    first = transpose(node.data, [1, 0]) if node.get("transA") else node.data
    second = transpose(node.operand(1), [1, 0]) if node.get("transB") else node.operand(1)
    product = _scaled(_matmul(first, second), node.get("alpha", 1.0))
    term = node.optional(2)
    return product if term is None else op.add(product, _scaled(term, node.get("beta", 1.0)))


def _matmul(first: Expr, second: Expr) -> Expr:
    if shape_of(first)[-1:] != shape_of(second)[-2:][:1]:
        raise ModelError(f"shapes {shape_of(first)} and {shape_of(second)} cannot be multiplied")
    return op.matmul(first, second)


def _scaled(value: Expr, factor: float) -> Expr:
    return value if factor == 1 else op.multiply(value, floats(factor))


def _batch_normalization(node: Node) -> Expr:
    shape = (node.shape[1], *[1] * (len(node.shape) - 2))
    scale, offset, mean, variance = (reshape(node.operand(position), shape) for position in range(1, 5))
    return operators.batch_normalization(node.data, scale, offset, mean, variance, node.get("epsilon", 1e-5))


def _clip(node: Node) -> Expr:
    (low,), (high,) = node.setting(1, "min") or [-math.inf], node.setting(2, "max") or [math.inf]
    return operators.clip(node.data, low, high)


def _pad(node: Node) -> Expr:
    pads, axes = node.setting(1, "pads"), node.setting(3, "axes") or range(len(node.shape))
    if len(pads) != 2 * len(axes):
        raise ModelError(f"padding {pads} does not fit shape {node.shape}")
    widths = [(0, 0)] * len(node.shape)
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        widths[node.axis(axis)] = before, after
    return indexing.pad(node.data, widths, node.get("mode", "constant"), *node.setting(2, "value"))


def _slice(node: Node) -> Expr:
    starts, ends = node.setting(1, "starts"), node.setting(2, "ends")
    axes, steps = node.setting(3, "axes") or range(len(starts)), node.setting(4, "steps") or [1] * len(starts)
    data = node.data
    for axis, start, end, step in zip(map(node.axis, axes), starts, ends, steps, strict=True):
        data = indexing.gather(data, range(node.shape[axis])[start:end:step], axis)
    return data


def _split(node: Node) -> list[Expr]:
    axis = node.axis(node.get("axis", 0))
    length, share = node.shape[axis], -(-node.shape[axis] // node.output_count)
    even = [min(share, length - start) for start in range(0, length, share)]
    return indexing.split(node.data, node.setting(1, "split") or even, axis)


def _combined(combine: Callable[[Expr, Expr], Expr], node: Node) -> Expr:
    return reduce(combine, node.inputs)


def _gather(node: Node) -> Expr:
    axis, indices = node.axis(node.get("axis", 0)), node.operand(1)
    length = node.shape[axis]
    if known := Constant.of(indices):
        return indexing.take(node.data, np.where(known.values < 0, known.values + length, known.values), axis)
    # Negative indices count from the end, and no index may reach outside the tensor.
    return op.take(node.data, indices, axis, "wrap")


CONVERTERS: dict[str, Converter] = {
    "Gemm": _gemm,
    "MatMul": lambda node: _matmul(node.data, node.operand(1)),
    "BatchNormalization": _batch_normalization,
    "Clip": _clip,
    "Pad": _pad,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "PRelu": lambda node: operators.prelu(node.data, node.operand(1)),
    "Tile": lambda node: op.tile(node.data, node.setting(1, "repeats")),
    "Dropout": lambda node: node.data,
    "Sum": partial(_combined, op.add),
    "Max": partial(_combined, op.maximum),
    "Min": partial(_combined, op.minimum),
}
