"""Softmax, and its logarithm."""

import math
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers import functions
from tvm_cmsis_ext.layers.layer import VectorLayer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import ScaledLayer, unless_int8
from tvm_cmsis_ext.layers.tensor import Quantization

# For each pair of input and output types: the output's steps from 0 to 1, and its zero point.
_OUTPUTS = {("int8", "int8"): (256, -128), ("int8", "int16"): (65536, -32768), ("int16", "int16"): (32768, 0)}


@dataclass(frozen=True, eq=False, kw_only=True)
class ExponentialLayer(VectorLayer, ScaledLayer):
    """Sums exp(beta * input) over the last axis."""

    beta: float = 1.0

    @property
    def step(self) -> float:
        """What one step of the input adds to the exponent."""
        return float(np.float32(self.beta)) * self.input.scale

    @property
    def rescale(self) -> Rescale:
        """From input steps to exponents: in Q5 for int8, and in steps of 10/65535 for int16."""
        if self.input.dtype == "int16":
            return Rescale.of(self.step / (10 / 65535))
        return Rescale.of(min(self.step * 2**26, 2**31 - 1))

    @property
    def radius(self) -> int:
        """For an int8 input: the greatest distance below the largest code that counts."""
        return functions.input_radius(5, int(self.rescale.shifts[0]))

    def exponentials(self) -> np.ndarray:
        """For an int8 input: exp, in Q0, of each distance below the largest code."""
        distances = np.arange(256)
        inside = distances <= self.radius
        return inside * functions.exp_of_negative(self.rescale.apply(-distances * inside), 5)


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(ExponentialLayer):
    """Softmax of beta * input over the last axis."""

    def outputs_by_lead(self) -> np.ndarray:
        """For int8 pairs: the output of a code that exceeds the other by -255, and so on up to 255."""
        leads = np.arange(-255, 256)
        pairs = self.exponentials()[np.maximum(np.stack([-leads, leads], axis=1), 0)]
        steps = functions.softmax_shares(pairs, 8 * self.output.itemsize)[:, 0]
        return np.clip(steps + self.output.zero_point, *self.output.limits).astype(self.output.dtype)

    @rule
    def types_are_supported(self) -> str | None:
        """The input is int8 or int16, and the output is of its type or int16."""
        types = self.input.dtype, self.output.dtype
        return None if types in _OUTPUTS else " to ".join(types)

    @rule
    def output_spans_zero_to_one(self) -> str | None:
        """The output has scale 1/256 and zero point -128 in int8. In int16 it has 1/32768 and 0, or
        1/65536 and -32768 for an int8 input."""
        steps, zero_point = _OUTPUTS[self.input.dtype, self.output.dtype]
        if math.isclose(self.output.scale * steps, 1, rel_tol=1e-3) and self.output.zero_point == zero_point:
            return None
        return f"scale {self.output.scale:g} and zero point {self.output.zero_point}"

    @rule
    def step_is_in_range(self) -> str | None:
        """Beta times the input's scale is above 2^-26, and for int16 below 4."""
        fits = 2**-26 < self.step < (4 if self.input.dtype == "int16" else math.inf)
        return None if fits else f"beta {self.beta:g} and scale {self.input.scale:g}"

    @rule
    def int16_sum_fits(self) -> str | None:
        """An int16 softmax spans at most 65,536 values."""
        return (
            f"{self.input.channels}" if self.input.dtype == "int16" and self.input.channels > 2**16 else None
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LogSoftmax(ExponentialLayer):
    """The logarithm of softmax over the last axis."""

    def losses(self) -> np.ndarray:
        """In Q5: what each distance below the largest code takes from the output, up to its whole span."""
        distances, span = np.arange(256), 16 << 26
        inside = distances <= self.radius
        return np.where(inside, np.minimum(-self.rescale.apply(-distances * inside), span), span)

    @rule
    def types_are_int8(self) -> str | None:
        """Input and output are int8."""
        return unless_int8(self)

    @rule
    def output_spans_sixteen(self) -> str | None:
        """The output has scale 1/16 and zero point 127, and the input's scale is above 2^-26."""
        if self.output.quantization == Quantization(1 / 16, 127) and self.step > 2**-26:
            return None
        return f"scale {self.output.scale:g} and zero point {self.output.zero_point}, from {self.step:g}"
