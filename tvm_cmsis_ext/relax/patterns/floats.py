"""Operators on float32. Each is a layer of its own here: `passes.floats` merges them."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax.dpl import is_const, wildcard

from tvm_cmsis_ext import layers, matching
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.layers.floats import FloatResizeBilinear
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.expressions import array_of, operator_of, shape_of, values_of
from tvm_cmsis_ext.relax.match import Match, clip_bounds
from tvm_cmsis_ext.relax.patterns.vocabulary import call, pattern, plain
from tvm_cmsis_ext.relax.rewriting import axes_of

_ARITHMETIC = "add subtract multiply divide"
_LARGEST = float(np.finfo(np.float32).max)


def _clip(call: relax.Call, x: Formula) -> Formula:
    low, high = clip_bounds(call)
    return x.clamp(Bounds(low, max(low, high)))  # as in TVM, `low` wins


def _gelu_tanh(call: relax.Call, x: Formula) -> Formula:
    """(1 + tanh(y)) / 2 is the sigmoid of 2y."""
    factor = 2 * math.sqrt(2 / math.pi)
    return x * (x * (x * x * (0.044715 * factor) + factor)).apply("sigmoid")


def _extreme(call: relax.Call, x: Formula, y: Formula) -> Formula:
    """A maximum or minimum. With a number it is a clamp, which the layer before can take over."""
    is_maximum = operator_of(call) == "maximum"
    if y.is_constant and not math.isnan(y.value):
        return x.clamp(Bounds(low=y.value) if is_maximum else Bounds(high=y.value))
    return x.if_greater(y, x, y) if is_maximum else y.if_greater(x, x, y)


# The elementwise operators, as functions of a call and its operands.
_FORMULAS: dict[str, Callable[..., Formula]] = {
    **dict.fromkeys(
        f"{_ARITHMETIC} negative abs sqrt exp log tanh sigmoid erf".split(),
        lambda call, x, *others: x.apply(operator_of(call), *others),
    ),
    **dict.fromkeys(["clip", "nn.relu"], _clip),
    "maximum": _extreme,
    "minimum": _extreme,
    "square": lambda call, x: x * x,
    "rsqrt": lambda call, x: Formula.real(1) / x.apply("sqrt"),
    "nn.leakyrelu": lambda call, x: x.if_greater(0, x, x * float(call.attrs.alpha)),
    "nn.silu": lambda call, x: x * x.apply("sigmoid"),
    "nn.gelu": lambda call, x: x * ((x * math.sqrt(0.5)).apply("erf") * 0.5 + 0.5),
    "nn.gelu_tanh": _gelu_tanh,
}
_BINARY = f"{_ARITHMETIC} maximum minimum"
_UNARY = " ".join(name for name in _FORMULAS if name not in _BINARY.split())
_COMPARISONS: dict[str, Callable[..., Formula]] = {
    "greater": Formula.if_greater,
    "greater_equal": Formula.if_at_least,
    "less": lambda x, y, *choices: y.if_greater(x, *choices),
    "less_equal": lambda x, y, *choices: y.if_at_least(x, *choices),
}


@pattern("nn.conv2d", call("nn.conv2d", wildcard(), is_const()))
def float_conv2d(match: Match) -> Layer:
    """nn.conv2d(x, weights)"""
    return _convolution(match, layers.FloatConv2D)


@pattern("nn.conv2d_transpose", call("nn.conv2d_transpose", wildcard(), is_const()))
def float_conv2d_transpose(match: Match) -> Layer:
    """nn.conv2d_transpose(x, weights)"""
    Requirement.GROUPS.check(int(match.calls[0].attrs.groups) == 1, "a transposed convolution with groups")
    return _convolution(match, layers.FloatTransposeConv2D)


def _convolution(match: Match, kind: type[layers.FloatConv2D | layers.FloatTransposeConv2D]) -> Layer:
    (source, weights), attrs = match.calls[0].args, match.calls[0].attrs
    filters, window = matching.filters_and_window(shape_of(source), values_of(weights), attrs)
    return match.layer(kind, source, window=window, **_constants(filters))


@pattern("matmul", call("matmul", wildcard(), is_const()))
def float_fully_connected(match: Match) -> Layer:
    """matmul(x, weights), with weights of shape (depth, outputs)"""
    source, weights = match.calls[0].args
    shape = shape_of(weights)
    Requirement.MATRIX_WEIGHTS.check(len(shape) > 1 and math.prod(shape[:-2]) == 1, shape)
    return match.layer(
        layers.FloatFullyConnected, source, **_constants(values_of(weights).reshape(shape[-2:]).T)
    )


def _constants(filters: np.ndarray) -> dict[str, np.ndarray]:
    """Importers widen float16 weights. Those that lose nothing by it become halves again."""
    with np.errstate(over="ignore"):
        halves = filters.astype(np.float16)
    weights = halves if np.array_equal(halves, filters) else filters
    return {"weights": np.ascontiguousarray(weights), "bias": np.zeros(len(filters), np.float32)}


float_matmul = plain(layers.FloatMatMul, "matmul", call("matmul"), "matmul(x, y)")


@pattern("nn.max_pool2d nn.avg_pool2d", call("nn.max_pool2d nn.avg_pool2d"))
def float_pool(match: Match) -> Layer:
    """nn.max_pool2d(x) or nn.avg_pool2d(x)"""
    is_average = operator_of(match.calls[0]) == "nn.avg_pool2d"
    return match.pool(layers.FloatPool, operation="mean" if is_average else "max")


@pattern("mean sum max", call("mean sum max"))
def float_reduce(match: Match) -> Layer:
    """mean(x), sum(x) or max(x)"""
    reduction = match.calls[0]
    name, axes = operator_of(reduction), tuple(sorted(set(axes_of(reduction))))
    layer = match.layer(layers.FloatReduce, *reduction.args, axes=axes, operation=name)
    starts_finite = name == "max" and not match.rounding.only_at_quantizers  # as TFLM and TVM search
    return replace(layer, activation=Bounds(low=-_LARGEST)) if starts_finite else layer


@pattern("nn.softmax nn.log_softmax", call("nn.softmax nn.log_softmax"))
def float_softmax(match: Match) -> Layer:
    """nn.softmax(x) or nn.log_softmax(x)"""
    softmax = match.calls[0]
    (axis,) = axes_of(softmax)
    Requirement.SOFTMAX_AXIS.check(axis == len(match.output.shape) - 1, f"axis {axis}")
    return match.layer(
        layers.FloatSoftmax, *softmax.args, is_logarithm=operator_of(softmax) == "nn.log_softmax"
    )


@pattern("image.resize2d", call("image.resize2d"))
def float_resize_bilinear(match: Match) -> Layer:
    """image.resize2d(x, method="linear")"""
    resize = match.calls[0]
    return match.layer(FloatResizeBilinear, resize.args[0], **matching.resize_options(resize.attrs, "linear"))


float_quantize = plain(
    layers.Quantize, "quantize", call("quantize"), "quantize(x), of what is computed in float"
)
float_dequantize = plain(
    layers.Dequantize, "dequantize", call("dequantize"), "dequantize(x), for what is computed in float"
)


@pattern("where", call("where", call(" ".join(_COMPARISONS))))
def float_select(match: Match) -> Layer:
    """where(compare(a, b), x, y), by less, less_equal, greater or greater_equal"""
    choice, comparison = match.calls[:2]
    operands = [*comparison.args, *choice.args[1:]]
    return _elementwise(match, "where", _COMPARISONS[operator_of(comparison)], operands)


@pattern("power", call("power", wildcard(), is_const()))
def float_power(match: Match) -> Layer:
    """power(x, c), where c is 2 or a fraction from -1 to 1"""
    base, exponent = match.calls[0].args[0], match.scalar(match.calls[0].args[1])
    Requirement.FORMULA.check(exponent == 2 or 0 < abs(exponent) < 1, "another exponent")

    def power(x: Formula) -> Formula:
        """Minus infinity is the only negative number that has a fractional power."""
        return (x.if_greater(-math.inf, x, -x).apply("log") * exponent).apply("exp")

    if exponent == 2:
        return _elementwise(match, "square", lambda x: x * x, [base])
    return _elementwise(match, "power", power, [base])


@pattern(" ".join(_FORMULAS), call(_UNARY) | call(_BINARY, wildcard(), wildcard()))
def float_elementwise(match: Match) -> Layer:
    """add, subtract, multiply, divide, maximum, minimum, negative, abs, square, sqrt, rsqrt, exp, log, tanh,
    sigmoid, erf, clip, nn.relu, nn.leakyrelu, nn.silu, nn.gelu or nn.gelu_tanh"""
    operation = match.calls[0]
    name = operator_of(operation)
    operands = [each for each in operation.args if isinstance(each.ty, relax.TensorType)]
    return _elementwise(match, name, functools.partial(_FORMULAS[name], operation), operands)


def _elementwise(
    match: Match, name: str, formula: Callable[..., Formula], operands: list[relax.Expr]
) -> Layer:
    """A constant of one number becomes part of the formula."""
    tensors: dict[relax.Expr, Formula] = {}
    terms = []
    for operand in operands:
        values = array_of(operand)
        if values is not None and values.size == 1 and values.dtype == np.float32:
            terms.append(Formula.real(values.item()))
        else:
            terms.append(tensors.setdefault(operand, Formula.operand(len(tensors))))
    Requirement.FORMULA.check(
        0 < len(tensors) <= layers.FloatElementwise.MOST_INPUTS, f"{len(tensors)} tensors"
    )
    return match.layer(layers.FloatElementwise, *tensors, formula=formula(*terms), operators=(name,))
