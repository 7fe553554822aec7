"""Cheaper formulas for 8-bit layers. Each is taken only if it agrees with the layer on every input."""

import itertools
import math

import numpy as np

from tvm_cmsis_ext.layers import BinaryLayer, Divide, Interval
from tvm_cmsis_ext.layers.elementwise import PRelu, SumLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.rescale import Rescale

_CODES = np.arange(-128, 128)
_PAIRS = _CODES[:, None], _CODES[None, :]
_NUDGES = np.array(sorted(itertools.product(range(-3, 4), repeat=2), key=lambda pair: math.hypot(*pair)))
_FACTOR_NUDGES = np.array([0, *(sign * 3**power for power in range(8) for sign in (1, -1))])


def binary_formula(layer: BinaryLayer) -> Formula:
    operands = [Formula.operand(index, tensor.limits) for index, tensor in enumerate(layer.inputs)]
    general = layer.formula(*operands)
    if isinstance(layer, SumLayer) and layer.is_all_int8:
        return _linear(layer, operands, general.evaluate(_PAIRS)) or general
    if isinstance(layer, PRelu) and layer.output.dtype == "int8":
        return _rounded_once(layer) or general
    if isinstance(layer, Divide):
        return _by_factors(layer, operands, general.evaluate(_PAIRS)) or general
    return general


def _by_factors(layer: Divide, operands: list[Formula], expected: np.ndarray) -> Formula | None:
    """One product, with a factor for each divisor: the least that leaves no quotient on the wrong side."""
    steps, results = _PAIRS[0] - layer.input.zero_point, expected - layer.output.zero_point
    # The formula comes to (steps * factor + bias) >> 23.
    bias, lowest = 2**22 + 2**8, 1 - 2**31
    limits = np.where(steps > 0, results << 23, ((results + 1) << 23) - 1) - bias
    binds = np.where(steps > 0, expected > layer.activation.low, expected < layer.activation.high)
    factors = np.where(binds & (steps != 0), -(-limits // np.where(steps, steps, 1)), lowest).max(axis=0)
    factor = (operands[1] + 128).look_up(factors.clip(lowest, -lowest).astype(np.int32))
    quotient = ((operands[0] - layer.input.zero_point) * 2**22).high_multiply(factor).rounding_shift(14)
    formula = (quotient + layer.output.zero_point).clamp(layer.activation)
    return formula if np.array_equal(formula.evaluate(_PAIRS), expected) else None


def _rounded_once(layer: PRelu) -> Formula | None:
    """PReLU with one last shift for both sides. It searches for the positive side's (x * A + C) >> S."""
    source, slopes = layer.inputs
    known = _CODES if slopes.data is None else np.unique(slopes.data)
    operands = Formula.operand(0, source.limits), Formula.operand(1, slopes.limits)
    pairs = _CODES[:, None], known[None, :]
    expected = layer.formula(*operands).evaluate(pairs)

    rescale, ratio = Rescale.of(layer.product_ratio), source.scale / layer.output.scale
    right, shift = int(rescale.right_shifts[0]), 22 - int(ratio).bit_length()
    if rescale.left_shifts[0] or not 0 < right < shift:
        return None
    value, unit = operands[0] - source.zero_point, 1 << (shift - right)
    product = value.minimum(0) * (operands[1] - slopes.zero_point)
    scaled = product.high_multiply(int(rescale.multipliers[0]))
    positives = np.maximum(_CODES - source.zero_point, 0)
    results = expected[positives > 0, 0]
    # Ways to turn the negative side's ties away from zero, cheapest first, and how far each lets C stray.
    for negative, tip, leeway in (
        (scaled * unit, 0, unit),  # there are no negative products
        (scaled * unit, -unit, unit),  # or no positive ones
        (scaled * (unit + 1), 0, 1 << right >> 1),  # the excess is too small to move anything else
        ((scaled + (product >> 31)) * unit, 0, unit),
    ):
        centre = (layer.output.zero_point << shift) + (1 << shift >> 1) + tip
        for factor in round(ratio * 2**shift) + _FACTOR_NUDGES:
            slack = (results << shift) - positives[positives > 0] * factor
            offset = slack[results > layer.activation.low].max(initial=centre)
            highest = (slack[results < layer.activation.high] + (1 << shift)).min(initial=centre + leeway)
            if offset < highest:
                total = value.maximum(0) * int(factor) + negative + int(offset)
                formula = (total >> shift).clamp(layer.activation)
                if np.array_equal(formula.evaluate(pairs), expected):
                    return formula
                break
    return None


def _linear(layer: SumLayer, operands: list[Formula], expected: np.ndarray) -> Formula | None:
    """Searches for (a * A + b * B + C) >> S, with A and B near the ratios of the scales.

    Each pair of codes confines C to an interval. Only pairs whose exact sum is near a rounding
    boundary can make those intervals miss each other, so the search looks at no others.
    """
    zero_points = np.array([tensor.zero_point for tensor in layer.inputs])
    ratios = np.array([layer.inputs[0].scale, layer.sign * layer.inputs[1].scale]) / layer.output.scale
    offset = layer.output.zero_point + 0.5 - ratios @ zero_points
    exact = _PAIRS[0] * ratios[0] + _PAIRS[1] * ratios[1] + offset
    shift = min(31 - int(np.abs(exact).max() + 1).bit_length(), 24)
    near = np.abs(exact - np.round(exact)) < 2.0 ** (11 - shift)
    codes, results = _CODES[np.argwhere(near)], expected[near]

    factors = np.round(ratios * 2**shift).astype(np.int64) + _NUDGES
    slack = (results << shift) - factors @ codes.T
    centre = round(offset * 2**shift)
    least = slack[:, results > layer.activation.low].max(axis=1, initial=centre - 2**9)
    greatest = (slack[:, results < layer.activation.high] + 2**shift - 1).min(axis=1, initial=centre + 2**9)
    for (first, second), low, high in zip(factors.tolist(), least.tolist(), greatest.tolist(), strict=True):
        if low <= high:
            total = operands[0] * first + operands[1] * second + (low + high) // 2
            formula = (total >> shift).clamp(layer.activation)
            if np.array_equal(formula.evaluate(_PAIRS), expected):
                return formula
    return None


def table_formula(table: np.ndarray, input_dtype: str) -> tuple[Formula, list[str]]:
    """A formula for the outputs of each 8-bit code, and the types as which it sees output and input."""
    by_byte = np.roll(table, Interval.of_type(input_dtype).low).view(f"i{table.itemsize}")
    if table.itemsize == 1:
        code, expected = Formula.operand(0, Interval.of_type("int8")), by_byte[_CODES]
        for formula in (code.clamp(Interval(int(expected[0]), int(expected[-1]))), code ^ Formula.of(-128)):
            if not formula.is_constant and np.array_equal(formula.evaluate([_CODES]), expected):
                return formula, ["int8", "int8"]
    return Formula.operand(0, Interval.of_type("uint8")).look_up(by_byte), [by_byte.dtype.name, "uint8"]
