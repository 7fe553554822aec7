"""Finds the channels that no input can change, and carries their values forward.

Each channel has an interval that holds every code it can take. A filter whose interval shrinks to one
code becomes all zero, and the weights on such a channel move into the bias of the layer that reads it.
"""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    Conv2D,
    Graph,
    Layer,
    Lookup,
    Pool,
    RescaledAveragePool,
    Tensor,
    WeightedLayer,
)

ChannelBounds = tuple[np.ndarray, np.ndarray]  # the least and greatest code of each channel


def fold_constant_channels(graph: Graph) -> Graph:
    return replace(graph, layers=tuple(_walk(graph)[0]))


def channel_bounds(graph: Graph) -> dict[str, ChannelBounds]:
    """The bounds of each channel, by the name of each tensor of which anything is known."""
    return _walk(graph)[1]


def _walk(graph: Graph) -> tuple[list[Layer], dict[str, ChannelBounds]]:
    known: dict[str, ChannelBounds] = {}
    layers = []
    for layer in graph.layers:
        if isinstance(layer, WeightedLayer):
            layer, known[layer.output.name] = _folded(layer, known)
        elif isinstance(layer, RescaledAveragePool):
            pass  # any code may come of it
        elif isinstance(layer, Pool | Lookup) and layer.output.dtype != "float32":
            known[layer.output.name] = _carried(layer, _bounds(layer.input, layer.input.channels, known))
        layers.append(layer)
    return layers, known


def _bounds(tensor: Tensor, channels: int, known: dict[str, ChannelBounds]) -> ChannelBounds:
    """A tensor's bounds, for a reader that takes it as vectors of `channels`, perhaps of several pixels."""
    least, greatest = known.get(tensor.name, ((), ()))
    if len(least) == 0 or channels % len(least):
        return np.full(channels, tensor.limits.low), np.full(channels, tensor.limits.high)
    return np.resize(least, channels), np.resize(greatest, channels)


def _carried(layer: Pool | Lookup, bounds: ChannelBounds) -> ChannelBounds:
    least, greatest = bounds
    if isinstance(layer, Pool):
        return least.clip(*layer.activation), greatest.clip(*layer.activation)
    codes = layer.table[least - layer.input.limits.low].astype(int)
    return np.where(least == greatest, codes, layer.table.min()), np.where(
        least == greatest, codes, layer.table.max()
    )


def _folded(layer: WeightedLayer, known: dict[str, ChannelBounds]) -> tuple[Layer, ChannelBounds]:
    zero_point, filters = layer.input.zero_point, layer.filters
    groups = layer.groups if isinstance(layer, Conv2D) else 1
    depth = layer.weights.shape[-1]
    least, greatest = _bounds(layer.input, groups * depth, known)
    if isinstance(layer, Conv2D) and layer.window.needs_pad:  # at the border, any tap may be padding
        least, greatest = np.minimum(least, zero_point), np.maximum(greatest, zero_point)

    def for_each_weight(codes: np.ndarray) -> np.ndarray:
        by_filter = np.repeat(codes.reshape(groups, depth) - zero_point, len(filters) // groups, axis=0)
        return np.tile(by_filter, filters.shape[1] // depth)

    at_least, at_greatest = filters * for_each_weight(least), filters * for_each_weight(greatest)
    lowest = layer.bias + np.minimum(at_least, at_greatest).sum(axis=1)
    highest = layer.bias + np.maximum(at_least, at_greatest).sum(axis=1)
    bounds = layer.output_bounds(lowest, highest)

    is_constant = bounds[0] == bounds[1]
    is_fixed = (at_least == at_greatest) | is_constant[:, None]
    bias = np.where(is_constant, lowest, layer.bias + np.where(is_fixed, at_least, 0).sum(axis=1))
    weights = np.where(is_fixed.reshape(layer.weights.shape), layer.weight_zero_point, layer.weights)
    return replace(layer, weights=weights.astype(np.int8), bias=bias.astype(layer.bias.dtype)), bounds
