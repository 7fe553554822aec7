"""Whether data can calibrate a model, which part of it does, and which part judges the result."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.errors import Error

FEWEST_SAMPLES = 10
ADVISED_SAMPLES = 100
MOST_SAMPLES = 1000  # of each part: more would change little
_HELD_OUT = 4  # one sample in so many
_BLOCKS, _LONGEST_BLOCK = 8, 125  # into which consecutive runs are cut
_RAREST = 0.02  # the share of the samples that can be outliers
_FARTHEST = 5  # times as far out as the others go


class Split(NamedTuple):
    """The indices of the samples that calibrate a model, judge it, or are left out."""

    fitted: list[int]
    held_out: list[int]
    outliers: list[int]


def checked(arrays: Sequence[np.ndarray]) -> list[str]:
    """Refuses data that cannot give a model's ranges, and returns notes on data that barely can."""
    for index, values in enumerate(arrays):
        if not (is_finite := np.isfinite(values).reshape(len(values), -1).all(axis=1)).all():
            raise Error(f"input {index} holds NaN or infinity, first in sample {is_finite.argmin()}")
    for index, values in enumerate(arrays):
        if values.dtype.kind == "f" and values.min() == values.max():
            raise Error(
                f"input {index} is constant, {values.flat[0]:g} throughout: "
                "calibrate on data as the model will see it"
            )
    distinct = len({b"".join(values.tobytes() for values in sample) for sample in zip(*arrays, strict=True)})
    found = f"{distinct} different sample{'s' * (distinct > 1)}"
    if distinct < FEWEST_SAMPLES:
        raise Error(
            f"the data has {found}, too few to calibrate on: "
            f"give at least {FEWEST_SAMPLES}, and {ADVISED_SAMPLES} or more if you can"
        )
    if distinct < ADVISED_SAMPLES:
        return [f"The data has only {found}, so other data may be clipped. Give {ADVISED_SAMPLES} or more."]
    return []


def split(arrays: Sequence[np.ndarray], are_consecutive: bool) -> Split:
    """A seeded choice, since data is often sorted by class. Consecutive runs stay together, in blocks."""
    count = len(arrays[0])
    # In a stream, a burst among quiet frames is the very thing to listen for.
    is_outlier = np.zeros(count, bool) if are_consecutive else np.any(list(map(_stand_out, arrays)), axis=0)
    usual = np.flatnonzero(~is_outlier)
    length = min(max(count // _BLOCKS, 1), _LONGEST_BLOCK) if are_consecutive else 1
    blocks = np.array_split(usual, len(usual) // length)
    blocks = [blocks[index] for index in np.random.default_rng(0).permutation(len(blocks))]
    held = len(blocks) // _HELD_OUT
    fitted, held_out = (
        np.concatenate(part)[:MOST_SAMPLES].tolist() for part in (blocks[held:], blocks[:held])
    )
    return Split(fitted, held_out, np.flatnonzero(is_outlier).tolist())


def _stand_out(values: np.ndarray) -> np.ndarray:
    """The few samples that go much farther from the middle than the rest, as a whole or in one feature."""
    count, found = len(values), np.zeros(len(values), bool)
    if values.dtype.kind != "f" or not values.size:
        return found
    values = values.reshape(count, *(length for length in values.shape[1:] if length > 1), 1)
    for axis in range(1, values.ndim):  # the last of them takes a sample as a whole
        features = np.moveaxis(values, axis, 1).reshape(count, values.shape[axis], -1)
        lows, highs = features.min(axis=2), features.max(axis=2)
        middle = np.median(lows + highs, axis=0) / 2
        peaks = np.maximum(highs - middle, middle - lows)
        usual = np.sort(peaks, axis=0)[-1 - max(round(_RAREST * count), 1)]
        beyond = ((peaks > _FARTHEST * usual) & (usual > 0)).any(axis=1)
        # If many features each have their rare peak, as the bands of a spectrum do, peaks are usual.
        found |= beyond if beyond.sum() <= max(_RAREST * count, 1) else False
    return found
