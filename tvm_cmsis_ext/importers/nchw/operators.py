"""Activations and normalizations that ONNX and NNEF share, in the forms that the rewrites know."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm import te, tirx
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import Builder, emit

MOST_CELLS = 256  # of a local response normalization, which is unrolled


def clip(data: Expr, low: float, high: float) -> Expr:
    """Infinite bounds become the type's own, which C can spell. Where the bounds cross, `high` wins."""
    dtype = np.dtype(dtype_of(data))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    number: Callable[[Any], float] = float if dtype.kind == "f" else int
    high = number(min(high, number(limits.max)))
    low = min(number(max(low, number(limits.min))), high)
    if dtype.kind != "f" and dtype.itemsize > 2:  # TVM would pass the bounds through narrower types
        return emit(op.minimum(op.maximum(data, constant(dtype.type(low))), constant(dtype.type(high))))
    return emit(op.clip(data, low, high))


def subtract(first: Expr, second: Expr) -> Expr:
    """TVM would make x - x zero, which infinity less itself is not."""
    if first.same_as(second) and "float" in dtype_of(first):
        return emit(op.abs(op.multiply(first, constant(np.zeros((), dtype_of(first))))))
    return emit(op.subtract(first, second))


def prelu(data: Expr, slopes: Expr) -> Expr:
    """With no slope above 1 a PReLU is a maximum, which works on codes, however precise the slopes are."""
    known = Constant.of(slopes)
    is_maximum = known and known.values.max() <= 1
    return emit(op.maximum(data, op.multiply(data, slopes)) if is_maximum else qdq.prelu(data, slopes))


def batch_normalization(
    data: Expr, scale: Expr, offset: Expr, mean: Expr, variance: Expr, epsilon: float
) -> Expr:
    """The four parameters broadcast against the data."""
    gain = emit(
        op.divide(scale, op.sqrt(op.add(variance, constant(np.asarray(epsilon, dtype_of(variance))))))
    )
    return emit(op.add(op.multiply(data, gain), op.subtract(offset, op.multiply(mean, gain))))


def local_response_normalization(
    data: Expr, sizes: Sequence[int], alpha: float, beta: float, bias: float
) -> Expr:
    """data / (bias + alpha * mean of the squares in a box of `sizes`) ** beta, with no tensor between."""
    if min(sizes) < 1 or math.prod(sizes) > MOST_CELLS:
        raise ModelError(f"its window must hold 1 to {MOST_CELLS} cells, but is {list(sizes)}")
    shape, before = shape_of(data), (np.array(sizes) - 1) // 2
    factor, exponent, floor = (
        tirx.const(value, "float32") for value in (alpha / math.prod(sizes), beta, bias)
    )

    def lrn(source: te.Tensor) -> te.Tensor:
        def square(place: Sequence[tirx.Var], offsets: list[int]) -> Expr:
            moved = [index + offset for index, offset in zip(place, offsets, strict=True)]
            inside = [te.all(moved[axis] >= 0, moved[axis] < shape[axis]) for axis in np.flatnonzero(offsets)]
            squared = source(*moved) * source(*moved)
            return te.if_then_else(te.all(*inside), squared, tirx.const(0, "float32")) if inside else squared

        def normalized(*place: tirx.Var) -> Expr:
            squares = (square(place, (cell - before).tolist()) for cell in np.ndindex(*sizes))
            return source(*place) / te.power(floor + factor * reduce(tirx.Add, squares), exponent)

        return te.compute(shape, normalized, name="lrn")

    return emit(Builder.current().call_te(lrn, data))
