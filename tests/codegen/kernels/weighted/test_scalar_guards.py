"""Layers just inside and just outside the conditions of the DSP and Thumb-1 shortcuts, on every kind of tile.

Without its condition, a shortcut is offered for the layer outside it, and goes wrong there.
"""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pytest
from every_candidate import assert_each_matches_tflm, candidates_of
from exact_layers import Layers
from kernel_calls import assert_computes

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.triples import DspTriples
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.pairs import ThumbPairs
from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.passes.fusion import fuse_pads
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
M4, M0, RELU = Cpu.parse("cortex-m4"), Cpu.parse("cortex-m0"), 1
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
    layers.add("CONV_2D", codes(1, 1, 90, 2), codes(8, 1, 1, 2), 2.0**-14, SIGNS * (2**31 - 2**16))
    near_a_tie = SIGNS * round(126.5 * 2**24)  # where a slip in the product by halves would show
    layers.add("CONV_2D", codes(1, 1, 40, 2), codes(8, 1, 1, 2), (1 - 2.0**-24) * 2.0**-24, near_a_tie)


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
    """Above 1, alike but for that shift, with no last shift, and too small to have a multiplier."""
    for scales in (3.0, np.resize([3.0, 6.0], 8), np.resize([0.6, 0.01], 8), 1e-12):
        layers.add("CONV_2D", codes(1, 1, 90, 2) // 16, codes(8, 1, 1, 2) // 32, scales, SIGNS)
    layers.add("CONV_2D", codes(1, 1, 10, 8) // 64, codes(8, 1, 3, 8) // 64, 3.0, SIGNS, stride=1)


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


def scattered_reads(layers, codes):
    """Windows that skip rows or columns, or meet padding alone, and groups: some tiles take none."""
    net = layers.net
    for build, shape in (
        (lambda x: net.depthwise(x, kernel=(1, 2), dilation=(1, 2), padding="VALID"), (1, 2, 7, 4)),
        (lambda x: net.depthwise(x, kernel=2, dilation=(2, 1)), (1, 5, 3, 4)),
        (lambda x: net.depthwise(x, kernel=2, padding=(0, 3, 0, 3)), (1, 3, 3, 4)),
        (lambda x: net.conv(x, 8, 3, stride=(2, 1)), (1, 5, 4, 8)),
        (lambda x: net.conv(x, 8, (1, 3), stride=(1, 2)), (1, 1, 9, 8)),
        (lambda x: net.conv(x, 16, groups=2), (1, 1, 1, 8)),
        (lambda x: net.conv(x, 2, (1, 2), stride=(1, 2), padding="VALID"), (1, 2, 5, 2)),  # rows off a word
        (lambda x: net.conv(x, 2, (1, 2), dilation=(1, 2), padding="VALID"), (1, 2, 5, 4)),
        (lambda x: net.conv(x, 2, (2, 1), padding="VALID"), (1, 3, 2, 4)),
        (lambda x: net.depthwise(x, kernel=(2, 1), padding="VALID"), (1, 3, 2, 4)),
        (lambda x: net.depthwise(x, kernel=(3, 1)), (1, 6, 1, 4)),  # its rows are its pixels
        (lambda x: net.depthwise(x, kernel=(1, 2), padding=(0, 4, 0, 4)), (1, 2, 2, 4)),
        # Each window nearly covers whole rows.
        (lambda x: net.conv(x, 2, (2, 3), stride=(1, 2), padding="VALID"), (1, 3, 4, 2)),
        (lambda x: net.conv(x, 2, (2, 3), stride=(1, 2), padding=(0, 1, 0, 0)), (1, 3, 3, 2)),
        (lambda x: net.conv(x, 2, (2, 3), padding=(0, 0, 0, 1)), (1, 3, 3, 2)),
        # One pointer cannot reach two pixels, two outputs, or all the columns.
        (lambda x: net.conv(x, 2), (1, 1, 2, 2100)),
        (lambda x: net.conv(x, 4100), (1, 1, 8, 1)),
        (lambda x: net.conv(x, 2, 3), (1, 2, 2, 250)),
    ):
        layers.outputs.append(build(net.input(shape)))
        layers.inputs.append(codes(1, *shape).astype("int8"))


def full_fields(layers, codes):
    """A long multiply's field holds the sum of weights whose sizes add up to 2^13 - 1. More take chunks."""
    extremes = np.where(np.arange(10)[:, None] % 3, -128, 127)[None, None]
    nearly_full = np.append(np.full(64, 127), 63) * SIGNS[:4, None, None, None]  # with no room for a nudge
    layers.add(
        "CONV_2D",
        extremes.repeat(65, axis=3),
        nearly_full,
        [0.01, 0.00117, 0.00123, 0.00131],
        SIGNS[:4],
        -128,
        RELU,
    )
    for taps, last in ((65, 63), (65, 64), (131, 127), (200, 127)):
        weights = np.append(np.full(taps - 1, 127), last) * SIGNS[:4, None, None, None]
        layers.add("CONV_2D", extremes.repeat(taps, axis=3), weights, 2.0**-15, SIGNS[:4])
    uneven = np.repeat([127, 1], 100) * SIGNS[:4, None, None, None]  # two equal parts would not do
    layers.add("CONV_2D", extremes.repeat(200, axis=3), uneven, 2.0**-15, SIGNS[:4])


def crowded_counters(layers, codes):
    """A loop counts its turns in the top byte of a sum, if that stays below 2^23."""
    for bias in (2**23 - 2**21, 2**23, -(2**23)):
        layers.add("CONV_2D", codes(1, 1, 3, 96), codes(4, 1, 1, 96), 2.0**-17, np.full(4, bias))


def large_squares(layers, codes):
    """Winograd's sums arrive shifted left by 6 if it transforms the columns too."""
    for bits in (24, 25):
        bias = SIGNS * (5 << bits - 2)
        layers.add("CONV_2D", codes(1, 6, 5, 8), codes(8, 3, 3, 8) | 1, 2.0 ** (6 - bits), bias, stride=1)


def every_step(layers, codes):
    """Sums on both sides of each step of the output. No line suits the second layer's far scales."""
    weights = np.tile([1] + [127] * 23, (4, 1, 1, 1))
    for scales in ([0.0061, 0.0043, 0.0019, 0.0011], [0.1, 0.0004688, 0.00047477, 0.00046895]):
        sums = ((np.arange(256)[:, None, None] + 0.5) / scales + [[-1], [0], [1]]).astype(int).ravel() - 2**18
        pixels = np.hstack([sums[:, None] % 127, (sums[:, None] // 127 + np.arange(23)) // 23])
        layers.add("CONV_2D", pixels[None, None], weights, scales, [2**18] * 4, -128, RELU)


def wide_sums(layers, codes):
    """int16 sums can pass 32 bits, and are wide enough to show a stray carry where there is no last shift."""
    layers.add("CONV_2D", codes(1, 1, 40, 2), codes(8, 1, 1, 2), 0.6, np.full(8, 40000, "int32"), 0, RELU)
    layers.add("CONV_2D", np.full((1, 1, 2, 520), -32768), np.full((2, 1, 1, 520), 127), 2.0**-9, [0, 0])
    only_lower = np.full((2, 1, 1, 520), 127) * [
        [[[1]]],
        [[[0]]],
    ]  # of two channels that could share halfwords
    layers.add("CONV_2D", np.full((1, 1, 2, 520), -32768), only_lower, 2.0**-9, [0, 0])
    for name, shape in (("CONV_2D", (4, 1, 2, 4)), ("DEPTHWISE_CONV_2D", (4, 1, 3, 1))):
        weights = np.full(shape, 127)  # a short filter, whose bias takes the sum past 32 bits
        layers.add(name, np.full((1, 1, 6, 4), 32767), weights, 2.0**-4, [2**31 - 2**23] * 4, stride=1)


@cache
def case(dtype="int8"):
    layers, rng = Layers(dtype), np.random.default_rng(0)
    families = large_sums, unlike_shifts, odd_scales, thinned_vectors, scattered_reads
    families += full_fields, crowded_counters, large_squares, every_step
    for family in families if dtype == "int8" else [wide_sums]:
        family(layers, lambda *shape: rng.integers(-128, 128, shape))
    model = layers.net.build(*layers.outputs)
    return model, fuse_pads(frontend.lower(load_bytes(model))), layers.inputs


def kind_of(kernel):
    band = kernel.band
    return type(kernel.tiles), type(band), band.is_whole, band.lines > 1, getattr(band, "is_square", False)


@pytest.mark.parametrize(
    ("cpu", "dtype"), [*product(("cortex-m4", "cortex-m0"), ("int8", "int16")), ("cortex-m55", "int16")]
)
def test_every_kind_of_tile_matches_tflm(cpu, dtype, monkeypatch):
    model, graph, inputs = case(dtype)
    ways = {
        layer: list({kind_of(each): each for each in kernels[::-1]}.values())
        for layer, kernels in candidates_of(graph, Cpu.parse(cpu)).items()
    }
    assert_each_matches_tflm(model, graph, ways, inputs, monkeypatch)


@pytest.mark.parametrize(
    ("clamp", "scale", "bias"), [((100, 102), 2.0**-23, -(10**9)), ((7, 7), 0.01, 13000)]
)
def test_the_estimating_finish_on_the_m0_takes_a_narrow_clamp(clamp, scale, bias, monkeypatch):
    """A clamp that has been fused may lie far from the zero point, or leave one code."""
    layers, rng = Layers("int8"), np.random.default_rng(0)
    layers.add(
        "CONV_2D", rng.integers(-128, 128, (1, 1, 90, 2)), np.ones((2, 1, 1, 2)), scale, [bias] * 2, -128
    )
    graph, inputs, (expected,) = layers.case()
    layer = replace(graph.layers[0], activation=Interval(*clamp))
    estimating = [way for way in every_banded_kernel(layer, M0) if isinstance(way.tiles, ThumbPairs)]
    monkeypatch.setattr(program, "kernels_for", lambda *_: estimating[:1])
    assert_computes(replace(graph, layers=(layer,)), inputs, [expected.clip(*clamp)], "cortex-m0")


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


def test_a_short_finish_takes_any_clamp(monkeypatch):
    """The offset carries one of its bounds to where an instruction saturates."""
    clamps = (-128, 126), (-128, -100), (-127, 127), (90, 127), (0, 127), (0, 60), (-70, 33), (5, 6)
    layers, rng, taken = Layers("int8"), np.random.default_rng(0), []
    for _ in clamps:
        codes, weights = rng.integers(-128, 128, (1, 1, 90, 4)), rng.integers(-127, 128, (4, 1, 1, 4))
        layers.add("CONV_2D", codes, weights, [0.02, 0.01, 0.007, 0.003], [9000] * 4, -128, RELU)
    graph, inputs, unclamped = layers.case()
    clamped = (replace(each, activation=Interval(*to)) for each, to in zip(graph.layers, clamps, strict=True))

    def triples(layer, *_):
        taken.append(next(way for way in every_banded_kernel(layer, M4) if isinstance(way.tiles, DspTriples)))
        return taken[-1:]

    monkeypatch.setattr(program, "kernels_for", triples)
    expected = [values.clip(*clamp) for values, clamp in zip(unclamped, clamps, strict=True)]
    assert_computes(replace(graph, layers=tuple(clamped)), inputs, expected, "cortex-m4")
    assert all(isinstance(way.tiles.loops.finish, ScaledFinish) for way in taken)
