"""The graph rewrites: what each removes, and that TFLM's outputs stay as they are."""

from dataclasses import replace

import numpy as np
import pytest

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.passes.verifier import verified
from tvm_cmsis_ext.testing import Network, assert_matches_tflm

pytestmark = pytest.mark.relax


def layers_after_passes(net, *outputs, cpu="host", **options):
    run = assert_matches_tflm(net.build(*outputs), cpu, **options)
    return [entry.layer for entry in run.program.schedule]


def kinds(layers):
    return [type(layer).__name__ for layer in layers]


def with_dead_filters(net, x, alive, filters=16, **options):
    codes = net.rng.integers(-127, 128, (filters, 1, 1, x.shape[3]))
    codes[np.setdiff1d(np.arange(filters), alive)] = 0
    return net.conv(x, filters, codes=codes, **options)


def test_a_pad_on_four_sides_moves_into_the_convolution():
    net = Network()
    (layer,) = layers_after_passes(net, net.conv(net.input((1, 6, 5, 3)), 4, kernel=3, padding=(1, 2, 3, 4)))
    assert layer.window.padding == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("pool", "zero_point", "expected"),
    [("MAX", -128, ["MaxPool"]), ("MAX", 5, ["Pad", "MaxPool"]), ("AVERAGE", -128, ["Pad", "AveragePool"])],
)
def test_a_pad_moves_into_a_pool_only_if_it_cannot_show(pool, zero_point, expected):
    net = Network()
    x = net.input((1, 6, 6, 3), quantization=Quantization(0.1, zero_point))
    padded = net.pad(x, [(0, 0), (1, 0), (0, 1), (0, 0)])
    assert kinds(layers_after_passes(net, net.pool(f"{pool}_POOL_2D", padded, 3, 2))) == expected


def test_a_clamp_joins_the_layer_before_unless_another_reads_it():
    net = Network()
    x = net.conv(net.input((1, 5, 5, 3)), 4)
    y = net.conv(net.unary("RELU6", x), 4)
    assert len(layers_after_passes(net, y)) == 2
    assert len(layers_after_passes(net, y, x)) == 3


def test_neighbouring_tables_become_one():
    net = Network()
    x = net.unary("LEAKY_RELU", net.input((1, 256)), alpha=0.2)
    y = net.unary("TANH", net.binary("MUL", x, net.constant([0.7])))
    assert kinds(layers_after_passes(net, y)) == ["Lookup"]


@pytest.mark.parametrize("cpu", ["host", "cortex-m55"])
def test_dead_filters_go_from_every_layer_that_carries_them(cpu):
    net = Network()
    x = with_dead_filters(net, net.input((1, 9, 9, 3)), alive=[1, 6, 15], activation="RELU")
    x = net.pool("MAX_POOL_2D", net.depthwise(x, padding="VALID"), 2)
    y = net.dense(net.unary("TANH", x), 5, flatten=True)
    layers = layers_after_passes(net, y, cpu=cpu)
    assert [layer.output.channels for layer in layers] == [4, 4, 4, 4, 5]
    assert layers[-1].depth == 3 * 3 * 4
    assert layers_after_passes(net, y, remove_dead_filters=False)[0].output.channels == 16


def test_a_constant_channel_stays_where_padding_would_show_it():
    net = Network()
    x = with_dead_filters(net, net.input((1, 5, 5, 3)), alive=[0])
    first, _ = layers_after_passes(net, net.conv(x, 4, kernel=3))
    assert first.output.channels == 16


def test_a_dead_filter_stays_if_its_channel_is_an_output_or_is_added_to_a_live_one():
    net = Network()
    source = net.input((1, 4, 4, 3))
    x, y = with_dead_filters(net, source, alive=[0]), with_dead_filters(net, source, alive=[1])
    total = net.conv(net.binary("ADD", y, net.conv(source, 16)), 4)
    layers = layers_after_passes(net, net.conv(x, 4), x, total)
    assert sorted(layer.output.channels for layer in layers) == [4, 4, 16, 16, 16, 16]


def test_channels_that_no_weight_reads_go_from_both_branches_of_a_residual():
    net = Network()
    x = net.conv(net.input((1, 4, 4, 3)), 16)
    total = net.binary("ADD", x, net.depthwise(x))
    codes = net.rng.integers(-127, 128, (5, 1, 1, 16)) * (np.arange(16) % 2)
    layers = layers_after_passes(net, net.conv(total, 5, codes=codes))
    assert [layer.output.channels for layer in layers] == [8, 8, 8, 5]


def test_a_sequence_loses_the_taps_outside_it_and_gains_rows():
    net = Network()
    (layer,) = layers_after_passes(net, net.conv(net.input((1, 1, 20, 3)), 4, kernel=(3, 5)))
    assert (layer.window.kernel, layer.output.rows) == ((5, 1), 20)
    assert layer.reach(0) == (1, 5, 2)


def test_a_dense_layer_with_a_weight_zero_point_gets_symmetric_weights():
    net = Network()
    y = net.dense(net.input((3, 20)), 6, weight_zero_point=-9)
    repeat, dense = layers_after_passes(net, y, cpu="cortex-m4")
    assert (repeat.output.shape, dense.weight_zero_point) == ((3, 40), 0)


@pytest.mark.parametrize(("down", "across"), [(2, 2), (3, 5)])
def test_upsampling_by_two_tiles_is_one_resize(down, across):
    net = Network()
    rows = net.tile(net.reshape(net.input((1, 7, 6, 4)), (1, 7, 1, 6, 4)), (1, 1, down, 1, 1))
    cells = net.tile(net.reshape(rows, (1, 7 * down, 6, 1, 4)), (1, 1, 1, across, 1))
    assert kinds(layers_after_passes(net, net.reshape(cells, (1, 7 * down, 6 * across, 4)))) == [
        "ResizeNearest"
    ]


def test_the_verifier_names_a_pass_that_breaks_the_graph():
    def reverse(graph):
        return replace(graph, layers=graph.layers[::-1])

    net = Network()
    graph = frontend.lower(net.module(net.conv(net.conv(net.input((1, 4, 4, 3)), 4), 4)))
    with pytest.raises(AssertionError, match=r"after reverse: .* is read as 64 bytes, but has None"):
        verified(reverse, graph)
