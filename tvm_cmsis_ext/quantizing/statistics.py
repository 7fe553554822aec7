"""What the float model's tensors do on the data."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.quantizing.format import Values
from tvm_cmsis_ext.quantizing.masks import without_hidden
from tvm_cmsis_ext.quantizing.network import Network, Operator, Role

_RECTIFIERS, _KEEPING_ORDER = ("Relu", "RELU", "RELU6"), ("MaxPool", "MAX_POOL_2D")
_PATCHES_A_WEIGHT = 8  # of a filter: enough to tell how its inputs vary together
_FEWEST_PATCHES, _MOST_PATCHES = 500, 4000


class Extremes(NamedTuple):
    """A tensor's lowest and highest values, by sample and channel."""

    lows: np.ndarray
    highs: np.ndarray
    values: int  # of one channel in one sample

    @staticmethod
    def of(constant: np.ndarray) -> "Extremes":
        low, high = _ends(constant.astype(np.float64), None)
        return Extremes(low[None], high[None], constant.size)

    def pooled(self) -> "Extremes":
        lows, highs = self.lows.min(axis=1, keepdims=True), self.highs.max(axis=1, keepdims=True)
        return Extremes(lows, highs, self.values * self.lows.shape[1])

    def scaled(self, factors: np.ndarray) -> "Extremes":
        return Extremes(self.lows * factors, self.highs * factors, self.values)


@dataclass(frozen=True)
class Statistics:
    extremes: Mapping[str, Extremes]
    patches: Mapping[str, np.ndarray]  # by a weighted operator's bias: by group, patch, channel and tap


def observed(
    network: Network, axes: Mapping[str, int | None], runs: Iterable[Values], count: int
) -> Statistics:
    """`runs` holds every float tensor of `count` samples; `axes` says where each has its channels."""
    random = np.random.default_rng(0)
    ends, patches = defaultdict(list), defaultdict(list)
    scores = {operator.inputs[0] for operator in network.operators if operator.role is Role.SOFTMAX}
    weighted = [each for each in network.operators if each.filter and not each.filter.is_transposed]
    for tensors in runs:
        for name, axis in axes.items():
            values = without_hidden(tensors[name]) if name in scores else tensors[name]
            ends[name].append(_ends(values, axis))
        for operator in weighted:
            patches[operator.inputs[2]].append(_patches(operator, network, tensors, count, random))
    extremes = {}
    for name, pairs in ends.items():
        lows, highs = np.array(pairs, np.float64).transpose(1, 0, 2)
        lows = lows * (not _is_rectified(network, name))
        extremes[name] = Extremes(lows, highs, max(network.tensors[name].size // lows.shape[1], 1))
    extremes |= {name: Extremes.of(network.array(name)) for name in network.rounded - axes.keys()}
    return Statistics(extremes, {name: np.concatenate(rows, axis=1) for name, rows in patches.items()})


def _is_rectified(network: Network, name: str) -> bool:
    """Whether only a ReLU sees a tensor, so that its negative values need no codes."""
    while (reader := network.sole_reader(name)) and (
        reader.role is Role.VIEW or reader.kind in _KEEPING_ORDER
    ):
        name = reader.outputs[0]
    return reader is not None and reader.kind in _RECTIFIERS


def _ends(values: np.ndarray, axis: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's lowest and highest value. Zero lies between them, since it needs a code."""
    rows = (
        values.reshape(1, -1)
        if axis is None
        else np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
    )
    return rows.min(axis=1, initial=0), rows.max(axis=1, initial=0)


def _patches(
    operator: Operator, network: Network, tensors: Values, samples: int, random: np.random.Generator
) -> np.ndarray:
    """A choice of what the filters meet in one sample."""
    window = operator.filter
    assert window
    groups, _, channels, taps = window.places.shape
    wanted = math.ceil(
        min(max(_PATCHES_A_WEIGHT * channels * taps, _FEWEST_PATCHES), _MOST_PATCHES) / samples
    )
    source = np.moveaxis(tensors[operator.inputs[0]], operator.axis, -1)
    if not window.kernel:
        rows = source.reshape(-1, channels)
        return rows[random.permutation(len(rows))[:wanted]].reshape(1, -1, channels, 1)
    size = np.delete(network.tensors[operator.outputs[0]].shape, operator.axis)  # the batch, then the image
    picks = np.unravel_index(random.choice(size.prod(), min(wanted, size.prod()), replace=False), size)
    offsets = np.indices(window.kernel).reshape(len(window.kernel), 1, taps)
    index, is_inside = [picks[0][:, None]], np.ones((1, 1), bool)
    for axis, (kernel, stride, dilation) in enumerate(
        zip(window.kernel, window.strides, window.dilations, strict=True), 1
    ):
        length = source.shape[axis]
        padding = max((size[axis] - 1) * stride + (kernel - 1) * dilation + 1 - length, 0)
        places = picks[axis][:, None] * stride + offsets[axis - 1] * dilation - padding // 2
        index.append(places.clip(0, length - 1))
        is_inside = is_inside & (places == index[-1])
    rows = source[tuple(index)] * is_inside[..., None]
    return rows.reshape(-1, taps, groups, channels).transpose(2, 0, 3, 1)
