"""Seeded graphs that are read in part, or streamed, give the outputs of the whole window."""

import re
from dataclasses import replace

import numpy as np
import pytest
from sketches import Sketch, assert_same, outputs_of, seen

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import signal
from tvm_cmsis_ext.passes import hops, optimize
from tvm_cmsis_ext.reports.stream import remarks

pytestmark = pytest.mark.relax

S = np.s_


def temporal(seed):
    """Time is axis 1. Every kind of layer that rows reach through meets every way of reading them."""
    g = Sketch(seed=seed)

    def pick(*options):
        return options[g.random.integers(len(options))]

    def window(x):
        size, dilation = pick(1, 2, 3), pick(1, 1, 2)
        span = (size - 1) * dilation
        return (
            (size, 1),
            (pick(1, 1, 2), 1),
            (dilation, 1),
            (pick(0, span, span // 2), 0, pick(0, span // 2), 0),
        )

    def part():
        return pick(S[1:], S[:-2], S[::2], S[1::3], S[::-1], S[-3:], S[2:4])

    def with_other_rows(x):
        rows = x.shape[1]
        return g.binary(g.slice(x, S[:, : rows // 2]), g.slice(x, S[:, pick(S[-(rows // 2) :], S[1::2])]))

    steps = [
        *[lambda x: g.conv(x, 2, *window(x))] * 3,
        lambda x: g.conv(x, 2, 1, padding=(pick(0, 2), 0, 1, 0)),
        lambda x: g.pool(x, *window(x), kind=pick(layers.MaxPool, layers.AveragePool)),
        lambda x: g.binary(
            x, g.conv(x, x.channels, (3, 1), padding=(before := pick(1, 2), 0, 2 - before, 0))
        ),
        lambda x: g.binary(x, g.constant(*pick((x.channels,), (x.shape[1], 1, 1)))),
        lambda x: g.binary(x, g.add(layers.ReduceMax, [x], (1, 1, *x.shape[2:]), axes=(1,))),
        lambda x: g.add(layers.ReduceMax, [x], (*x.shape[:3], 1), axes=(3,)),
        lambda x: g.slice(x, S[:, part()]),
        lambda x: g.slice(x, S[:, :, :, pick(S[::-1], S[-1:])]),
        lambda x: g.pad(x, (0, 0), (pick(0, 3), pick(0, 2)), (pick(0, 1), 0), (0, 0), value=5),
        lambda x: g.join(x, g.lookup(x), axis=pick(1, 2, 3)),
        lambda x: g.transpose(g.lookup(g.transpose(x, 0, 3, 2, 1)), 0, 3, 2, 1),
        lambda x: seen(g.lookup(seen(x, x.size // (n := pick(1, x.channels, x.shape[1])), n)), *x.shape),
        lambda x: seen(g.dense(seen(x, x.shape[1], x.size // x.shape[1]), 2), 1, x.shape[1], 1, 2),
        lambda x: seen(x, 1, x.shape[1] * x.shape[2], 1, x.channels),
        lambda x: seen(x, 1, x.shape[1] // 2, 2 * x.shape[2], x.channels) if x.shape[1] % 2 == 0 else x,
        lambda x: g.join(
            g.slice(x, S[:, 2:0:-1]),
            x,
            pick(g.slice(x, S[:, -2:-4:-1]), g.constant(1, 2, *x.shape[2:])),
            axis=1,
        ),
        lambda x: g.tile(x, 1, 1, 2, 1),
        with_other_rows,
    ]
    tensors = [g.input(1, pick(12, 17, 24), pick(1, 2), 2)]
    for _ in range(pick(2, 3, 4, 5)):
        tensors.append(pick(*steps)(tensors[-1]) if tensors[-1].shape[1] > 5 else tensors[-1])
    ends = [tensors[-1], *[pick(*tensors)] * pick(0, 0, 1)]
    return g, [g.slice(x, S[:, pick(S[:], S[-1:], S[-1::-2], S[::3], S[:2])]) for x in ends]


def assert_streams(g, whole, hop, keeps_less=False):
    graph = hops.with_hops(whole, hop, 1)
    frames = np.stack([g.values(graph.inputs[0]) for _ in range(min(hops.to_fill_window(graph), 8) + 1)])
    streamed, windows = (
        optimize(hops.with_less_state(graph) if keeps_less else graph),
        hops.windows_of([frames], graph),
    )
    assert_same(outputs_of(streamed, zip(frames)), outputs_of(whole, zip(*windows, strict=True)))
    return streamed


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_rows_that_nothing_reads_go_unnoticed(first):
    for seed in range(first, first + 50):
        g, outputs = temporal(seed)
        g.rewritten(*outputs, runs=1)


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_hops_give_the_outputs_of_their_windows(first):
    for seed in range(first, first + 50):
        g, outputs = temporal(seed)
        assert_streams(g, g.graph(*outputs), (1, 2, 2, 3, 4, 6, 11)[seed % 7], seed % 3 == 0)


@pytest.mark.parametrize(
    ("build", "operator", "reason"),
    [
        (lambda g, x: g.dense(seen(x, 1, x.size)), "FullyConnected", "as a whole"),
        (lambda g, x: g.tile(x, 1, 1, 2, 1), "Tile", "as a whole"),
        (lambda g, x: g.conv(x, stride=(3, 1)), "Conv2D", "a multiple of 3"),
        (lambda g, x: g.conv(x, kernel=(15, 1), padding="SAME"), "Conv2D", "padding"),
        (lambda g, x: g.binary(x, g.constant(12, 1, 1)), "Add", "alike"),
        (lambda g, x: g.add(layers.RescaledSoftmax, [x]), "RescaledSoftmax", "silence"),
    ],
)
def test_the_layer_that_stops_a_stream_is_named(build, operator, reason):
    g = Sketch()
    stopped = build(g, g.conv(g.input(1, 12, 1, 4)))
    g.layers[-1] = replace(g.layers[-1], label="culprit")
    stream = optimize(hops.with_hops(g.graph(g.lookup(stopped)), 2, 1)).stream
    assert [stop.operator for stop in stream.stops] == [operator]
    assert re.search(f"stops at {operator} 'culprit': .*{reason}", " ".join(remarks(stream)))


@pytest.mark.parametrize(
    "reader", [lambda g, x: g.conv(g.transpose(x, 0, 2, 1, 3)), lambda g, x: g.slice(x, S[:, ::-1, 2:5])]
)
def test_rows_across_time_are_not_taken_for_rows_along_it(reader):
    g = Sketch()
    assert_streams(g, g.graph(reader(g, g.conv(g.input(1, 8, 8, 8), 8))), 1)


def test_rows_that_are_joined_side_by_side_are_steady_only_where_all_their_parts_are():
    g = Sketch()
    x = g.conv(g.input(1, 12, 1, 4))
    assert_streams(g, g.graph(g.conv(g.join(x, g.conv(x, kernel=(5, 1), padding="SAME"), axis=3))), 1)


@pytest.mark.parametrize(("kind", "given", "made"), [(signal.Rfft, 12, 18), (signal.Irfft, 18, 16)])
def test_rows_are_cut_through_a_transform_that_changes_their_length(kind, given, made):
    g = Sketch("float32")
    spectra = g.add(kind, [g.input(6, given)], (6, made), length=16)
    assert g.rewritten(g.slice(spectra, S[2:4, :])).layers[-1].input.shape == (2, given)


def test_a_stream_reaches_through_mirrored_ends_and_a_logarithm():
    g = Sketch("float32")
    x = g.input(1, 64, 1, 1)
    padded = g.join(g.slice(x, S[:, 4:0:-1]), x, g.slice(x, S[:, -2:-6:-1]), axis=1)
    features = g.real(lambda x: (x * x + 0.5).apply("log"), g.conv(padded, 8, (8, 1), (4, 1)))
    streamed = assert_streams(g, g.graph(g.conv(features, 8, (3, 1))), 4)
    assert not streamed.stream.stops and streamed.stream.share_of_work < 0.5
    assert sum(state.tensor.size >= 50 and state.tensor.channels == 1 for state in streamed.states) == 1
