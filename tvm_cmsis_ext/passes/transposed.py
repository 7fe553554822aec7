"""Rewrites a transposed convolution as plain ones, and a copy that puts their results in place."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tvm_cmsis_ext.layers import (
    Conv2D,
    FloatConv2D,
    FloatTransposeConv2D,
    Layer,
    Sides,
    Transpose,
    TransposeConv2D,
    Window,
)
from tvm_cmsis_ext.layers.movement import Interleave, Spread

Transposed = TransposeConv2D | FloatTransposeConv2D

# Convolutions of their own skip the taps that a phase lacks, but each costs code and stack.
_MOST_SEPARATE_PHASES = 16


def without_groups(weights: np.ndarray, groups: int) -> np.ndarray:
    """Grouped OHWI filters as the layer takes them: with zeros for the channels of the other groups."""
    spread = np.zeros((*weights.shape[:3], groups, weights.shape[3]), weights.dtype)
    spread[np.arange(len(weights)), :, :, np.arange(groups).repeat(len(weights) // groups)] = weights
    return spread.reshape(*weights.shape[:3], -1)


def _in_groups(weights: np.ndarray) -> np.ndarray:
    """Undoes `without_groups`, for as many groups as the zeros allow."""
    common = math.gcd(len(weights), weights.shape[3])
    for groups in (count for count in range(common, 1, -1) if common % count == 0):
        shares = np.split(weights, groups)
        own = np.concatenate([np.split(share, groups, 3)[group] for group, share in enumerate(shares)])
        if np.count_nonzero(own) == np.count_nonzero(weights):
            return own
    return weights


def as_convolutions(layer: Transposed) -> Iterator[Layer]:
    layer = replace(layer, weights=_in_groups(layer.weights))
    is_small = math.prod(layer.window.stride) <= _MOST_SEPARATE_PHASES and layer.window.dilation == (1, 1)
    return _by_phases(layer) if is_small else _phases_as_channels(layer)


def _by_phases(layer: Transposed) -> Iterator[Layer]:
    """The outputs at each offset within the stride are a plain convolution with some of the taps."""
    stride, phases = layer.window.stride, []
    for y, x in itertools.product(range(stride[0]), range(stride[1])):
        weights, top, bottom = _phase_taps(layer, layer.weights, 0, y)
        weights, left, right = _phase_taps(layer, weights, 1, x)
        window = Window(weights.shape[1:3], padding=Sides(top, left, bottom, right))
        phases.append(_convolution(layer, weights, window))
    if stride == (1, 1) and phases[0].output.shape == layer.output.shape:
        yield replace(phases[0], output=layer.output)
        return
    yield from phases
    outputs = tuple(phase.output for phase in phases)
    yield Interleave(inputs=outputs, output=layer.output, label=layer.label, stride=stride)


def _phase_taps(layer: Transposed, weights: np.ndarray, axis: int, phase: int) -> tuple[np.ndarray, int, int]:
    """Along one axis: the convolution's weights, and its padding before and after."""
    window = layer.window
    places = np.arange(window.kernel[axis]) - window.padding[axis] - phase
    taps = np.flatnonzero(places % window.stride[axis] == 0)
    lags = places[taps] // window.stride[axis]  # output j of the phase takes tap k from input j - lag
    before = int(lags.max(initial=0))
    size = before - int(lags.min()) + 1 if len(taps) else 1
    kernel = np.zeros((size, *np.moveaxis(weights, axis + 1, 0).shape[1:]), weights.dtype)
    kernel[before - lags] = np.moveaxis(weights, axis + 1, 0)[taps]
    outputs = max(len(range(phase, layer.output.shape[axis + 1], window.stride[axis])), 1)
    after = max(outputs + size - 1 - before - layer.input.shape[axis + 1], 0)
    return np.ascontiguousarray(np.moveaxis(kernel, 0, axis + 1)), before, after


@dataclass(frozen=True)
class _Axis:
    """One axis of a convolution that computes every phase at once."""

    taps: np.ndarray  # for each phase, the taps in the convolution's order; one past the last stands for zero
    dilation: int
    padding: tuple[int, int]
    places: np.ndarray  # for each index of the output, the index in the convolution's result
    phases: np.ndarray  # and its phase

    @classmethod
    def of(cls, layer: Transposed, axis: int) -> "_Axis":
        """Taps that are `period` apart meet on the same outputs, and so form a phase."""
        window, length = layer.window, layer.input.shape[axis + 1]
        kernel, stride, dilation = window.kernel[axis], window.stride[axis], window.dilation[axis]
        period, lag = (each // math.gcd(stride, dilation) for each in (stride, dilation))
        count, size = min(kernel, period), -(-kernel // period)
        overhang = (size - 1) * lag

        outputs = np.arange(layer.output.shape[axis + 1]) + window.padding[axis]
        first_taps = np.full(stride, count)
        first_taps[np.arange(count) * dilation % stride] = np.arange(count)
        phases = first_taps[outputs % stride]
        places = (outputs - phases * dilation) // stride
        is_reached = (phases < count) & (places >= 0) & (places < length + overhang)
        first = int(places.min(where=is_reached, initial=overhang))
        last = int(places.max(where=is_reached, initial=max(length - 1, first)))

        taps = np.minimum(np.arange(count)[:, None] + period * np.arange(size)[::-1], kernel)
        if not is_reached.all():  # those outputs share a phase of zeros, which leaves the bias
            taps = np.vstack([taps, np.full(size, kernel)])
        places, phases = np.where(is_reached, places - first, 0), np.where(is_reached, phases, count)
        return cls(taps, lag if size > 1 else 1, (overhang - first, last + 1 - length), places, phases)


def _phases_as_channels(layer: Transposed) -> Iterator[Layer]:
    """One convolution, with a set of filters for each phase."""
    down, across = _Axis.of(layer, 0), _Axis.of(layer, 1)
    with_zeros = np.pad(layer.weights, [(0, 0), (0, 1), (0, 1), (0, 0)])
    by_phase = with_zeros[:, down.taps[:, None, :, None], across.taps[None, :, None, :]]
    groups, phases = layer.input.channels // layer.weights.shape[3], math.prod(by_phase.shape[1:3])
    order = (
        np.arange(len(by_phase) * phases).reshape(groups, -1, phases).swapaxes(1, 2)
    )  # a group stays together
    weights = by_phase.reshape(-1, *by_phase.shape[3:])[order.ravel()]
    (top, bottom), (left, right) = down.padding, across.padding
    padding, dilation = Sides(top, left, bottom, right), (down.dilation, across.dilation)
    window = Window(weights.shape[1:3], dilation=dilation, padding=padding)
    convolution = _convolution(layer, weights, window, order.ravel() // phases)
    yield convolution
    sums, (*_, width, depth) = convolution.output, convolution.output.shape
    if groups > 1 and phases > 1:
        by_group = replace(sums, shape=(sums.size // depth, *order.shape))
        sums = sums.another("by phase", (sums.size // depth, phases, groups, order.shape[2]))
        yield Transpose(inputs=(by_group,), output=sums, label=layer.label, axes=(0, 2, 1, 3))
    yield Spread(
        inputs=(replace(sums, shape=convolution.output.shape),),
        output=layer.output,
        label=layer.label,
        row_offsets=down.places * width * depth + down.phases * len(across.taps) * layer.output.channels,
        column_offsets=across.places * depth + across.phases * layer.output.channels,
    )


def _convolution(
    layer: Transposed, weights: np.ndarray, window: Window, channels: np.ndarray | slice = slice(None)
) -> Layer:
    """A plain convolution of the layer's input. `channels` gives each filter's output channel."""
    shape = (layer.input.shape[0], *window.output_size(layer.input.shape[1:3]), len(weights))
    kind: Callable[..., Layer] = FloatConv2D
    if isinstance(layer, TransposeConv2D):
        kind = partial(Conv2D, rescale=layer.rescale.broadcast(layer.output.channels)[channels])
    return kind(
        inputs=layer.inputs,
        output=layer.output.another("phases", shape),
        label=layer.label,
        rounding=layer.rounding,
        weights=weights,
        bias=layer.bias[channels],
        activation=layer.activation,
        window=window,
    )
