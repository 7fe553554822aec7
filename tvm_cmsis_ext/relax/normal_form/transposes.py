"""Sinks transposes until they cancel, reorder a dense layer's weights, or meet something that needs them.

A dequantize stays next to its reader, since the two are matched as one layer.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.relax.constants import RESHAPES
from tvm_cmsis_ext.relax.expressions import array_of, constant, operator_of, shape_of, slices_of
from tvm_cmsis_ext.relax.normal_form.tables import FUNCTIONS
from tvm_cmsis_ext.relax.operands import quantization_of
from tvm_cmsis_ext.relax.rewriting import (
    axes_of,
    behind,
    emit,
    emit_once,
    integers,
    inverse,
    operands,
    producer,
    reapply,
    reshape,
    transpose,
)

_REDUCTIONS = {"mean": op.mean, "sum": op.sum, "max": op.max, "min": op.min}


class _Transposed(NamedTuple):
    """A tensor that is `stored`, transposed by `axes`."""

    stored: Expr
    axes: tuple[int, ...]

    @classmethod
    def of(cls, expr: Expr | None) -> "_Transposed | None":
        call = producer(expr, "permute_dims")
        return None if call is None else cls(call.args[0], axes_of(call))

    @property
    def moves_bytes(self) -> bool:
        longer = [axis for axis in self.axes if shape_of(self.stored)[axis] > 1]
        return longer != sorted(longer)


def sunk(call: Call) -> Expr | None:
    name = operator_of(call)
    if name == "permute_dims":
        return _transposed(call.args[0], axes_of(call))
    if name in RESHAPES:
        return _reshaped(call.args[0], shape_of(call))
    if name == "matmul":
        return _absorbed_by_weights(call)
    is_lookup = name == "take" and call.attrs.axis is None
    if name in FUNCTIONS or name == "concat" or is_lookup or (name == "quantize" and quantization_of(call)):
        return _elementwise(call, is_lookup)
    axes = _order_of(operands(call)[:1])
    return _along_axes(call, axes) if axes else None


def _dequantize(expr: Expr) -> Call | None:
    call = producer(expr, "dequantize")
    return call if call is not None and quantization_of(call) else None


def _order_of(tensors: Sequence[Expr]) -> tuple[int, ...] | None:
    """The transpose that it pays most to move from `tensors` to what is made of them."""
    codes = (tensor if _dequantize(tensor) is None else behind(tensor) for tensor in tensors)
    found = [view for view in map(_Transposed.of, codes) if view]
    best = max(found, key=lambda view: (view.moves_bytes, math.prod(shape_of(view.stored))), default=None)
    return best.axes if best else None


def _transposed(data: Expr, axes: Sequence[int]) -> Expr:
    """`data`, given leading axes up to the rank of `axes` and transposed, at the least cost."""
    shape = (1,) * (len(axes) - len(shape_of(data))) + shape_of(data)
    if (call := _dequantize(data)) is not None:
        return reapply(call, [_transposed(call.args[0], axes)])
    if (values := array_of(data)) is not None:
        return constant(values.reshape(shape).transpose(axes)) if values.ndim else data
    data = _reshaped(data, shape)
    if view := _Transposed.of(data):
        data, axes = view.stored, [view.axes[axis] for axis in axes]
    return emit_once((data, tuple(axes)), lambda: transpose(data, axes))


def _reshaped(data: Expr, shape: tuple[int, ...]) -> Expr:
    """Keeps a transpose pending if the reshape only splits axes, or joins those that are stored together."""
    if shape == shape_of(data):
        return data
    if (earlier := behind(data, "reshape")) is not None:
        return _reshaped(earlier, shape)
    view = _Transposed.of(data)
    if view is None:
        return reshape(data, shape)
    # numpy decides that: it copies only where no strides can describe the result.
    stored = np.empty(shape_of(view.stored), np.int8)
    reshaped = stored.transpose(view.axes).reshape(shape)
    if not np.may_share_memory(stored, reshaped):
        return reshape(data, shape)
    longer = [axis for axis, length in enumerate(shape) if length > 1]
    order = [axis for axis in range(len(shape)) if axis not in longer]
    order += sorted(longer, key=lambda axis: -reshaped.strides[axis])
    return transpose(_reshaped(view.stored, tuple(shape[axis] for axis in order)), inverse(order))


def _elementwise(call: Call, is_lookup: bool) -> Expr | None:
    """Sinks a transpose below an elementwise operator or a concatenation.

    An operand that is only broadcast follows the others, but a lookup's table stays.
    """
    tensors, is_concat = operands(call), operator_of(call) == "concat"
    table = [tensors.pop(0)] if is_lookup else []
    axes = _order_of([x for x in tensors if is_concat or shape_of(x) == shape_of(call)])
    if axes is None:
        return None
    stored = [_transposed(tensor, inverse(axes)) for tensor in tensors]
    result = emit(op.concat(stored, axes[axes_of(call)[0]])) if is_concat else reapply(call, table + stored)
    return transpose(result, axes)


def _along_axes(call: Call, axes: tuple[int, ...]) -> Expr | None:
    """Operators of one tensor whose attributes name its axes."""
    name, attrs, back = operator_of(call), call.attrs, inverse(axes)
    if name in (*_REDUCTIONS, "argmax"):
        stored, reduced = _transposed(call.args[0], back), [axes[axis] for axis in axes_of(call)]
        if name == "argmax":
            result = op.argmax(stored, *reduced, bool(attrs.keepdims))
        else:
            result = _REDUCTIONS[name](stored, sorted(reduced), bool(attrs.keepdims))
        left = [axis for axis in axes if attrs.keepdims or axis not in reduced]
        return transpose(emit(result), [sorted(left).index(axis) for axis in left])
    if name == "nn.pad":
        widths = np.reshape(integers(attrs.pad_width), (-1, 2))[list(back)].ravel().tolist()
        result = op.nn.pad(_transposed(call.args[0], back), widths, attrs.pad_mode, attrs.pad_value)
    elif name == "strided_slice":
        cuts = [(axes[axis], cut.start, cut.stop, cut.step or 1) for axis, cut in slices_of(call).items()]
        result = op.strided_slice(_transposed(call.args[0], back), *map(list, zip(*cuts, strict=True)))
    elif name == "take" and len(shape_of(call.args[1])) == 1:
        result = op.take(_transposed(call.args[0], back), call.args[1], axes[axes_of(call)[0]], attrs.mode)
    elif name == "tile" and len(attrs.repeats) == len(axes):
        result = op.tile(_transposed(call.args[0], back), [int(attrs.repeats[axis]) for axis in back])
    elif name == "broadcast_to" and len(shape_of(call)) == len(axes):
        result = op.broadcast_to(_transposed(call.args[0], back), [shape_of(call)[axis] for axis in back])
    else:
        return None
    return transpose(emit(result), axes)


def _absorbed_by_weights(call: Call) -> Expr | None:
    """A dense layer reads a flattened tensor in its stored order, if that shuffles each vector alike."""
    source, weights = _dequantize(call.args[0]), producer(call.args[1], "dequantize")
    if weights is not None and not (weights.attrs.axis or quantization_of(weights)):
        return None
    view = _Transposed.of(behind(call.args[0] if source is None else source.args[0], "reshape"))
    codes = array_of(call.args[1] if weights is None else weights.args[0])
    if not view or codes is None or codes.ndim != 2:
        return None
    shape, depth = shape_of(call.args[0]), len(codes)
    places = (
        np.arange(math.prod(shape)).reshape(shape_of(view.stored)).transpose(view.axes).reshape(-1, depth)
    )
    if np.any(places - places[0] != depth * np.arange(len(places))[:, np.newaxis]):
        return None
    shuffled = constant(codes[np.argsort(places[0])])
    factors = (source, _reshaped(view.stored, shape)), (weights, shuffled)
    return op.matmul(
        *(each if dequantize is None else reapply(dequantize, [each]) for dequantize, each in factors)
    )


def as_reshape(call: Call) -> Expr | None:
    """A transpose that moves no bytes."""
    is_free = operator_of(call) == "permute_dims" and not _Transposed(call.args[0], axes_of(call)).moves_bytes
    return reshape(call.args[0], shape_of(call)) if is_free else None
