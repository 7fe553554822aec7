"""Gathers and scatters, by places in the flattened tensor. An index wraps, so none reaches outside it."""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw import assigning, indexing
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.relax.expressions import array_of, constant, shape_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import behind, emit, reshape

_MOST_ROUNDS = 8  # updates of one place that are still made by copies


def _places(indices: Expr, lengths: Sequence[int], strides: Sequence[int], offsets: np.ndarray) -> Expr:
    """indices . strides + offsets. The last axis of `indices` runs along `lengths`."""
    limits, steps = np.array(lengths, np.int64), np.array(strides, np.int64)
    if known := Constant.of(indices):
        if np.any((known.values < -limits) | (known.values >= limits)):
            raise ModelError(f"its indices leave axes of lengths {list(lengths)}")
        return constant(np.asarray(known.values % limits @ steps + offsets, np.int64))
    wrapped = op.floor_mod(op.astype(indices, "int32"), constant(limits.astype(np.int32)))
    terms = emit(op.multiply(wrapped, constant(steps.astype(np.int32))))
    places = reduce(
        op.add, (indexing.take(terms, np.array(axis), len(shape_of(terms)) - 1) for axis in range(len(steps)))
    )
    return emit(op.add(places, constant(np.asarray(offsets, np.int32))))


def _element_places(node: OnnxNode) -> Expr:
    axis, shape, strides = node.axis(node.get("axis", 0)), shape_of(node.operand(1)), strides_of(node.shape)
    others = np.indices(shape)
    others[axis] = 0
    offsets = np.ravel_multi_index(tuple(others), node.shape)
    return _places(reshape(node.operand(1), (*shape, 1)), [node.shape[axis]], [strides[axis]], offsets)


def _taken(rows: Expr, places: Expr) -> Expr:
    known = array_of(places)
    return op.take(rows, places, 0, "clip") if known is None else indexing.take(rows, known, 0)


def _gather_elements(node: OnnxNode) -> Expr:
    """Indices that are the same all along the other axes, as a head spreads them, pick whole rows."""
    axis, indices, shape = node.axis(node.get("axis", 0)), node.operand(1), shape_of(node.operand(1))
    unspread = behind(indices, "broadcast_to", "tile")
    line = indices if unspread is None else unspread
    is_line = math.prod(shape_of(line)) == shape[axis] and shape_of(line)[axis - len(shape) :][:1] == (
        shape[axis],
    )
    is_line = is_line and len(shape_of(line)) >= len(shape) - axis
    if is_line and shape == (*node.shape[:axis], shape[axis], *node.shape[axis + 1 :]):
        return node.call("Gather", node.data, reshape(line, [shape[axis]]), axis=axis)
    return _taken(reshape(node.data, [-1]), _element_places(node))


def _gather_nd(node: OnnxNode) -> Expr:
    (*picks, depth), batch = shape_of(node.operand(1)), node.get("batch_dims", 0)
    lengths = node.shape[batch : batch + depth]
    if node.shape[:batch] != tuple(picks[:batch]) or len(lengths) != depth:
        raise ModelError(f"indices of shape {(*picks, depth)} do not fit shape {node.shape}")
    if depth == 1 and math.prod(picks[:batch]) == 1:
        return node.call("Gather", reshape(node.data, node.shape[batch:]), reshape(node.operand(1), picks))
    firsts = np.arange(math.prod(picks[:batch])).reshape(picks[:batch] + [1] * len(picks[batch:]))
    places = _places(node.operand(1), lengths, strides_of(lengths), firsts * math.prod(lengths))
    return _taken(reshape(node.data, (-1, *node.shape[batch + depth :])), places)


def _scattered(node: OnnxNode, data: Expr, places: Expr, updates: Expr) -> Expr:
    if math.prod(shape_of(places)) != math.prod(shape_of(updates)):
        raise ModelError(f"updates of shape {shape_of(updates)} do not fit its indices")
    reduction = node.get("reduction", "none").replace("none", "update")
    known = array_of(places)
    if (
        known is not None
        and (copied := _by_copies(node, data, known.ravel(), updates, reduction)) is not None
    ):
        return copied
    flat = (reshape(each, [-1]) for each in (data, places, updates))
    return op.reshape(op.scatter_elements(*flat, 0, reduction), shape_of(data))


def _by_copies(node: OnnxNode, data: Expr, places: np.ndarray, updates: Expr, reduction: str) -> Expr | None:
    """A scatter to constant places, in rounds that each update a place once; None if it takes many."""
    order = np.argsort(places, kind="stable")
    rounds = np.empty_like(order)
    rounds[order] = np.arange(places.size) - np.searchsorted(places[order], places[order])
    if rounds.max(initial=0) >= _MOST_ROUNDS:
        return None
    for number in np.unique(rounds):
        chosen = np.flatnonzero(rounds == number)
        values = assigning.picked(updates, chosen)
        if reduction != "update":
            old = assigning.picked(data, places[chosen])
            values = node.call(reduction.title(), old, reshape(values, shape_of(old)))
        data = assigning.assigned(data, places[chosen], values)
    return data


def _scatter_nd(node: OnnxNode) -> Expr:
    *picks, depth = shape_of(node.operand(1))
    indices, within = reshape(node.operand(1), (*picks, 1, depth)), np.arange(math.prod(node.shape[depth:]))
    places = _places(indices, node.shape[:depth], strides_of(node.shape)[:depth], within)
    return _scattered(node, node.data, places, node.operand(2))


def _max_unpool(node: OnnxNode) -> Expr:
    kernel = np.array(node.get("kernel_shape"))
    pads = np.reshape(node.get("pads", [0] * 2 * kernel.size), (2, -1)).sum(axis=0)
    lengths = (np.array(node.shape[2:]) - 1) * node.get("strides", 1) + kernel - pads
    shape = node.setting(2, "output_shape") or [*node.shape[:2], *lengths.tolist()]
    places = _places(reshape(node.operand(1), (-1, 1)), [math.prod(shape)], [1], np.zeros(1))
    return _scattered(node, emit(op.broadcast_to(node.number(0), shape)), places, node.data)


def _one_hot(node: OnnxNode) -> Expr:
    (depth,), values = map(int, node.setting(1, "depth")), np.asarray(node.array(2))
    axis = node.get("axis", -1) % (len(node.shape) + 1)
    indices = op.astype(op.expand_dims(node.data, axis), "int64")
    classes = np.arange(depth, dtype=np.int64).reshape(-1, *[1] * (len(node.shape) - axis))
    is_hot = op.logical_or(op.equal(indices, constant(classes)), op.equal(indices, constant(classes - depth)))
    return op.where(is_hot, constant(values[1]), constant(values[0]))


def _scatter_elements(node: OnnxNode) -> Expr:
    return _scattered(node, node.data, _element_places(node), node.operand(2))


CONVERTERS: dict[str, Converter] = {
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "MaxUnpool": _max_unpool,
    "OneHot": _one_hot,
}
