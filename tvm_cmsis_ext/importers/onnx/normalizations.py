"""Normalizations whose converters in TVM lack outputs, misread the scale, or divide by zero."""

from collections.abc import Sequence

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.importers.nchw import operators
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.onnx.types import Type
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, reshape


def _moments(data: Expr, axes: Sequence[int]) -> tuple[Expr, Expr]:
    """The mean and the variance."""
    mean = emit(op.mean(data, list(axes), keepdims=True))
    return mean, emit(op.variance(data, list(axes), keepdims=True))


def _per_channel(node: OnnxNode, position: int, rank: int) -> Expr:
    """An operand, shaped to broadcast from axis 1 on. With `spatial` 0 it has the later axes too."""
    shape = shape_of(values := node.operand(position))
    return reshape(values, (*shape, *[1] * (rank - 1 - len(shape))))


def _batch(node: OnnxNode) -> Expr:
    scale, offset, mean, variance = (
        _per_channel(node, position, len(node.shape)) for position in range(1, 5)
    )
    return operators.batch_normalization(node.data, scale, offset, mean, variance, node.get("epsilon", 1e-5))


def _standardized(node: OnnxNode, data: Expr, axes: Sequence[int]) -> list[Expr]:
    """The standard scores, the mean, and the inverse of the standard deviation."""
    mean, variance = _moments(data, axes)
    factor = emit(
        op.divide(node.number(1), op.sqrt(op.add(variance, node.number(node.get("epsilon", 1e-5)))))
    )
    return [op.multiply(op.subtract(data, mean), factor), mean, factor]


def _layer(node: OnnxNode) -> list[Expr]:
    axes = list(range(node.axis(node.get("axis", -1)), len(node.shape)))
    shape, offset = node.shape[axes[0] :], node.optional(2)
    offset = constant(np.zeros(shape, dtype_of(node.data))) if offset is None else offset
    standard, *statistics = _standardized(node, node.data, axes)
    if shape_of(node.operand(1)) == shape_of(offset) == shape and dtype_of(node.data) == "float32":
        result = op.nn.layer_norm(node.data, node.operand(1), offset, axes, node.get("epsilon", 1e-5))
    else:
        result = op.add(op.multiply(standard, node.operand(1)), offset)
    stash = Type.DOUBLE if node.get("stash_type") == Type.DOUBLE else Type.FLOAT
    return [result, *(node.call("Cast", each, to=stash) for each in statistics[: node.output_count - 1])]


def _group(node: OnnxNode) -> Expr:
    """Before opset 21, the scale and the offset have a value for each group, not for each channel."""
    groups = node.get("num_groups", node.shape[1])
    grouped = reshape(node.data, (node.shape[0], groups, node.shape[1] // groups, -1))
    scale, offset = (reshape(node.operand(position), (groups, -1, 1)) for position in (1, 2))
    standard = _standardized(node, grouped, [2, 3])[0]
    return op.reshape(op.add(op.multiply(standard, scale), offset), node.shape)


def _mean_variance(node: OnnxNode) -> Expr:
    """At zero variance the divisor is next to nothing, but the data less its first value is all zeros."""
    axes = [node.axis(axis) for axis in node.get("axes", (0, 2, 3))]
    data = emit(op.subtract(node.data, op.strided_slice(node.data, axes, [0] * len(axes), [1] * len(axes))))
    mean, variance = _moments(data, axes)
    spread = op.add(op.sqrt(variance), node.number(node.get("epsilon", 1e-9)))
    return op.divide(op.subtract(data, mean), spread)


def _embedding(node: OnnxNode) -> Expr:
    """The sum of the embeddings of words, places and any segments, normalized."""
    places = node.optional(8)
    places = constant(np.arange(node.shape[1], dtype=np.int64)) if places is None else places
    lookups = [(node.operand(2), node.data), (node.operand(3), places), (node.optional(4), node.optional(1))]
    total = node.call("Sum", *(node.call("Gather", table, ids) for table, ids in lookups if ids is not None))
    return node.call("LayerNormalization", total, *node.inputs[5:7], epsilon=node.get("epsilon", 1e-12))


def _by_length(node: OnnxNode) -> Expr:
    """A vector of zeros stays one."""
    reduction = "ReduceL1" if node.get("p", 2) == 1 else "ReduceL2"
    length = node.call(reduction, node.data, constant(np.array([node.axis(node.get("axis", -1))])))
    zero = node.number(0)
    return op.multiply(node.data, op.where(op.greater(length, zero), op.divide(node.number(1), length), zero))


CONVERTERS: dict[str, Converter] = {
    "BatchNormalization": _batch,
    "LayerNormalization": _layer,
    "EmbedLayerNormalization": _embedding,
    "GroupNormalization": _group,
    "LpNormalization": _by_length,
    "MeanVarianceNormalization": _mean_variance,
}
