"""Turns vectors of four channels' sums into outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import eq

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import Format
from tvm_cmsis_ext.codegen.kernels.weighted.helium.lines import LinePlan
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped, words
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.instruction import Address, Register

LANES = 4
Fetch = Callable[[str], Register]  # gives the named parameter of the four lanes


def parameter_values(requantization: Requantization) -> dict[str, np.ndarray]:
    """Each channel's constants, in the order that `VectorFinish.requantize` fetches them."""
    if requantization.is_raw:
        return {}
    if isinstance(requantization, LinePlan):
        return {"bias": requantization.bias + requantization.nudges, "slope": requantization.slopes}
    bias, multipliers, divisors = requantization.bias, requantization.multipliers, requantization.divisors()
    if short := requantization.fractions():
        return {"bias": bias, "fraction": short[1]}
    if divisors is not None:
        return {"bias": bias, "multiplier": multipliers, "divisor": divisors}
    left = {"left": requantization.left} if requantization.left.any() else {}
    return {"bias": bias, **left, "multiplier": multipliers, "right": -requantization.right}


def channel_parameters(requantization: Requantization, names: Sequence[str], channels: range) -> np.ndarray:
    """A row for each channel, and a column for each name. Raw sums have no names."""
    values = parameter_values(requantization)
    return np.array([values[name][channels] for name in names], np.int64).reshape(len(names), len(channels)).T


def packed_parameters(requantization: Requantization, names: Sequence[str], channels: range) -> np.ndarray:
    """For each group of four channels, one vector for each name."""
    return words(grouped(channel_parameters(requantization, names, channels), LANES).swapaxes(1, 2))


@dataclass(frozen=True)
class VectorFinish:
    parameters: tuple[str, ...]
    rounds_twice: bool
    fixes_ties: bool
    saturates: bool
    fits_16_bits: bool  # before the clamp
    zero_point: int
    activation: Interval
    limits: Interval
    output: Format
    shift: int  # of the sums, before they meet a fraction
    fraction_bits: int  # that a slope leaves for the narrowing to drop

    @classmethod
    def of(cls, plan: Requantization) -> "VectorFinish":
        parameters, short = tuple(parameter_values(plan)), plan.fractions()
        fraction_bits = plan.fraction_bits if isinstance(plan, LinePlan) else 0
        fixes_ties = "right" in parameters and bool(plan.has_negative_ties.any())
        return cls(
            parameters, plan.rounds_twice, fixes_ties, plan.needs_saturation, plan.unclamped_fits_16_bits,
            plan.zero_point, plan.activation, plan.limits, plan.output, short[0] if short else 0,
            fraction_bits,
        )  # fmt: skip

    def requantize(
        self, code: Routine, sums: Sequence[Register], fetch: Fetch, zero_point: Register, spare: Register
    ) -> None:
        """`spare` is a vector that `fetch` does not return; only `fixes_ties` uses it."""
        self.multiply(code, sums, fetch)
        if self.ends_on_product:
            self.divide(code, sums, fetch(self.parameters[-1]), zero_point)
        elif "right" in self.parameters:
            self._shift_right(code, sums, fetch("right"), zero_point, spare)

    def load_zero_point(self, code: Routine, zero_point: Register) -> None:
        if "multiplier" in self.parameters:
            code.load_constant(zero_point, self.zero_point)

    @property
    def ends_on_product(self) -> bool:
        return self.parameters[-1:] in (("divisor",), ("slope",))

    def multiply(self, code: Routine, sums: Sequence[Register], fetch: Fetch) -> None:
        """Adds the bias, and makes the first rounding if there are two multiplies."""
        if not self.parameters:  # the caller wants raw sums
            return
        _each(code, "vqadd.s32" if self.saturates else "vadd.i32", sums, fetch("bias"))
        if "fraction" in self.parameters:
            if self.shift:
                _each(code, "vshl.i32", sums, self.shift)
            _each(code, "vqrdmulh.s32", sums, fetch("fraction"))
        if "left" in self.parameters:
            _each(code, "vshl.s32", sums, fetch("left"))
        if "multiplier" in self.parameters:
            _each(code, "vqrdmulh.s32" if self.rounds_twice else "vqdmulh.s32", sums, fetch("multiplier"))

    def divide(
        self, code: Routine, sums: Sequence[Register], divisor: Register, zero_point: Register
    ) -> None:
        """The division is a product, so a vector of sums and one of divisors may change places."""
        if "slope" in self.parameters:
            _each(code, "vqdmulh.s32", sums, divisor)
        elif divisor.machine in CORE_REGISTERS:
            _each(code, "vqrdmulh.s32", sums, divisor)
            _each(code, "vqadd.s32", sums, zero_point)
        else:
            for vector in sums:
                code.vqrdmlash_s32(vector, divisor, zero_point)

    def _shift_right(
        self, code: Routine, sums: Sequence[Register], right: Register, zero_point: Register, spare: Register
    ) -> None:
        if self.fixes_ties:
            for vector in sums:  # less 1 where both value and shift are negative
                code.vand(spare, vector, right)
                code.vshr_s32(spare, spare, 31)
                code.vadd_i32(vector, vector, spare)
        _each(code, "vrshl.s32", sums, right)
        _each(code, "vqadd.s32", sums, zero_point)

    @property
    def narrows(self) -> bool:
        """Whether one narrowing clamps to the output's type, and the activation leaves it a side to clamp."""
        is_short_enough = self.output.bits == 16 or (self.output.bits == 8 and self.fits_16_bits)
        return "slope" in self.parameters or (is_short_enough and any(map(eq, self.activation, self.limits)))

    @property
    def bounds(self) -> dict[str, int]:
        """The constants that the clamp needs, by the instruction that applies each."""
        is_saturated = self.narrows or self.activation == self.limits
        bits = self.output.bits if self.narrows else 32
        sides = zip((f"vmax.s{bits}", f"vmin.s{bits}"), self.activation, self.limits, strict=True)
        return {mnemonic: value for mnemonic, value, limit in sides if value != limit or not is_saturated}

    def load_bound(self, code: Routine, mnemonic: str, bound: Register, scalar: Register) -> Register:
        if -256 <= (value := self.bounds[mnemonic]) < 256:
            code.emit("vmov.i32" if value >= 0 else "vmvn.i32", bound, max(value, ~value))
        else:
            code.load_constant(scalar, value)
            code.vdup_32(bound, scalar)
        return bound

    def clamp(self, code: Routine, sums: Sequence[Register], bound: Register, scalar: Register) -> None:
        """Leaves each output in the low bits of its lane. `bound` and `scalar` are overwritten."""
        self.clamp_into(code, sums, sums, lambda mnemonic: self.load_bound(code, mnemonic, bound, scalar))

    def clamp_into(
        self, code: Routine, outputs: Sequence[Register], sums: Sequence[Register], fetch: Fetch
    ) -> None:
        """`fetch` gives each of `bounds`. The outputs may differ from the sums only if it `narrows`."""
        if self.narrows:
            for output, vector in zip(outputs, sums, strict=True):
                if self.fraction_bits:
                    code.vqrshrnb_s16(output, vector, self.fraction_bits)
                else:
                    code.emit(f"vqmovnb.s{2 * self.output.bits}", output, vector)
        elif not self.bounds and self.output.bits < 32:  # two narrowings would each take three cycles
            _each(code, "vqshl.s32", sums, 32 - self.output.bits)
            _each(code, "vshr.s32", sums, 32 - self.output.bits)
        for mnemonic in self.bounds:
            _each(code, mnemonic, outputs, fetch(mnemonic))

    def store(
        self, code: Routine, outputs: Sequence[Register], addresses: Sequence[Address], is_partial: bool
    ) -> None:
        """A partial store writes only the lanes that the last `vctp` enabled."""
        stem = f"vstr{self.output.vector_suffix}"
        if is_partial:
            code.emit("vps" + "t" * len(outputs))
        for vector, address in zip(outputs, addresses, strict=True):
            code.emit(f"{stem}t.32" if is_partial else f"{stem}.32", vector, address)


def _each(code: Routine, mnemonic: str, vectors: Sequence[Register], operand: Register | int) -> None:
    for vector in vectors:
        code.emit(mnemonic, vector, vector, operand)
