"""Which parts of a formula Helium can compute on eight halfwords, and not on four words."""

from typing import NamedTuple

from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep, SweepPass
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.formula import Formula

_INT16 = Interval.of_type("int16")
_ON_HALFWORDS = {"add", "subtract", "multiply", "shift_right", "minimum", "maximum", "clamp", "and", "xor"}


class Halfwords:
    """A node of a pass is short if it can be computed on halfwords alone."""

    def __init__(self, sweep: Sweep, step: SweepPass) -> None:
        self.sweep, self.step, self._short = sweep, step, set[Formula]()
        for node in step.nodes:
            if node.is_within(_INT16) and self._has_instruction(node):
                self._short.add(node)

    def is_short(self, node: Formula) -> bool:
        return node in self._short or (not self.sweep.varies(node) and node.is_within(_INT16))

    @property
    def are_worthwhile(self) -> bool:
        """Whether all is short, or else a pool's sums are, or the factors of a product that narrows again."""
        sweep, step = self.sweep, self.step
        if step.reductions or sweep.length.most <= 4 or any(each.itemsize > 2 for each in sweep.outputs):
            return False
        fetched = (
            node for node in step.nodes if node in step.loads or node.operation in ("pooled", "lookup")
        )
        has_product = any(map(self._factors_of, step.nodes))
        return all(map(self.is_short, fetched)) and all(
            self.is_short(node) or step.pooled or (has_product and Narrowing.match(node))
            for node, _ in step.stores
        )

    def sources_of(self, wide: Formula) -> dict[Formula, tuple[Formula, ...]]:
        """Where a formula first needs 32 bits: each a short node itself, or the product of two."""
        nodes = filter(self.sweep.varies, wide.nodes(lambda node: bool(self._short_parts(node))))
        return {node: parts for node in nodes if (parts := self._short_parts(node))}

    def _short_parts(self, node: Formula) -> tuple[Formula, ...]:
        return (node,) if self.is_short(node) else self._factors_of(node)

    def _factors_of(self, node: Formula) -> tuple[Formula, ...]:
        """The two arguments of a product of short variables that is not short itself."""
        factors = node.arguments if node.operation == "multiply" and not self.is_short(node) else ()
        return factors if all(self.is_short(each) and not each.is_constant for each in factors) else ()

    def _has_instruction(self, node: Formula) -> bool:
        if node in self.step.loads:
            return self.sweep.streams[self.step.loads[node]].itemsize <= 2
        if node.table is not None:
            index = node.arguments[0]
            return node.table.itemsize <= 2 and index.bounds.low >= 0 and self.is_short(index)
        if (form := HalfwordForm.of(node)) and self.is_short(form.first) and self.is_short(form.second):
            return True
        operation = node.value if node.operation == "pooled" else node.operation
        is_in_reach = (node.constant_of("shift_right") or 0) <= 16
        return operation in _ON_HALFWORDS and is_in_reach and all(map(self.is_short, node.arguments))


class Narrowing(NamedTuple):
    """clamp(rounding_shift(wide, shift) + zero_point), which can go on in halfwords after the shift."""

    wide: Formula
    shift: int
    zero_point: int
    bounds: Interval  # before the clamp
    limits: Interval

    @classmethod
    def match(cls, formula: Formula) -> "Narrowing | None":
        shifted = formula.arguments[0] if formula.operation == "clamp" else formula
        shift = shifted.constant_of("shift_right")
        offset = shifted.arguments[0].constant_of("add") if shift else None
        if not shift or shift > 16 or offset is None or offset % 2**shift != 2 ** (shift - 1):
            return None
        limits = _INT16 if formula is shifted else Interval(*(limit.value for limit in formula.arguments[1:]))
        zero_point = offset >> shift
        # The narrowing must not saturate too soon, and the zero point is added as a halfword.
        if not (formula - zero_point).is_within(_INT16) or _INT16.clamp(zero_point) != zero_point:
            return None
        return cls(shifted.arguments[0].arguments[0], shift, zero_point, shifted.bounds.then(_INT16), limits)


class HalfwordForm(NamedTuple):
    """A stretch that passes through 32 bits, and yet is `mnemonic` of two halfwords, plus a constant."""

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
