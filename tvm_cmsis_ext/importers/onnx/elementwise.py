"""Elementwise operators that TVM's converters get wrong, or spell in forms that would keep them in float."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw import operators
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.remainder import floored_remainder
from tvm_cmsis_ext.relax.expressions import constant, dtype_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import behind, emit, floats, reshape

_WRAPPING = ("Add", "Sub", "Mul", "MatMul", "Einsum", "ReduceSum", "ReduceProd", "ReduceSumSquare")
_UNSIGNED = {"uint16": "uint32", "int32": "uint32", "int64": "uint64"}
_NEAR_ZERO = 1 / 32  # below it, four terms of a series fill a float32


def _clip(node: OnnxNode) -> Expr:
    if any(bound is not None and Constant.of(bound) is None for bound in node.inputs[1:]):
        dtype = dtype_of(node.data)
        limits: Any = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
        floor, ceiling = (
            node.number(limit) if bound is None else reshape(bound, ())
            for bound, limit in ((node.optional(1), limits.min), (node.optional(2), limits.max))
        )
        return op.minimum(op.maximum(node.data, floor), ceiling)
    (low,), (high,) = node.setting(1, "min") or [-math.inf], node.setting(2, "max") or [math.inf]
    return operators.clip(node.data, low, high)


def _dropout(node: OnnxNode) -> list[Expr]:
    if any(node.setting(2, "training_mode")) and any(node.setting(1, "ratio") or [0.5]):
        raise ModelError(
            "its training_mode is true, so it drops values at random: export the model for inference"
        )
    if node.output_count == 1:
        return [node.data]
    return [
        node.data,
        constant(np.full(node.shape, node.opset >= 12, dtype_of(node.data) if node.opset < 10 else bool)),
    ]


def _thresholded_relu(node: OnnxNode) -> Expr:
    return op.where(op.greater(node.data, node.number(node.get("alpha", 1.0))), node.data, node.number(0))


def _celu(node: OnnxNode) -> Expr:
    alpha, zero = node.number(node.get("alpha", 1.0)), node.number(0)
    below = op.multiply(op.subtract(op.exp(op.divide(node.data, alpha)), node.number(1)), alpha)
    return op.add(op.maximum(node.data, zero), op.minimum(below, zero))


def _swish(node: OnnxNode) -> Expr:
    alpha = node.get("alpha", 1.0)
    gate = node.data if alpha == 1 else op.multiply(node.data, node.number(alpha))
    return op.multiply(node.data, op.sigmoid(gate))


def _by_series_near_zero(node: OnnxNode, plain: Expr, factors: Sequence[float]) -> Expr:
    """`plain`, but x + factors[0] * x^2 + ... near zero, where `plain` has lost its digits to a 1."""
    series = node.number(factors[-1])
    for factor in (*reversed(factors[:-1]), 1):
        series = op.add(op.multiply(series, node.data), node.number(factor))
    is_near = op.less(op.abs(node.data), node.number(_NEAR_ZERO))
    return op.where(is_near, op.multiply(series, node.data), plain)


def _log1p(node: OnnxNode) -> Expr:
    return _by_series_near_zero(node, op.log(op.add(node.data, node.number(1))), (-1 / 2, 1 / 3, -1 / 4))


def _expm1(node: OnnxNode) -> Expr:
    return _by_series_near_zero(node, op.subtract(op.exp(node.data), node.number(1)), (1 / 2, 1 / 6, 1 / 24))


def _mod(node: OnnxNode) -> Expr:
    if "float" in dtype_of(node.data) and not node.get("fmod"):
        return floored_remainder(op, node.data, node.operand(1), node.number(0))
    return node.in_tvm()


def _where(node: OnnxNode) -> Expr:
    """PyTorch replaces the NaNs of a masked softmax. As a comparison, that is one float layer."""
    condition, chosen, other = map(node.operand, range(3))
    if (tested := behind(condition, "isnan")) is not None and dtype_of(tested) == "float32":
        return op.where(op.greater_equal(tested, floats(-math.inf)), other, chosen)
    return op.where(condition, chosen, other)


def _is_inf(node: OnnxNode) -> Expr:
    signs = {"detect_negative": -math.inf, "detect_positive": math.inf}
    # NaN equals nothing.
    tests = (
        op.equal(node.data, node.number(value if node.get(name, 1) else math.nan))
        for name, value in signs.items()
    )
    return op.logical_or(*tests)


def _power(node: OnnxNode) -> Expr:
    exponent, dtype = node.operand(1), dtype_of(node.data)
    return node.in_tvm() if dtype_of(exponent) == dtype else op.power(node.data, op.astype(exponent, dtype))


def _shift(node: OnnxNode) -> Expr:
    """A shift by the type's width or more, or by a negative amount, is undefined in C."""
    dtype, amount = dtype_of(node.data), node.operand(1)
    last = node.number(np.iinfo(dtype).bits - 1)
    fits = emit(op.equal(op.bitwise_and(amount, last), amount))
    amount = op.where(fits, amount, last)
    if node.get("direction") == "LEFT":
        wide = "uint64" if "64" in dtype else "uint32"
        shifted = op.astype(op.left_shift(op.astype(node.data, wide), op.astype(amount, wide)), dtype)
    else:
        shifted = op.right_shift(node.data, amount)
    keeps_sign = node.get("direction") == "RIGHT" and dtype.startswith("int")
    return shifted if keeps_sign else op.where(fits, shifted, node.number(0))


def wrapping(node: OnnxNode) -> Expr | None:
    """Integer arithmetic that wraps. A layer's does, but in TVM's C only that of wide unsigned types does."""
    wide = _UNSIGNED.get(dtype_of(node.data)) if node.operator in _WRAPPING else None
    if wide is None or (node.operator in ("Add", "Sub", "Mul") and dtype_of(node.data) != "uint16"):
        return None
    count = 1 if node.operator.startswith("Reduce") else len(node.inputs)
    terms = [emit(op.astype(operand, wide)) for operand in node.inputs[:count]]
    return op.astype(node.as_operator(node.operator, *terms, *node.inputs[count:]), dtype_of(node.data))


def _negative(node: OnnxNode) -> Expr:
    is_wide = dtype_of(node.data) in _UNSIGNED
    return node.as_operator("Sub", node.number(0), node.data) if is_wide else op.negative(node.data)


def _abs(node: OnnxNode) -> Expr:
    if dtype_of(node.data) not in ("int32", "int64"):
        return op.abs(node.data)
    return op.where(op.less(node.data, node.number(0)), _negative(node), node.data)


def _sign(node: OnnxNode) -> Expr:
    return (
        op.minimum(node.data, node.number(1)) if dtype_of(node.data).startswith("u") else op.sign(node.data)
    )


def _prelu(node: OnnxNode) -> Expr:
    if "float" in dtype_of(node.data):
        return operators.prelu(node.data, node.operand(1))
    return op.where(op.less(node.data, node.number(0)), node.as_operator("Mul", *node.inputs), node.data)


CONVERTERS: dict[str, Converter] = {
    "Clip": _clip,
    "Dropout": _dropout,
    "PRelu": _prelu,
    "Neg": _negative,
    "Abs": _abs,
    "Sign": _sign,
    "ThresholdedRelu": _thresholded_relu,
    "Celu": _celu,
    "Swish": _swish,
    "Log1p": _log1p,
    "Expm1": _expm1,
    "Mod": _mod,
    "Where": _where,
    "IsInf": _is_inf,
    "Pow": _power,
    "BitShift": _shift,
    "Sub": lambda node: operators.subtract(node.data, node.operand(1)),
    "Sum": lambda node: reduce(op.add, node.inputs),
    "Max": lambda node: reduce(op.maximum, node.inputs),
    "Min": lambda node: reduce(op.minimum, node.inputs),
}
