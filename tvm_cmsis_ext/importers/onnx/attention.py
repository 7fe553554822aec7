"""Attention, as the standard and onnxruntime each define it, and rotary embeddings: as simpler operators."""

import math
from functools import partial

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw import indexing
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.onnx.types import Type
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, floats, reshape, transpose

_SWAP = (0, 2, 1, 3)  # of heads and steps


def _by_head(values: Expr, heads: int | None) -> Expr:
    """(batch, steps, heads * depth) as (batch, heads, steps, depth)."""
    if len(shape_of(values)) == 4:
        return values
    batch, steps, width = shape_of(values)
    if not heads or width % heads:
        raise ModelError(f"{width} values cannot be shared among {heads or 0} heads")
    return transpose(reshape(values, (batch, steps, heads, width // heads)), _SWAP)


def _by_step(values: Expr) -> Expr:
    """(batch, heads, steps, depth) as (batch, steps, heads * depth)."""
    batch, heads, steps, depth = shape_of(values)
    return reshape(transpose(values, _SWAP), (batch, steps, heads * depth))


def _grouped_product(left: Expr, right: Expr) -> Expr:
    """Neighbouring heads of `left` that share a head of `right` are one taller matrix."""
    (batch, heads, steps, depth), groups = shape_of(left), shape_of(right)[1]
    if heads % groups:
        raise ModelError(f"its {heads} heads of queries cannot share {groups} heads of keys")
    product = emit(op.matmul(reshape(left, (batch, groups, heads // groups * steps, depth)), right))
    return reshape(product, (batch, heads, steps, shape_of(right)[-1]))


def _scores(node: OnnxNode, queries: Expr, keys: Expr) -> Expr:
    scale = node.get("scale") or shape_of(queries)[-1] ** -0.5
    return emit(op.multiply(_grouped_product(queries, transpose(keys, (0, 1, 3, 2))), floats(scale)))


def _hidden_below(node: OnnxNode, bias: Expr, values: Expr, least: Expr, fill: float = -math.inf) -> Expr:
    return node.call("Where", node.call("Less", values, least), floats(fill), bias)


def _per_sequence(node: OnnxNode, lengths: Expr) -> Expr:
    """Numbers of steps, as floats that broadcast against the scores."""
    return node.call("Reshape", node.call("Cast", lengths, to=Type.FLOAT), constant(np.array([-1, 1, 1, 1])))


def _bias(node: OnnxNode, steps: int, length: int) -> Expr:
    """What the mask, causality and the window add to the scores of `steps` queries for `length` keys."""
    bias, mask, lengths = floats([0]), node.optional(3), node.optional(6)
    if mask is not None:
        is_flags = dtype_of(mask) == "bool"
        bias = node.call("Where", mask, floats(0), floats(-math.inf)) if is_flags else mask
        if missing := length - shape_of(bias)[-1]:
            bias = node.call(
                "Concat", bias, floats(np.full((*shape_of(bias)[:-1], missing), -math.inf)), axis=-1
            )
    start = floats(0 if node.optional(4) is None else shape_of(node.operand(4))[2])
    if lengths is not None:
        lengths = _per_sequence(node, lengths)
        bias = _hidden_below(node, bias, lengths, floats(np.arange(length) + 1))
        start = node.call("Sub", lengths, floats(steps))
    ahead = np.arange(length) - np.arange(steps)[:, None]  # of its query, that a key lies if `start` is 0
    if (most := 0 if node.get("is_causal") else node.get("right_window_size", -1)) >= 0:
        bias = _hidden_below(node, bias, start, floats(ahead - most))
    if (most := node.get("left_window_size", -1)) >= 0:
        bias = _hidden_below(node, bias, floats(ahead + most), start)
    return bias


def _shares(scores: Expr, bias: Expr) -> Expr:
    """A query from which every key is hidden gets zeros."""
    shares, known = emit(op.nn.softmax(scores)), array_of(bias)
    if known is not None and np.isfinite(known).any(axis=-1).all():
        return shares
    best = op.max(bias, -1, keepdims=True) if known is None else constant(known.max(-1, keepdims=True))
    return emit(op.where(op.greater(best, floats(-math.inf)), shares, floats(0)))


def _biased(scores: Expr, bias: Expr) -> Expr:
    known = array_of(bias)
    return scores if known is not None and not known.any() else emit(op.add(scores, bias))


def _standard(node: OnnxNode) -> list[Expr]:
    def with_past(position: int) -> Expr:
        new, past = _by_head(node.operand(position), node.get("kv_num_heads")), node.optional(position + 3)
        return new if past is None else node.call("Concat", past, new, axis=2)

    queries, keys, values = _by_head(node.data, node.get("q_num_heads")), with_past(1), with_past(2)
    capped = scores = _scores(node, queries, keys)
    if (cap := node.get("softcap", 0)) > 0:
        capped = emit(op.multiply(op.tanh(op.multiply(scores, floats(1 / cap))), floats(cap)))
    bias = _bias(node, *shape_of(scores)[2:])
    biased = _biased(capped, bias)
    shares = _shares(biased, bias)
    result = _grouped_product(shares, values)
    shown = (scores, capped, biased, shares)[node.get("qk_matmul_output_mode", 0)]
    return [_by_step(result) if len(node.shape) == 3 else result, keys, values, shown]


def _with_projections(node: OnnxNode) -> Expr:
    """onnxruntime's Attention, which makes the queries, keys and values from one input."""
    if node.optional(4) is not None:
        raise ModelError("its past keys and values are not supported; export the standard's Attention")
    (batch, steps, _), weights = node.shape, node.operand(1)
    projected = node.call("MatMul", node.data, weights)
    if node.optional(2) is not None:
        projected = node.call("Add", projected, node.operand(2))
    parts = indexing.split(projected, node.get("qkv_hidden_sizes") or [shape_of(weights)[1] // 3] * 3, 2)
    queries, keys, values = (_by_head(part, node.get("num_heads")) for part in parts)
    bias, places = floats(0), np.arange(steps)
    hidden_below = partial(_hidden_below, node, fill=node.get("mask_filter_value", -1e4))
    if (mask := node.optional(3)) is not None and len(shape_of(mask)) > 1:
        flags = reshape(node.call("Cast", mask, to=Type.FLOAT), (batch, 1, -1, steps))
        bias = hidden_below(bias, flags, floats(1))
    elif mask is not None:  # where each sequence ends, and then perhaps where each starts
        ends, *starts = indexing.split(mask, [batch] * (shape_of(mask)[0] // batch), 0)
        bias = hidden_below(bias, _per_sequence(node, ends), floats(places + 1))
        if starts:
            bias = hidden_below(bias, floats(places), _per_sequence(node, *starts))
    if node.get("unidirectional"):
        bias = _hidden_below(node, bias, floats(places[:, None]), floats(places))
    if node.optional(5) is not None:
        bias = node.call("Add", bias, node.operand(5))
    shares = emit(op.nn.softmax(_biased(_scores(node, queries, keys), bias)))
    return _by_step(_grouped_product(shares, values))


def _rotary_embedding(node: OnnxNode) -> Expr:
    data, head_axis = node.data, 1
    if len(node.shape) == 3:
        data, head_axis = reshape(data, (*node.shape[:2], node.get("num_heads", 0), -1)), 2
    depth, places = shape_of(data)[3], node.optional(3)
    turned = node.get("rotary_embedding_dim") or depth

    def angles(cache: Expr) -> Expr:
        rows = cache if places is None else node.call("Gather", cache, places)
        return node.call("Unsqueeze", rows, constant(np.array([head_axis])))

    cos, sin = angles(node.operand(1)), angles(node.operand(2))
    halves = np.arange(turned).reshape(-1, 2).T if node.get("interleaved") else np.split(np.arange(turned), 2)
    x, y = (indexing.gather(data, half, 3) for half in halves)
    parts = [
        emit(op.subtract(op.multiply(x, cos), op.multiply(y, sin))),
        emit(op.add(op.multiply(x, sin), op.multiply(y, cos))),
    ]
    if node.get("interleaved"):
        pairs = emit(op.concat([op.expand_dims(part, 4) for part in parts], 4))
        parts = [reshape(pairs, (*shape_of(data)[:3], turned))]
    rest = indexing.gather(data, range(turned, depth), 3)
    return reshape(node.call("Concat", *parts, rest, axis=3), node.shape)


CONVERTERS: dict[str, Converter] = {
    "Attention": lambda node: _standard(node) if node.domain in STANDARD_DOMAINS else _with_projections(node),
    "RotaryEmbedding": _rotary_embedding,
}
