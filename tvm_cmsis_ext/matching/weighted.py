"""Convolutions and fully connected layers, from weights in any layout."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tvm_cmsis_ext.layers import (
    Conv2D,
    Layer,
    Rescale,
    Sides,
    Tensor,
    TransposeConv2D,
    Window,
)
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.operands import Weights
from tvm_cmsis_ext.matching.requirements import Requirement, require_nhwc


def convolution(
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None,
    attrs: Any,
    added: Sides | None = None,
    **fields: Any,
) -> Conv2D:
    """A plain, grouped or depthwise convolution, with the `attrs` of a conv2d and perhaps `added` padding.

    Depthwise weights hold the multiplier in O, with I = 1, or in I, with O = groups.
    """
    (filters, window), groups = filters_and_window(source.shape, weights.codes(), attrs), int(attrs.groups)
    if groups == source.channels == len(filters):
        filters = filters.transpose(0, 3, 1, 2).reshape(-1, *filters.shape[1:3], 1)
    found = f"{groups} groups of {filters.shape[3]} for {source.channels} channels"
    Requirement.GROUPS.check(groups * filters.shape[3] == source.channels, found)
    window = window.padded(added) if added else window
    return weighted_layer(
        Conv2D, source, output, replace(weights, values=filters), bias, window=window, **fields
    )


def transposed_convolution(
    source: Tensor, output: Tensor, weights: Weights, bias: np.ndarray | None, attrs: Any, **fields: Any
) -> TransposeConv2D:
    """`attrs` are those of conv2d_transpose."""
    filters, window = filters_and_window(source.shape, weights.codes(), attrs)
    Requirement.GROUPS.check(int(attrs.groups) == 1, "a transposed convolution with groups")
    return weighted_layer(
        TransposeConv2D, source, output, replace(weights, values=filters), bias, window=window, **fields
    )


def filters_and_window(image: Sequence[int], weights: np.ndarray, attrs: Any) -> tuple[np.ndarray, Window]:
    """The OHWI filters and the window of any convolution of NHWC images, whose shape is `image`."""
    require_nhwc(attrs.data_layout, attrs.out_layout)
    layout = str(attrs.kernel_layout)
    is_ordering = sorted(layout) == sorted("OHWI") and weights.ndim == 4
    Requirement.KERNEL_LAYOUT.check(is_ordering, f"{layout} for shape {weights.shape}")
    filters = weights.transpose([layout.index(axis) for axis in "OHWI"])
    return filters, Window.of(image[1:3], filters.shape[1:3], attrs.strides, attrs.dilation, attrs.padding)


def weighted_layer(
    kind: type[AnyLayer],
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None,
    rounding: Rounding = Rounding.TFLM,
    **fields: Any,
) -> AnyLayer:
    """A weighted layer, from weights whose first axis is the output channel."""
    Layer(inputs=(source,), output=output).checked()  # the scales, before anything divides by them
    channels = len(weights.codes())
    rescale = Rescale.for_convolution(source.scale, weights.channel_scales(channels), output.scale, rounding)
    if source.dtype == "int8" != output.dtype:
        # No runtime prescribes these multipliers. With 31 bits below the largest's top, one multiply serves.
        top = max(int(rescale.shifts.max()), 0)
        rounded = Rescale.of(np.rint(np.ldexp(rescale.multipliers, rescale.shifts - top)) * 2.0 ** (top - 31))
        rescale = replace(rescale, multipliers=rounded.multipliers, shifts=rounded.shifts)
    fields |= {
        "weights": np.ascontiguousarray(weights.codes()),
        "weight_zero_point": weights.zero_point(),
        "bias": _channel_bias(bias, channels),
        "rescale": rescale,
    }
    return kind(inputs=(source,), output=output, rounding=rounding, **fields).checked()


def _channel_bias(bias: np.ndarray | None, channels: int) -> np.ndarray:
    if bias is None:
        raise Requirement.CONSTANT_WEIGHTS.broken_by("a bias that is computed at run time")
    along_channels = bias.size == 1 or bias.size == bias.shape[-1] == channels
    Requirement.BIAS_SHAPE.check(along_channels, f"shape {bias.shape} for {channels} channels")
    return np.resize(bias, channels)
