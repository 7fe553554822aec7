"""Quantized convolutions and dense layers whose result has no quantizer."""

import numpy as np

from tvm_cmsis_ext.layers.floats import ClampedLayer
from tvm_cmsis_ext.layers.layer import rule
from tvm_cmsis_ext.layers.weighted import Convolution, Dense, FilterLayer


class ToFloatLayer(FilterLayer, ClampedLayer):
    """output = clamp(bias + gain * sum of weight * (input - its zero point)). The sum is an integer."""

    gains: np.ndarray  # for each output channel

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        sums = self.products(inputs[0].astype(float) - self.input.zero_point, self.filters)
        return (sums * self.gains + self.bias).clip(*self.activation)

    @rule
    def types_are_float32(self) -> str | None:
        """The input is int8 or int16, the weights are int8, and the output is float32."""
        types = self.input.dtype, self.weights.dtype.name, self.output.dtype
        return (
            None if types[0] in ("int8", "int16") and types[1:] == ("int8", "float32") else ", ".join(types)
        )

    @property
    def largest_sum(self) -> int:
        farthest = -self.input.limits.low + abs(self.input.zero_point)
        return int(farthest * np.abs(self.filters).sum(axis=1).max())

    @rule
    def sums_fit(self) -> str | None:
        """Sums fit 32 bits, or 40 in a dense layer of int16 codes."""
        bits = 40 if isinstance(self, Dense) and self.input.dtype == "int16" else 31
        return None if self.largest_sum < 2**bits else f"sums of up to {self.largest_sum}"


class Conv2DToFloat(Convolution, ToFloatLayer):
    """Convolution of codes, with a float result."""


class FullyConnectedToFloat(Dense, ToFloatLayer):
    """A dense layer of codes, with a float result."""
