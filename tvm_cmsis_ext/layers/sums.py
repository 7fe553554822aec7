"""Sums of many tensors, and running sums along one."""

from tvm_cmsis_ext.layers.elementwise import PointwiseLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import Int8Layer, ScaledLayer, beyond
from tvm_cmsis_ext.layers.window import Reach

_HEADROOM = 19


class LongSum(ScaledLayer):
    def finish(self, total: Formula) -> Formula:
        """The output code for a sum of input steps. TFLM starts each sum from the code 0, not the value 0."""
        rescale = Rescale.of(self.input.scale / 2**_HEADROOM / self.output.scale)
        steps = (total - self.input.zero_point).rescale(rescale, _HEADROOM)
        return (steps + self.output.zero_point).clamp(self.output.limits)

    @rule
    def output_scale_is_coarse_enough(self) -> str | None:
        """The input's scale is below 2^19 times the output's."""
        return beyond(self.input.scale / self.output.scale, _HEADROOM) if self.input.quantization else None


class AddMany(LongSum, PointwiseLayer, Int8Layer):
    """The sum of any number of tensors."""

    def formula(self, *codes: Formula) -> Formula:
        return self.finish(sum((code - self.input.zero_point for code in codes), Formula.of(0)))

    @rule
    def operands_are_alike(self) -> str | None:
        """The inputs share their scale and zero point."""
        kinds = {tensor.quantization for tensor in self.inputs}
        return f"{len(kinds)} quantizations" if len(kinds) > 1 else None


class CumulativeSum(LongSum):
    """Running sums along one axis."""

    axis: int
    is_exclusive: bool  # a sum leaves out the value at its own place
    is_reversed: bool

    def reach(self, index: int) -> Reach | None:
        row_axis = self.output.row_axis
        return Reach() if row_axis is not None and row_axis < self.axis else None

    @rule
    def codes_have_scales(self) -> str | None:
        """Input and output are both int8 with a scale, or both float32, int32 or int64."""
        is_plain = self.input.dtype == self.output.dtype in ("float32", "int32", "int64")
        return None if is_plain else super().codes_have_scales() or Int8Layer.types_are_int8(self)
