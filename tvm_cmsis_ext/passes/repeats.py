"""Finds what a graph does or stores more than once, as an unrolled recurrent model does."""

from collections import Counter
from collections.abc import Hashable
from dataclasses import fields, is_dataclass, replace

import numpy as np

from tvm_cmsis_ext.layers import FullyConnected, Graph, Layer, Reshape, Tensor

_FEWEST_SHARED_BYTES = 256  # of weights: fewer weigh less than the code that shares them


def merge_repeated_layers(graph: Graph) -> Graph:
    """Turns a layer that repeats an earlier one into a reshape of that one's output."""
    firsts: dict[Hashable, Layer] = {}
    buffers: dict[str, str] = {}  # for the output of a repeat, the name of the first
    layers = []
    for layer in graph.layers:
        inputs = tuple(replace(each, name=buffers.get(each.name, each.name)) for each in layer.inputs)
        work = _contents(replace(layer, inputs=inputs, output=replace(layer.output, name=""), label=""))
        first = firsts.setdefault(work, layer)
        if first is not layer and layer.output.name not in graph.output_names:
            buffers[layer.output.name] = first.output.name
            layer = Reshape(inputs=(first.output,), output=layer.output)
        layers.append(layer)
    return replace(graph, layers=tuple(layers))


def share_weights(graph: Graph) -> Graph:
    """Marks the dense layers that have the same weights under different scales or biases.

    Layers that are alike in all their constants share those anyway.
    """
    dense = {
        layer: _contents(layer.weights)
        for layer in graph.layers
        if isinstance(layer, FullyConnected) and layer.weights.nbytes >= _FEWEST_SHARED_BYTES
    }
    forms = {(weights, _contents((layer.folded_bias, layer.rescale))) for layer, weights in dense.items()}
    users = Counter(weights for weights, _ in forms)
    shared = (layer for layer, key in dense.items() if users[key] > 1)
    return graph.with_layers({layer: replace(layer, shares_weights=True) for layer in shared})


def _contents(value: object) -> Hashable:
    """A key that values share if they are the same throughout. A constant is known by its data alone."""
    if isinstance(value, np.ndarray):
        return value.dtype.name, value.shape, value.tobytes()
    if isinstance(value, Tensor) and value.data is not None:
        return value.shape, value.quantization, _contents(value.data)
    if is_dataclass(value):
        kind: type = type(value)
        return kind, *(_contents(getattr(value, field.name)) for field in fields(value))
    if isinstance(value, tuple | list):
        return tuple(map(_contents, value))
    return repr(value) if isinstance(value, float | dict) else value  # 0.0 and -0.0 differ
