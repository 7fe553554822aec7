"""Merges a layer into its neighbour, so that the tensor between them never exists."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    BinaryLayer,
    Clamp,
    Graph,
    IndexArithmetic,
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
from tvm_cmsis_ext.passes.rewriting import each_layer, each_pair


@each_layer
def fuse_pads(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Moves a spatial pad into each window that would treat its own padding the same way."""
    while isinstance(layer, Convolution | MaxPool) and (fused := _with_pad(layer, graph)):
        layer = fused
    yield layer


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


@each_pair
def fuse_elementwise(first: Layer, second: Layer) -> Layer | None:
    """Moves clamps, and steps on indices, into the layer before, and joins neighbouring tables into one."""
    if isinstance(first, Lookup) and isinstance(second, Lookup):
        table = second.table[first.table.astype(int) - second.input.limits.low]
        return replace(second, inputs=(replace(first.input, shape=second.input.shape),), table=table)
    if isinstance(first, WeightedLayer | BinaryLayer | Pool) and (clamp := _as_clamp(second)):
        output = replace(first.output, name=second.output.name)  # the zero point is still the first's
        return replace(first, output=output, label=second.label, activation=first.activation.then(clamp))
    if isinstance(first, IndexArithmetic) and isinstance(second, IndexArithmetic) and len(second.inputs) == 2:
        constant, kinds = second.inputs[1].data, {(t.dtype, t.shape) for t in (first.output, second.output)}
        if constant is not None and constant.size == len(kinds) == 1 and constant.dtype.kind == "i":
            then = (*first.then, (second.operation, constant.item()))
            return replace(first, output=second.output, label=second.label, then=then)
    return None


@each_layer
def remove_idle_clamps(layer: Layer, graph: Graph) -> Iterator[Layer]:
    if (clamp := _as_clamp(layer)) and clamp == layer.output.limits:
        yield Reshape(inputs=layer.inputs, output=layer.output)


def _as_clamp(layer: Layer) -> Interval | None:
    """The bounds of a layer that does nothing but limit codes."""
    if isinstance(layer, Clamp):
        return layer.activation
    if not isinstance(layer, Lookup) or layer.input.dtype != layer.output.dtype:
        return None
    bounds = Interval(int(layer.table[0]), int(layer.table[-1]))
    codes = np.arange(len(layer.table)) + layer.input.limits.low
    return bounds if (layer.table == codes.clip(*bounds)).all() else None
