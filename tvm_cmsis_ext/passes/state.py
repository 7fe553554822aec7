"""Rewrites of what a model remembers."""

import math
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tvm_cmsis_ext.layers import Concatenate, Graph, History, Layer, Slice, State, Tensor


def shift_histories_in_place(graph: Graph) -> Graph:
    """A state that loses its oldest rows and gains new ones, in either order, becomes a `History`."""
    for state in graph.states:
        if pair := _cut_then_joined(state, graph):
            cut, last = pair
            window = replace(last.output, name=state.tensor.name)
            history = History(inputs=(window, last.inputs[1]), output=last.output, label=last.label)
            graph = graph.with_layers({cut: None, last: history})
    for index in range(len(graph.states)):
        state = graph.states[index]
        if join := _join_of(state, graph):
            window = replace(join.output, name=state.tensor.name)
            rows = join.inputs[1]
            initial = np.resize(state.initial.ravel()[::-1], window.size)[::-1].reshape(window.shape)
            history = History(inputs=(window, rows), output=join.output, label=join.label)
            longer = replace(state, tensor=window, next=join.output, initial=initial)
            states = (*graph.states[:index], longer, *graph.states[index + 1 :])
            graph = replace(graph.with_layers({join: history}), states=states)
    return graph


def _cut_then_joined(state: State, graph: Graph) -> tuple[Layer, Concatenate] | None:
    cut, join = graph.sole_consumer(state.tensor), graph.producers.get(state.next.name)
    if cut and takes_the_end(cut) and _appends_to(join, cut.output) and graph.sole_consumer(cut.output):
        return cut, join
    return None


def _appends_to(join: Layer | None, old: Tensor) -> TypeGuard[Concatenate]:
    if not isinstance(join, Concatenate) or len(join.inputs) != 2:
        return False
    first, second = join.inputs
    return first.name == old.name != second.name and math.prod(first.shape[: join.axis]) == 1


def _join_of(state: State, graph: Graph) -> Concatenate | None:
    join, cut = graph.sole_consumer(state.tensor), graph.producers.get(state.next.name)
    if not (_appends_to(join, state.tensor) and cut and takes_the_end(cut)):
        return None
    # The window then lasts, new rows and all, which pays only if they are not most of it.
    pays = join.inputs[1].size <= 2 * state.tensor.size
    return join if pays and cut.input.name == join.output.name else None


def takes_the_end(layer: Layer | None) -> bool:
    if not isinstance(layer, Slice):
        return False
    places = layer.evaluate(np.arange(layer.input.size).reshape(layer.input.shape)).ravel()
    return np.array_equal(places, np.arange(layer.input.size - places.size, layer.input.size))
