"""Layers just inside and just outside the conditions of the DSP and Thumb-1 shortcuts, on every kind of tile.

Without its condition, a shortcut is offered for the layer outside it, and goes wrong there.
"""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from every_candidate import assert_each_matches_tflm, candidates_of
from exact_layers import Layers

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
M4, RELU = Cpu.parse("cortex-m4"), 1
SIGNS = np.array([1, -1, -1, 1] * 2)


def large_sums(layers, codes):
    """Winograd's sums arrive shifted left by 3, the depthwise tile's by 2, and Thumb-1 needs a spare bit."""
    for bits in (27, 28, 29, 30):
        bias = SIGNS * (5 << bits - 2)
        layers.add("CONV_2D", codes(1, 1, 10, 8), codes(8, 1, 3, 8) | 1, 2.0 ** (6 - bits), bias, stride=1)
        weights = codes(8, 1, 3, 1)
        layers.add(
            "DEPTHWISE_CONV_2D", codes(1, 1, 6, 8), weights, 0.75 * 2.0**-20, bias, -128, RELU, stride=1
        )
    layers.add("CONV_2D", codes(1, 1, 90, 2), codes(8, 1, 1, 2), 2.0**-24, SIGNS * (2**31 - 2**16))


def unlike_shifts(layers, codes):
    """The depthwise tile shifts its weights left to level the channels' shifts, within 16 bits."""
    for least in (2.0**-11, 2.0**-12):
        weights, scales = np.full((4, 1, 3, 1), 127), np.resize([2.0**-5, least], 4)
        layers.add(
            "DEPTHWISE_CONV_2D", codes(1, 1, 14, 4) // 16, weights, scales, [0] * 4, -128, RELU, stride=1
        )
    scales = np.resize([2.0**-3, 2.0**-5], 60)  # nibbles are all shifted alike
    layers.add(
        "DEPTHWISE_CONV_2D", codes(1, 1, 10, 60), codes(60, 1, 9, 1) >> 4, scales, [0] * 60, -128, RELU, 1
    )


def odd_scales(layers, codes):
    """Above 1, with no last shift, and too small to have a multiplier."""
    for scales in (3.0, np.resize([0.6, 0.01], 8), 1e-12):
        layers.add("CONV_2D", codes(1, 1, 90, 2) // 16, codes(8, 1, 1, 2) // 32, scales, SIGNS)


def thinned_vectors(layers, codes):
    """The tiles that skip zeros share halfwords, index their list with 12 bits, or extend a byte."""
    weights = codes(8, 1, 1, 12) | 1
    for input_zero in (-128, 17):
        layers.add("CONV_2D", codes(1, 1, 1, 12), weights, 2.0**-9, SIGNS, input_zero=input_zero)
    layers.add("CONV_2D", codes(1, 1, 1, 12), weights[:5], 2.0**-9, SIGNS[:5])
    layers.add("CONV_2D", codes(1, 1, 1, 12), np.full((8, 1, 1, 12), -128), 2.0**-10, SIGNS)
    layers.add("CONV_2D", codes(1, 1, 1, 12), weights, 2.0**-18, SIGNS << 23)
    layers.add("CONV_2D", codes(1, 1, 1, 1100), codes(8, 1, 1, 1100) // 8, 2.0**-10, SIGNS)
    layers.add("CONV_2D", np.full((1, 1, 6, 2), -128), np.full((2, 1, 1, 2), -128), 1 / 300, [0, 0])


@cache
def case():
    layers, rng = Layers("int8"), np.random.default_rng(0)
    for family in (large_sums, unlike_shifts, odd_scales, thinned_vectors):
        family(layers, lambda *shape: rng.integers(-128, 128, shape))
    model = layers.net.build(*layers.outputs)
    return model, frontend.lower(load_bytes(model)), layers.inputs


@pytest.mark.parametrize("cpu", ["cortex-m4", "cortex-m0"])
def test_every_kind_of_tile_matches_tflm(cpu, monkeypatch):
    model, graph, inputs = case()
    ways = {
        layer: list({(type(each.tiles), type(each.band)): each for each in kernels[::-1]}.values())
        for layer, kernels in candidates_of(graph, Cpu.parse(cpu)).items()
    }
    assert_each_matches_tflm(model, graph, ways, inputs, monkeypatch)


def test_winograd_is_offered_up_to_its_bound():
    convolutions = case()[1].layers[:8:2]
    offered = [any("winograd" in way.name for way in every_banded_kernel(each, M4)) for each in convolutions]
    assert offered == [True, False, False, False]


def test_a_tile_leaves_padding_out_only_if_the_band_has_no_zero_point():
    """ONNX's int16 codes may have one, and have no room to lose it."""
    net = Network(dtype="int16")
    (layer,) = frontend.lower(net.module(net.depthwise(net.input((1, 4, 4, 4))))).layers
    shifted = replace(layer, inputs=(replace(layer.input, quantization=Quantization(layer.input.scale, 5)),))
    offered = [any(way.band.is_whole for way in every_banded_kernel(each, M4)) for each in (layer, shifted)]
    assert offered == [True, False]
