"""Operators that move values, where TVM's converter lacks them or differs from TFLM."""

import math
from collections.abc import Sequence

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite import formulas
from tvm_cmsis_ext.importers.tflite.arithmetic import requantized
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant


def fill(node: RelaxNode) -> relax.Expr:
    return relax.op.broadcast_to(node.input(1), node.integers(0))


def expand_dims(node: RelaxNode) -> relax.Expr:
    return relax.op.expand_dims(node.input(), node.integers(1))


def concatenation(node: RelaxNode) -> relax.Expr:
    options, output = node.operator.options("ConcatenationOptions"), node.output
    positions = [position for position in range(len(node.operator.inputs)) if 0 not in node.shape(position)]
    parts = [requantized(node.input(position), node.tensor(position), output) for position in positions]
    return relax.op.concat(parts, options.Axis())


def gather_nd(node: RelaxNode) -> relax.Expr:
    """A gather from the input with its indexed axes joined."""
    (*_, depth), indices = node.shape(1), array_of(node.input(1))
    lengths, rest = node.shape()[:depth], node.shape()[depth:]
    if len(lengths) != depth or (indices is not None and not np.all((indices >= 0) & (indices < lengths))):
        raise ModelError(f"its indices reach outside its input of shape {node.shape()}")
    strides = np.array(strides_of(lengths), node.tensor(1).dtype)
    if indices is None:
        last = constant(np.array(lengths, strides.dtype) - 1)
        inside = relax.op.minimum(relax.op.maximum(node.input(1), constant(np.zeros_like(strides))), last)
        places = relax.op.sum(relax.op.multiply(inside, constant(strides)), -1)
    else:
        places = constant(np.asarray(indices @ strides))
    return relax.op.take(relax.op.reshape(node.input(), (math.prod(lengths), *rest)), places, 0, mode="clip")


def embedding_lookup(node: RelaxNode) -> relax.Expr:
    table, rows = node.tensor(1), formulas.picked(node, 1, 0)
    if table.scales.size > 1:
        raise ModelError("its table has several scales, and TFLM reads only one; quantize it as a whole")
    return rows if table.dtype == node.output.dtype else qdq.to_float(rows, table.quantization)


def classify(node: RelaxNode) -> list[relax.Expr]:
    """Whether each of the chosen scores reaches its threshold, and those scores."""
    scores = formulas.picked(node, 0, 1)
    return [relax.op.greater_equal(scores, node.input(2)), scores]


def broadcast_shapes(node: RelaxNode) -> relax.Expr:
    return constant(np.array(np.broadcast_shapes(node.integers(0), node.integers(1)), node.output.dtype))


def pad(node: RelaxNode) -> relax.Expr:
    return _padded(node, node.array(1), node.array(2).item() if node.has_input(2) else None)


def space_to_batch(node: RelaxNode) -> relax.Expr:
    """Pads with the zero point, as the specification says. TFLM pads with uninitialised memory."""
    block, widths = node.integers(1), node.array(2).reshape(-1, 2)
    batch, *lengths = node.shape()
    spatial, rest = np.add(lengths[: len(block)], widths.sum(axis=1)).tolist(), lengths[len(block) :]
    if min(block) < 1 or any(length % step for length, step in zip(spatial, block, strict=True)):
        raise ModelError(f"its blocks of {block} do not divide its padded input of {spatial}")
    counts = [length // step for length, step in zip(spatial, block, strict=True)]
    padded = _padded(node, np.pad(widths, ((1, len(rest)), (0, 0))))
    cells = relax.op.reshape(padded, (batch, *_interleaved(counts, block), math.prod(rest)))
    last = 2 * len(block) + 1
    phases = relax.op.permute_dims(cells, [*range(2, last, 2), 0, *range(1, last, 2), last])
    return relax.op.reshape(phases, (batch * math.prod(block), *counts, *rest))


def batch_to_space(node: RelaxNode) -> relax.Expr:
    block, crops = node.integers(1), node.array(2).reshape(-1, 2)
    (phases, *lengths), rank = node.shape(), len(block)
    if min(block) < 1 or phases % math.prod(block) or crops.min() < 0:
        raise ModelError(f"its blocks of {block} and crops of {crops.tolist()} do not fit {node.shape()}")
    batch, counts, rest = phases // math.prod(block), lengths[:rank], lengths[rank:]
    cells = relax.op.reshape(node.input(), (*block, batch, *counts, math.prod(rest)))
    order = [rank, *_interleaved(range(rank + 1, 2 * rank + 1), range(rank)), 2 * rank + 1]
    spatial = np.multiply(counts, block)
    whole = relax.op.reshape(relax.op.permute_dims(cells, order), (batch, *spatial.tolist(), *rest))
    stops = np.maximum(spatial - crops[:, 1], 0).tolist()
    return relax.op.strided_slice(whole, list(range(1, rank + 1)), crops[:, 0].tolist(), stops)


def _padded(node: RelaxNode, widths: np.ndarray, value: float | None = None) -> relax.Expr:
    if widths.shape != (len(node.shape()), 2) or widths.min() < 0:
        raise ModelError(f"its padding {widths.tolist()} does not fit its input of shape {node.shape()}")
    if value is None:
        value = node.output.quantization.zero_point if node.output.is_quantized else 0
    return relax.op.nn.pad(node.input(), widths.ravel().tolist(), pad_value=value)


def _interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second, strict=True) for item in pair]
