"""The formulas that a curve can take. Their arguments after the code are each channel's constants."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.layers.curves.polyline import Polyline
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.tensor import Interval

_INT16 = Interval.of_type("int16")


class CurveShape:
    formula: ClassVar[Callable[..., Formula]]  # the output code, before its clamp


@dataclass(frozen=True, eq=False)
class Gated(CurveShape):
    """x times a gate from 0 to 1, as hard-swish, SiLU and GELU are. Every value fits a halfword.

    The gate changes only within some radius of 0. Each channel's unit is that radius times a power of two,
    so one saturating shift finds the place within it.
    """

    shift: int
    gates: np.ndarray | None  # from -radius to radius, in 15 bits; None for a straight ramp

    def formula(self, code: Formula, power: Formula, factor: Formula, term: Formula) -> Formula:
        place = (code << (power + self.shift) >> self.shift).clamp(_INT16) + 2**15
        if self.gates is None:
            gate = place >> 1
        else:
            gate = (place >> 17 - len(self.gates).bit_length()).look_up(self.gates)
        return ((code * gate).rounding_shift(15) * factor).rounding_shift(15) + term


@dataclass(frozen=True, eq=False)
class Ramped(CurveShape):
    """Hard-swish in 32 bits, for int16 results. A code counts output steps, with `fraction_bits`."""

    fraction_bits: int
    gate_bits: int

    def formula(self, code: Formula, gain: Formula, term: Formula) -> Formula:
        whole = 2**self.gate_bits
        gate = (gain.high_multiply(code) + whole // 2).clamp(Interval(0, whole - 1))
        return code.high_multiply(gate << 31 - self.gate_bits).rounding_shift(self.fraction_bits) + term


@dataclass(frozen=True, eq=False)
class Straight(CurveShape):
    """gain * code + offset, with `fraction_bits`."""

    fraction_bits: int
    gain_bits: int  # the gain has these too; with none, the product needs no long multiply

    def line(self, code: Formula, gain: Formula, offset: Formula) -> Formula:
        bits = self.gain_bits
        return ((code * 2 ** (31 - bits)).high_multiply(gain) if bits else code * gain) + offset

    def formula(self, code: Formula, gain: Formula, offset: Formula) -> Formula:
        return self.line(code, gain, offset) >> self.fraction_bits


@dataclass(frozen=True, eq=False)
class Bent(Straight):
    """One slope on each side of 0, as PReLU has. Both are fractions of twice the steeper."""

    def formula(  # type: ignore[override]
        self, code: Formula, gain: Formula, offset: Formula, left: Formula, right: Formula, term: Formula
    ) -> Formula:
        x = self.line(code, gain, offset)
        above = x.maximum(0)
        total = right.high_multiply(above) - left.high_multiply(above - x) + term
        return total >> self.fraction_bits


@dataclass(frozen=True, eq=False)
class Tabulated(Straight):
    """Any function that all channels share. The line leads to a position on it."""

    polyline: Polyline

    def formula(  # type: ignore[override]
        self, code: Formula, offset: Formula, term: Formula, gain: Formula | None = None,
        factor: Formula | None = None,
    ) -> Formula:  # fmt: skip
        position = code + offset if gain is None else self.line(code, gain, offset)
        height = self.polyline.formula(position.clamp(Interval(0, 2**self.polyline.bits - 1)))
        return ((height if factor is None else height.high_multiply(factor)) + term) >> self.fraction_bits
