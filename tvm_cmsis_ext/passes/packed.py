"""Takes apart a state that is only cut up and transposed to be read, and put together again to be kept.

Models pack an LSTM's halves, or the NCW caches of many convolutions, into one tensor. Each part becomes a
state of its own, in the layout that its layers read, which they can then update in place.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Concatenate, Graph, Slice, State, Tensor, Transpose
from tvm_cmsis_ext.passes.unused import remove_unused_layers


def unpack_states(graph: Graph) -> Graph:
    for state in graph.states:
        places = np.arange(state.tensor.size)
        nexts = {where.tobytes(): tensor for tensor, where in _packed(graph, state.next, places)}
        parts = _parts(graph, state, state.tensor, places, nexts)
        if parts[0].tensor.name != state.tensor.name:
            names = {part.tensor.name for part in parts}
            layers = tuple(layer for layer in graph.layers if layer.output.name not in names)
            states = (*(other for other in graph.states if other is not state), *parts)
            unpacked = remove_unused_layers(replace(graph, layers=layers, states=states))
            # A part's next value may itself be cut from the whole.
            if not unpacked.consumers[state.tensor.name] and state.tensor.name not in unpacked.output_names:
                graph = unpacked
    return graph


def _packed(graph: Graph, tensor: Tensor, places: np.ndarray) -> Iterator[tuple[Tensor, np.ndarray]]:
    """A tensor and those that it is put together from, each with the places of its values in the state."""
    yield tensor, places.ravel()
    writer = graph.producers.get(tensor.name)
    if isinstance(writer, Transpose):
        yield from _packed(
            graph, writer.input, places.reshape(writer.output.shape).transpose(np.argsort(writer.axes))
        )
    elif isinstance(writer, Concatenate):
        stops = np.cumsum([part.shape[writer.axis] for part in writer.inputs])
        shares = np.split(places.reshape(writer.output.shape), stops[:-1], writer.axis)
        for part, share in zip(writer.inputs, shares, strict=True):
            yield from _packed(graph, part, share)


def _parts(
    graph: Graph, state: State, tensor: Tensor, places: np.ndarray, nexts: dict[bytes, Tensor]
) -> list[State]:
    """States that can stand for a tensor whose values are from these places; none if there are no such."""
    readers = graph.consumers[tensor.name]
    moves = [reader for reader in readers if isinstance(reader, Slice | Transpose)]
    if moves and moves == readers and tensor.name not in graph.output_names:
        found = [
            _parts(graph, state, move.output, move.evaluate(places.reshape(move.input.shape)), nexts)
            for move in moves
        ]
        parts = [part for each in found for part in each]
        if all(found) and sum(part.tensor.size for part in parts) <= tensor.size:
            return parts
    following = nexts.get(places.tobytes())
    initial = state.initial.ravel()[places].reshape(tensor.shape)
    return [State(tensor, following, initial, state.label)] if following else []
