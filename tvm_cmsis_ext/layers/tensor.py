"""Tensors, and what their integers mean."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.rounding import round_half_away

_SERIALS = itertools.count()


class Interval(NamedTuple):
    """The integers from `low` to `high`, both included."""

    low: int
    high: int

    @classmethod
    def of_type(cls, dtype: str) -> "Interval":
        if dtype == "bool":
            return cls(0, 1)
        limits = np.iinfo(dtype)
        return cls(int(limits.min), int(limits.max))

    def clamp(self, value: int) -> int:
        return min(max(value, self.low), self.high)

    def then(self, later: "Interval") -> "Interval":
        """The one clamp that equals this one followed by `later`."""
        return Interval(later.clamp(self.low), later.clamp(self.high))


@dataclass(frozen=True)
class Quantization:
    """real = scale * (code - zero_point). The scale is a float32 value."""

    scale: float
    zero_point: int

    def code(self, real: float) -> int:
        """The nearest code, unclamped, as TFLM finds an activation's bounds: ties go away from zero."""
        steps = float(np.float32(real) / np.float32(self.scale))
        return self.zero_point + int(math.copysign(math.floor(abs(steps) + 0.5), steps))

    def codes(self, reals: np.ndarray, dtype: str, ties_to_even: bool) -> np.ndarray:
        """The nearest codes that `dtype` has, found in the reals' own precision. NaN gives the zero point."""
        with np.errstate(over="ignore"):
            steps = np.nan_to_num(reals / np.float32(self.scale))
        whole = np.rint(steps) if ties_to_even else round_half_away(steps.clip(-(2**40), 2**40))
        return np.asarray(np.clip(whole + self.zero_point, *Interval.of_type(dtype)), dtype)


@dataclass(frozen=True)
class Tensor:
    """One layer's view of a buffer.

    The name alone identifies the buffer. Two views of it may differ in shape and quantization,
    which is why a reshape costs nothing.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    quantization: Quantization | None = None
    data: np.ndarray | None = field(default=None, compare=False, repr=False)  # set for a constant
    layout: str = field(default="", compare=False, repr=False)  # of an image at a model's ends, such as NHWC

    def another(
        self, role: str, shape: Sequence[int] | None = None, data: np.ndarray | None = None
    ) -> "Tensor":
        """A tensor like this one, under a name that no other has. Passes make all new tensors this way."""
        shape = self.shape if shape is None else tuple(shape)
        return replace(self, name=f"{self.name} {role} #{next(_SERIALS)}", shape=shape, data=data)

    def reshaped(self, shape: tuple[int, ...]) -> "Tensor":
        """Another view of its buffer. A constant's data takes the shape too."""
        return replace(self, shape=shape, data=None if self.data is None else self.data.reshape(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def channels(self) -> int:
        return self.shape[-1] if self.shape else 1

    @property
    def row_axis(self) -> int | None:
        """The outermost axis longer than 1, other than the last: H of one NHWC image, N of a batch."""
        return next((axis for axis, length in enumerate(self.shape[:-1]) if length > 1), None)

    @cached_property
    def rows(self) -> int:
        return 1 if self.row_axis is None else self.shape[self.row_axis]

    @cached_property
    def row_bytes(self) -> int:
        return self.nbytes // self.rows

    @property
    def scale(self) -> float:
        assert self.quantization, f"{self.name} is not quantized"
        return self.quantization.scale

    @property
    def zero_point(self) -> int:
        return self.quantization.zero_point if self.quantization else 0

    def real(self, values: np.ndarray) -> np.ndarray:
        """What its values stand for."""
        if not self.quantization:
            return values
        return (values.astype(np.float32) - self.zero_point) * np.float32(self.scale)

    def codes(self, reals: np.ndarray, ties_to_even: bool = True) -> np.ndarray:
        """The values that stand for `reals`."""
        return self.quantization.codes(reals, self.dtype, ties_to_even) if self.quantization else reals

    @property
    def limits(self) -> Interval:
        return Interval.of_type(self.dtype)


def strides_of(shape: Sequence[int]) -> list[int]:
    """The number of values from one index to the next along each axis."""
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
