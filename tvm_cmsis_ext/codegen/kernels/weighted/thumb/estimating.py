"""A finish for int8 outputs that takes one multiply, and falls back on the exact one when in doubt.

Between its clamps, an output is the floor of a line in the sum. Sums are counted from an `origin`, where
that line is about to leave the lower clamp, so `sum * slope` holds the output in its top byte and 24 bits
of fraction. It is never too low, and too high by at most `margin`: a larger fraction proves the byte right.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.finish import ThumbFinish
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Spilled
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cost import CYCLES_PER_FLASH_BYTE
from tvm_cmsis_ext.machine.instruction import LR, Past, Register

_FRACTION_BITS = 24
_ONE = 1 << _FRACTION_BITS
_SLOPE_SHIFT = 31 - _FRACTION_BITS
_FALLBACK = ".L@_exactly"
_SLOPE_USES = 64  # outputs of a channel, whose two cycles each pay for storing its slope
_SAVED, _LOST = 16, 45  # instructions, by an estimate that holds and by one that does not


class _Lines(NamedTuple):
    origin: np.ndarray
    span: np.ndarray  # sums beyond it, or below 0, clamp
    margin: np.ndarray
    slope: np.ndarray


@dataclass(frozen=True, eq=False)
class EstimatingFinish(ThumbFinish):
    stores_slope: bool = False  # which is worth a word where each output loads its constants

    takes_r0 = False

    @staticmethod
    def suits(plan: Requantization) -> bool:
        return bool(plan.output is INT8 and not plan.left.any() and plan.fits(1).all())

    @cached_property
    def _lines(self) -> _Lines:
        plan, (low, high) = self.plan, self.plan.activation
        multipliers, right = plan.multipliers.astype(object), plan.right.astype(object)  # beyond 64 bits
        rounding = (int(plan.rounds_twice) << 30) + (1 << right >> 1 << 31)
        tie = plan.has_negative_ties.astype(object) << 31  # what negative sums lack of that rounding
        origin = (((low + 1 - plan.zero_point) << (31 + right)) - rounding) // multipliers
        span = (((high - plan.zero_point) << (31 + right)) - rounding + tie - 1) // multipliers - origin
        slope = (multipliers >> (_SLOPE_SHIFT + right)) + 1
        margin = span + slope + (tie >> (_SLOPE_SHIFT + right)) + 1  # the slope and the origin are rounded
        has_line = (span >= 0) & (margin < _ONE) & (abs(origin) < 2**30)
        always_exact = np.broadcast_arrays(plan.least, plan.greatest - plan.least, _ONE - 1, 0)
        return _Lines(*np.where(has_line, [origin, span, margin, slope], always_exact).astype(np.int64))

    @cached_property
    def doubt(self) -> float:
        """The share of unclamped outputs that fall back."""
        return float(self._lines.margin.mean()) / _ONE

    @cached_property
    def bias(self) -> np.ndarray:
        return self.plan.bias - self._lines.origin

    def parameters(self) -> list[np.ndarray]:
        """A shift by a register reads only its low byte, which the margin can spare."""
        origin, span, margin, slope = self._lines
        shifts = self.plan.right + _SLOPE_SHIFT
        return [span, margin << 8 | shifts, *[slope] * self.stores_slope, self.plan.multipliers, origin]

    def counts(self, outputs: float) -> dict[str, float]:
        return {"doubts": outputs * self.doubt}

    def begin_routine(self, code: Routine) -> None:
        stream, value = code.registers(weights="r2", value="r3")
        (span, margin, _), (right, low_half, high_half) = self._line(code), self._registers(code)
        code.b(start := code.new_label("start"))
        with code.repeated("doubts"):
            code.place(_FALLBACK)
            with Spilled(code, right, span, low_half, high_half):
                code.uxtb(right, margin)
                code.subs(right, _SLOPE_SHIFT)
                code.subs(stream, 8)
                code.ldm(Past(stream), code.registers(multiplier="r6", origin="r7"))
                code.adds(value, value, code.register("origin", "r7"))
                code.lsrs(high_half, low_half, 16)
                code.uxth(low_half, low_half)
                super()._requantize(code, value, value)
            code.bx(LR)
        code.place(start)

    def begin_channels(self, code: Routine) -> None:
        pass

    def begin_channel(self, code: Routine, sums: list[Register]) -> None:
        self._load(code, self._line(code))

    def store_alone(
        self, code: Routine, total: Register, above: Register | None, output: Cursor, offset: int
    ) -> None:
        """The slope is used once, so the product can take its place."""
        value, line = code.register("value", "r3"), self._line(code)
        self._load(code, [value, *line])
        self._part(code, value, above)
        code.add(value, total)
        self._estimate(code, value, line[-1], value)
        self._write(code, line[-1], output, offset)

    def _load(self, code: Routine, constants: list[Register]) -> None:
        """Passes over the constants that only a fallback needs."""
        code.ldm(Past(stream := code.register("weights", "r2")), constants)
        code.adds(stream, 4 << self.stores_slope)
        if not self.stores_slope:
            _, margin, slope = self._line(code)
            code.lsrs(slope, margin)
            code.adds(slope, 1)

    @staticmethod
    def _line(code: Routine) -> list[Register]:
        return code.registers(span="r5", margin="r6", slope="r7")

    def _requantize(self, code: Routine, value: Register, total: Register) -> None:
        self._estimate(code, value, value, total)

    def _estimate(self, code: Routine, value: Register, result: Register, total: Register) -> None:
        """`result` is `value` or the slope. Of `value` and `total`, which hold the sum, `total` is kept."""
        part, (span, margin, slope) = code.register("part", "r4"), self._line(code)
        (low, high), clamped, done = self.plan.activation, code.new_label("clamped"), code.new_label("done")
        code.cmp(value, span)
        code.bhi(clamped)
        code.muls(result, slope if result == value else value)
        code.lsls(part, result, 32 - _FRACTION_BITS)
        code.lsrs(result, result, _FRACTION_BITS)
        code.add_constant(result, result, low + 1)
        code.cmp(part, margin)
        code.bhi(done)
        with code.repeated(self.doubt):
            if total != value:
                code.mov(value, total)
            code.bl(_FALLBACK)
            if result != value:
                code.movs(result, value)
            code.b(done)
        with code.repeated(0.5):
            code.place(clamped)
            code.asrs(result, value, 31)
            if self.plan.activation != self.plan.limits:
                code.movs(part, (low ^ high) & 0xFF)
                code.ands(result, part)
            code.movs(part, high & 0xFF)
            code.eors(result, part)
        code.place(done)


def cheapest_finish(plan: Requantization, band: Band, is_alone: bool = False) -> ThumbFinish:
    """Estimates take more constants, which a channel's outputs must pay for."""
    outputs = band.geometry.output_height * band.geometry.output_width
    exact, estimating = ThumbFinish(plan), EstimatingFinish(plan, is_alone and outputs >= _SLOPE_USES)
    if not estimating.suits(plan):
        return exact
    saved = outputs * (_SAVED - estimating.doubt * (_SAVED + _LOST))
    extra = 4 * (len(estimating.parameters()) - len(exact.parameters()))
    return (
        estimating if saved > band.cpu.part.constants.stalls(extra) + CYCLES_PER_FLASH_BYTE * extra else exact
    )
