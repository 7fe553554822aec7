"""Fourier transforms of real signals along the last axis, rounded step by step as in TFLM.

The samples are paired up as complex points, which take a mixed-radix transform by decimation in time.
A mirror step between each bin and its opposite turns that into the spectrum of the real signal, or back.
In integers, every step divides by its radix.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer, rule

_LONGEST = 1 << 16


class Round(NamedTuple):
    """Joins each `radix` neighbouring transforms of `span` points into one."""

    radix: int
    span: int


@dataclass(frozen=True, eq=False, kw_only=True)
class Fourier(Layer):
    length: int  # in samples
    is_inverse: ClassVar[bool]

    @property
    def points(self) -> int:
        return self.length // 2

    @property
    def rounds(self) -> list[Round]:
        """The rounds of butterflies, in the order in which they run."""
        rounds, span = [], self.points
        for radix in (4, 2, 3, 5):
            while span % radix == 0:
                span //= radix
                rounds.append(Round(radix, span))
        return rounds[::-1]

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
    def length_has_small_factors(self) -> str | None:
        """The length is even, from 4 to 65,536, and has no prime factor above 5."""
        fits = self.length % 2 == 0 and 4 <= self.length <= _LONGEST
        return None if fits and math.prod(r.radix for r in self.rounds) == self.points else str(self.length)


@dataclass(frozen=True, eq=False, kw_only=True)
class Rfft(Fourier):
    """Samples, padded with zeros, to the real and imaginary parts of `length / 2 + 1` bins."""

    is_inverse = False

    @rule
    def samples_fit(self) -> str | None:
        """The input is no longer than the transform."""
        return f"{self.input.channels} samples" if self.input.channels > self.length else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Irfft(Fourier):
    """Bins to samples."""

    is_inverse = True

    @rule
    def spectrum_is_whole(self) -> str | None:
        """The input has two values more than the transform's length."""
        return None if self.input.channels == self.length + 2 else f"{self.input.channels} values"
