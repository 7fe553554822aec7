"""The exact function that a curve must come close to."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.tensor import Interval

# Activations bend near 0, so these places are dense there: eight to an octave, on both sides.
_MAGNITUDES = 2 ** np.arange(-12, 20, 1 / 8)
LANDMARKS = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES])
_UNNOTICED = 1 / 16  # of an output step


class Ruler(NamedTuple):
    """What the codes of a curve's input stand for: x = units * code + origins, in each channel."""

    units: np.ndarray
    origins: np.ndarray
    limits: Interval

    @property
    def dtype(self) -> str:
        return np.min_scalar_type(self.limits.low).name

    @property
    def ends(self) -> np.ndarray:
        """The least x of each channel, and the greatest."""
        return np.sort(self.reals(np.array(self.limits)[:, None]), axis=0)

    def reals(self, codes: np.ndarray) -> np.ndarray:
        return self.units * codes + self.origins

    def codes(self, reals: np.ndarray) -> np.ndarray:
        steps = (reals - self.origins) / np.where(self.units, self.units, 1)
        return np.rint(steps).clip(*self.limits).astype(np.int64)


@dataclass(frozen=True, eq=False)
class Response:
    """code = clamp(factors * function(x) + terms), unrounded. Every array's last axis is the channel."""

    function: Callable[[np.ndarray], np.ndarray]
    factors: np.ndarray
    terms: np.ndarray
    limits: Interval
    ends: np.ndarray  # the least x that each channel can meet, and the greatest

    def codes(self, reals: np.ndarray) -> np.ndarray:
        """What is not a number gives the lowest code, as in onnxruntime."""
        with np.errstate(all="ignore"):
            codes = self.factors * self.function(reals) + self.terms
        return np.fmin(np.fmax(codes, self.limits.low), self.limits.high)

    def heights(self, reals: np.ndarray) -> np.ndarray:
        """The function of the first channel at each of `reals`, for shapes that all channels share."""
        with np.errstate(all="ignore"):
            return np.fmax(self.function(reals[:, None])[:, 0], -np.inf)

    @cached_property
    def live_ends(self) -> np.ndarray:
        """Each channel's range of x, without the stretch at each end where its output does not change."""
        reals = np.vstack([self.ends[0], LANDMARKS[:, None].clip(*self.ends), self.ends[1]])
        codes, channels = self.codes(reals), np.arange(len(self.factors))
        first = (np.abs(codes - codes[0]) > _UNNOTICED).argmax(axis=0)
        from_last = (np.abs(codes - codes[-1]) > _UNNOTICED)[::-1].argmax(axis=0)
        ends = np.sort([reals[first - 1, channels], reals[-from_last, channels]], axis=0)
        return np.where(first > 0, ends, np.clip(0, *self.ends))

    @cached_property
    def jumps(self) -> np.ndarray:
        """Where the function leaps, as at a threshold. Each interval is halved towards its larger change."""
        spread = np.linspace(self.live_ends.min(), self.live_ends.max(), 2**11)
        edges = np.union1d(spread, LANDMARKS.clip(*spread[[0, -1]]))
        low, high = edges[:-1], edges[1:]
        with np.errstate(invalid="ignore"):
            for _ in range(24):
                middle = (low + high) / 2
                before, at, after = map(self.heights, (low, middle, high))
                is_lower = np.abs(at - before) > np.abs(after - at)
                low, high = np.where(is_lower, low, middle), np.where(is_lower, middle, high)
            return low[np.abs(after - before) * self.steps_per_unit(at) > _UNNOTICED]

    def steps_per_unit(self, heights: np.ndarray) -> np.ndarray:
        """At most how many steps of any output one unit of the function makes, where it has these heights.

        A channel with a larger factor is clamped there.
        """
        reach = np.abs(np.array(self.limits)[:, None] - self.terms).max()
        with np.errstate(all="ignore"):
            return np.minimum(np.abs(self.factors).max(), reach / np.abs(heights))
