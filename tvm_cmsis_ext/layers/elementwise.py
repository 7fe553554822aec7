"""Layers of two operands. They broadcast as numpy does, and either may be a constant."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, MixingLayer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.rules import CodeLayer, ScaledLayer, beyond
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach


class BroadcastingLayer(Layer):
    def reach(self, index: int) -> Reach | None:
        taps = None if self.output.row_axis is None else self.taps(self.output.row_axis)
        return Reach() if taps and taps[index] else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        from_end, length = axis - len(self.output.shape), self.output.shape[axis]
        axes = (Axis(operand, len(operand.shape) + from_end) for operand in self.inputs)
        return [Taps(each) if each.number >= 0 and len(each.rows) == length else None for each in axes]

    @rule
    def operands_broadcast_to_output(self) -> str | None:
        """The operands broadcast to the output's shape."""
        shapes, rank = [tensor.shape for tensor in self.inputs], len(self.output.shape)
        try:
            fits = np.broadcast_shapes(*shapes, (1,) * rank) == self.output.shape
        except ValueError:
            fits = False
        return None if fits else f"operands {shapes} and output {self.output.shape}"


class PointwiseLayer(BroadcastingLayer):
    formula: ClassVar[Callable[..., Formula]]  # the output code, for a code of each input

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        codes = (Formula.operand(at, tensor.limits) for at, tensor in enumerate(self.inputs))
        return self.formula(*codes).evaluate(inputs)


class BinaryLayer(PointwiseLayer, IntegerLayer):
    activation: Interval


class AligningLayer(BinaryLayer, ScaledLayer):
    """Brings both operands to one fine scale, combines them there, and rescales the result."""

    @property
    def headroom(self) -> int:
        """The bits by which the operands are shifted left first."""
        raise NotImplementedError

    def _unit(self, step: float) -> float:
        """What one step of the combination stands for, given one step of the operands."""
        return step

    def _combined(self, first: Formula, second: Formula) -> Formula:
        raise NotImplementedError

    @property
    def rescales(self) -> tuple[Rescale, Rescale, Rescale]:
        """The rescales from each operand to the common scale, and from there to the output."""
        first, second = (tensor.scale for tensor in self.inputs)
        common = 2 * max(first, second)
        to_output = self._unit(common / 2**self.headroom) / self.output.scale
        return Rescale.of(first / common), Rescale.of(second / common), self.rescale_by(to_output)

    def formula(self, first: Formula, second: Formula) -> Formula:
        *to_common, to_output = self.rescales
        first, second = (
            (operand - tensor.zero_point).rescale(rescale, self.headroom)
            for operand, tensor, rescale in zip((first, second), self.inputs, to_common, strict=True)
        )
        return self._combined(first, second).requantize(to_output, self.output.zero_point, self.activation)


class SumLayer(AligningLayer, MixingLayer):
    sign: ClassVar[int]  # of the second operand

    @property
    def headroom(self) -> int:
        return 20 if self.is_all_int8 else 15

    def _combined(self, first: Formula, second: Formula) -> Formula:
        return first + second if self.sign > 0 else first - second

    @rule
    def output_scale_is_coarse_enough(self) -> str | None:
        """The larger input scale is below 2^19 times the output's (2^14 for int16)."""
        return beyond(max(tensor.scale for tensor in self.inputs) / self.output.scale, self.headroom - 1)


class Add(SumLayer):
    """Addition."""

    sign = 1


class Subtract(SumLayer):
    """The first operand less the second."""

    sign = -1


class SquaredDifference(AligningLayer):
    """The square of the first operand less the second."""

    @property
    def headroom(self) -> int:
        return 7 if self.output.dtype == "int8" else 0

    def _unit(self, step: float) -> float:
        return step * step

    def _combined(self, first: Formula, second: Formula) -> Formula:
        difference = first - second
        return (difference * difference).known_within(Interval(0, max(map(abs, difference.bounds)) ** 2))

    @rule
    def output_scale_is_coarse_enough(self) -> str | None:
        """The square of the larger input scale is below 2^28 times the output's."""
        return beyond(max(tensor.scale for tensor in self.inputs) ** 2 / self.output.scale, 28)


class ProductLayer(BinaryLayer, ScaledLayer):
    @property
    def product_ratio(self) -> float:
        return self.inputs[0].scale * self.inputs[1].scale / self.output.scale

    @rule
    def product_ratio_is_in_range(self) -> str | None:
        """The product of the input scales is below 2^30 times the output's. In ONNX the limit is 2^14 for two
        int8 inputs, 2^6 if one is int16, and 2^-2 if both are."""
        input_bits = sum(8 * tensor.itemsize for tensor in self.inputs)
        return beyond(self.product_ratio, 30 if self.is_tflm else 30 - input_bits)


class Multiply(ProductLayer, MixingLayer):
    """Multiplication."""

    def formula(self, first: Formula, second: Formula) -> Formula:
        first, second = first - self.inputs[0].zero_point, second - self.inputs[1].zero_point
        product, ratio = first * second, self.product_ratio
        is_wide = self.inputs[0].dtype == self.inputs[1].dtype == "int16"
        if is_wide and any(tensor.zero_point for tensor in self.inputs):
            # Two 17-bit numbers: only half of their product fits.
            product, ratio = first * (second >> 1) + ((first * (second & 1)) >> 1), 2 * ratio
        return product.requantize(self.rescale_by(ratio), self.output.zero_point, self.activation)


class PRelu(ProductLayer):
    """The first operand, times the second where it is negative."""

    def formula(self, first: Formula, second: Formula) -> Formula:
        value, slope = first - self.input.zero_point, second - self.inputs[1].zero_point
        negative = (value.minimum(0) * slope).rescale(self.rescale_by(self.product_ratio))
        positive = value.maximum(0).rescale(self.rescale_by(self.input.scale / self.output.scale))
        return (negative + positive + self.output.zero_point).clamp(self.activation)

    @rule
    def types_are_int8_or_int16(self) -> str | None:
        """Input and output are both int8 or both int16. The slopes are int8 or int16."""
        value, slope, output = types = self.types
        return (
            None if value == output in ("int8", "int16") and slope in ("int8", "int16") else ", ".join(types)
        )


class Minimum(BinaryLayer, CodeLayer):
    """The smaller code."""

    def formula(self, first: Formula, second: Formula) -> Formula:
        return first.minimum(second).clamp(self.activation)


class Maximum(BinaryLayer, CodeLayer):
    """The larger code."""

    def formula(self, first: Formula, second: Formula) -> Formula:
        return first.maximum(second).clamp(self.activation)
