"""How the rows of each tensor move from one hop to the next."""

import math
from typing import NamedTuple

from tvm_cmsis_ext.layers import Concatenate, Graph, Layer
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.stream import LatestFrames


class Motion(NamedTuple):
    """Row i is what row `i + shift` was a hop ago, if both are `steady`: no padding has a part in them."""

    axis: Axis
    period: int  # the frames in which the rows move by `advance`
    advance: int
    steady: range

    def shift(self, hop: int) -> int | None:
        """The rows by which a hop moves the tensor; None if it ends between two, so that none recurs."""
        return None if hop % self.period else hop // self.period * self.advance

    def slowed(self, axis: Axis, times: int, over: int, steady: range) -> "Motion":
        """The motion of other rows, of which `times` stand for `over` of these."""
        common = math.gcd(self.advance * times, over)
        return Motion(axis, self.period * over // common, self.advance * times // common, steady)


def motions_of(graph: Graph) -> dict[str, Motion]:
    """The motion of each buffer that has steady rows."""
    motions: dict[str, Motion] = {}
    for layer in graph.layers:
        if isinstance(layer, LatestFrames):
            motions[layer.output.name] = Motion(Axis(layer.output, layer.axis), 1, 1, range(layer.window))
        elif any(tensor.name in motions for tensor in layer.inputs) and layer.can_evaluate:
            axes = (number for number, length in enumerate(layer.output.shape) if length > 1)
            if motion := next(filter(None, (_motion(layer, number, motions) for number in axes)), None):
                motions[layer.output.name] = motion
    return motions


def _motion(layer: Layer, number: int, motions: dict[str, Motion]) -> Motion | None:
    axis, ways = Axis(layer.output, number), []
    is_chained = isinstance(layer, Concatenate) and layer.axis == number  # each row is of one input
    for tensor, taps in zip(layer.inputs, layer.taps(number) or (), strict=False):
        if taps and (source := motions.get(tensor.name)) and taps.source.outer == source.axis.outer:
            ways.append(_through(source, taps, axis))
        elif not is_chained and (taps or tensor.data is None):  # a constant that all rows share is no harm
            return None
    if is_chained:  # as a window is with its mirrored ends
        return max((way for way in ways if way.steady), key=lambda way: len(way.steady), default=None)
    if not ways or any(way.advance * ways[0].period != ways[0].advance * way.period for way in ways):
        return None
    period = math.lcm(*(way.period for way in ways))
    steady = range(max(way.steady.start for way in ways), min(way.steady.stop for way in ways))
    return Motion(axis, period, ways[0].advance * period // ways[0].period, steady) if steady else None


def _through(source: Motion, taps: Taps, axis: Axis) -> Motion:
    """The reader may see the source as rows of another size."""
    theirs, ours = source.axis.inner, taps.source.inner
    first, last = -(-source.steady.start * theirs // ours), source.steady.stop * theirs // ours - 1
    start = -(-(first + taps.before) // taps.stride)
    stop = (last + taps.before - (taps.kernel - 1) * taps.dilation) // taps.stride + 1
    return source.slowed(axis, theirs, ours * taps.stride, range(max(start, 0), min(stop, len(axis.rows))))
