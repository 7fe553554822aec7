"""Writes Fourier transforms of any length in float32. A complex tensor has a last axis of two parts."""

import math
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from tvm_cmsis_ext.layers import Layer, signal
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, floats, reshape, take

_SHORTEST_PAIRED = 4  # a real transform of an even length from here on takes its samples two to a point


def stft(signals: Expr, window: np.ndarray, hop: int, length: int, label: str) -> Expr:
    """From (signals, samples) to (signals, frames, length // 2 + 1, 2). Zeros pad a frame to `length`."""
    count, samples = shape_of(signals)
    frames, bins = (samples - len(window)) // hop + 1, length // 2 + 1
    if _is_paired(length):
        fields: dict[str, Any] = {"length": length, "hop": hop, "window": window.astype(np.float32)}
        shapes = (count, samples, 1), (count, frames, 2 * bins), (count, frames, bins, 2)
        return _layer(signal.Spectrogram, signals, *shapes, label=label, **fields)
    windowed = framed(emit(op.expand_dims(signals, -1)), window, hop)
    return resized(fft(resized(windowed, -1, 2), length, label), -2, bins)


def framed(signals: Expr, window: np.ndarray, hop: int) -> Expr:
    """From (signals, samples, parts) to (signals, frames, the window's length, parts)."""
    starts = np.arange(0, shape_of(signals)[1] - len(window) + 1, hop)
    if len(window) == shape_of(signals)[1]:
        frames = op.expand_dims(signals, 1)
    else:
        frames = take(signals, np.add.outer(starts, np.arange(len(window))), 1)
    return emit(frames if (window == 1).all() else op.multiply(frames, floats(window[:, None])))


def rfft(samples: Expr, length: int, label: str) -> Expr:
    """From (..., samples), cut or padded to `length`, to (..., length // 2 + 1, 2)."""
    *leading, count = shape_of(samples)
    vectors = reshape(resized(samples, -1, count := min(count, length)), (math.prod(leading), count))
    return reshape(stft(vectors, np.ones(count), count, length, label), (*leading, length // 2 + 1, 2))


def irfft(bins: Expr, length: int, label: str) -> Expr:
    """From (..., bins, 2), cut or padded to half a spectrum, to (..., length)."""
    bins = resized(bins, -2, length // 2 + 1)
    leading = shape_of(bins)[:-2]
    if _is_paired(length):
        shapes = (*leading, length + 2), (*leading, length), (*leading, length)
        return _layer(signal.Irfft, bins, *shapes, label=label, length=length)
    places = np.arange(length)
    signs = np.array([(1, -1 if 2 * place > length else 1) for place in places], np.float32)
    whole = emit(op.multiply(take(bins, np.minimum(places, length - places), len(leading)), constant(signs)))
    return reshape(resized(fft(whole, length, label, is_inverse=True), -1, 1), (*leading, length))


def fft(points: Expr, length: int, label: str, is_inverse: bool = False) -> Expr:
    """From (..., points, 2), cut or padded to `length`, to (..., length, 2)."""
    points = resized(points, -2, length)
    shape = shape_of(points)
    vectors, kind = (*shape[:-2], 2 * length), signal.Ifft if is_inverse else signal.Fft
    return _layer(kind, points, vectors, vectors, shape, label=label, length=length) if length > 1 else points


def resized(values: Expr, axis: int, length: int) -> Expr:
    """Cut or padded with zeros at the end of `axis`."""
    shape = shape_of(values)
    if length <= shape[axis]:
        return (
            values
            if length == shape[axis]
            else emit(op.strided_slice(values, [axis % len(shape)], [0], [length]))
        )
    widths = np.zeros((len(shape), 2), int)
    widths[axis, 1] = length - shape[axis]
    return emit(op.nn.pad(values, widths.ravel().tolist()))


def _is_paired(length: int) -> bool:
    return length % 2 == 0 and length >= _SHORTEST_PAIRED


def _layer(
    kind: type[Layer], values: Expr, taken: tuple[int, ...], given: tuple[int, ...], shown: tuple[int, ...],
    **fields: Any,
) -> Expr:  # fmt: skip
    """A layer from the shape `taken` to the shape `given`, with its result reshaped to `shown`."""
    operand, kinds = op.reshape(values, taken), [relax.TensorType(given, "float32")]
    return reshape(emit_layer(kind, [operand], kinds, rounding=Rounding.ONNX, **fields)[0], shown)
