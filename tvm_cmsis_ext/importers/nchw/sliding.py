"""Convolutions and pools on channels-first tensors, in the few forms that the rewrites know."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers.window import Pair, same_padding
from tvm_cmsis_ext.relax.expressions import shape_of
from tvm_cmsis_ext.relax.rewriting import emit, reshape


@dataclass(frozen=True)
class Slide:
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

    def same_padding(self, length: int) -> Pair:
        return same_padding(length, self.extent, self.stride)

    def padded(self, padding: Pair) -> "Slide":
        return replace(self, padding=padding)


def slides(
    sizes: Sequence[int], strides: Sequence[int] | None, dilations: Sequence[int] | None
) -> list[Slide]:
    ones = [1] * len(sizes)
    if not len(sizes) == len(strides or ones) == len(dilations or ones):
        raise ModelError(f"a window of {list(sizes)} cannot have strides {strides} and dilations {dilations}")
    return [Slide(*axis) for axis in zip(sizes, strides or ones, dilations or ones, strict=True)]


def _check_fit(data: Expr, window: Sequence[Slide]) -> None:
    for length, slide in zip(shape_of(data)[-len(window) :], window, strict=True):
        if slide.extent > length + sum(slide.padding):
            raise ModelError(
                f"a window of {slide.extent} cells does not fit {length} with padding {slide.padding}"
            )


def _window(window: Sequence[Slide]) -> dict[str, list[int]]:
    return {
        "strides": [slide.stride for slide in window],
        "dilation": [slide.dilation for slide in window],
        "padding": [slide.padding[side] for side in (0, 1) for slide in window],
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


def convolution(data: Expr, weights: Expr, bias: Expr | None, window: Sequence[Slide], groups: int) -> Expr:
    channels, (filters, depth, *_) = shape_of(data)[1], shape_of(weights)
    if groups < 1 or depth * groups != channels or filters % groups:
        raise ModelError(f"weights {shape_of(weights)} in {groups} groups do not fit {channels} channels")
    _check_fit(data, window)
    if len(window) == 1:
        return as_sequence(convolution(as_image(data), as_image(weights), bias, [Slide(), *window], groups))
    convolve = op.nn.conv2d if len(window) == 2 else op.nn.conv3d
    return _biased(emit(convolve(data, weights, groups=groups, **_window(window))), bias)


def transposed_convolution(
    data: Expr, weights: Expr, bias: Expr | None, window: Sequence[Slide], groups: int
) -> Expr:
    """Weights are (inputs, outputs of a group, ...). Padding is cropped; negative padding after is added."""
    channels = shape_of(data)[1]
    if groups < 1 or shape_of(weights)[0] != channels or channels % groups:
        raise ModelError(f"weights {shape_of(weights)} in {groups} groups do not fit {channels} channels")
    if len(window) == 1:
        image = transposed_convolution(as_image(data), as_image(weights), bias, [Slide(), *window], groups)
        return as_sequence(image)
    convolve = op.nn.conv2d_transpose if len(window) == 2 else op.nn.conv3d_transpose
    added = [max(-slide.padding[1], 0) for slide in window]
    cropped = [slide.padded((slide.padding[0], max(slide.padding[1], 0))) for slide in window]
    return _biased(
        emit(convolve(data, weights, groups=groups, output_padding=added, **_window(cropped))), bias
    )


def pool(data: Expr, window: Sequence[Slide], average: bool) -> Expr:
    """Pools with a slide for every axis, batch and channels included. Padded cells are ignored."""
    _check_fit(data, window)
    if len(window) in (3, 4) and window[0] == window[1] == Slide():
        if len(window) == 3:
            return as_sequence(pool(as_image(data), [Slide(), *window], average))
        sizes = [slide.size for slide in window[2:]]
        return emit((op.nn.avg_pool2d if average else op.nn.max_pool2d)(data, sizes, **_window(window[2:])))
    for axis, slide in enumerate(window):  # a box is separable
        if slide != Slide():
            shape = shape_of(data)
            before, after = shape[:axis], shape[axis + 1 :]
            columns = reshape(data, (math.prod(before), 1, shape[axis], math.prod(after)))
            pooled = pool(columns, [Slide(), Slide(), slide, Slide()], average)
            data = reshape(pooled, (*before, shape_of(pooled)[2], *after))
    return data
