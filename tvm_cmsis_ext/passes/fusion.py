"""Merges a layer into its neighbour, so that the tensor between them never exists."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    BinaryLayer,
    Clamp,
    Graph,
    Interval,
    Layer,
    Lookup,
    MaxPool,
    Pad,
    Pool,
    Reshape,
    Sides,
    WeightedLayer,
)
from tvm_cmsis_ext.layers.weighted import Convolution


def fuse_pads(graph: Graph) -> Graph:
    """Moves a spatial pad into each window that would treat its own padding the same way."""
    layers = []
    for layer in graph.layers:
        while isinstance(layer, Convolution | MaxPool) and (fused := _with_pad(layer, graph)):
            layer = fused
        layers.append(layer)
    return replace(graph, layers=tuple(layers))


def _with_pad(layer: Convolution | MaxPool, graph: Graph) -> Convolution | MaxPool | None:
    pad = graph.producers.get(layer.input.name)
    if not isinstance(pad, Pad) or not (widths := _widths_as(pad, layer.input.shape)):
        return None
    images, (top, bottom), (left, right), channels = widths
    window = layer.window.padded(Sides(top, left, bottom, right))
    if isinstance(layer, Convolution):
        is_neutral = pad.value == layer.input.zero_point
    else:  # padding never wins, and no window holds padding alone
        is_neutral = pad.value <= layer.activation.low and max(window.padding) < min(window.kernel)
        is_neutral &= window.dilation == (1, 1)
    if any((*images, *channels)) or not is_neutral:
        return None
    shape = tuple(length - sum(pair) for length, pair in zip(layer.input.shape, widths, strict=True))
    source = replace(pad.input, shape=shape, quantization=layer.input.quantization)
    return replace(layer, inputs=(source,), window=window)


def _widths_as(pad: Pad, shape: tuple[int, ...]) -> list[tuple[int, int]] | None:
    """A pad's widths in a view that differs only in axes of length 1, as a sequence seen as an image."""
    axes = [(length, pair) for length, pair in zip(pad.output.shape, pad.widths, strict=True) if length > 1]
    if [length for length, _ in axes] != [length for length in shape if length > 1]:
        return None
    return [axes.pop(0)[1] if length > 1 else (0, 0) for length in shape]


def fuse_elementwise(graph: Graph) -> Graph:
    """Moves clamps into the layer before, and joins neighbouring tables into one."""
    layers: dict[str, Layer] = {}  # by output
    for layer in graph.layers:
        before = layers.get(layer.input.name) if isinstance(layer, Lookup | Clamp) else None
        if before and graph.sole_consumer(layer.input) and (fused := _fused(before, layer)):
            del layers[before.output.name]
            layer = fused
        if (clamp := _as_clamp(layer)) and clamp == layer.output.limits:
            layer = Reshape(inputs=layer.inputs, output=layer.output)
        layers[layer.output.name] = layer
    return replace(graph, layers=tuple(layers.values()))


def _fused(first: Layer, second: Layer) -> Layer | None:
    if isinstance(first, Lookup) and isinstance(second, Lookup):
        table = second.table[first.table.astype(int) - second.input.limits.low]
        return replace(second, inputs=(replace(first.input, shape=second.input.shape),), table=table)
    if isinstance(first, WeightedLayer | BinaryLayer | Pool) and (clamp := _as_clamp(second)):
        output = replace(first.output, name=second.output.name)  # the zero point is still the first's
        return replace(first, output=output, label=second.label, activation=first.activation.then(clamp))
    return None


def _as_clamp(layer: Layer) -> Interval | None:
    """The bounds of a layer that does nothing but limit codes."""
    if isinstance(layer, Clamp):
        return layer.activation
    if not isinstance(layer, Lookup) or layer.input.dtype != layer.output.dtype:
        return None
    bounds = Interval(int(layer.table[0]), int(layer.table[-1]))
    codes = np.arange(len(layer.table)) + layer.input.limits.low
    return bounds if bounds.low <= bounds.high and (layer.table == codes.clip(*bounds)).all() else None
