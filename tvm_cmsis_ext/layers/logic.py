"""Comparisons of codes, and choices by their results."""

from tvm_cmsis_ext.layers.elementwise import PointwiseLayer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.tensor import Interval

_FRACTION_BITS = 8


class Compare(PointwiseLayer):
    """Compares two real values, each rounded to a multiple of 1/256 as in TFLM."""

    relation: str  # equal, not_equal, less, less_equal, greater or greater_equal

    def formula(self, *codes: Formula) -> Formula:
        first, second = codes if self._codes_decide else self._reals(*codes)
        lead, lag = first - second, second - first
        match self.relation:
            case "less":
                return (lead >> 31) & 1
            case "greater":
                return (lag >> 31) & 1
            case "less_equal":
                return (lag >> 31) + 1
            case "greater_equal":
                return (lead >> 31) + 1
        if self.relation == "equal":
            return ((lead ^ lag) >> 31) + 1
        return ((lead ^ lag) >> 31) & 1

    @property
    def _codes_decide(self) -> bool:
        """Whether the operands are quantized alike, and so coarsely that rounding merges no two codes."""
        first, second = self.inputs
        return first.quantization == second.quantization and first.scale >= 2**-_FRACTION_BITS

    def _reals(self, *codes: Formula) -> list[Formula]:
        return [
            (code - tensor.zero_point).rescale(Rescale.of(tensor.scale), _FRACTION_BITS)
            for code, tensor in zip(codes, self.inputs, strict=True)
        ]

    @rule
    def operands_are_fine_int8(self) -> str | None:
        """Both operands are int8, with scales below 1."""
        odd = (each for each in self.inputs if each.dtype != "int8" or each.scale >= 1)
        return next((f"{each.dtype} with scale {each.scale:g}" for each in odd), None)


class Select(PointwiseLayer):
    """The second operand's code where the first is true, and the third's elsewhere."""

    def formula(self, *operands: Formula) -> Formula:
        condition, chosen, other = operands
        return ((chosen - other) * condition + other).known_within(Interval.of_type(self.output.dtype))

    @rule
    def types_are_int8_or_int16(self) -> str | None:
        """The condition is bool. The other operands and the output are all int8 or all int16."""
        condition, *types = self.types
        fits = condition == "bool" and set(types) in ({"int8"}, {"int16"})
        return None if fits else ", ".join(self.types)
