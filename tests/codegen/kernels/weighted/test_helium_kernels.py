"""Every Helium tiling of the shapes that have kernels of their own, against TFLM."""

from itertools import product

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, assert_computes

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel
from tvm_cmsis_ext.codegen.kernels.weighted.helium.matrix import HeliumMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import Unrolling
from tvm_cmsis_ext.codegen.kernels.weighted.helium.sliding import HeliumSliding
from tvm_cmsis_ext.codegen.kernels.weighted.helium.streams import StreamedBand
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax


def assert_tilings_compute(net, outputs, is_wanted, monkeypatch):
    """Layers take turns at their wanted kernels, and at being called whole or in steps."""
    model = net.build(*outputs)
    graph = frontend.lower(load_bytes(model))
    inputs = samples.seeded(graph, 2, 0).arrays

    def wanted_kernel(layer, cpu, library):
        index = graph.layers.index(layer)
        ways = [kernel for kernel in every_banded_kernel(layer, cpu) if is_wanted(kernel.tiles)]
        kernel = ways[-1 - index // 2 % len(ways)]
        return [InUnevenSteps(kernel) if index % 2 and layer.reach(0) else kernel]

    monkeypatch.setattr(program, "kernels_for", wanted_kernel)
    assert_computes(graph, inputs, interpret(model, inputs), "cortex-m55", execute=execute_watched)


def test_filters_slide_along_windows_of_one_to_three_vectors(monkeypatch):
    net, rng = Network(), np.random.default_rng(0)
    outputs = [
        net.depthwise(
            net.input((1, 1 + (taps == 5), taps * dilation + rng.integers(40), rng.choice((3, 16, 21)))),
            kernel=(1, taps),
            stride=(1, stride),
            dilation=(1, dilation),
            padding=padding,
            activation=rng.choice(("NONE", "RELU", "RELU_N1_TO_1")),
        )
        for taps, stride, dilation in ((5, 1, 1), (13, 1, 1), (14, 1, 2), (10, 2, 1), (7, 7, 1), (45, 1, 1))
        for padding in ("SAME", "VALID")
    ]
    assert_tilings_compute(net, outputs, lambda tiles: isinstance(tiles, HeliumSliding), monkeypatch)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_tall_depthwise_windows_share_their_gathers_between_lines(dtype, monkeypatch):
    net, rng = Network(dtype=dtype), np.random.default_rng(0)
    outputs = [
        net.depthwise(
            net.input((1, kernel + rng.integers(1, 5), kernel + rng.integers(8), rng.choice((3, 16, 37)))),
            kernel=kernel,
            stride=stride,
            padding=padding,
        )
        for kernel, stride in ((5, 1), (5, 1), (5, 2), (7, 1), (2, 1))
        for padding in ("SAME", "VALID")
    ]

    def is_wanted(tiles):
        return tiles.band.lines == 3 - tiles.band.geometry.window.stride[0]

    assert_tilings_compute(net, outputs, is_wanted, monkeypatch)


@pytest.mark.parametrize(("dtype", "most_channels"), [("int8", 8), ("int16", 4)])
def test_thin_rows_are_staged_by_the_vector(dtype, most_channels, monkeypatch):
    net = Network(dtype=dtype)
    outputs = [
        net.conv(net.input((1, 4, width, channels)), 4, kernel)
        for channels, (width, kernel) in product(
            range(1, most_channels + 1), ((16, 3), (11, (2, 5)), (7, (1, 2)))
        )
    ]
    assert_tilings_compute(net, outputs, lambda tiles: isinstance(tiles.band, StreamedBand), monkeypatch)


@pytest.mark.parametrize(
    ("unrolling", "depths"),
    [
        (Unrolling.NONE, (9, 20, 40, 70, 150, 197, 230)),
        (Unrolling.STEPS, (70, 150, 900)),
        (Unrolling.GROUPS, (4, 30, 61)),
    ],
)
def test_each_unrolling_computes_pairs_odd_pixels_and_lone_ones(unrolling, depths, monkeypatch):
    net = Network()
    shapes = product(depths, ((1, 7), (1, 16), (5, 12), (3, 14), (4, 19), (4, 5), (5, 3)))
    outputs = [net.dense(net.input((pixels, depth)), units) for depth, (pixels, units) in shapes]

    def is_wanted(tiles):
        if not isinstance(tiles, HeliumMatrix):
            return False
        return tiles.unrolling is (unrolling if unrolling in tiles.unrollings else Unrolling.NONE)

    assert_tilings_compute(net, outputs, is_wanted, monkeypatch)
