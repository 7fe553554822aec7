"""Removes the layers, taps and channels that no output depends on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TypeGuard

import numpy as np

from tvm_cmsis_ext.layers import (
    BinaryLayer,
    Clamp,
    Conv2D,
    FullyConnected,
    Graph,
    Layer,
    Lookup,
    Mean,
    Pool,
    ReduceMax,
    Sides,
    Tensor,
    WeightedLayer,
)
from tvm_cmsis_ext.layers.weighted import Convolution
from tvm_cmsis_ext.passes.rewriting import each_layer
from tvm_cmsis_ext.passes.sets import Sets

_CHANNEL_MULTIPLE = 4  # kernels compute this many at once, so fewer save nothing


def remove_unused_layers(graph: Graph) -> Graph:
    """Removes the layers and the states that no output depends on, in this run or a later one."""
    nexts = {state.tensor.name: state.next for state in graph.states}
    needed, kept, waiting = set(), set(), list(graph.outputs)
    while waiting:
        if (name := waiting.pop().name) not in needed:
            needed.add(name)
            if layer := graph.producers.get(name):
                kept.add(layer)
                waiting += layer.inputs
            elif name in nexts:
                waiting.append(nexts[name])
    return replace(
        graph,
        layers=tuple(layer for layer in graph.layers if layer in kept),
        states=tuple(state for state in graph.states if state.tensor.name in needed),
    )


@each_layer
def trim_kernels(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Drops the outer kernel rows and columns that only ever meet padding, as 3x3 does on a sequence."""
    if isinstance(layer, Convolution):
        yield _trimmed(_trimmed(layer, 0), 1)


def _trimmed(layer: Convolution, axis: int) -> Convolution:
    window, padding = layer.window, list(layer.window.padding)
    size, dilation = window.kernel[axis], window.dilation[axis]
    last_start = (layer.output.shape[axis + 1] - 1) * window.stride[axis] - padding[axis]
    first = max(-(last_start // dilation), 0)
    stop = min((layer.input.shape[axis + 1] - 1 + padding[axis]) // dilation + 1, size)
    padding[axis] -= first * dilation
    padding[axis + 2] -= (size - stop) * dilation
    if not 0 < stop - first < size or min(padding) < 0:
        return layer
    weights = layer.weights.take(range(first, stop), axis + 1)
    return replace(
        layer, weights=weights, window=replace(window, kernel=weights.shape[1:3], padding=Sides(*padding))
    )


def remove_unused_channels(graph: Graph) -> Graph:
    """Drops each channel on which every later weight is zero, from the filter that makes it onwards."""
    used = _channel_masks(graph)
    changed = True
    while changed:  # once for a chain; a residual can call for another round
        changed = False
        for layer in reversed(graph.layers):
            if _mixes_channels(layer) and not (mask := used[layer.input.name]).all():
                is_read = layer.filters[used[layer.output.name]].reshape(-1, len(mask)).any(axis=0)
                changed |= bool((is_read & ~mask).any())
                mask |= is_read
    for mask in used.values():
        spare = -int(mask.sum()) % _CHANNEL_MULTIPLE if mask.any() else _CHANNEL_MULTIPLE
        mask[np.flatnonzero(~mask)[:spare]] = True
    return replace(graph, layers=tuple(_narrowed(layer, used) for layer in graph.layers))


def _mixes_channels(layer: Layer) -> TypeGuard[WeightedLayer]:
    return isinstance(layer, FullyConnected) or (isinstance(layer, Conv2D) and layer.groups == 1)


def _keeps_channels(layer: Layer) -> bool:
    """Whether each output channel depends on the same channel of the inputs, and on no other."""
    if isinstance(layer, Mean | ReduceMax):
        is_channelwise = len(layer.input.shape) - 1 not in layer.axes
    elif isinstance(layer, Conv2D):
        is_channelwise = layer.is_depthwise
    else:
        is_channelwise = isinstance(layer, Pool | Lookup | Clamp | BinaryLayer)
    return is_channelwise and all(
        t.data is None and t.channels == layer.output.channels for t in layer.inputs
    )


def _channel_masks(graph: Graph) -> dict[str, np.ndarray]:
    """A mask of used channels for each buffer, one object for all that must keep the same ones.

    It starts full where anything but weights would notice a missing channel, and empty elsewhere.
    """
    alike = Sets[str]()
    channels = {tensor.name: tensor.channels for tensor in graph.sources}
    pinned = {*channels, *graph.output_names}
    for layer in graph.layers:
        channels |= {t.name: t.channels for t in layer.inputs if t.name not in channels}
        channels |= {tensor.name: tensor.channels for tensor in layer.outputs}
        pinned.update(tensor.name for tensor in layer.inputs if tensor.data is not None)
        if _keeps_channels(layer) and all(channels[t.name] == t.channels for t in layer.inputs):
            for tensor in layer.inputs:
                alike.join(layer.output.name, tensor.name)
        elif not _mixes_channels(layer):
            pinned.update(tensor.name for tensor in (*layer.inputs, *layer.outputs))
        elif layer.weights.shape[-1] % channels[layer.input.name]:
            pinned.add(layer.input.name)
    full = set(map(alike.root, pinned))
    masks = {name: np.full(count, name in full) for name, count in channels.items()}
    return {name: masks[alike.root(name)] for name in channels}


def _narrowed(layer: Layer, used: dict[str, np.ndarray]) -> Layer:
    def kept(name: str, channels: int) -> np.ndarray:
        return np.resize(used[name], channels)

    def narrowed(tensor: Tensor, channels: int) -> Tensor:
        if used[tensor.name].all():
            return tensor
        pixels = tensor.shape[:-1] if tensor.channels == channels else (tensor.size // channels,)
        return replace(tensor, shape=(*pixels, int(kept(tensor.name, channels).sum())))

    if all(used[tensor.name].all() for tensor in (*layer.inputs, layer.output)):
        return layer
    output = narrowed(layer.output, layer.output.channels)
    if not isinstance(layer, WeightedLayer):
        return replace(layer, inputs=tuple(narrowed(t, t.channels) for t in layer.inputs), output=output)
    filters, depth = used[layer.output.name], layer.input.channels
    weights = layer.weights[filters]
    if _mixes_channels(layer):
        depth = weights.shape[-1]
        weights = weights[..., kept(layer.input.name, depth)]
    rescale = layer.rescale.broadcast(len(filters))[filters]
    source = narrowed(layer.input, depth)
    return replace(
        layer, inputs=(source,), output=output, weights=weights, bias=layer.bias[filters], rescale=rescale
    )
