"""A float front end as one layer, and the matrices that one is often spelled with."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm_cmsis_ext.layers.floats import FloatLayer
from tvm_cmsis_ext.layers.layer import Layer, VectorLayer, rule
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.signal.fourier import Rfft, as_parts
from tvm_cmsis_ext.layers.tensor import Tensor
from tvm_cmsis_ext.layers.window import Reach

_FEWEST_FILTERS = 16  # fewer are as quick to compute one by one
_MOST_NONZERO = 1 / 4


class Spectrogram(Rfft, FloatLayer):
    """The spectrum of each windowed frame, from (signals, samples, 1) to (signals, frames, values).

    The values are the parts of its bins, or their powers, or sums of those powers in bands.
    """

    hop: int
    window: np.ndarray  # as long as a frame, which zeros pad to the transform's length
    is_power: bool = False
    bands: np.ndarray | None = None  # (bands, bins), mostly zeros

    @property
    def samples(self) -> int:
        return len(self.window)

    @property
    def gains(self) -> np.ndarray:
        return super().gains * (self.window if np.ptp(self.window) else self.window[:1]).astype(np.float32)

    @property
    def macs(self) -> int:
        """The products of a radix-2 transform, so that it weighs about right beside other layers."""
        in_bands = 0 if self.bands is None else np.count_nonzero(self.bands)
        return math.prod(self.output.shape[:2]) * (self.length * self.points.bit_length() + int(in_bands))

    def reach(self, index: int) -> Reach | None:
        signals, frames, _ = self.output.shape
        return Reach() if signals > 1 else Reach(self.hop, self.samples) if frames > 1 else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        if axis == 1:
            return [Taps(Axis(self.input, 1), self.hop, self.samples)]
        return None if axis else Taps.one_each(self.input, 0)

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> Layer:
        return replace(self, inputs=inputs, output=output, hop=self.hop * (rows.step if axis else 1))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(inputs[0][..., 0], self.samples, 1)[:, :: self.hop][
            :, : self.output.shape[1]
        ]
        bins = np.fft.rfft(frames.astype(float) * self.window, self.length)
        if not self.is_power:
            return as_parts(bins)
        return abs(bins) ** 2 if self.bands is None else abs(bins) ** 2 @ self.bands.T

    @rule
    def frames_exist(self) -> str | None:
        """The hop is positive, and the signal holds every frame."""
        fits = self.hop > 0 and (self.output.shape[1] - 1) * self.hop + self.samples <= self.input.shape[1]
        return None if fits else f"a hop of {self.hop} and {self.input.shape[1]} samples"


class SparseDense(VectorLayer, FloatLayer):
    """A product with a matrix that is mostly zeros, as a mel bank is. A zero's input has no part in a sum."""

    weights: np.ndarray  # (outputs, depth)

    @property
    def macs(self) -> int:
        return self.output.size // self.output.channels * int(np.count_nonzero(self.weights))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0] @ self.weights.T


def is_mostly_zeros(matrix: np.ndarray) -> bool:
    """Whether a `SparseDense` is quicker and smaller than a dense layer with this (outputs, depth) matrix."""
    counts = np.count_nonzero(matrix, axis=1)
    return (
        4 <= len(matrix) < 2**14
        and 16 <= matrix.shape[1] < 2**14
        and 0 < counts.sum() <= _MOST_NONZERO * matrix.size
    )


class WindowedDft(NamedTuple):
    """Filters that each give one part of one bin of a real transform."""

    length: int
    window: np.ndarray
    parts: np.ndarray  # for each filter: twice its bin, and 1 more for the imaginary part
    signs: np.ndarray


def windowed_dft(filters: np.ndarray) -> WindowedDft | None:
    """Recognises the rows of a (filters, taps) matrix as cosines and sines under one window.

    They may come in any order and with any signs, and be as far off as angles in float32 would put them.
    """
    count, taps = filters.shape
    if min(count, taps) < _FEWEST_FILTERS or not np.isfinite(filters).all():
        return None
    lengths = {taps, 1 << (taps - 1).bit_length(), count - 2, 2 * count - 2}
    fitting = (_fitted(filters.astype(float), n) for n in sorted(lengths) if n >= taps and n % 2 == 0)
    return next(filter(None, fitting), None)


def _fitted(filters: np.ndarray, length: int) -> WindowedDft | None:
    envelope = abs(filters).max(axis=0)
    spectra = as_parts(np.fft.rfft(filters / np.maximum(envelope, 1e-3 * envelope.max() or 1), length))
    parts = abs(spectra).argmax(axis=1)
    signs = np.sign(spectra[np.arange(len(parts)), parts]) * (
        abs(filters).max(axis=1) > 1e-4 * envelope.max()
    )
    angles = 2 * np.pi / length * np.outer(parts // 2, np.arange(filters.shape[1]))
    waves = signs[:, None] * np.where(parts[:, None] % 2, -np.sin(angles), np.cos(angles))
    window = (filters * waves).sum(axis=0) / np.maximum((waves * waves).sum(axis=0), 1e-6)
    tolerance = np.pi * length * 2.0**-22 * envelope.max()
    is_close = len(np.unique(parts)) >= _FEWEST_FILTERS and abs(filters - waves * window).max() <= tolerance
    return WindowedDft(length, window.astype(np.float32), parts, signs) if is_close else None
