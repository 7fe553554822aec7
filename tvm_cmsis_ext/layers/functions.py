"""TensorFlow Lite Micro's fixed-point functions, in numpy: the source of every compile-time table.

Qn means a 32-bit number with n integer bits. Each rounding step shows in the results, so the
order of operations is part of the definition.
"""

import math
from collections.abc import Callable

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.rescale import Rescale, rounding_shift
from tvm_cmsis_ext.layers.rescale import doubling_high_multiply as multiply
from tvm_cmsis_ext.layers.rounding import round_half_away
from tvm_cmsis_ext.layers.tensor import Interval

ONE = 2**31 - 1  # in Q0
HALF_TO_ONE = Interval(2**30, ONE)
HALF_ROOT_TWO = round(math.sqrt(2) / 2 * 2**31)


def bit_length(values: np.ndarray) -> np.ndarray:
    return np.frexp(values)[1].astype(np.int64)


def reciprocal(values: np.ndarray) -> np.ndarray:
    """The reciprocals, in Q0, of positive integers, each first scaled by a power of two into [1, 2)."""
    return np.minimum(2 * _two_over_one_plus((values << (32 - bit_length(values))) - 2**31), ONE)


def input_radius(integer_bits: int, left_shift: int) -> int:
    """The largest input that still fits `integer_bits` after a left shift."""
    return math.floor(math.ldexp(2**integer_bits - 1, 31 - integer_bits - left_shift))


def exp_of_negative(values: np.ndarray, integer_bits: int) -> np.ndarray:
    """exp, in Q0, of values up to zero: a Taylor series on the last quarter, times a factor for each bit."""
    quarter = 1 << (29 - integer_bits)
    fraction = (values & (quarter - 1)) - quarter
    x = (fraction << integer_bits) + 2**28  # the series is taken around -1/8
    x2 = multiply(x, x)
    cubic = rounding_shift(multiply(x2, x2), 2) + multiply(x2, x)
    series = x + rounding_shift(multiply(cubic, _q0(1 / 3)) + x2, 1)
    result = _q0(math.exp(-1 / 8)) + multiply(_q0(math.exp(-1 / 8)), series)
    quarters = (fraction - values) // quarter
    for bit in range(min(integer_bits + 2, 7)):
        result = np.where(quarters >> bit & 1, multiply(result, _q0(math.exp(-(2**bit) / 4))), result)
    return np.where(values == 0, ONE, np.where(quarters >= 128, 0, result))


def logistic(values: np.ndarray) -> np.ndarray:
    """The logistic sigmoid, from Q4 to Q0."""
    upper = np.minimum(2 * _two_over_one_plus(exp_of_negative(-np.abs(values), 4)), ONE)
    return np.where(values == 0, 2**30, np.where(values > 0, upper, ONE - upper))


def tanh(values: np.ndarray) -> np.ndarray:
    """The hyperbolic tangent, from Q4 to Q0."""
    ratio = _two_over_one_plus(exp_of_negative(-np.abs(values), 5)) - 2**29
    return np.sign(values) * np.clip(4 * ratio, -(2**31), ONE)


def hard_swish(steps: np.ndarray, input_scale: float, output_scale: float) -> np.ndarray:
    """Hard swish from input steps to output steps, in 16-bit arithmetic."""

    def saturated(values: np.ndarray) -> np.ndarray:
        return np.clip(values, -(2**15), 2**15 - 1)

    fine, fine_scale = steps << 7, input_scale / 128
    rescale = Rescale.of([fine_scale / output_scale, fine_scale / (3 / 32768)])
    output_multiplier, gate_multiplier = rescale.short_multipliers.tolist()
    output_shift, gate_shift = rescale.shifts.tolist()
    gate = multiply(saturated(fine << max(gate_shift - 1, 0)), gate_multiplier << 16)
    gate = saturated(gate << 1) if gate_shift > 0 else rounding_shift(gate, -gate_shift)
    product = ((gate + 2**15) >> 1) * multiply(fine, output_multiplier << 16)
    return rounding_shift(np.sign(product) * (np.abs(product) >> 15), -output_shift)


def softmax_tables() -> tuple[np.ndarray, np.ndarray]:
    """The tables of an int16 softmax: exp over [-10, 0], and 1 / (1 + x) over [0, 1]."""
    return _interpolation_table(math.exp, 10, 32767), _interpolation_table(lambda x: 1 / (1 + x), 1, -32768)


def _interpolation_table(function: Callable[[float], float], span: float, zero_point: int) -> np.ndarray:
    """513 int16 samples of a function over an int16 input, each biased to halve the error of its chord."""

    def ends(span: float, zero_point: int) -> np.ndarray:
        return np.float32(span) / np.float32(65535) * np.array([-32768 - zero_point, 32767 - zero_point], "f")

    def sampled(points: np.ndarray) -> np.ndarray:
        return np.array([function(point) for point in points], np.float32) * (65536 / np.ptp(ends(2, 0)))

    first, last = ends(span, zero_point)
    step = (last - first) / np.float32(512)
    points = first + np.arange(513, dtype=np.float32) * step
    samples, middles = sampled(points).astype(np.float32), sampled(points[:-1] + step / np.float32(2))
    table = round_half_away(samples)
    chords = round_half_away((samples[1:] + table[:-1].astype(np.float32)) / 2)
    table[:-1] -= round_half_away((chords - round_half_away(middles.astype(np.float32))) / 2)
    return np.clip(table, -32768, 32767).astype(np.int16)


def sigmoid_table() -> np.ndarray:
    """65536 * logistic(i / 24), each biased to halve the error of its chord, and ending at the top."""
    curve = 65536 / (1 + np.exp(-np.arange(511) / 48))
    samples, middles, following = curve[:-1:2], curve[1::2], curve[2::2]
    return np.append(round_half_away(samples + (middles - (samples + following) / 2) / 2), 65535)


def _q0(real: float) -> int:
    return round(real * 2**31)


def _two_over_one_plus(values: np.ndarray) -> np.ndarray:
    """2 / (1 + x), from Q0 to Q2."""
    return newton_reciprocal(Formula.operand(0, HALF_TO_ONE)).evaluate([(values + ONE + 1) >> 1])


def newton_inverse_root(half: Formula) -> Formula:
    """1 / sqrt(x) in Q3, by five steps from 1. `half` is x / 2 in Q3, from 1/8 to 1/2."""
    half, bounds = half.known_within(Interval(2**25, 2**27)), Interval(2**25, 2**26)
    root = ((3 << 24) - half.rounding_shift(3)).known_within(bounds)  # in Q6
    for _ in range(4):
        x = root * 8
        cube = (x.high_multiply(x).high_multiply(x) * 64).known_within(Interval(0, 2**31 - 1))
        root = (root + root.rounding_shift(1) - half.high_multiply(cube)).known_within(bounds)
    return root * 8


def newton_reciprocal(divisor: Formula) -> Formula:
    """1 / d in Q2, by three steps from 48/17 - 32/17 * d. The divisor d is from 1/2 to 1, in Q0."""
    divisor, near_one_to_two = divisor.known_within(HALF_TO_ONE), Interval(2**28, 2**30 + 2**28)
    x = divisor.high_multiply(round(-32 / 17 * 2**29)) + round(48 / 17 * 2**29)
    for _ in range(3):
        x = x.known_within(near_one_to_two)
        error = (2**29 - x.high_multiply(divisor)).known_within(Interval(-(2**26), 2**26))
        x = x.apply("add", error.high_multiply(x) * 4)
    return x.known_within(near_one_to_two)
