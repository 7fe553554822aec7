"""Convolutions and fully connected layers, from weights in any layout."""

from dataclasses import replace
from typing import Any

import numpy as np

from tvm_cmsis_ext.layers import (
    Conv2D,
    FullyConnected,
    Interval,
    Layer,
    Rescale,
    Tensor,
    TransposeConv2D,
    Window,
)
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.operands import Weights
from tvm_cmsis_ext.matching.requirements import Requirement, require_nhwc

NO_BIAS = np.zeros(1, np.int32)


def convolution(
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None = NO_BIAS,
    *,
    kernel_layout: str,
    data_layout: str = "NHWC",
    out_layout: str = "",
    groups: Any = 1,
    strides: Any = None,
    dilation: Any = None,
    padding: Any = None,
    activation: Interval | None = None,
    rounding: Rounding = Rounding.TFLM,
) -> Conv2D:
    """A plain, grouped or depthwise convolution.

    Depthwise weights hold the multiplier in O, with I = 1, or in I, with O = groups.
    """
    require_nhwc(data_layout, out_layout)
    filters = as_ohwi(weights.codes(), str(kernel_layout))
    if int(groups) == source.channels == len(filters):
        filters = filters.transpose(0, 3, 1, 2).reshape(-1, *filters.shape[1:3], 1)
    found = f"{int(groups)} groups of {filters.shape[3]} for {source.channels} channels"
    Requirement.GROUPS.check(int(groups) * filters.shape[3] == source.channels, found)
    window = Window.of(source.shape[1:3], filters.shape[1:3], strides, dilation, padding)
    fields = _fields(source, output, replace(weights, values=filters), bias, activation, rounding)
    return Conv2D(window=window, **fields).checked()


def transposed_convolution(
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None,
    *,
    attrs: Any,
    activation: Interval,
    rounding: Rounding = Rounding.TFLM,
) -> TransposeConv2D:
    """`attrs` are those of conv2d_transpose."""
    require_nhwc(attrs.data_layout, attrs.out_layout)
    Requirement.GROUPS.check(int(attrs.groups) == 1, "a transposed convolution with groups")
    filters = as_ohwi(weights.codes(), str(attrs.kernel_layout))
    window = Window.of(source.shape[1:3], filters.shape[1:3], attrs.strides, attrs.dilation, attrs.padding)
    fields = _fields(source, output, replace(weights, values=filters), bias, activation, rounding)
    return TransposeConv2D(window=window, **fields).checked()


def fully_connected(
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None = NO_BIAS,
    *,
    activation: Interval | None = None,
    rounding: Rounding = Rounding.TFLM,
) -> FullyConnected:
    """Weights are (outputs, depth)."""
    fields = _fields(source, output, weights, bias, activation, rounding)
    return FullyConnected(**fields).checked()


def as_ohwi(filters: np.ndarray, layout: str) -> np.ndarray:
    is_ordering = sorted(layout) == sorted("OHWI") and filters.ndim == 4
    Requirement.KERNEL_LAYOUT.check(is_ordering, f"{layout} for shape {filters.shape}")
    return filters.transpose([layout.index(axis) for axis in "OHWI"])


def _fields(
    source: Tensor,
    output: Tensor,
    weights: Weights,
    bias: np.ndarray | None,
    activation: Interval | None,
    rounding: Rounding,
) -> dict[str, Any]:
    """What all weighted layers hold, from weights whose first axis is the output channel."""
    Layer(inputs=(source,), output=output).checked()  # the scales, before anything divides by them
    channels = len(weights.codes())
    rescale = Rescale.for_convolution(source.scale, weights.channel_scales(channels), output.scale, rounding)
    if source.dtype == "int8" != output.dtype:
        # No runtime prescribes these multipliers. With 31 bits below the largest's top, one multiply serves.
        top = max(int(rescale.shifts.max()), 0)
        rounded = Rescale.of(np.rint(np.ldexp(rescale.multipliers, rescale.shifts - top)) * 2.0 ** (top - 31))
        rescale = replace(rescale, multipliers=rounded.multipliers, shifts=rounded.shifts)
    return {
        "inputs": (source,),
        "output": output,
        "weights": np.ascontiguousarray(weights.codes()),
        "weight_zero_point": weights.zero_point(),
        "bias": _channel_bias(bias, channels, source.dtype),
        "rescale": rescale,
        "activation": activation or output.limits,
        "rounding": rounding,
    }


def _channel_bias(bias: np.ndarray | None, channels: int, input_type: str) -> np.ndarray:
    if bias is None:
        raise Requirement.CONSTANT_WEIGHTS.broken_by("a bias that is computed at run time")
    if bias is NO_BIAS and input_type == "int16":
        return np.zeros(channels, np.int64)
    along_channels = bias.size == 1 or bias.size == bias.shape[-1] == channels
    Requirement.BIAS_SHAPE.check(along_channels, f"shape {bias.shape} for {channels} channels")
    return np.resize(bias, channels)
