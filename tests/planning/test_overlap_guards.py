"""Each way in which tensors share bytes, where it applies and where one of its conditions is missing."""

from functools import partial

import numpy as np
import pytest
from probes import Anything, Probe
from sketches import Sketch, seen

from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.layers import InputRows, Reach
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.nesting import Nesting
from tvm_cmsis_ext.planning.options import StageOptions
from tvm_cmsis_ext.planning.pricing import Option
from tvm_cmsis_ext.planning.stream import RowStream

S = np.s_


def flow_of(g, outputs, **promises):
    graph = g.graph(*outputs if isinstance(outputs, list) else [outputs])
    return Flow(
        graph,
        graph.layers,
        {each: [Probe(each, {}, **promises)] for each in graph.layers},
        Nesting(graph.layers),
    )


def rows(g, x, shape=None, dtype=None, reach=Reach()):  # noqa: B008
    return g.add(Anything, [x], shape, dtype, reaches=(reach,))


@pytest.mark.parametrize(
    ("build", "is_idle"),
    [
        (lambda g, x: g.slice(x, S[2:5]), True),
        (lambda g, x: g.slice(x, S[2:3, 4:]), True),
        (lambda g, x: g.slice(x, S[::2]), False),
        (lambda g, x: g.slice(x, S[::-1]), False),
        (lambda g, x: g.slice(x, S[:2, 4:]), False),
        (lambda g, x: g.slice(x, S[:1, 2:]), False),
        (lambda g, x: g.slice(g.constant(8, 8), S[2:5]), False),
        (lambda g, x: g.join(x, g.input(8, 8)), True),
        (lambda g, x: g.join(x, g.input(8, 8), axis=1), False),
        (lambda g, x: g.join(x, x), False),
        (lambda g, x: g.join(x, g.constant(8, 8)), False),
        (lambda g, x: g.join(g.input(3), seen(x, 64)), False),
        (lambda g, x: g.join(g.slice(x, S[:2]), g.input(8, 8)), False),
    ],
)
def test_a_tensor_lies_inside_another_only_as_one_aligned_run_of_its_own(build, is_idle):
    g = Sketch()
    flow = flow_of(g, build(g, g.input(8, 8)))
    assert (g.layers[-1] in flow.nesting.idle_layers) == is_idle


OVERLAPS = [
    (lambda g, x: rows(g, x), True),
    (lambda g, x: [rows(g, x), x], False),
    (lambda g, x: [rows(g, x), rows(g, x)], False),
    (lambda g, x: g.join(rows(g, x), g.input(8, 16)), False),
]


@pytest.mark.parametrize(
    ("build", "overlaps", "in_place"),
    [
        *((*case, True) for case in OVERLAPS),
        (rows, False, False),
        (lambda g, x: rows(g, x, (8, 8), "int16"), False, True),
        (lambda g, x: rows(g, x, dtype="int16"), False, True),
        (lambda g, x: rows(g, g.slice(x, S[1:])), False, True),
        (lambda g, x: g.slice(rows(g, x), S[1:]), True, True),
        (lambda g, x: g.join(*[rows(g, x), rows(g, g.input(8, 16))][::-1]), False, True),
        (lambda g, x: g.lookup(g.assign(g.state(8, 16), rows(g, x))), False, True),
        (lambda g, x: rows(g, g.join(x, g.input(8, 16))), True, True),
        (lambda g, x: g.add(Anything, [x, g.slice(x, S[:1])], reaches=(Reach(), None)), False, True),
    ],
)
def test_one_call_writes_over_an_input_only_if_that_is_like_its_output_and_dead(build, overlaps, in_place):
    g = Sketch()
    flow = flow_of(g, build(g, g.input(8, 16)), in_place=in_place)
    options = StageOptions(flow, partial(copy_cycles, Cpu.parse("host")))
    start = next(at for at, layer in enumerate(flow.layers) if isinstance(layer, Anything))
    whole = next(option for option in options.starting_at(start) if not option.rows_per_step)
    assert bool(options.stages(whole)[0].overlap) == overlaps


@pytest.mark.parametrize(
    ("build", "overlaps"),
    [
        *OVERLAPS,
        (lambda g, x: rows(g, g.slice(x, S[1:])), False),
        (lambda g, x: rows(g, x, [64], reach=None), False),
    ],
)
def test_steps_write_over_an_input_only_if_that_is_dead_and_neither_lies_in_another(build, overlaps):
    g = Sketch()
    outputs = build(g, g.input(8, 16))
    flow = flow_of(g, outputs, accumulates_rows=g.layers[-1].reach(0) is None)
    stream = RowStream(
        flow, next(at for at, layer in enumerate(flow.layers) if isinstance(layer, Anything)), 1
    )
    assert stream.extend() and bool(stream.overlap()) == overlaps


@pytest.mark.parametrize(
    ("build", "members", "lines"),
    [
        (lambda g, y: rows(g, y), 2, 1),
        (lambda g, y: [rows(g, y), y], 2, 0),
        (lambda g, y: rows(g, seen(y, 16, 8)), 1, 0),
        (lambda g, y: g.add(Anything, [g.input(8, 16), y], reaches=(Reach(), None)), 1, 0),
        (lambda g, y: [rows(g, y), g.join(y, g.input(8, 16))], 1, 0),
    ],
)
def test_a_reader_takes_turns_only_on_the_rows_as_written_and_drops_only_dead_ones(build, members, lines):
    g = Sketch()
    stream = RowStream(flow_of(g, build(g, rows(g, g.input(8, 16)))), 0, 1)
    while stream.extend():
        pass
    assert (len(stream.members), len(stream.lines)) == (members, lines)


def test_a_loops_last_value_is_read_only_after_its_last_step():
    g, body = Sketch(), Sketch()
    total = body.state(16)
    steps, last = g.loop(
        body, [body.assign(total, body.binary(total, body.input(16)))], [g.input(8, 16)], [g.input(16)]
    )
    stream = RowStream(flow_of(g, g.binary(steps, last)), 0, 1)
    assert stream.extend() and not stream.extend()


def summed(g, x):
    return g.add(Anything, [x], [16], reaches=(None,))


def flow_that_accumulates(g, *outputs):
    graph = g.graph(*outputs)
    folds = {each: isinstance(each, Anything) and each.reaches == (None,) for each in graph.layers}
    kernels = {each: [Probe(each, {}, accumulates_rows=folds[each])] for each in graph.layers}
    return Flow(graph, graph.layers, kernels, Nesting())


def test_nothing_follows_a_layer_that_accumulates():
    g = Sketch()
    stream = RowStream(flow_that_accumulates(g, summed(g, g.input(8, 16)), rows(g, g.input(8, 16))), 0, 1)
    assert stream.extend() and not stream.extend()


def running_total(g, x):
    body = Sketch()
    total = body.state(16)
    return g.loop(body, [body.assign(total, body.binary(total, body.input(16)))], [x], [g.input(16)])


def with_rows_read_in(g, x):
    g.layers.append(InputRows(inputs=(), output=g.tensor((8, 16)), index=1))
    return [g.binary(g.layers[-1].output, x)]


@pytest.mark.parametrize(
    ("build", "directions"),
    [
        (lambda g, x: [rows(g, rows(g, x))], 2),
        (lambda g, x: [y := rows(g, x), summed(g, y)], 1),
        (running_total, 1),
        (with_rows_read_in, 1),
    ],
)
def test_steps_go_upward_only_if_no_layer_needs_its_rows_in_order(build, directions):
    g = Sketch()
    flow = flow_that_accumulates(g, *build(g, g.input(8, 16)))
    option = Option(0, 0, 0, 0, tuple(ways[0] for ways in flow.kernels), rows_per_step=1)
    stages = StageOptions(flow, partial(copy_cycles, Cpu.parse("host"))).stages(option)
    assert stages[0].overlap and len(stages) == directions
