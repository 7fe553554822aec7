"""Indexes a long history instead of shifting it, where few rows are read or their order does not matter."""

import math
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Graph, History, Layer, Pool, Slice, State, Tensor
from tvm_cmsis_ext.layers.pooling import ReduceMax, SummingReduction
from tvm_cmsis_ext.layers.state import Ring

_ROW_OVERHEAD = 96  # the bytes that a shift moves in the time that a ring takes to find and start on a row


def index_long_histories(graph: Graph) -> Graph:
    for state in graph.states:
        history = graph.producers.get(state.next.name)
        if isinstance(history, History) and (ring := _as_ring(history, graph)):
            slices = (graph.producers[each.name] for each in ring.more_outputs[1:])
            graph = graph.with_layers({history: ring, **dict.fromkeys(slices)})
            oldest = State(ring.inputs[1], ring.outputs[1], np.zeros(1, np.int32))
            graph = replace(graph, states=(*graph.states, oldest))
    return graph


def _as_ring(history: History, graph: Graph) -> Ring | None:
    (old, new), window = history.inputs, history.output
    uses = [(state.tensor.name, state.next.name) for state in graph.states if state.next.name == window.name]
    is_private = uses == [(old.name, window.name)] and graph.consumers[old.name] == [history]
    if not is_private or any(output.name == window.name for output in graph.outputs):
        return None
    length = next(length for length in window.shape if length > 1)
    readers = [
        each for each in graph.consumers[window.name] if not _ignores_order(each, window.size // length)
    ]
    reads = [rows for reader in readers if (rows := _rows_read(reader, length))]
    copied = new.size * length // window.size + sum(map(len, reads))
    if len(reads) < len(readers) or copied * (window.nbytes // length + _ROW_OVERHEAD) >= window.nbytes:
        return None
    oldest, next_oldest = (Tensor("", (1,), "int32").another(role) for role in ("oldest", "next oldest"))
    results = (next_oldest, *(reader.output for reader in readers))
    return Ring(
        inputs=(old, oldest, new),
        output=window,
        more_outputs=results,
        length=length,
        reads=tuple(reads),
    )


def _ignores_order(layer: Layer, row_size: int) -> bool:
    """Whether it reduces codes over all rows of `row_size` values. A sum of floats would round otherwise."""
    shape = layer.input.shape
    if isinstance(layer, Pool) and layer.window.kernel == shape[1:3] and not layer.window.needs_pad:
        reduced: tuple[int, ...] = (1, 2)
    elif isinstance(layer, SummingReduction | ReduceMax):
        reduced = layer.axes
    else:
        return False
    kept = next((axis for axis, size in enumerate(shape) if size > 1 and axis not in reduced), len(shape))
    return row_size % math.prod(shape[kept:]) == 0


def _rows_read(layer: Layer, length: int) -> range | None:
    """The rows that a layer reads, if it is a slice of whole rows of the `length` there are, in order."""
    if not isinstance(layer, Slice):
        return None
    (rows, count), *others = (
        pair for pair in zip(layer.ranges, layer.input.shape, strict=True) if pair[1] > 1
    )
    takes_whole_rows = count == length and all(taken == range(size) for taken, size in others)
    return rows if takes_whole_rows and rows.step > 0 else None
