"""Tells each weighted layer how many of its inputs to expect at their zero point. It only guides choices."""

from dataclasses import replace
from statistics import fmean

from tvm_cmsis_ext.layers import Add, Clamp, Graph, Layer, MaxPool, Minimum, Relu, WeightedLayer
from tvm_cmsis_ext.layers.floats import FloatWeightedLayer
from tvm_cmsis_ext.layers.movement import Movement
from tvm_cmsis_ext.passes.constant_channels import channel_bounds

_NEGATIVE = 0.5  # the share of sums that a ReLU zeroes, if they are centred


def expect_zeros(graph: Graph) -> Graph:
    zeros: dict[str, float] = {}
    layers = []
    for layer in graph.layers:
        shares = [zeros.get(tensor.name, 0) for tensor in layer.inputs]
        zeros[layer.output.name] = _of_output(layer, shares)
        is_told = isinstance(layer, WeightedLayer | FloatWeightedLayer) and shares[0]
        layers.append(replace(layer, input_zeros=shares[0]) if is_told else layer)
    return replace(graph, layers=tuple(layers))


def expect_dead_channels(graph: Graph) -> Graph:
    """For a graph that keeps its dead filters: a channel that never leaves its zero point is all zeros."""
    bounds = channel_bounds(graph)

    def told(layer: Layer) -> Layer:
        if not (isinstance(layer, WeightedLayer) and layer.input_zeros and layer.input.name in bounds):
            return layer
        least, greatest = bounds[layer.input.name]
        dead = float(((least == greatest) & (least == layer.input.zero_point)).mean())
        return replace(layer, input_zeros=dead + (1 - dead) * layer.input_zeros)

    return replace(graph, layers=tuple(map(told, graph.layers)))


def _rectifies(layer: Layer) -> bool:
    if isinstance(layer, FloatWeightedLayer):
        return layer.activation.low == 0
    if isinstance(layer, WeightedLayer | Add | Clamp):
        return layer.activation.low == layer.output.zero_point
    return isinstance(layer, Relu)


def _of_output(layer: Layer, inputs: list[float]) -> float:
    if _rectifies(layer):
        return _NEGATIVE / 2 if isinstance(layer, Add) and any(inputs) else _NEGATIVE  # one term is positive
    if isinstance(layer, Minimum):  # what is left of a ReLU6 whose channels have scales of their own
        return inputs[0]
    if isinstance(layer, MaxPool):
        return inputs[0] ** 2  # neighbours are alike, so a window acts as fewer cells than it has
    return fmean(inputs) if isinstance(layer, Movement) else 0
