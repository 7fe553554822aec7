"""The inputs of a streamed model: each run takes a hop of frames where the file takes a window."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.layers.rows import Axis
from tvm_cmsis_ext.layers.stream import LatestFrames

_MOST_FILLING_HOPS = 256  # a check runs the whole model for each


def with_hops(graph: Graph, hop: int | None, axis: int | None) -> Graph:
    """Streams the inputs that are longest along `axis`. Any others are still given whole in each run."""
    if hop is None:
        if axis is not None:
            raise Error("--stream-axis says where the frames of --stream lie: give --stream HOP too")
        return graph
    if not all(isinstance(number, int | np.integer) for number in (hop, axis or 0)) or hop < 1:
        along = "" if axis is None else f" along {axis!r}"
        raise Error(f"--stream takes a positive whole number of frames along an axis, not {hop!r}{along}")
    axes = [_time_axis(port) if axis is None else int(axis) for port in graph.inputs]
    lengths = [_length(port, number) for port, number in zip(graph.inputs, axes, strict=True)]
    window = max(lengths, default=0)
    if window < max(hop, 2):
        shapes = " and ".join(str(port.shape) for port in graph.inputs)
        number = axes[lengths.index(window)] if axes else axis
        found = f"has {window} along axis {number}" if window else f"has no axis {number}"
        raise Error(
            f"--stream {hop} needs at least {max(hop, 2)} frames, but the input {shapes} {found}: "
            "--stream-axis names the axis of time"
        )
    inputs, sources = list(graph.inputs), []
    for index, port in enumerate(graph.inputs):
        if lengths[index] == window:
            time = Axis(port, axes[index] % len(port.shape))
            inputs[index] = time.resized(int(hop), "hop")
            sources.append(LatestFrames(inputs=(inputs[index],), output=port, axis=time.number))
    return replace(graph, inputs=tuple(inputs), layers=(*sources, *graph.layers))


def _time_axis(port: Tensor) -> int:
    """An image's height, or its width if it is one line. With no layout, the axis after the batch."""
    spatial = [number for number, letter in enumerate(port.layout) if letter in "HW"]
    return next(
        (number for number in spatial if port.shape[number] > 1), min(spatial or [int(len(port.shape) != 1)])
    )


def _length(port: Tensor, axis: int) -> int:
    return port.shape[axis] if -len(port.shape) <= axis < len(port.shape) else 0


def with_less_state(graph: Graph) -> Graph | None:
    """A streamed graph that spends cycles to keep fewer rows; None for any other."""
    lean = {layer: replace(layer, keeps_early_rows=False) for layer in _sources(graph)}
    return graph.with_layers(lean) if lean else None


def _sources(graph: Graph) -> list[LatestFrames]:
    return [layer for layer in graph.layers if isinstance(layer, LatestFrames)]


def to_fill_window(graph: Graph) -> int:
    """The hops after which no zero point of the start is left, within reason; 0 if it is not streamed."""
    return min(
        max((-(-layer.window // layer.hop) for layer in _sources(graph)), default=0), _MOST_FILLING_HOPS
    )


def windows_of(arrays: Sequence[np.ndarray], graph: Graph) -> list[np.ndarray]:
    """For consecutive samples of the graph's inputs, the whole inputs that they amount to."""
    sources = {layer.input.name: layer for layer in _sources(graph)}
    return [
        _windows(values, sources[port.name]) if port.name in sources else values
        for values, port in zip(arrays, graph.inputs, strict=True)
    ]


def _windows(hops: np.ndarray, layer: LatestFrames) -> np.ndarray:
    frames = np.concatenate([layer.evaluate().astype(hops.dtype), *hops], layer.axis)
    windows = sliding_window_view(frames, layer.output.shape).reshape(-1, *layer.output.shape)
    return np.ascontiguousarray(windows[layer.hop :: layer.hop])
