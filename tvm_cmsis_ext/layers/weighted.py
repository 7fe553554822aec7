"""Layers that multiply by constant weights: convolution, depthwise and fully connected."""

from functools import cached_property, reduce

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer, MixingLayer, VectorLayer, WindowLayer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach


class FilterLayer(Layer):
    """Gives each output channel a filter and a bias, in any number format."""

    weights: np.ndarray  # output channel first
    bias: np.ndarray
    weight_zero_point: int = 0  # of integer weights

    @cached_property
    def filters(self) -> np.ndarray:
        """One row of weights for each output channel. Integers are int64, less their zero point."""
        rows = self.weights.reshape(len(self.weights), -1)
        return rows if rows.dtype.kind == "f" else rows.astype(np.int64) - self.weight_zero_point

    @property
    def macs(self) -> int:
        return self.output.size * self.weights[0].size

    def products(self, values: np.ndarray, filters: np.ndarray) -> np.ndarray:
        """The sums for a row of weights in each channel. In float64, which is exact for sums of codes."""
        raise NotImplementedError


class Convolution(FilterLayer, WindowLayer):
    """Weights are OHWI, I being the channels of one group."""

    @property
    def groups(self) -> int:
        return self.input.channels // self.weights.shape[3]

    @property
    def is_depthwise(self) -> bool:
        return self.weights.shape[3] == 1 and self.groups > 1

    def products(self, values: np.ndarray, filters: np.ndarray) -> np.ndarray:
        cells, kernel = self.window.cells(values, 0), self.window.kernel
        weights = filters.reshape(self.groups, -1, *self.weights.shape[1:]).astype(float)
        cells = cells.reshape(*cells.shape[:3], self.groups, -1, *kernel)
        sums = (
            np.einsum("nyxgi,goi->nyxgo", cells[..., h, w], weights[:, :, h, w])
            for h, w in np.ndindex(*kernel)
        )
        return reduce(np.add, sums).reshape(self.output.shape)

    @rule
    def weights_match_window(self) -> str | None:
        """Weights have the window's height and width, and groups divide the channels evenly."""
        shape = self.weights.shape
        fits = len(shape) == 4 and shape[1:3] == self.window.kernel and shape[3] > 0
        if fits and self.input.channels % shape[3] == 0 and shape[0] % self.groups == 0:
            return None
        return f"OHWI weights {shape} for {self.input.channels} input channels"


class Dense(FilterLayer, VectorLayer):
    """Weights are (outputs, depth). The input, of any shape, is read as vectors of that depth."""

    shares_weights: bool = False  # with other layers, whose scales or biases differ

    @property
    def depth(self) -> int:
        return self.weights.shape[1]

    def reach(self, index: int) -> Reach | None:
        return Reach() if self.input.rows == self.output.rows > 1 else None

    def products(self, values: np.ndarray, filters: np.ndarray) -> np.ndarray:
        return values.reshape(-1, self.depth) @ filters.T.astype(float)

    @rule
    def input_splits_into_vectors(self) -> str | None:
        """The input holds one vector of the weights' depth for each output vector."""
        vectors = self.output.size // self.output.channels
        if self.weights.ndim == 2 and self.input.size == vectors * self.depth:
            return None
        return f"input {self.input.shape}, weights {self.weights.shape} and output {self.output.shape}"


class WeightedLayer(FilterLayer, MixingLayer):
    """output = clamp(rescale(bias + sum of weight * (input - its zero point)) + output zero point).

    For int16, an int64 bias selects TFLM's 64-bit sums and int32 its 32-bit ones.
    """

    rescale: Rescale
    activation: Interval

    @property
    def has_wide_sums(self) -> bool:
        return self.bias.dtype == np.int64

    @property
    def folded_bias(self) -> np.ndarray:
        """The bias for a kernel that multiplies raw input codes, and pads with the zero point."""
        return self.bias.astype(np.int64) - self.input.zero_point * self.filters.sum(axis=1)

    def sum_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest sum, bias included, that each channel can reach."""
        filters, bias, (low, high) = self.filters, self.folded_bias, self.input.limits
        positive, negative = np.maximum(filters, 0).sum(axis=1), np.minimum(filters, 0).sum(axis=1)
        return bias + positive * low + negative * high, bias + positive * high + negative * low

    def requantize(self, sums: np.ndarray) -> np.ndarray:
        """The output codes for sums whose last axis is the channel."""
        scaled = self.rescale.apply_wide(sums) if self.has_wide_sums else self.rescale.apply(sums)
        return np.clip(scaled + self.output.zero_point, *self.activation)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        sums = self.products(inputs[0].astype(float) - self.input.zero_point, self.filters)
        return self.requantize(sums.astype(np.int64) + self.bias)

    def output_bounds(self, least: np.ndarray, greatest: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest code of each channel, for sums between these."""
        shifts = self.rescale.shifts
        widest = 31 + self.rescale.dropped_bits
        bits = np.minimum(widest, 30 - shifts) if self.has_wide_sums else 31 - self.rescale.left_shifts
        # Short of overflow the output rises with the sum, so its two ends decide.
        ends_decide = (np.maximum(-least, greatest) < 1 << bits) | (least == greatest)
        ends_decide |= self.rescale.multipliers == 0
        low, high = self.activation
        return np.where(ends_decide, self.requantize(least), low), np.where(
            ends_decide, self.requantize(greatest), high
        )

    @property
    def types_to_check(self) -> list[str]:
        feeds_curve = self.output.dtype == "int32" and not self.is_tflm
        return [self.input.dtype] if feeds_curve else super().types_to_check

    @rule
    def weights_are_int8(self) -> str | None:
        """Weights are int8 constants."""
        return None if self.weights.dtype == np.int8 else f"{self.weights.dtype} weights"

    @rule
    def bias_type_suits_input(self) -> str | None:
        """The bias is int32, or int64 with int16 activations."""
        allowed = ("int32", "int64") if self.input.dtype == "int16" else ("int32",)
        return None if self.bias.dtype.name in allowed else f"{self.bias.dtype} with {self.input.dtype}"

    @rule
    def constants_cover_channels(self) -> str | None:
        """There is one filter and one bias for each output channel, and one scale for each or for all."""
        channels, scales = self.output.channels, len(self.rescale.shifts)
        if len(self.weights) == channels and self.bias.shape == (channels,) and scales in (1, channels):
            return None
        return f"{len(self.weights)} filters, {self.bias.size} biases, {scales} scales, {channels} channels"

    @rule
    def rescale_is_in_range(self) -> str | None:
        """Input scale times weight scale over output scale is not negative and is below 2^30, or below
        2^7 with an int64 bias."""
        if self.rescale.multipliers.min() < 0:
            return "a negative scale"
        largest = int(self.rescale.shifts.max())
        return f"about 2^{largest}" if largest > (7 if self.has_wide_sums else 30) else None

    @rule
    def sums_do_not_wrap(self) -> str | None:
        """In ONNX and NNEF, sums stay below 2^31 (2^40 for int16), and below 2^31 once they are rescaled."""
        if self.is_tflm:
            return None
        largest = np.abs(self.sum_bounds()).max(axis=0)
        fits = largest < 2.0 ** np.minimum(40 if self.has_wide_sums else 31, 31 - self.rescale.shifts)
        return None if fits.all() else f"sums of up to {largest.max()}"


class SymmetricLayer(WeightedLayer):
    @rule
    def weights_are_symmetric(self) -> str | None:
        """Weights have zero point 0."""
        return f"zero point {self.weight_zero_point}" if self.weight_zero_point else None


class Conv2D(Convolution, SymmetricLayer):
    """Convolution: plain, grouped or depthwise. Weights are OHWI, I being the channels of one group."""


class FullyConnected(Dense, WeightedLayer):
    """Weights are (outputs, depth). The input, of any shape, is read as vectors of that depth."""

    @rule
    def int16_is_symmetric(self) -> str | None:
        """An int16 output has zero point 0, except in ONNX."""
        point = self.output.zero_point
        return f"zero point {point}" if point and self.output.dtype == "int16" and self.is_tflm else None
