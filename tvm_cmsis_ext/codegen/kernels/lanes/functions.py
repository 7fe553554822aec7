"""Spells clamps and transcendental functions in the operations that Helium and the FPU have.

Those are the plain ones of `Formula`, and:

    multiply_add(a, b, c)   a * b + c, rounded once or twice
    quotient(a, b)          a / b within an ulp or two, for 1 <= b < 2^126
"""

import math
from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from tvm_cmsis_ext.layers.formula import Bounds, Formula, Term

_LN2_HIGH = 0.693359375  # short enough that its product with any exponent is exact
ROUNDER = 1.5 * 2**23  # added to a small number, it leaves the nearest integer in the low bits
_EXP_RANGE = Bounds(-87.4, 89.5)  # beyond it the power of two is 0 or infinite, and so is the result
_FRACTION_BITS = 23
_LEAST_SIGNIFICAND = 0x3F3504F3  # the bits of sqrt(1/2)
_SATURATED = 18  # from here on, e^x + 2 rounds to within an ulp of e^x
_ERF_LIMIT = 4  # from here on, erf rounds to 1


def in_primitives(formula: Formula) -> Formula:
    return formula.rewritten(_hard_swish_by_reciprocal).rewritten(_log_without_cases).rewritten(_spelled)


def _hard_swish_by_reciprocal(node: Formula) -> Formula:
    """Hard swish's divisor only scales a gate, so it need not round as a division does."""
    match node:
        case Formula(
            "divide", (Formula("multiply", (_, Formula("clamp"))) as gated, Formula("constant", value=6))
        ):
            return gated * (1 / 6)
    return node


def _log_without_cases(node: Formula) -> Formula:
    """The logarithm of what has a floor. The vanishing term only passes an infinity or a NaN on."""
    if node.operation != "log" or _least(x := node.arguments[0]) < 2**-126:
        return node
    return (x * 2**-100).apply("multiply_add", 2**-100, _log_of_normal(x))


def _least(node: Formula) -> float:
    """A bound below every value of a real but NaN."""
    match node.operation, node.arguments:
        case "constant", _:
            return node.value
        case "abs" | "sqrt" | "exp", _:
            return 0
        case "multiply", (x, y) if x is y:
            return 0
        case "clamp", (_, low, _):
            return low.value
        case "add", (x, y):
            bounds = _least(x), _least(y)
            return max(bounds) if all(each >= 0 for each in bounds) else -math.inf
    return -math.inf


def _spelled(node: Formula) -> Formula:
    match node.operation, node.arguments:
        case "clamp", (x, low, high) if node.is_real:
            return _clamped(x, Bounds(low.value, high.value))
        case "exp", (x,):
            return _exp(x, _EXP_RANGE)
        case "log", (x,):
            return _log(x)
        case "sigmoid", (x,):
            power = _exp(x, _EXP_RANGE._replace(high=_SATURATED))
            return power.apply("quotient", power + 1)
        case "tanh", (x,):
            return _tanh_of_half(x + x)
        case "erf", (x,):
            x = _clamped(x, Bounds(-_ERF_LIMIT, _ERF_LIMIT))
            return _tanh_of_half(x * _polynomial(x * x, _erf_series()))
        case "divide", (x, divisor) if divisor.is_constant and _has_exact_reciprocal(divisor.value):
            return x * (1 / divisor.value)
    return node


def _has_exact_reciprocal(value: float) -> bool:
    fraction, exponent = math.frexp(value)
    return abs(fraction) == 0.5 and abs(exponent) < 126


def _clamped(x: Formula, bounds: Bounds) -> Formula:
    low, high = bounds
    x = _rectified(x) if low == 0 else x if low == -math.inf else x.maximum(low)
    return x if high == math.inf else x.minimum(high)


def _rectified(x: Formula) -> Formula:
    """As integers, negative floats are negative too."""
    return x.reinterpreted().maximum(0).reinterpreted()


def _polynomial(x: Formula, descending: Sequence[float]) -> Formula:
    total = Formula.real(descending[0])
    for coefficient in descending[1:]:
        total = total.apply("multiply_add", x, coefficient)
    return total


def _reduced(x: Formula, lowered_by: int) -> tuple[Formula, Formula]:
    """r and 2^(n - `lowered_by`), where e^x = e^r * 2^n and r is within ln(2) / 2."""
    rounder = ROUNDER + 127 - lowered_by
    rounded = x.apply("multiply_add", 1 / math.log(2), rounder)
    steps = rounded - rounder
    rest = steps.apply("multiply_add", -_LN2_HIGH, x)
    return steps.apply("multiply_add", _LN2_HIGH - math.log(2), rest), (
        rounded.reinterpreted() << _FRACTION_BITS
    ).reinterpreted()


def _exp(x: Formula, bounds: Bounds) -> Formula:
    """e^x for x clamped to `bounds`, within `_EXP_RANGE`. The power is halved: the largest has no float."""
    rest, half_power = _reduced(_clamped(x, bounds), lowered_by=1)
    return _polynomial(rest, [2 / math.factorial(n) for n in range(6, -1, -1)]) * half_power


def exp_of_negative(x: Formula) -> Formula:
    return _exp(x, _EXP_RANGE._replace(high=math.inf))


def _log_of_normal(x: Formula, binades: Term = 0) -> Formula:
    """The logarithm of x * 2^`binades`, for a positive, normal and finite x."""
    bits = x.reinterpreted()
    binade = (bits - _LEAST_SIGNIFICAND) >> _FRACTION_BITS  # dividing by its power brings x nearest to 1
    excess, power = (bits - (binade << _FRACTION_BITS)).reinterpreted() - 1, binade.as_real()
    near_one = (_polynomial(excess, _log_series()) * excess).apply("multiply_add", excess, excess)
    return (power + binades if binades else power).apply("multiply_add", math.log(2), near_one)


def log_of_sum(x: Formula) -> Formula:
    """The logarithm of an x that is at least 1, or NaN."""
    return x.if_at_least(1, _log_of_normal(x), x)


def _log(x: Formula) -> Formula:
    if_subnormal = partial(Formula.real(2**-126).if_greater, x)
    usual = _log_of_normal(x * if_subnormal(2**24, 1), if_subnormal(-24, 0))
    return x.if_greater(
        0, Formula.real(math.inf).if_greater(x, usual, x), x.if_at_least(0, -math.inf, math.nan)
    )


@cache
def _log_series() -> list[float]:
    """(log(1 + x) - x) / x^2, where 1 + x is a significand."""
    x = np.interp(np.polynomial.chebyshev.chebpts1(100), (-1, 1), (math.sqrt(0.5) - 1, math.sqrt(2) - 1))
    return np.polyfit(x, (np.log1p(x) - x) / x**2, 7, w=abs(x)).tolist()


def _tanh_of_half(x: Formula) -> Formula:
    """(e^x - 1) / (e^x + 1), with a numerator that keeps its precision near 0."""
    rest, power = _reduced(_clamped(x, Bounds(-_SATURATED, _SATURATED)), lowered_by=0)
    excess = _polynomial(rest, [1 / math.factorial(n) for n in range(7, 0, -1)]) * rest
    less_one = excess.apply("multiply_add", power, power - 1)
    return less_one.apply("quotient", less_one + 2)


@cache
def _erf_series() -> list[float]:
    """2 atanh(erf(x)) / x in powers of x^2, fitted most closely where erf is the most sensitive to it."""
    x = np.linspace(0, _ERF_LIMIT, 400)[1:]
    tails = np.array([math.erfc(each) for each in x])
    sensitivity = x * tails * (2 - tails) / (1 - tails)
    return np.polyfit(x * x, np.log(2 / tails - 1) / x, 6, w=sensitivity).tolist()
