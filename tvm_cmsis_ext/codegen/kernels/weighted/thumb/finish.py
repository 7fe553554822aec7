"""Turns a sum into an output with the eight low registers and a 32-bit multiplier."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register

# Thumb-1 can add to these, and little else. A finish may make a call, so it takes the sum in lr first.
SUM_REGISTERS = ("lr", "r8", "r9", "r10", "r11", "r12")


@dataclass(frozen=True, eq=False)
class ThumbFinish:
    """Takes every low register but r1, the output, and r2, the weights."""

    plan: Requantization
    takes_r0: ClassVar[bool] = True

    @property
    def bias(self) -> np.ndarray:
        """Where each channel's sum starts."""
        return self.plan.bias

    def _constants(self) -> dict[str, np.ndarray]:
        plan = self.plan
        return {
            "right": plan.right,
            "low_half": plan.multipliers & 0xFFFF,
            "high_half": plan.multipliers >> 16,
        }

    def parameters(self) -> list[np.ndarray]:
        """The words that each channel has in the stream of weights."""
        left = [self.plan.left] if self.plan.left.any() else []
        return left + ([] if self.plan.is_uniform else list(self._constants().values()))

    def pack(self, channels: range) -> np.ndarray:
        """One row of bytes for each channel."""
        rows = np.array([values[channels] for values in self.parameters()], np.int64)
        return words(rows.T.reshape(len(channels), -1))

    def counts(self, outputs: float) -> dict[str, float]:
        """How often its named parts run."""
        return {}

    def begin_routine(self, code: Routine) -> None:
        """Emits what all the outputs of a routine share."""

    def begin_channels(self, code: Routine) -> None:
        """Loads the constants that all channels share."""
        if self.plan.is_uniform and not self.plan.is_raw:
            for constant, values in zip(self._registers(code), self._constants().values(), strict=True):
                code.load_constant(constant, values[0])

    def begin_channel(self, code: Routine, sums: list[Register]) -> None:
        """Takes a channel's constants from the stream."""
        stream, value, part = code.registers(weights="r2", value="r3", part="r4")
        if self.plan.left.any():
            code.ldm(Past(stream), [part])
            for total in sums:
                code.mov(value, total)
                code.lsls(value, part)
                code.mov(total, value)
        if not self.plan.is_uniform:
            code.ldm(Past(stream), self._registers(code))

    def store(self, code: Routine, total: Register, output: Cursor, offset: int) -> None:
        """The cursor's spare register is r4."""
        code.mov(value := code.register("value", "r3"), total)
        if not self.plan.is_raw:
            self._requantize(code, value, total)
        self._write(code, value, output, offset)

    def store_alone(
        self, code: Routine, total: Register, above: Register | None, output: Cursor, offset: int
    ) -> None:
        """A channel's only output. Its sum lacks the bias, which leads its constants, and has 256 `above`."""
        code.ldm(Past(code.register("weights", "r2")), [bias := code.register("bias", "r3")])
        self._part(code, bias, above)
        code.add(total, bias)
        self.begin_channel(code, [total])
        self.store(code, total, output, offset)

    @staticmethod
    def _part(code: Routine, value: Register, above: Register | None) -> None:
        if above:
            code.mov(share := code.register("share", "r4"), above)
            code.lsls(share, share, 8)
            code.subs(value, value, share)

    def _write(self, code: Routine, value: Register, output: Cursor, offset: int) -> None:
        address = output.at(offset, scalar_reach(Isa.THUMB1, self.plan.output.bytes))
        code.emit(f"str{self.plan.output.suffix}", value, address)

    @staticmethod
    def _registers(code: Routine) -> list[Register]:
        return code.registers(right="r0", low_half="r6", high_half="r7")

    def _requantize(self, code: Routine, value: Register, total: Register) -> None:
        right, *halves = self._registers(code)
        self._multiply(code, value, *halves)
        self._divide_and_clamp(code, value, right)

    def _multiply(self, code: Routine, value: Register, low_half: Register, high_half: Register) -> None:
        """value * multiplier / 2^31, from four products of halves."""
        part, middle = code.registers(part="r4", middle="r5")
        is_small = self.plan.fits(self.plan.left + 1).all()  # so signed halves cannot overflow `middle`
        code.emit("sxth" if is_small else "uxth", part, value)
        if is_small:
            code.subs(value, value, part)
        code.asrs(value, value, 16)
        code.movs(middle, low_half)
        code.muls(middle, part)
        code.emit("asrs" if is_small else "lsrs", middle, middle, 16)
        code.muls(part, high_half)
        code.adds(middle, middle, part)
        code.movs(part, low_half)
        code.muls(part, value)
        code.adds(middle, middle, part)
        code.muls(value, high_half)
        if not is_small:  # moves the top of the last product out of `middle`
            code.asrs(part, part, 16)
            code.adds(value, value, part)
            code.lsls(part, part, 16)
            code.subs(middle, middle, part)
        code.adds(value, value, value)
        code.emit("asrs" if is_small else "lsrs", middle, middle, 15)
        code.emit("adcs" if self.plan.rounds_twice else "adds", value, middle)

    def _divide_and_clamp(self, code: Routine, value: Register, right: Register) -> None:
        plan, part = self.plan, code.register("part", "r4")
        (low, high), may_not_shift = plan.activation, not plan.right.all()
        if plan.has_negative_ties.any():
            if may_not_shift:
                code.cmp(right, 0)
                code.beq(exact := code.new_label("exact"))
            code.asrs(part, value, 31)
            code.adds(value, value, part)
            if may_not_shift:
                code.place(exact)
        code.load_constant(part, plan.zero_point - low)
        if may_not_shift:
            code.adds(value, 0)  # clears the carry, which a shift by 0 leaves alone
        code.asrs(value, right)
        code.adcs(value, part)

        span, is_whole_type = high - low, plan.activation == plan.limits
        if span > 255 or not is_whole_type:
            code.load_constant(part, span)
        code.cmp(value, span if span <= 255 else part)
        code.bls(inside := code.new_label("inside"))
        code.asrs(value, value, 31)
        code.mvns(value, value)  # 0 from below, all ones from above
        if not is_whole_type:
            code.ands(value, part)
        code.place(inside)
        code.add_constant(value, value, low, part)
