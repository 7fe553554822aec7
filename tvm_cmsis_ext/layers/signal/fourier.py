"""Fourier transforms along the last axis. A complex number is its real part and then its imaginary part.

Points take a mixed-radix transform by decimation in time. Real samples are paired up as points, and a mirror
step between each bin and its opposite turns the result into their spectrum, or back. In integers, every step
divides by its radix, and is rounded as in TFLM.
"""

import math
from collections.abc import Iterable
from typing import ClassVar, NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.layer import VectorLayer, rule
from tvm_cmsis_ext.layers.rounding import Rounding

LARGEST_FAST_RADIX = 5
_LONGEST = 1 << 16


class Round(NamedTuple):
    """Joins each `radix` neighbouring transforms of `span` points into one."""

    radix: int
    span: int


def radices_of(points: int) -> list[int]:
    """Factors of `points`: fours first, and then primes from the smallest."""
    radices = []
    for radix in (4, 2, *range(3, points + 1, 2)):
        while points % radix == 0:
            points //= radix
            radices.append(radix)
    return radices


class Fourier(VectorLayer):
    length: int  # in samples, real or complex
    is_inverse: ClassVar[bool]
    is_real: ClassVar[bool] = True

    @property
    def points(self) -> int:
        return self.length // 2 if self.is_real else self.length

    @property
    def samples(self) -> int:
        """The numbers that the first round reads. Any more that its points have are zeros."""
        return 2 * self.points

    @property
    def follows_tflm(self) -> bool:
        """Whether even its floats are rounded step by step as in TFLM's Signal operators."""
        return self.rounding is Rounding.TFLM

    @property
    def gains(self) -> np.ndarray:
        """In float, what the first round multiplies its samples by: one factor for all, or one for each."""
        is_divided = self.is_inverse and not self.follows_tflm
        return np.array([1 / self.length if is_divided else 1], np.float32)

    @property
    def rounds(self) -> list[Round]:
        """The rounds of butterflies as they run. An even radix first makes later spans fill vectors."""
        radices = radices_of(self.points)[:: -1 if self.follows_tflm else 1]
        return [Round(radix, math.prod(radices[:index])) for index, radix in enumerate(radices)]

    @property
    def can_evaluate(self) -> bool:
        return self.input.dtype == "float32"

    @property
    def places(self) -> np.ndarray:
        """Where each point must lie before the first round: at its index with the digits reversed."""
        radices = [each.radix for each in reversed(self.rounds)]
        return np.arange(self.points).reshape(radices).transpose().ravel()

    def roots(self, steps: Iterable[int]) -> np.ndarray:
        """The real and imaginary parts of the roots of unity, so many points around the circle."""
        return self._on_circle(2 * math.pi * step / self.points for step in steps)

    def twiddles(self, radix: int, span: int) -> np.ndarray:
        """A round's factors, indexed by the place in the span, the leg after the first, and the part."""
        stride = self.points // (radix * span)
        steps = (stride * place * leg for place in range(span) for leg in range(1, radix))
        return self.roots(steps).reshape(span, radix - 1, 2)

    @property
    def mirror_twiddles(self) -> np.ndarray:
        """The factors of the mirror step, from bin 1 to the middle one."""
        return self._on_circle(math.pi * (k / self.points + 0.5) for k in range(1, self.points // 2 + 1))

    def _on_circle(self, angles: Iterable[float]) -> np.ndarray:
        parts = np.array([(math.cos(a), math.sin(a if self.is_inverse else -a)) for a in angles])
        if self.input.dtype != "float32":
            parts = np.floor(0.5 + self.input.limits.high * parts)
        return parts.astype(self.input.dtype)

    @rule
    def length_is_in_range(self) -> str | None:
        """There are 2 to 32,768 complex points, which take two real samples each."""
        fits = 2 <= self.points <= _LONGEST // 2 and not (self.is_real and self.length % 2)
        return None if fits else f"a length of {self.length}"

    @rule
    def length_has_small_factors(self) -> str | None:
        """In a Signal operator, the length has no prime factor above 5."""
        is_slow = max(radices_of(self.points)) > LARGEST_FAST_RADIX
        return str(self.length) if is_slow and self.follows_tflm else None


class Rfft(Fourier):
    """Samples, padded with zeros, to the real and imaginary parts of `length / 2 + 1` bins."""

    is_inverse = False

    @property
    def samples(self) -> int:
        return self.input.channels

    @property
    def gains(self) -> np.ndarray:
        """The mirror step doubles every bin, which costs nothing if the samples are halved first."""
        return np.array([0.5], np.float32)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return as_parts(np.fft.rfft(inputs[0], self.length))

    @rule
    def samples_fit(self) -> str | None:
        """The samples are no longer than the transform."""
        return f"{self.samples} samples" if self.samples > self.length else None


class Irfft(Fourier):
    """Bins to samples."""

    is_inverse = True

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.fft.irfft(as_complex(inputs[0]), self.length)

    @rule
    def spectrum_is_whole(self) -> str | None:
        """The input has two values more than the transform's length."""
        return None if self.input.channels == self.length + 2 else f"{self.input.channels} values"


class Fft(Fourier):
    """Complex float32 samples to as many bins."""

    is_inverse, is_real = False, False

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return as_parts((np.fft.ifft if self.is_inverse else np.fft.fft)(as_complex(inputs[0])))


class Ifft(Fft):
    """Complex float32 bins to as many samples."""

    is_inverse = True


def as_complex(parts: np.ndarray) -> np.ndarray:
    return parts[..., ::2] + 1j * parts[..., 1::2]


def as_parts(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1).reshape(*numbers.shape[:-1], -1)
