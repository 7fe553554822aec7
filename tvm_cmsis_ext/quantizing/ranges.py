"""The range of each tensor that gives the least squared error on data that has not been seen."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import reduce

import numpy as np

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.quantizing.network import INT8, INT16, Network, Role
from tvm_cmsis_ext.quantizing.plan import Ranges
from tvm_cmsis_ext.quantizing.statistics import Extremes

_STEPS = {INT8: 255, INT16: 65534}
_TAIL = 10  # the samples with the highest peaks, which show how quickly peaks thin out
_NARROWEST = 1e-12  # products of scales must stay far from float32's limits


def fitted(extremes: Extremes, steps: int = _STEPS[INT8]) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and highest value to give a code, for each channel."""
    width = extremes.highs.max(axis=0) - extremes.lows.min(axis=0)
    # Values that clip come in clusters, and err alike: between a sample's peak alone and all of its values.
    weight = steps**2 / math.sqrt(extremes.values)
    return -_reach(-extremes.lows, width, weight), _reach(extremes.highs, width, weight)


def ranges_of(network: Network, extremes: Mapping[str, Extremes]) -> Ranges:
    decisive = {
        *network.outputs,
        *(each.inputs[0] for each in network.operators if each.role is Role.SOFTMAX),
    }
    members = defaultdict(list)
    for name, leader in network.leaders.items():
        members[leader].append(name)
    ranges = {}
    for leader, names in members.items():
        seen = [extremes[name].pooled() for name in names]
        lows = reduce(np.minimum, (each.lows for each in seen))
        highs = reduce(np.maximum, (each.highs for each in seen))
        whole = Extremes(lows, highs, extremes[leader].pooled().values)
        choices = {}
        for precision, steps in _STEPS.items():
            low, high = (float(end.item()) for end in fitted(whole, steps))
            if decisive.intersection(names):  # the highest score is the answer, so it must not clip
                low, high = min(low, lows.min()), max(high, highs.max())
            choices[precision] = _quantization(low, high, steps, precision == INT16)
        ranges[leader] = choices | dict(network.writers[leader].fixed if leader in network.writers else {})
    return ranges


def _quantization(low: float, high: float, steps: int, is_symmetric: bool) -> Quantization:
    if high - low < _NARROWEST:
        low, high = 0, 1
    if is_symmetric:
        return Quantization(float(np.float32(2 * max(high, -low) / steps)), 0)
    scale = float(np.float32((high - low) / steps))
    return Quantization(scale, min(round(-low / scale) - 128, 127))


def _reach(peaks: np.ndarray, width: np.ndarray, weight: float) -> np.ndarray:
    """Fits an exponential tail to the samples' peaks, and weighs clipping it against coarser steps.

    A tail of share p and mean excess e adds 2 p e^2 exp(-x / e) if it is clipped x above its start, and
    rounding adds width^2 / (12 steps^2). The two slopes cancel at the x below.
    """
    count = min(_TAIL, len(peaks) // 2)
    highest = np.sort(peaks, axis=0)[-count - 1 :]
    if not count:
        return highest[-1]
    excess = highest[1:].mean(axis=0) - highest[0]
    odds = 12 * weight * count / len(peaks) * excess / np.maximum(width, _NARROWEST)
    return highest[0] + excess * np.log1p(odds)
