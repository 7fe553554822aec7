"""A rescaled product on Helium, eight values at a time. Only its middle needs 32-bit lanes."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm_cmsis_ext.codegen.kernels.formulas.helium import HeliumCompiler
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Register

_INT16 = Interval.of_type("int16")


class ScaledProduct(NamedTuple):
    """clamp(rounding_shift(scaled, shift) + zero_point), where `scaled` is a function of `product` alone."""

    product: Formula
    scaled: Formula
    shift: int
    zero_point: int
    bounds: Interval  # before the clamp
    limits: Interval

    @classmethod
    def match(cls, formula: Formula) -> "ScaledProduct | None":
        shifted = formula.arguments[0] if formula.operation == "clamp" else formula
        shift = shifted.constant_of("shift_right")
        offset = shifted.arguments[0].constant_of("add") if shift else None
        if not shift or shift > 16 or offset is None or offset % 2**shift != 2 ** (shift - 1):
            return None
        scaled = shifted.arguments[0].arguments[0]
        products = [node for node in scaled.nodes() if node.operation == "multiply"]
        if len(products) != 1 or not all(map(_is_short_operand, products[0].arguments)):
            return None
        if any(node.operation == "operand" for node in scaled.nodes(products.__contains__)):
            return None
        limits = (
            Interval(*(limit.value for limit in formula.arguments[1:])) if formula is not shifted else _INT16
        )
        return cls(products[0], scaled, shift, offset >> shift, shifted.bounds.then(_INT16), limits)


def _is_short_operand(node: Formula) -> bool:
    source = node if node.constant_of("add") is None else node.arguments[0]
    return source.operation == "operand" and node.bounds.then(_INT16) == node.bounds


class HeliumProductCompiler(HeliumCompiler):
    """Even and odd lanes widen as they are multiplied, and narrow again as they are shifted."""

    def __init__(self, code: Routine, parts: ScaledProduct, dtype: str) -> None:
        super().__init__(code, 16)
        self.parts, self.dtype = parts, dtype

    def compute(self, formula: Formula, operands: Sequence[Register]) -> Register:
        if self.bits == 32:
            return super().compute(formula, operands)
        parts, code = self.parts, self.code
        self._begin(parts.product, self._operands_of(parts.product, operands))
        factors = [self._owned(factor) for factor in parts.product.arguments]
        halves: list[Register] = []
        for half in "bt":
            if halves:
                self.release(*factors)
            product = self._result(f"vmull{half}.s", *factors)
            with self.in_lanes_of(32):
                halves.append(self._evaluate(parts.scaled, {parts.product: product}))
            code.emit(f"vqrshrn{half}.s32", halves[0], halves[-1], parts.shift)
        result = halves[0]
        self.release(halves[1])
        if parts.zero_point:
            code.vqadd_s16(result, result, self.scalar(parts.zero_point))
        if self.dtype == "int8" and parts.limits == Interval.of_type("int8"):
            code.vqmovnb_s16(result, result)  # the store keeps only the low byte of each lane
            return result
        narrow = Formula.operand(0, parts.bounds)
        return self._evaluate(narrow.clamp(parts.limits), {narrow: result})
