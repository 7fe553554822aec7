"""Finds the layers from which on a hop computes the whole window again, and says why."""

from collections.abc import Mapping

from tvm_cmsis_ext.layers import Fallback, Graph, Layer
from tvm_cmsis_ext.layers.stream import Stop
from tvm_cmsis_ext.passes.rows.motion import Motion


def stops_of(graph: Graph, motions: Mapping[str, Motion], hop: int) -> tuple[Stop, ...]:
    """The layers that read moving rows, and that only layers without any separate from an output."""
    moving = {name for name, motion in motions.items() if motion.shift(hop)}
    whole, stops = set(graph.output_names - moving), []
    for layer in reversed(graph.layers):
        if any(tensor.name in whole for tensor in layer.outputs):
            sources = {tensor.name for tensor in layer.inputs}
            whole |= sources - moving
            if sources & moving:
                stops.append(Stop(type(layer).__name__, layer.label, _reason(layer, motions)))
    return tuple(reversed(stops))


def _reason(layer: Layer, motions: Mapping[str, Motion]) -> str:
    if motion := motions.get(layer.output.name):
        return f"its rows recur only if the hop is a multiple of {motion.period}"
    if isinstance(layer, Fallback):
        return "it is plain C, which computes all of its rows at once"
    along_time = [
        taps
        for number, length in enumerate(layer.output.shape)
        for taps in layer.taps(number) or ()
        if length > 1 and taps and (source := motions.get(taps.source.tensor.name))
        if taps.source.outer == source.axis.outer
    ]
    if not along_time:
        return "it takes the window as a whole"
    if not layer.can_evaluate:
        return "its rows cannot be worked out for the silence that a stream starts with"
    if len(layer.inputs) > 1:
        return "its operands do not move with the window alike"
    return "padding has a part in each of its rows"
