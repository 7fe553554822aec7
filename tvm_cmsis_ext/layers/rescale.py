"""TensorFlow Lite Micro's fixed-point multiplication: the reference that every kernel must equal."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.layers.rounding import Rounding


def quantize_multiplier(real: float) -> tuple[int, int]:
    """The (multiplier, shift) with real = multiplier * 2**(shift - 31), the multiplier normalised."""
    fraction, shift = math.frexp(real)
    multiplier = int(math.copysign(math.floor(abs(fraction) * 2**31 + 0.5), fraction))
    if multiplier == 2**31:
        multiplier, shift = multiplier // 2, shift + 1
    return (0, 0) if shift < -31 else (multiplier, shift)


def wrap32(values: ArrayLike) -> np.ndarray:
    """What a 32-bit register keeps of `values`, as int64."""
    return np.asarray(values, np.int64).astype(np.int32).astype(np.int64)


def doubling_high_multiply(a: ArrayLike, b: ArrayLike) -> np.ndarray:
    """a * b / 2**31, ties rounded up, saturated."""
    return np.minimum((np.asarray(a, np.int64) * np.asarray(b, np.int64) + 2**30) >> 31, 2**31 - 1)


def rounding_shift(values: ArrayLike, shift: ArrayLike) -> np.ndarray:
    """values / 2**shift, ties rounded away from zero."""
    values, shift = np.asarray(values, np.int64), np.asarray(shift, np.int64)
    return np.sign(values) * ((np.abs(values) + ((1 << shift) >> 1)) >> shift)


@dataclass(frozen=True, eq=False)
class Rescale:
    """A multiplier and a shift (positive is left) for each channel of the last axis, or one for all."""

    multipliers: np.ndarray
    shifts: np.ndarray
    rounds_once: bool = False  # as a runtime that scales in float does; TFLM rounds 32-bit sums twice
    saturates: bool = False  # as that runtime does too; TFLM lets a left shift wrap

    @classmethod
    def of(cls, reals: ArrayLike) -> "Rescale":
        pairs = [quantize_multiplier(real) for real in np.ravel(reals).tolist()]
        multipliers, shifts = np.array(pairs, np.int64).T
        return cls(multipliers, shifts)

    @classmethod
    def for_convolution(
        cls,
        input_scale: float,
        weight_scales: ArrayLike,
        output_scale: float,
        rounding: Rounding = Rounding.TFLM,
    ) -> "Rescale":
        """All in double precision, as TFLM has it for fully connected layers too."""
        rescale = cls.of(input_scale * np.asarray(weight_scales, np.float64) / output_scale)
        return replace(
            rescale, rounds_once=rounding.only_at_quantizers, saturates=rounding.only_at_quantizers
        )

    def __getitem__(self, channels: np.ndarray | slice) -> "Rescale":
        return replace(self, multipliers=self.multipliers[channels], shifts=self.shifts[channels])

    def broadcast(self, channels: int) -> "Rescale":
        return self[np.arange(channels) % len(self.shifts)]

    @property
    def is_uniform(self) -> bool:
        return bool(np.ptp(self.multipliers) == 0 and np.ptp(self.shifts) == 0)

    @property
    def left_shifts(self) -> np.ndarray:
        return np.maximum(self.shifts, 0)

    @property
    def right_shifts(self) -> np.ndarray:
        return np.maximum(-self.shifts, 0)

    @property
    def dropped_bits(self) -> int:
        """The bits that a multiplier loses to meet 64-bit sums. TFLM's 16 can cost an int16 two steps."""
        return 8 if self.rounds_once else 16

    @property
    def short_multipliers(self) -> np.ndarray:
        """The multipliers that go with 64-bit sums."""
        dropped = self.dropped_bits
        return np.minimum((self.multipliers + (1 << dropped >> 1)) >> dropped, (2**31 - 1) >> dropped)

    def apply(self, sums: ArrayLike) -> np.ndarray:
        """Scales 32-bit sums."""
        if self.rounds_once:
            return wrap32(((wrap32(sums) * self.multipliers >> (30 - self.shifts)) + 1) >> 1)
        shifted = wrap32(np.asarray(sums, np.int64) << self.left_shifts)
        return rounding_shift(doubling_high_multiply(shifted, self.multipliers), self.right_shifts)

    def apply_wide(self, sums: ArrayLike) -> np.ndarray:
        """Scales 64-bit sums, rounding once."""
        shifts = 31 - self.dropped_bits - self.shifts
        return wrap32((np.asarray(sums, np.int64) * self.short_multipliers + (1 << (shifts - 1))) >> shifts)
