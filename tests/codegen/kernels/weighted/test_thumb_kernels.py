"""Each kind of Thumb-1 tile against TFLM, on inputs that a ReLU has thinned, and the estimating finish."""

import random
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from exact_layers import Layers
from kernel_calls import assert_computes

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.matrix import ThumbMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.pairs import ThumbPairs
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.sparse import ThumbListing, ThumbSkipping
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
M0 = Cpu.parse("cortex-m0")


@cache
def thinned(dtype):
    """The samples hold no zeros, some, and nothing else."""
    net, draw, rng, limits = Network(0, dtype), random.Random(0), np.random.default_rng(0), np.iinfo(dtype)
    outputs, inputs = [], []
    for filters in (*range(9, 18), 24, 29, 32):
        zero_point = draw.choice((-128, 0)) if dtype == "int8" else 0
        shape = (1, 3, draw.choice((2, 7, 12)), draw.choice((1, 3, 4, 6, 12, 20, 37)))
        x = net.input(shape, quantization=Quantization(0.1, zero_point))
        options = {"activation": draw.choice(("NONE", "RELU", "RELU6")), "per_channel": draw.random() < 0.7}
        outputs.append(net.conv(x, filters, draw.choice((1, 3, (1, 5))), **options))
        codes = rng.integers(limits.min, limits.max + 1, (3, *shape), dtype)
        codes[1][rng.random(shape) < 0.5] = codes[2] = zero_point
        inputs.append(codes)
    model = net.build(*outputs)
    return frontend.lower(load_bytes(model)), inputs, interpret(model, inputs)


def take_any(kind, monkeypatch):
    draw = random.Random(0)

    def any_of_kind(layer, cpu, *_):
        layer = replace(layer, input_zeros=0.5)
        return [draw.choice([way for way in every_banded_kernel(layer, cpu) if type(way.tiles) is kind])]

    monkeypatch.setattr(program, "kernels_for", any_of_kind)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(ThumbPairs, "int8")]
    + [(kind, dtype) for kind in (ThumbMatrix, ThumbSkipping, ThumbListing) for dtype in ("int8", "int16")],
)
def test_tiles_match_tflm_however_many_inputs_are_zero(kind, dtype, monkeypatch):
    take_any(kind, monkeypatch)
    assert_computes(*thinned(dtype), "cortex-m0", execute=execute_watched)


def test_estimates_match_tflm_on_every_sum_between_the_clamps(monkeypatch):
    layers, rng = Layers("int8"), np.random.default_rng(0)
    sums = np.arange(-16000, 16000)
    codes = np.stack([sums % 127, sums // 127], axis=1).reshape(1, 16, -1, 1)
    weights = np.broadcast_to(np.array([1, 127])[:, None], (6, 1, 2, 1))
    for zero_point, activation in ((0, 0), (-128, 1), (17, 0), (-40, 3)):
        scales = np.array([0.5, *rng.uniform(0.5, 1, 5)]) * 2.0 ** -np.array([4, 0, 2, 5, 6, 9])
        layers.add("CONV_2D", codes, weights, scales, rng.integers(-99, 99, 6), zero_point, activation)
    take_any(ThumbPairs, monkeypatch)
    assert_computes(*layers.case(), "cortex-m0")


def test_pairs_take_the_exact_finish_if_sums_shift_left(monkeypatch):
    layers, rng = Layers("int8"), np.random.default_rng(0)
    for columns, scales in ((7, [0.1, 1.5, 3.0]), (12, 2.5)):
        codes, weights = rng.integers(-6, 7, (1, 2, columns, 5)), rng.integers(-3, 4, (3, 1, 1, 5))
        layers.add("CONV_2D", codes, weights, scales, [-4, 0, 9])
    take_any(ThumbPairs, monkeypatch)
    assert_computes(*layers.case(), "cortex-m0", execute=execute_watched)


@pytest.mark.parametrize(("weights", "is_offered"), [((-128, -127), True), ((-128, -128), False)])
def test_pairs_are_multiplied_only_if_their_sum_fits_a_half(weights, is_offered, monkeypatch):
    layers = Layers("int8")
    codes = np.array([-128, -128, 127, 127, -128, 127, 127, -128]).reshape(1, 1, 4, 2)
    layers.add("CONV_2D", codes, np.array(weights).reshape(1, 1, 1, 2), 1 / 300, [0])
    graph, *samples = layers.case()
    assert (
        any(type(way.tiles) is ThumbPairs for way in every_banded_kernel(graph.layers[0], M0)) == is_offered
    )
    take_any(ThumbPairs if is_offered else ThumbMatrix, monkeypatch)
    assert_computes(graph, *samples, "cortex-m0")


def test_zeros_are_skipped_only_behind_a_relu():
    net = Network()
    x = net.input((1, 64), quantization=Quantization(0.1, -128))
    for activation in ("RELU", "NONE", "NONE"):
        x = net.dense(x, 64, activation=activation)
    layers = passes.optimize(frontend.lower(net.module(x))).layers
    assert [isinstance(kernels_for(layer, M0)[0].tiles, ThumbSkipping) for layer in layers] == [0, 1, 0]


def test_dead_filters_that_are_kept_count_as_zeros():
    net = Network()
    codes = net.rng.integers(-127, 128, (16, 1, 1, 8)) * (np.arange(16) % 2)[:, None, None, None]
    thinned = net.conv(net.input((1, 4, 4, 8)), 16, codes=codes, bias=False, activation="RELU")
    graph = passes.optimize(frontend.lower(net.module(net.conv(thinned, 8))), remove_dead_filters=False)
    assert graph.layers[-1].input_zeros == 0.75
