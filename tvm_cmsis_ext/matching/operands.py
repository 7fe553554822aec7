"""Quantization, weights and clamps, from the constants of a match."""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.matching.requirements import Requirement


@dataclass(frozen=True, eq=False)
class Weights:
    """Weights as a match holds them. Scales and zero points are one, or one for each output channel."""

    values: np.ndarray | None
    scales: np.ndarray | None
    zero_points: np.ndarray | None

    def codes(self) -> np.ndarray:
        if self.values is None:
            raise Requirement.CONSTANT_WEIGHTS.broken_by("weights that are computed at run time")
        return self.values

    def channel_scales(self, channels: int) -> np.ndarray:
        scales = _constant(self.scales, "weight scale")
        Requirement.WEIGHT_SCALES.check(
            scales.size in (1, channels), f"{scales.size} for {channels} channels"
        )
        Requirement.WEIGHT_SCALES.check(np.isfinite(scales).all(), f"scale {np.abs(scales).max()}")
        return scales

    def zero_point(self) -> int:
        points = np.unique(_constant(self.zero_points, "weight zero point"))
        Requirement.WEIGHT_ZERO_POINT.check(points.size == 1, f"zero points {points[:4].tolist()}")
        return int(points[0])


def quantization(scale: np.ndarray | None, zero_point: np.ndarray | None) -> Quantization:
    """An activation's quantization. A list of equal values counts as one."""
    scales, points = np.unique(_constant(scale, "scale")), np.unique(_constant(zero_point, "zero point"))
    found = f"{scales.size} scales and {points.size} zero points"
    Requirement.PER_TENSOR.check(scales.size == points.size == 1, found)
    return Quantization(float(np.float32(scales[0])), int(points[0]))


def clip_codes(dtype: str, low: float, high: float) -> Interval:
    """What a clip of integer codes allows. As in TVM, a fractional bound is truncated, and `low` wins."""
    limits = Interval.of_type(dtype)
    first, last = (int(np.clip(float(bound), *limits)) for bound in (low, high))
    return Interval(first, max(first, last))


def code_bounds(low: float, high: float, quantization: Quantization, dtype: str) -> Interval:
    """The codes that a clip of real values allows, rounded as TFLM rounds a fused activation's."""
    limits = Interval.of_type(dtype)
    reach = (limits.high - limits.low + 1) * quantization.scale  # keeps an infinite bound finite
    return clip_codes(dtype, *(quantization.code(np.clip(bound, -reach, reach)) for bound in (low, high)))


def _constant(values: np.ndarray | None, role: str) -> np.ndarray:
    if values is None:
        raise Requirement.CONSTANT_QUANTIZATION.broken_by(f"a {role} that is computed at run time")
    return np.ravel(values)
