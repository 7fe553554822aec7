"""Layers just outside the conditions of the Helium bands and tiles, on every kind that is offered for them.

Without its condition, a kind is offered for such a layer, and goes wrong there or does not assemble.
"""

import pytest
from every_candidate import assert_each_matches_tflm, candidates_of

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.passes.fusion import fuse_pads
from tvm_cmsis_ext.passes.unused import remove_unused_layers
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
RECTIFIED = Quantization(0.1, -128)


def outside_sliding_and_lanes(net):
    yield net.depthwise(net.input((1, 1, 9, 4)), kernel=(1, 3), multiplier=2)
    yield net.depthwise(net.input((1, 1, 70, 4)), kernel=(1, 12), stride=(1, 12))  # the longest inside
    yield net.depthwise(net.input((1, 1, 64, 4)), kernel=(1, 60), padding="VALID")


def outside_stacking_and_folding(net):
    yield net.depthwise(net.input((1, 7, 6, 4)), kernel=5, stride=(2, 1))
    yield net.depthwise(net.input((1, 4, 6, 4)), kernel=5, dilation=(7, 1))
    yield net.depthwise(net.input((1, 6, 6, 4)), kernel=(5, 4))
    yield net.depthwise(net.input((1, 3, 6, 4)), kernel=5, padding=(0, 0, 7, 2))
    yield net.depthwise(net.input((1, 9, 11, 4)), kernel=5, dilation=2)
    yield net.depthwise(net.input((1, 3, 7, 5)), kernel=3, dilation=(1, 2))  # its columns lie apart


def outside_shared_gathers(net):
    yield net.depthwise(net.input((1, 3, 6, 4)), kernel=(3, 4))
    yield net.depthwise(net.input((1, 3, 8, 4)), kernel=3, stride=(1, 2))
    yield net.depthwise(net.input((1, 6, 5, 4)), kernel=(5, 2))
    yield net.depthwise(net.input((1, 3, 9, 64)), kernel=3)  # the widest band inside
    yield net.depthwise(net.input((1, 2, 4, 64)), kernel=3, multiplier=2)
    for width in (1, 2, 3, 5, 7):  # in line, in a loop, and ending on half a tile
        yield net.depthwise(net.input((1, 3, width, 18)), kernel=3, activation="RELU_N1_TO_1")


def outside_packing(net):
    for width, channels in ((3, 4), (4, 20), (6, 3), (9, 33), (18, 16), (19, 130)):
        for padding in ("SAME", "VALID", (1, 2, 0, 1)):
            yield net.depthwise(net.input((1, 4, width, channels)), kernel=3, stride=2, padding=padding)
    yield net.depthwise(net.input((1, 4, 8, 6)), kernel=3, stride=(1, 2), multiplier=2, activation="RELU")
    yield net.depthwise(net.input((1, 4, 8, 4)), kernel=3, stride=2, dilation=(2, 1))
    yield net.depthwise(net.input((1, 2, 8, 4)), kernel=3, stride=2, padding=(3, 3, 3, 3))
    yield net.depthwise(net.input((1, 3, 9, 4)), kernel=3, stride=3)
    yield net.depthwise(net.input((1, 3, 9, 4)), kernel=(2, 4), stride=2)


def outside_scattering(net):
    yield net.conv(net.input((1, 3, 9, 2)), 4, 3, dilation=(1, 2))
    yield net.conv(net.input((1, 3, 5, 9)), 4, 3)
    yield net.conv(
        net.input((1, 18, 20, 1)), 4, (18, 2), padding="VALID"
    )  # a byte cannot reach its last lane


def outside_skipping(net):
    yield net.dense(net.input((1, 12), quantization=Quantization(0.1, -127)), 8)
    yield net.dense(net.input((1, 12), quantization=RECTIFIED), 6)
    yield net.dense(net.input((2, 12), quantization=RECTIFIED), 8)
    yield net.dense(net.input((1, 2100), quantization=RECTIFIED), 4)
    yield net.conv(net.input((1, 1, 1, 8), quantization=RECTIFIED), 8, 1, groups=2)


def outside_short_patches(net):
    for depth, filters in ((16, 8), (17, 8), (3, 18), (8, 2)):
        yield net.conv(net.input((1, 2, 7, depth)), filters, 1, activation="RELU")
    yield net.conv(net.input((1, 2, 7, 8)), 8, 1)
    yield net.conv(net.input((1, 2, 5, 8)), 8, 1, groups=2, activation="RELU")
    yield net.conv(
        net.input((1, 1, 50, 16)), 8, 1, stride=(1, 9), activation="RELU6"
    )  # a load cannot step so far
    yield net.conv(net.input((1, 17, 6, 1)), 20, 3, activation="RELU")


def in_int16(net):
    yield net.depthwise(net.input((1, 5, 5, 4)), kernel=5)
    yield net.depthwise(net.input((1, 3, 4, 4)), kernel=(1, 3))
    yield net.depthwise(net.input((1, 4, 8, 4)), kernel=3, stride=2)


@pytest.mark.parametrize(
    ("dtype", "families"),
    [
        ("int8", (outside_sliding_and_lanes, outside_stacking_and_folding, outside_shared_gathers)),
        ("int8", (outside_scattering, outside_skipping, outside_short_patches, outside_packing)),
        ("int16", (in_int16,)),
    ],
)
def test_every_kind_of_tile_matches_tflm(dtype, families, monkeypatch):
    net = Network(dtype=dtype)
    model = net.build(*(output for family in families for output in family(net)))
    graph = remove_unused_layers(fuse_pads(frontend.lower(load_bytes(model))))
    ways = {
        layer: list({(type(each.tiles), type(each.band), each.band.lines): each for each in kernels}.values())
        for layer, kernels in candidates_of(graph, Cpu.parse("cortex-m55")).items()
    }
    assert_each_matches_tflm(model, graph, ways, samples.seeded(graph, 2, 0)[0], monkeypatch)
