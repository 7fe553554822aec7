"""Operators that ONNX and NNEF share, on channels-first tensors, in the few forms that the rewrites know."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from tvm import te, tirx
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.limits import check_shape
from tvm_cmsis_ext.importers.nchw.builder import Builder, emit, floats, reshape
from tvm_cmsis_ext.importers.nchw.operands import Constant
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of

Pair = tuple[int, int]
MOST_CELLS = 256  # of a local response normalization, which is unrolled
MOST_SLICES = 16  # beyond this, one gather beats slices and a concatenation


@dataclass(frozen=True)
class Sweep:
    """How a window slides along one axis."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: Pair = (0, 0)

    def __post_init__(self) -> None:
        for name in ("size", "stride", "dilation"):
            if getattr(self, name) < 1:
                raise ModelError(f"a window's {name} must be positive, but is {getattr(self, name)}")

    @property
    def extent(self) -> int:
        return (self.size - 1) * self.dilation + 1

    def padded(self, padding: Pair) -> "Sweep":
        return Sweep(self.size, self.stride, self.dilation, padding)


def sweeps(
    sizes: Sequence[int], strides: Sequence[int] | None, dilations: Sequence[int] | None
) -> list[Sweep]:
    ones = [1] * len(sizes)
    if not len(sizes) == len(strides or ones) == len(dilations or ones):
        raise ModelError(f"a window of {list(sizes)} cannot have strides {strides} and dilations {dilations}")
    return [Sweep(*axis) for axis in zip(sizes, strides or ones, dilations or ones, strict=True)]


def _check_fit(data: Expr, window: Sequence[Sweep]) -> None:
    for length, sweep in zip(shape_of(data)[-len(window) :], window, strict=True):
        if sweep.extent > length + sum(sweep.padding):
            raise ModelError(
                f"a window of {sweep.extent} cells does not fit {length} with padding {sweep.padding}"
            )


def _window(window: Sequence[Sweep]) -> dict[str, list[int]]:
    return {
        "strides": [sweep.stride for sweep in window],
        "dilation": [sweep.dilation for sweep in window],
        "padding": [sweep.padding[side] for side in (0, 1) for sweep in window],
    }


def as_image(data: Expr) -> Expr:
    """A sequence, (N, C, W), as an image of one row."""
    shape = shape_of(data)
    return reshape(data, (*shape[:2], 1, shape[2])) if len(shape) == 3 else data


def as_sequence(image: Expr) -> Expr:
    return emit(op.reshape(image, (*shape_of(image)[:2], shape_of(image)[3])))


def _biased(sums: Expr, bias: Expr | None) -> Expr:
    if bias is None:
        return sums
    return emit(op.add(sums, reshape(bias, (math.prod(shape_of(bias)), *[1] * (len(shape_of(sums)) - 2)))))


def convolution(data: Expr, weights: Expr, bias: Expr | None, window: Sequence[Sweep], groups: int) -> Expr:
    channels, (filters, depth, *_) = shape_of(data)[1], shape_of(weights)
    if groups < 1 or depth * groups != channels or filters % groups:
        raise ModelError(f"weights {shape_of(weights)} in {groups} groups do not fit {channels} channels")
    _check_fit(data, window)
    if len(window) == 1:
        return as_sequence(convolution(as_image(data), as_image(weights), bias, [Sweep(), *window], groups))
    convolve = op.nn.conv2d if len(window) == 2 else op.nn.conv3d
    return _biased(emit(convolve(data, weights, groups=groups, **_window(window))), bias)


def transposed_convolution(
    data: Expr, weights: Expr, bias: Expr | None, window: Sequence[Sweep], groups: int
) -> Expr:
    """Weights are (inputs, outputs of a group, ...). Padding is cropped; negative padding after is added."""
    channels = shape_of(data)[1]
    if groups < 1 or shape_of(weights)[0] != channels or channels % groups:
        raise ModelError(f"weights {shape_of(weights)} in {groups} groups do not fit {channels} channels")
    if len(window) == 1:
        image = transposed_convolution(as_image(data), as_image(weights), bias, [Sweep(), *window], groups)
        return as_sequence(image)
    convolve = op.nn.conv2d_transpose if len(window) == 2 else op.nn.conv3d_transpose
    added = [max(-sweep.padding[1], 0) for sweep in window]
    cropped = [sweep.padded((sweep.padding[0], max(sweep.padding[1], 0))) for sweep in window]
    return _biased(
        emit(convolve(data, weights, groups=groups, output_padding=added, **_window(cropped))), bias
    )


def pool(data: Expr, window: Sequence[Sweep], average: bool) -> Expr:
    """Pools with a sweep for every axis, batch and channels included. Padded cells are ignored."""
    _check_fit(data, window)
    if len(window) in (3, 4) and window[0] == window[1] == Sweep():
        if len(window) == 3:
            return as_sequence(pool(as_image(data), [Sweep(), *window], average))
        sizes = [sweep.size for sweep in window[2:]]
        return emit((op.nn.avg_pool2d if average else op.nn.max_pool2d)(data, sizes, **_window(window[2:])))
    for axis, sweep in enumerate(window):  # a box is separable
        if sweep != Sweep():
            shape = shape_of(data)
            before, after = shape[:axis], shape[axis + 1 :]
            columns = reshape(data, (math.prod(before), 1, shape[axis], math.prod(after)))
            pooled = pool(columns, [Sweep(), Sweep(), sweep, Sweep()], average)
            data = reshape(pooled, (*before, shape_of(pooled)[2], *after))
    return data


def pad(data: Expr, widths: Sequence[Pair], mode: str = "constant", value: float = 0.0) -> Expr:
    """`mode` is one of numpy's. A negative width crops."""
    if len(widths) != len(shape_of(data)):
        raise ModelError(f"padding {list(widths)} does not fit shape {shape_of(data)}")
    added = np.maximum(widths, 0)
    check_shape(Builder.current().label, (added.sum(axis=1) + shape_of(data)).tolist())
    for axis, (before, after) in enumerate(widths):
        kept = np.arange(max(-before, 0), shape_of(data)[axis] - max(-after, 0))
        data = gather(data, kept if mode == "constant" else np.pad(kept, added[axis], mode), axis)  # type: ignore[call-overload]
    if mode != "constant" or not added.any():
        return data
    return emit(op.nn.pad(data, added.ravel().tolist(), pad_value=float(value)))


def gather(data: Expr, indices: np.ndarray | range, axis: int) -> Expr:
    """Picks along `axis` by a list of indices; as slices, if a few will do."""
    length, picked = shape_of(data)[axis], np.asarray(indices).tolist()
    if not picked:
        raise ModelError(f"nothing is left of axis {axis}")
    if min(picked) < 0 or max(picked) >= length:
        raise ModelError(f"indices from {min(picked)} to {max(picked)} leave an axis of length {length}")
    runs = _runs(picked)
    if runs == [range(length)]:
        return data
    if len(runs) > MOST_SLICES:
        return emit(op.take(data, constant(np.array(picked, np.int32)), axis, "clip"))
    stops = [run.stop if run.stop >= 0 else -length - 1 for run in runs]
    parts = [
        op.strided_slice(data, [axis], [run.start], [stop], [run.step])
        for run, stop in zip(runs, stops, strict=True)
    ]
    return emit(parts[0] if len(parts) == 1 else op.concat(parts, axis))


def take(data: Expr, indices: np.ndarray, axis: int) -> Expr:
    """As `gather`, but the axes of `indices` take the place of `axis`."""
    shape = shape_of(data)
    return reshape(gather(data, indices.ravel(), axis), (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _runs(indices: list[int]) -> list[range]:
    """Splits a list into stretches of one step."""
    runs = [range(indices[0], indices[0] + 1)]
    for index in indices[1:]:
        last = runs[-1]
        step = index - last[-1]
        if step and (len(last) == 1 or step == last.step):
            runs[-1] = range(last.start, index + (1 if step > 0 else -1), step)
        else:
            runs.append(range(index, index + 1))
    return runs


def split(data: Expr, lengths: Sequence[int], axis: int) -> list[Expr]:
    if sum(lengths) != shape_of(data)[axis]:
        raise ModelError(f"parts of {list(lengths)} do not add up to {shape_of(data)[axis]}")
    stops = np.cumsum(lengths).tolist()
    return [
        gather(data, range(stop - length, stop), axis) for length, stop in zip(lengths, stops, strict=True)
    ]


def clip(data: Expr, low: float, high: float) -> Expr:
    """Infinite bounds become the type's own, which C can spell."""
    dtype = np.dtype(dtype_of(data))
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    number: Callable[[float], float] = float if dtype.kind == "f" else int
    return emit(op.clip(data, number(max(low, float(limits.min))), number(min(high, float(limits.max)))))


def prelu(data: Expr, slopes: Expr) -> Expr:
    """With no slope above 1 it is a maximum, which works on codes, however precise the slopes are."""
    known = Constant.of(slopes)
    is_maximum = known and known.values.max() <= 1
    return emit(op.maximum(data, op.multiply(data, slopes)) if is_maximum else qdq.prelu(data, slopes))


def batch_normalization(
    data: Expr, scale: Expr, offset: Expr, mean: Expr, variance: Expr, epsilon: float
) -> Expr:
    """The four parameters broadcast against the data."""
    gain = emit(op.divide(scale, op.sqrt(op.add(variance, floats(epsilon)))))
    return emit(op.add(op.multiply(data, gain), op.subtract(offset, op.multiply(mean, gain))))


def local_response_normalization(
    data: Expr, sizes: Sequence[int], alpha: float, beta: float, bias: float
) -> Expr:
    """data / (bias + alpha * mean of the squares in a box of `sizes`) ** beta, with no tensor between."""
    if min(sizes) < 1 or math.prod(sizes) > MOST_CELLS:
        raise ModelError(f"its window must hold 1 to {MOST_CELLS} cells, but is {list(sizes)}")
    shape, before = shape_of(data), (np.array(sizes) - 1) // 2
    factor, exponent, floor = (
        tirx.const(value, "float32") for value in (alpha / math.prod(sizes), beta, bias)
    )

    def lrn(source: te.Tensor) -> te.Tensor:
        def square(place: Sequence[tirx.Var], offsets: list[int]) -> Expr:
            moved = [index + offset for index, offset in zip(place, offsets, strict=True)]
            inside = [te.all(moved[axis] >= 0, moved[axis] < shape[axis]) for axis in np.flatnonzero(offsets)]
            squared = source(*moved) * source(*moved)
            return te.if_then_else(te.all(*inside), squared, tirx.const(0, "float32")) if inside else squared

        def normalized(*place: tirx.Var) -> Expr:
            squares = (square(place, (cell - before).tolist()) for cell in np.ndindex(*sizes))
            return source(*place) / te.power(floor + factor * reduce(tirx.Add, squares), exponent)

        return te.compute(shape, normalized, name="lrn")

    return emit(Builder.current().call_te(lrn, data))
