"""Breaks TFLM's recurrent operators into dense layers, which have tuned kernels, and what remains."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    Graph,
    Layer,
    Lookup,
    Loop,
    Lstm,
    Quantization,
    Reshape,
    State,
    Svdf,
    Tensor,
    TimeFilter,
    Transpose,
)
from tvm_cmsis_ext.layers.recurrent import GATE_SUM, LstmGates
from tvm_cmsis_ext.passes.rewriting import each_layer


@each_layer
def lower_recurrent_layers(layer: Layer, graph: Graph) -> Iterable[Layer]:
    return _parts(layer) if isinstance(layer, Lstm | Svdf) else ()


@each_layer
def lower_unusual_recurrent_layers(layer: Layer, graph: Graph) -> Iterable[Layer]:
    return _parts(layer) if isinstance(layer, Lstm | Svdf) and not layer.is_usual else ()


def _parts(layer: Lstm | Svdf) -> Iterator[Layer]:
    return _lstm(layer) if isinstance(layer, Lstm) else _svdf(layer)


def _lstm(layer: Lstm) -> Iterator[Layer]:
    (source, hidden, cell), (output, next_hidden, next_cell) = layer.inputs, layer.outputs

    def step(share: Tensor, hidden: Tensor, cell: Tensor, *results: Tensor) -> tuple[Layer, ...]:
        product = layer.of_hidden.layer(hidden, share.another("recurrent share"))
        gates = LstmGates(inputs=(share, product.output), output=share.another("gates"))
        return product, gates, layer.cell(gates.output, cell, *results)

    is_swapped = not layer.is_time_major and min(layer.steps, layer.batch) > 1
    leading, gates = (layer.steps, layer.batch), len(layer.of_input.bias)
    sequence = replace(source, shape=(*leading, source.channels))
    if is_swapped:
        yield Transpose(inputs=(source,), output=(sequence := sequence.another("input")), axes=(1, 0, 2))
    shares = GATE_SUM.another("shares", (*leading, gates))
    yield layer.of_input.layer(sequence, shares)
    if layer.steps == 1:
        yield from step(replace(shares, shape=shares.shape[1:]), hidden, cell, next_hidden, next_cell)
        yield Reshape(inputs=(next_hidden,), output=output)
        return

    share = GATE_SUM.another("share", (layer.batch, gates))
    states = tuple(
        State(each.another(role), each.another(f"next {role}"), np.zeros(each.shape, each.dtype))
        for each, role in ((hidden, "hidden"), (cell, "cell"))
    )
    layers = step(share, *(state.tensor for state in states), *(state.next for state in states))
    body = Graph((share,), (states[0].next,), layers, states=states)
    written = output.another("steps", (*leading, output.channels)) if is_swapped else output
    yield Loop(
        inputs=(shares, hidden, cell), output=written, more_outputs=(next_hidden, next_cell),
        body=body, steps=layer.steps, label="" if is_swapped else layer.label,
    )  # fmt: skip
    if is_swapped:
        yield Transpose(inputs=(written,), output=output, axes=(1, 0, 2), label=layer.label)


def _svdf(layer: Svdf) -> Iterator[Layer]:
    source, memory = layer.inputs
    shape = source.shape[0], len(layer.weights)
    features = replace(memory.another("features", shape), quantization=Quantization(memory.scale, 0))
    yield layer.features.layer(source, features)
    if memory.zero_point:  # TFLM adds it after clamping, and lets the sum wrap
        table = (np.arange(-128, 128) + memory.zero_point).astype(np.int8)
        codes = memory.another("codes", shape)
        yield Lookup(inputs=(features,), output=codes, table=table)
        features = codes
    yield TimeFilter(
        inputs=(features, memory), output=layer.output, more_outputs=layer.more_outputs, label=layer.label,
        weights=layer.weights, bias=layer.bias, rescale=layer.rescale,
    )  # fmt: skip
