"""Wherever `Requantization` offers a shortcut, it gives the layer's own outputs, near each limit too.

Each shortcut is spelled here as docs/kernels.md has it, in 32-bit arithmetic.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, UniformFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.lines import line_finish
from tvm_cmsis_ext.codegen.kernels.weighted.helium.lines import on_line
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.layers import FullyConnected, Interval, Quantization, Rescale, Tensor
from tvm_cmsis_ext.layers.rescale import doubling_high_multiply, wrap32
from tvm_cmsis_ext.layers.rounding import Rounding

pytestmark = pytest.mark.relax

INT32 = Interval.of_type("int32")


def dense(weights, bias, ratios, source, result, point=0, rounding=Rounding.TFLM):
    return FullyConnected(
        inputs=(Tensor("x", (1, weights.shape[1]), source, Quantization(1, 0)),),
        output=Tensor("y", (1, 2), result, Quantization(1, point)),
        weights=weights.astype(np.int8),
        bias=np.array(bias, np.int32),
        rescale=replace(Rescale.of(ratios), rounds_once=rounding is Rounding.ONNX),
        activation=Interval.of_type(result),
        rounding=rounding,
    )


def drawn_layer(rng):
    source, result = rng.choice(["int8", "int16"], 2)
    rounding = Rounding.TFLM if source == result and rng.random() < 0.7 else Rounding.ONNX
    depth, limits = rng.choice([1, 3, 300, 700]), Interval.of_type(result)
    point = int(rng.choice([0, 0, -128, 5, 127])) * (result == "int8")
    weights = rng.choice([0, 1, 127, -128], (2, 1)).repeat(depth, 1).astype(np.int8)
    bias = rng.choice([-1, 0, 1], 2) * (2 ** rng.integers(0, 32) - rng.integers(1, 9))
    ratios = rng.choice([0.5, 0.75, 0, rng.uniform(0.5, 1)], 2, p=[0.3, 0.3, 0.05, 0.35])
    ratios = ratios * 2.0 ** (rng.integers(-24, 6) + rng.integers(0, 2, 2))
    layer = dense(weights, bias, ratios, source, result, point, rounding)
    return replace(
        layer,
        weight_zero_point=int(rng.random() < 0.05),
        bias=bias.astype(np.int64 if source == "int16" and rng.random() < 0.7 else np.int32),
        activation=Interval(point, limits.high) if rng.random() < 0.3 else limits,
    )


def rare_layers():
    """Limits that chance would not meet."""
    ones, many = np.ones((2, 1)), np.full((2, 4000), 127)
    yield dense(many, [2**31 - 1] * 2, [2**-25] * 2, "int8", "int8")  # sums wrap to negative ties
    yield dense(ones * 127, [16600] * 2, [0.9999] * 2, "int8", "int8", 127)  # the zero point passes 16 bits
    yield dense(ones, [2**31 - 129] * 2, [0.5 - 2**-32] * 2, "int8", "int8", 127)  # and here 32 bits
    yield dense(
        many // [[1], [127]], [2**29, 0], [2**-15, 4], "int8", "int16", 0, Rounding.ONNX
    )  # one shift overflows


def sums_of(layer, rng):
    """The extremes, others between them, and those near where the output changes or ties."""
    least, greatest = layer.sum_bounds()
    steps = np.array([*layer.activation, *range(-3, 3), -63]) - np.array([[layer.output.zero_point], [0]])
    halves = (steps.reshape(-1, 1) + np.array([-0.5, 0.5])).reshape(-1, 1)
    ratios = np.maximum(np.ldexp(layer.rescale.multipliers, layer.rescale.shifts - 31), 2**-40)
    near = (np.rint(halves / ratios)[:, None] + np.arange(-3, 4)[:, None]).reshape(-1, 2).astype(np.int64)
    between = rng.integers(least, greatest, (16, 2), endpoint=True)
    return np.vstack([least, greatest, between, near, near + 2**32]).clip(least, greatest)


def along_line(line, sums):
    halves = (wrap32(sums + line.nudges).astype(np.int64) * line.slopes >> 31).astype(np.int16)
    return halves.astype(int) + (1 << line.fraction_bits >> 1) >> line.fraction_bits


def shortcuts(plan, products):
    """By name: the outputs before their clamp, from the sums of products."""
    sums = (products.clip(*INT32) + plan.bias).clip(*INT32) if plan.needs_saturation else products + plan.bias
    shifted = wrap32(sums << plan.left)
    y = (
        doubling_high_multiply(shifted, plan.multipliers)
        if plan.rounds_twice
        else shifted * plan.multipliers >> 31
    )
    half = 1 << plan.right >> 1
    general = ((y - (y < 0) * plan.has_negative_ties + half) >> plan.right) + plan.zero_point
    yield "saturated" if plan.needs_saturation else "general", general
    if plan.unclamped_fits_16_bits:
        yield "narrowed", general.astype(np.int16)
    if short := plan.fractions():
        yield "fractions", doubling_high_multiply(wrap32(sums << short[0]), wrap32(short[1]))
    if short := ScalarFinish(plan).fractions:
        yield "undoubled", wrap32(sums << short[0]).astype(np.int64) * wrap32(short[1]) + 2**31 >> 32
    if (divisors := plan.divisors()) is not None:
        unshifted = doubling_high_multiply(wrap32(sums), plan.multipliers) if plan.rounds_twice else y
        yield "divisors", doubling_high_multiply(unshifted, wrap32(divisors)) + plan.zero_point
    if (line := on_line(plan)) is not plan:
        yield "line", along_line(line, sums)
    if uniform := UniformFinish.of(plan):
        multiplier, offset = (values[0] for values in uniform.parameters().values())
        product = doubling_high_multiply(wrap32(sums), multiplier // 2)
        yield "uniform", wrap32(product - (product < 0) + offset) >> plan.right[0]
    for scale, around in ((0, 0), (8, 0), (0, 2**28), (0, 2**31)):
        if finish := line_finish(plan, scale, around):
            nudged = wrap32((sums << scale) + finish.nudges).astype(np.int64)
            yield "nudged", wrap32((nudged * finish.multipliers >> 32) + finish.offsets) >> finish.shifts
    for scale in (2, 8):
        if plan.fits(scale).all() and (offsets := plan.offsets(scale)) is not None:
            yield (
                "offsets",
                wrap32((wrap32(sums << scale) * plan.multipliers >> 32) + offsets) >> plan.right + scale - 1,
            )


def test_each_shortcut_is_exact_wherever_it_is_offered():
    rng, offered = np.random.default_rng(0), Counter()
    for layer in (*rare_layers(), *(drawn_layer(rng) for _ in range(4000))):
        sums, plan = sums_of(layer, rng), Requantization.of(layer)
        assert plan is None or layer.has_wide_sums or not plan.needs_saturation  # which takes 64-bit sums
        if plan is None or layer.sums_do_not_wrap():
            continue
        assert np.array_equal(plan.filters, plan.filters.astype(np.int8)) and plan.multipliers.min() >= 2**30
        products = np.where(plan.filters.any(axis=1), sums - layer.folded_bias, 0)
        for name, outputs in shortcuts(plan, products):
            offered[name] += 1
            assert np.array_equal(outputs.clip(*plan.activation), layer.requantize(sums)), (name, layer)
    assert len(offered) == 10 and min(offered.values()) > 20


def test_a_line_is_exact_for_every_sum_that_can_occur():
    rng, fraction_bits = np.random.default_rng(0), Counter()
    for _ in range(150):
        weights = rng.integers(-127, 128, (2, rng.choice([1, 4, 9])))
        ratios = 2 ** -rng.uniform(1, 13, rng.choice([1, 2]))
        point, rounding = int(rng.choice([-128, 9])), rng.choice([Rounding.TFLM, Rounding.ONNX])
        layer = dense(weights, rng.integers(-9999, 9999, 2), ratios, "int8", "int8", point, rounding)
        layer = replace(layer, activation=Interval(point, int(rng.choice([40, 127]))))
        plan = Requantization.of(layer)
        if (line := on_line(plan)) is not plan and plan.filters.any(axis=1).all():
            fraction_bits[line.fraction_bits] += 1
            sums = np.arange(plan.least.min(), plan.greatest.max() + 1)[:, None].clip(
                plan.least, plan.greatest
            )
            assert np.array_equal(along_line(line, sums).clip(*plan.activation), layer.requantize(sums))
    assert fraction_bits.keys() >= {0, 1, 2, 3} and fraction_bits.total() > 100
