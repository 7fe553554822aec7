"""How far one tensor is from a reference's."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.errors import Error

FLOAT_TOLERANCE = 1e-4  # of a tensor's largest magnitude: float32 sums may be added in another order


class CannotRun(Error):
    """The reference cannot run the model."""


class Difference(NamedTuple):
    label: str  # untrusted text
    error: float  # the largest, in codes for an integer tensor
    tolerance: float

    @property
    def exceeded(self) -> bool:
        return not self.error <= self.tolerance

    @classmethod
    def of(cls, label: str, ours: np.ndarray, theirs: np.ndarray, share: float, steps: float) -> "Difference":
        """A float may be wrong by `share` of its tensor's largest magnitude, and an integer by `steps`."""
        is_float = theirs.dtype.kind == "f"
        tolerance = share * float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0)) if is_float else steps
        return cls(label, largest_error(ours, theirs), tolerance)


Samples = Iterable[Sequence[np.ndarray]]  # the inputs of consecutive runs
Tensors = Mapping[str, np.ndarray]  # by label
# Judges one run, given our outputs and perhaps the outputs of our layers.
Comparison = Callable[[Sequence[np.ndarray], Tensors], list[Difference]]


def largest_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference, which is NaN or infinite where only one of the two values is."""
    ours, theirs = actual.ravel().astype(np.float64), expected.ravel().astype(np.float64)
    differ = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    return float(np.abs(ours[differ] - theirs[differ]).max(initial=0))
