"""Has each state's next value written where the state lies, at the start of the arena."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from graphlib import TopologicalSorter

from tvm_cmsis_ext.layers import Duplicate, Graph, Layer, Slice, State, Tensor
from tvm_cmsis_ext.planning.packing import aligned

STATE_BUFFER = "the state"


def state_offsets(states: Sequence[State]) -> tuple[list[int], int]:
    """Where each state lies, and the bytes that all take."""
    offsets, end = [], 0
    for state in states:
        offsets.append(end + -end % max(4, state.tensor.itemsize))
        end = offsets[-1] + state.tensor.nbytes
    return offsets, aligned(end)


def with_safe_updates(graph: Graph, hands_over_outputs: bool = True) -> Graph:
    """Adds the copies without which a next value, written over its state, would destroy what is needed."""
    before: list[Layer] = []
    after: list[Layer] = []

    def copied(tensor: Tensor, role: str, layers: list[Layer]) -> Tensor:
        layers.append(Duplicate(inputs=(tensor,), output=tensor.another(role)))
        return layers[-1].output

    old = {state.tensor.name for state in graph.states}
    states: list[State] = []
    for state in graph.states:
        value = state.next
        if value.name in old - {state.tensor.name}:
            value = copied(value, "as it was", before)
        is_taken = any(value.name == other.next.name for other in states)
        if value.name != state.tensor.name and (is_taken or not _is_safe(state, graph)):
            value = copied(value, "as a state", after)
        states.append(replace(state, next=value))

    # The caller may do as it likes with an output, so none lies in the state, or in flash.
    new, outputs = {state.next.name for state in states if hands_over_outputs}, list(graph.outputs)
    for index, output in enumerate(graph.outputs):
        if output.name in old or output.data is not None or _whole_of(output, graph).name in new:
            outputs[index] = copied(output, "as an output", before if output.name in old else after)
    return replace(
        graph, layers=(*before, *graph.layers, *after), outputs=tuple(outputs), states=tuple(states)
    )


def _is_safe(state: State, graph: Graph) -> bool:
    writer = graph.producers.get(state.next.name)
    if writer is None:
        return False
    result = [tensor.name for tensor in writer.outputs].index(state.next.name)
    reads = {position for position, tensor in enumerate(writer.inputs) if tensor.name == state.tensor.name}
    later = graph.layers[graph.layers.index(writer) + 1 :]
    is_read_later = any(reader in later for reader in graph.consumers[state.tensor.name])
    return reads <= {writer.overwrites.get(result)} and not is_read_later


def _whole_of(tensor: Tensor, graph: Graph) -> Tensor:
    """The tensor inside which it may come to lie."""
    nexts = {state.next.name for state in graph.states}
    while tensor.name not in nexts and isinstance(cut := graph.producers.get(tensor.name), Slice):
        tensor = cut.input
    return tensor


def readers_first(graph: Graph, order: Sequence[Layer]) -> Sequence[Layer]:
    """`order`, with each layer that overwrites a state put off until the others have read that state."""
    if not graph.states:
        return order
    waits = {layer: {graph.producers.get(tensor.name) for tensor in layer.inputs} for layer in order}
    for state in graph.states:
        if writer := graph.producers.get(state.next.name):
            waits[writer].update(graph.consumers[state.tensor.name])
    sorter = TopologicalSorter({layer: filter(None, earlier - {layer}) for layer, earlier in waits.items()})
    sorter.prepare()
    places, ready, done = {layer: place for place, layer in enumerate(order)}, list[int](), []
    while sorter.is_active():
        for layer in sorter.get_ready():
            heapq.heappush(ready, places[layer])
        done.append(order[heapq.heappop(ready)])
        sorter.done(done[-1])
    return done
