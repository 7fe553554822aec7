"""Scaling vectors to unit length."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import rule
from tvm_cmsis_ext.layers.rules import ScaledLayer
from tvm_cmsis_ext.layers.tensor import Quantization
from tvm_cmsis_ext.layers.window import Reach


@dataclass(frozen=True, eq=False, kw_only=True)
class L2Normalize(ScaledLayer):
    """Divides each vector along the last axis by its length."""

    def reach(self, index: int) -> Reach | None:
        return Reach() if self.input.rows == self.output.rows else None

    @rule
    def types_are_int8(self) -> str | None:
        """Input and output are int8."""
        types = self.input.dtype, self.output.dtype
        return None if types == ("int8", "int8") else ", ".join(types)

    @rule
    def output_spans_minus_one_to_one(self) -> str | None:
        """The output has scale 1/128 and zero point 0."""
        fits = self.output.quantization == Quantization(1 / 128, 0)
        return None if fits else f"scale {self.output.scale:g} and zero point {self.output.zero_point}"

    @rule
    def sum_of_squares_fits(self) -> str | None:
        """A vector has at most 32,768 values."""
        return None if self.input.channels <= 2**15 else f"{self.input.channels}"
