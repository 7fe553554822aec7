"""NNEF's elementwise, shape, reduction and matrix operations."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.importers.nchw import indexing, operators
from tvm_cmsis_ext.importers.nnef.node import Converter, NnefNode
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import emit, floats, inverse, matrix_transpose, reshape, transpose


def _round(data: Expr) -> Expr:
    """Ties go away from zero, as in Khronos's interpreter."""
    size = emit(op.abs(data))
    whole = emit(op.floor(size))
    carry = op.astype(op.greater_equal(op.subtract(size, whole), floats(0.5)), "float32")
    return op.multiply(op.sign(data), op.add(whole, carry))


_SAME_NAMES = (
    "exp log sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh"
    " abs sign floor ceil sqrt rsqrt sigmoid"
)
_ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: getattr(op, name) for name in _SAME_NAMES.split()},
    "add": op.add,
    "sub": operators.subtract,
    "mul": op.multiply,
    "div": op.divide,
    "pow": op.power,
    "min": op.minimum,
    "max": op.maximum,
    "neg": op.negative,
    "sqr": op.square,
    "rcp": lambda x: op.divide(floats(1), x),
    "round": _round,
    "lt": op.less,
    "gt": op.greater,
    "le": op.less_equal,
    "ge": op.greater_equal,
    "eq": op.equal,
    "ne": op.not_equal,
    "and": op.logical_and,
    "or": op.logical_or,
    "not": op.logical_not,
    "select": op.where,
    "copy": lambda x: x,
    "relu": op.nn.relu,
    "prelu": operators.prelu,
    "clamp": lambda x, low, high: op.maximum(op.minimum(x, high), low),
    "add_n": lambda *terms: reduce(op.add, terms),
}
_REDUCTIONS = {"sum": op.sum, "mean": op.mean, "max": op.max, "min": op.min}


def _elementwise(node: NnefNode) -> Expr:
    return _ELEMENTWISE[node.operation](*node.aligned_inputs)


def _reshape(node: NnefNode) -> Expr:
    return reshape(node.data, node.output_shape)


def _transpose(node: NnefNode) -> Expr:
    return transpose(node.data, [*node["axes"], *range(len(node["axes"]), len(node.shape))])


def _stack(node: NnefNode) -> Expr:
    return op.concat([op.expand_dims(part, node["axis"]) for part in node.inputs], node["axis"])


def _split(node: NnefNode) -> list[Expr]:
    """Converts split, and unstack, whose parts lose the axis."""
    axis = node["axis"]
    lengths = [shape[axis] if node.operation == "split" else 1 for shape in node.output_shapes]
    parts = indexing.split(node.data, lengths, axis)
    return [reshape(part, shape) for part, shape in zip(parts, node.output_shapes, strict=True)]


def _slice(node: NnefNode) -> Expr:
    data, steps = node.data, node["stride"] or [1] * len(node["axes"])
    for axis, begin, step in zip(node["axes"], node["begin"], steps, strict=True):
        start = slice(begin, None, step).indices(node.shape[axis])[0]
        data = indexing.gather(data, start + step * np.arange(node.output_shape[axis]), axis)
    return data


def _gather(node: NnefNode) -> Expr:
    data, indices = node.inputs
    known = Constant.of(indices)
    if known:
        return indexing.take(data, known.values, node["axis"])
    return op.take(data, indices, node["axis"], "clip")


def _reduce(kind: str, node: NnefNode) -> Expr:
    reduction = _REDUCTIONS["mean" if node.attributes.get("normalize") else kind]
    return reduction(node.data, node["axes"], keepdims=True)


def _over_axes(node: NnefNode, compute: Callable[[Expr, int], Expr]) -> Expr:
    """Applies a function of one axis to the node's `axes`, taken together."""
    axes = sorted(node["axes"])
    if len(axes) == 1:
        return compute(node.data, axes[0])
    order = [axis for axis in range(len(node.shape)) if axis not in axes] + axes
    joined = reshape(transpose(node.data, order), (-1, math.prod(node.shape[axis] for axis in axes)))
    result = reshape(emit(compute(joined, 1)), [node.output_shape[axis] for axis in order])
    return transpose(result, inverse(order))


def _search(search: Callable[..., Expr], node: NnefNode) -> Expr:
    return _over_axes(node, lambda data, axis: op.astype(search(data, axis, keepdims=True), "int32"))


def _matmul(node: NnefNode) -> Expr:
    first, second = node.inputs
    return op.matmul(
        matrix_transpose(first) if node["transposeA"] else first,
        matrix_transpose(second) if node["transposeB"] else second,
    )


def _linear(node: NnefNode) -> Expr:
    data, weights, bias = node.inputs
    return op.add(op.matmul(data, transpose(weights, [1, 0])), bias)


def _batch_normalization(node: NnefNode) -> Expr:
    data, mean, variance, offset, scale = node.aligned_inputs
    return operators.batch_normalization(data, scale, offset, mean, variance, node["epsilon"])


CONVERTERS: dict[str, Converter] = {
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(("reshape", "squeeze", "unsqueeze"), _reshape),
    **{f"{kind}_reduce": partial(_reduce, kind) for kind in _REDUCTIONS},
    "argmax_reduce": partial(_search, op.argmax),
    "argmin_reduce": partial(_search, op.argmin),
    "softmax": lambda node: _over_axes(node, op.nn.softmax),
    "transpose": _transpose,
    "concat": lambda node: op.concat(node.inputs, node["axis"]),
    "stack": _stack,
    "split": _split,
    "unstack": _split,
    "slice": _slice,
    "tile": lambda node: op.tile(node.data, node["repeats"]),
    "gather": _gather,
    "cast": lambda node: op.astype(node.data, node.output_type),
    "matmul": _matmul,
    "linear": _linear,
    "batch_normalization": _batch_normalization,
}
