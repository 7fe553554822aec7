"""Turns a sum in a core register into an output."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Register

_LONGEST_LIFTED_SHIFT = 21  # a zero point and a lift, shifted so far, stay below 2^30


@dataclass(frozen=True, eq=False)
class ScalarFinish:
    """The general sequence, for sums as they are.

    Twice the multiplier, read as signed, falls short by 2^32, so `smmlar y, x, that, x` is the exact
    doubling high product. `asrs` leaves the last bit shifted out in the carry, which `adc` adds.
    """

    plan: Requantization

    @cached_property
    def fractions(self) -> tuple[int, np.ndarray] | None:
        """The plan's fractions for `smmulr`, which does not double: the sums or the fractions must."""
        if self.plan.is_raw or not (short := self.plan.fractions()):
            return None
        shift, fractions = short
        if fractions.max() < 2**30:
            return shift, 2 * fractions
        return (shift + 1, fractions) if self.plan.fits(shift + 1).all() else None

    @cached_property
    def divisors(self) -> np.ndarray | None:
        """The plan's divisors for `smmulr`, which does not double, where they save turning a negative tie."""
        is_worthwhile = self.plan.has_negative_ties.any() and self.plan.right.min() >= 2
        return 2 * divisors if is_worthwhile and (divisors := self.plan.divisors()) is not None else None

    def parameters(self) -> dict[str, np.ndarray]:
        """Each channel's constants, in the order that they are loaded."""
        plan = self.plan
        if self.fractions:
            return {"multiplier": self.fractions[1]}
        if self.divisors is not None:
            return {"multiplier": 2 * plan.multipliers, "divisor": self.divisors}
        left = {"left": plan.left} if plan.left.any() else {}
        return {} if plan.is_raw else {**left, "multiplier": 2 * plan.multipliers, "right": plan.right}

    def apply(self, code: Routine, total: Register, constants: Sequence[Register]) -> None:
        if self.plan.is_raw:
            return
        if self.fractions:
            if shift := self.fractions[0]:
                code.lsl(total, total, shift)
            code.smmulr(total, total, constants[0])
            return self._clamp(code, total)
        plan, (*left, multiplier, right) = self.plan, constants
        if left:
            code.lsl(total, total, left[0])
        code.emit("smmlar" if plan.rounds_twice else "smmla", total, total, multiplier, total)
        if self.divisors is not None:
            code.smmulr(total, total, right)
            code.add_constant(total, total, plan.zero_point)
            return self._clamp(code, total)
        may_not_shift = not plan.right.all()
        if may_not_shift:
            code.cmn(right, 0)  # clears the carry, which a shift by 0 leaves alone
        if plan.has_negative_ties.any():
            if may_not_shift:
                code.it("ne")
            code.emit("addne" if may_not_shift else "add", total, total, total, "asr #31")
        code.asrs(total, total, right)
        near = plan.zero_point if -256 <= plan.zero_point < 256 else plan.zero_point & 0xFF
        code.emit("adc" if near >= 0 else "sbc", total, total, max(near, ~near))
        code.add_constant(total, total, plan.zero_point - near)
        self._clamp(code, total)

    def _clamp(self, code: Routine, total: Register, shift: int = 0) -> None:
        (low, high), limits = self.plan.activation, self.plan.limits
        bits, shifted = limits.high.bit_length(), [f"asr #{shift}"] if shift else []
        if low == 0:
            code.usat(total, bits, total, *shifted)
        elif bits < 31 or shift:
            code.ssat(total, bits + 1, total, *shifted)
        if low not in (0, limits.low):
            _keep(code, "bic", total, low)
        if high < limits.high:
            _keep(code, "and", total, high)


def _keep(code: Routine, mask: str, total: Register, bound: int) -> None:
    """Keeps what lies above (`bic`) or below (`and`) the bound, with no spare register."""
    code.add_constant(total, total, -bound)
    code.emit(mask, total, total, total, "asr #31")
    code.add_constant(total, total, bound)


@dataclass(frozen=True, eq=False)
class ScaledFinish(ScalarFinish):
    """The short sequence, for sums that arrive shifted left: one addend does both roundings."""

    scale: np.ndarray
    multipliers: np.ndarray
    offsets: np.ndarray
    shifts: np.ndarray
    nudges: np.ndarray | int = 0  # that the shifted sums must come with

    @classmethod
    def of(cls, plan: Requantization, scale: int | np.ndarray) -> "ScaledFinish | None":
        offsets = plan.offsets(scale)
        if offsets is None or not plan.fits(scale).all():
            return None
        return cls(
            plan, np.broadcast_to(scale, offsets.shape), plan.multipliers, offsets, plan.right + scale - 1
        )

    def parameters(self) -> dict[str, np.ndarray]:
        right = {"right": self.shifts} if np.ptp(self.shifts) else {}
        return {"multiplier": self.multipliers, "offset": self.offsets + (self._lift << self.shifts), **right}

    @cached_property
    def _lift(self) -> int:
        """Added with the offset, it moves a bound of the clamp to where one instruction saturates."""
        (low, high), limits = self.plan.activation, self.plan.limits
        if self.plan.output is not INT8 or self.shifts.max() > _LONGEST_LIFTED_SHIFT:
            return 0
        return limits.high - high or (0 if low == limits.low else -low)

    def apply(self, code: Routine, total: Register, constants: Sequence[Register]) -> None:
        multiplier, offset, *right = constants
        code.smmla(total, total, multiplier, offset)
        if right:
            code.asr(total, total, right[0])
        (low, high), limits, shift = (
            self.plan.activation,
            self.plan.limits,
            0 if right else int(self.shifts[0]),
        )
        if not self._lift:
            return self._clamp(code, total, shift)
        code.emit("ssat" if high < limits.high else "usat", total, 8, total, *[f"asr #{shift}"] * bool(shift))
        if high < limits.high and low > limits.low:
            code.add_constant(total, total, -self._lift - low)
            code.usat(total, 8, total)
            code.add_constant(total, total, low)
        else:
            code.add_constant(total, total, -self._lift)
            code.ssat(total, 8, total)


def levelled_finish(plan: Requantization, least: int = 2) -> ScalarFinish:
    """The short sequence, for sums that are each shifted left so far that all end with the same shift."""
    return ScaledFinish.of(plan, least + plan.right.max() - plan.right) or ScalarFinish(plan)


class UniformFinish(ScalarFinish):
    """Two roundings of sums that all take one shift, which then is part of the clamp."""

    @classmethod
    def of(cls, plan: Requantization) -> "UniformFinish | None":
        has_room = plan.fits(1).all() and 0 < plan.right[0] < 30 - abs(plan.zero_point).bit_length()
        return cls(plan) if plan.rounds_twice and plan.is_uniform and has_room else None

    def parameters(self) -> dict[str, np.ndarray]:
        plan = self.plan
        return {"multiplier": 2 * plan.multipliers, "offset": (2 * plan.zero_point + 1) << plan.right - 1}

    def apply(self, code: Routine, total: Register, constants: Sequence[Register]) -> None:
        multiplier, offset = constants
        code.smmlar(total, total, multiplier, total)
        code.add(total, total, total, "asr #31")  # turns a negative tie away from zero
        code.add(total, total, offset)
        self._clamp(code, total, int(self.plan.right[0]))
