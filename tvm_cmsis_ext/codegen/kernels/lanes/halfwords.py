"""Stretches of a formula that pass through 32 bits, and yet are one Helium instruction on halfwords."""

from typing import NamedTuple

from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula

_INT16 = Interval.of_type("int16")


class HalfwordForm(NamedTuple):
    """`mnemonic` of two values, which must both fit halfwords, plus a constant."""

    mnemonic: str
    first: Formula
    second: Formula
    addend: int = 0

    @classmethod
    def of(cls, node: Formula) -> "HalfwordForm | None":
        return _saturating_shift(node) if node.operation == "clamp" else _fraction(node)


def _fraction(node: Formula) -> HalfwordForm | None:
    """(a * b + offset) >> 15, rounded; or (a + offset) >> shift where only the sum outgrows a halfword."""
    shift = node.constant_of("shift_right")
    offset = node.arguments[0].constant_of("add") if shift else None
    if not shift or shift > 15 or offset is None or node.arguments[0].is_within(_INT16):
        return None
    inner, (addend, rounding) = node.arguments[0].arguments[0], divmod(offset, 1 << shift)
    if _INT16.clamp(addend) != addend:
        return None
    if inner.operation == "multiply" and (shift, rounding) == (15, 2**14):
        first, second = inner.arguments
        return HalfwordForm("vqrdmlash" if addend else "vqrdmulh", first, second, addend)
    return None if rounding else HalfwordForm("vqdmlash", inner, Formula.of(2**15 >> shift), addend)


def _saturating_shift(node: Formula) -> HalfwordForm | None:
    """clamp((a << (b + shift)) >> shift), which shifts `a` right where `b` is negative."""
    value, low, high = node.arguments
    if shift := value.constant_of("shift_right") or 0:
        value = value.arguments[0]
    if (low.value, high.value) != _INT16 or value.operation != "shift_left" or value.wraps:
        return None
    return HalfwordForm("vqshl", value.arguments[0], value.arguments[1] - shift)
