"""Seeded tangles of state, run in one array at the offsets of their plans, give what their graphs mean."""

import numpy as np
import pytest
from probes import Probe
from sketches import Sketch, assert_same, outputs_of, written_by

from tvm_cmsis_ext.layers import Duplicate, History
from tvm_cmsis_ext.passes.packed import unpack_states
from tvm_cmsis_ext.passes.verifier import verified
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.nesting import Nesting
from tvm_cmsis_ext.planning.state import state_offsets, with_safe_updates

pytestmark = pytest.mark.relax

S = np.s_


def tangle(seed):
    g = Sketch(seed=seed)
    states = [g.state(4, 4) for _ in range(3)]
    values = [g.input(4, 4), g.constant(4, 4), *states]

    def pick(options=values):
        return options[g.random.integers(len(options))]

    def half():
        return g.slice(pick(), pick([S[:2], S[2:], S[::2], S[:1:-1]]))

    steps = [
        lambda: g.lookup(pick()),
        lambda: g.binary(pick(), pick()),
        lambda: g.join(half(), half()),
        lambda: g.join(*[half()] * 2),
        lambda: g.join(g.slice(pick(), S[:, 2:]), g.slice(pick(), S[:, :2]), axis=1),
        lambda: g.slice(g.join(pick(), pick()), S[2:6]),
        lambda: g.slice(pick(), S[:]),
        lambda: g.transpose(pick(), 1, 0),
        lambda: g.add(History, [pick(), half()]),
    ]
    for _ in range(g.random.integers(1, 7)):
        values.append(pick(steps)())
    for state in states:
        g.assign(state, pick())
    return g, g.graph(values[-1], pick(), half())


def in_place(graph, order, samples):
    """Each buffer of the flow is one array. A kernel may write at once, so only `overwrites` may overlap."""
    flow = Flow(
        graph, order, {layer: [Probe(layer, {})] for layer in order}, Nesting(graph.layers, graph.states)
    )
    arrays = {buffer: np.zeros(buffer.nbytes, np.int8) for buffer in flow.buffers.values()}

    def place(tensor):
        if tensor.data is not None:
            return tensor.data
        return arrays[flow.buffer(tensor)][flow.nesting.home(tensor.name).offset :][: tensor.nbytes]

    assert len(flow.layers) == len(graph.layers)
    for state in graph.states:
        place(state.tensor)[:] = state.initial.ravel()
    for sample in samples:
        place(graph.inputs[0])[:] = sample[0].ravel()
        for layer in (each for each in flow.layers if each not in flow.nesting.idle_layers):
            shared = [
                at for at, x in enumerate(layer.inputs) if np.shares_memory(place(x), place(layer.output))
            ]
            assert set(shared) <= {layer.overwrites.get(0)}
            (result,) = written_by(layer, {x.name: place(x) for x in layer.inputs}).values()
            place(layer.output)[:] = result.ravel()
        yield [place(output).reshape(output.shape).copy() for output in graph.outputs]
        for output in graph.outputs:  # they are the caller's
            place(output)[:] = 99


def shuffled(graph, random):
    """Any order in which each layer follows its inputs, as the planner may choose."""
    order, waiting = [], list(graph.layers)
    while waiting:
        ready = [
            x for x in waiting if not any(graph.producers.get(each.name) in waiting for each in x.inputs)
        ]
        order.append(ready[random.integers(len(ready))])
        waiting.remove(order[-1])
    return order


@pytest.mark.parametrize("first", range(0, 600, 150))
def test_a_next_value_never_destroys_what_is_still_needed(first):
    for seed in range(first, first + 150):
        g, graph = tangle(seed)
        samples, safe = [[g.values(graph.inputs[0])] for _ in range(3)], with_safe_updates(graph)
        assert_same(outputs_of(verified(unpack_states, graph), samples), outputs_of(graph, samples))
        assert_same(outputs_of(safe, samples), outputs_of(graph, samples))
        assert_same(list(in_place(safe, shuffled(safe, g.random), samples)), outputs_of(graph, samples))


@pytest.mark.parametrize("is_read_later", [False, True])
def test_a_state_is_copied_only_if_its_old_value_is_read_after_its_new_one_is_made(is_read_later):
    g = Sketch()
    state, x = g.state(4), g.input(4)
    old = state if is_read_later else g.lookup(state)
    safe = with_safe_updates(g.graph(g.binary(g.assign(state, g.lookup(x)), old)))
    assert any(isinstance(layer, Duplicate) for layer in safe.layers) == is_read_later


def test_the_writer_of_a_state_takes_no_turns_with_its_readers():
    g = Sketch()
    state, x = g.state(1, 8, 1, 4), g.input(1, 8, 1, 4)
    result = g.conv(state, kernel=(3, 1), padding="SAME")
    g.assign(state, g.lookup(x))
    graph = with_safe_updates(g.graph(result))
    flow = Flow(graph, graph.layers, {layer: [Probe(layer, {})] for layer in graph.layers}, Nesting())
    assert [bool(kernels) for kernels in flow.stepping_kernels] == [True, False]


def test_states_are_aligned_for_their_types():
    g = Sketch()
    for dtype, size in (("int8", 3), ("int8", 1), ("int64", 1)):
        g.dtype = dtype
        g.state(size), g.state(size)
    offsets, _ = state_offsets(g.graph().states)
    assert [offset - offsets[0] for offset in offsets] == [0, 4, 8, 12, 16, 24]
