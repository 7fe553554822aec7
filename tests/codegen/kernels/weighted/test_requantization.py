"""Each arithmetic shortcut of the weighted kernels against TFLM, at its bounds and through rounding ties."""

from functools import cache

import numpy as np
import pytest
from exact_layers import Layers
from kernel_calls import assert_computes

from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.machine.cpu import Cpu

pytestmark = pytest.mark.relax
CPUS = ["cortex-m55", "cortex-m4", "cortex-m0"]
SWEEP = np.arange(-300, 301)


@cache
def ties(dtype):
    """Every sum near thresholds on both sides of zero and at both clamps, for each size of shift."""
    layers, rng = Layers(dtype), np.random.default_rng(0)
    pairs = np.stack([SWEEP % 64, SWEEP // 64], axis=1).reshape(
        1, 1, -1, 1
    )  # weights 1 and 64 rebuild the sum
    top = np.iinfo(dtype).max
    steps = np.array([-top - 1.5, -top + 0.5, -1.5, -0.5, 0.5, 1.5, top - 1.5, top + 0.5])
    largest = 22 if dtype == "int8" else 14
    for shifts in (-3, 0, (-1, 0, 1, 2), 1, 7, (5, 11), 11, 12, 14, (2, 9), 15, 16, 21, 22):
        if np.max(shifts) > largest:
            continue
        for activation in (0, 1):
            fractions = np.where(np.arange(8) % 2 == activation, 0.5, rng.uniform(0.5, 1, 8))
            scales = fractions * 2.0 ** -np.resize(shifts, 8)
            zero_point = int(rng.integers(-2, 3)) if dtype == "int8" else 0
            rest = (scales, np.rint(steps / scales), zero_point, activation)
            weights = np.broadcast_to(np.array([1, 64])[:, None], (8, 1, 2, 1))
            layers.add("CONV_2D", pairs, weights, *rest)
            layers.add("DEPTHWISE_CONV_2D", pairs.repeat(8, axis=3), weights, *rest)
    return layers.case()


@cache
def extremes(dtype):
    """The largest sums that a filter can reach, just inside and just outside each limit on them."""
    layers, limits = Layers(dtype), np.iinfo(dtype)
    for depth, weight in (
        (258, 127),
        (259, 127),
        (516, 127),
        (517, 127),
        (517, -127),
        (8, -128),
        (1500, 127),
    ):
        codes = np.random.default_rng(depth).integers(limits.min, limits.max + 1, (1, 5, 1, depth))
        codes[0, :2] = [[[limits.min]], [[limits.max]]]
        weights = (
            np.array([-weight, weight, weight, -weight]).clip(-128, 127)[:, None, None, None].repeat(depth, 3)
        )
        for scale in (1 / (140 * depth), 2.0**-9):
            layers.add("CONV_2D", codes, weights, scale, [0, 0, 0, 0])
    layers.add("CONV_2D", codes, weights, 2.0**-24, [2**30, -(2**30), 2**29, 5])
    return layers.case()


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("family", [ties, extremes])
def test_matches_tflm(family, dtype, cpu):
    assert_computes(*family(dtype), cpu)


def test_the_ties_lie_on_both_sides_of_each_proof():
    plans = [Requantization.of(layer) for layer in ties("int8")[0].layers]
    assert {plan.divisors() is None for plan in plans if plan.has_negative_ties.any()} == {True, False}
    assert {plan.offsets(8) is None for plan in plans if not plan.has_negative_ties.any()} == {True, False}
    assert {plan.offsets(2) is None for plan in plans if not plan.has_negative_ties.any()} == {True, False}


def test_halfwords_are_shared_only_where_no_sum_can_overflow():
    tiles = [
        kernels_for(layer, Cpu.parse("cortex-m4"))[0].tiles for layer in extremes("int8")[0].layers[:14:2]
    ]
    assert [each.shares_halfwords for each in tiles] == [True, True, True, False, False, False, False]


def test_outputs_narrow_in_one_step_only_where_they_fit_16_bits():
    plans = [Requantization.of(layer) for layer in extremes("int8")[0].layers]
    assert [plan.unclamped_fits_16_bits for plan in plans[1:14:2]] == [True] * 6 + [False]


def test_int16_sums_take_64_bits_where_32_could_overflow():
    plans = [Requantization.of(layer) for layer in extremes("int16")[0].layers]
    assert [plan.needs_saturation for plan in plans[1:8:2]] == [False, False, False, True]
    assert plans[6] is None  # saturating would change an output, so this one runs as C
