"""The two shapes that most passes have: each layer gives way to others, or joins the one before it."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import wraps

from tvm_cmsis_ext.layers import Graph, Layer

Pass = Callable[[Graph], Graph]


def each_layer(rule: Callable[[Layer, Graph], Iterable[Layer]]) -> Pass:
    """Makes a pass of a rule that yields what takes a layer's place. With no yield, the layer stays."""

    @wraps(rule)
    def rewrite(graph: Graph) -> Graph:
        layers = (part for layer in graph.layers for part in list(rule(layer, graph)) or [layer])
        return replace(graph, layers=tuple(layers))

    return rewrite


def each_pair(join: Callable[[Layer, Layer], Layer | None]) -> Pass:
    """Makes a pass of a rule that may give one layer for two, where only the second reads the first."""

    @wraps(join)
    def rewrite(graph: Graph) -> Graph:
        layers: dict[str, Layer] = {}  # by output
        for layer in graph.layers:
            before = layers.get(layer.input.name) if layer.inputs else None
            if before and graph.sole_consumer(before.output) and (joined := join(before, layer)):
                del layers[before.output.name]
                layer = joined
            layers[layer.output.name] = layer
        return replace(graph, layers=tuple(layers.values()))

    return rewrite
