"""The band: the input that a run of output pixels reads, laid out so that each patch is contiguous.

A band stores whole columns one after another, so the patch of a pixel is `kernel width` adjacent columns
and neighbouring patches overlap. Padding holds the zero point. The inner loops see no border, stride or
dilation, and each input is copied once for each output row, not once for each patch.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import Format
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.instruction import at, post


@dataclass(frozen=True)
class Staging:
    """The routines that fill a band, each called as (band, source, columns)."""

    copies: dict[range, Routine]  # by the kernel rows that lie inside the image; they pad the others
    copy_row: Routine | None = None  # for any other case: one kernel row, over a band full of padding


@dataclass(frozen=True)
class Band(ABC):
    geometry: Geometry
    cpu: Cpu
    channels: int  # the input channels of one block
    lines: int = field(default=1, kw_only=True)  # the output rows that it serves

    template: ClassVar[str] = "kernels/weighted/columns.c.j2"  # the C that stages it, for banded.c.j2

    @property
    def isa(self) -> Isa:
        """The M3 gains too little from Thumb-2 to have kernels of its own."""
        return Isa.THUMB1 if self.cpu.isa is Isa.THUMB2 else self.cpu.isa

    @property
    def height(self) -> int:
        return self.rows_for(self.lines)

    def rows_for(self, lines: int) -> int:
        return (lines - 1) * self.geometry.window.stride[0] + self.geometry.window.kernel[0]

    @property
    def is_whole(self) -> bool:
        """It holds whole rows of the input and no padding beside them, so one run makes a line."""
        return False

    @property
    def pads_x(self) -> bool:
        return any(self.geometry.window.padding[1::2]) and not self.is_whole

    @property
    def pads_y(self) -> bool:
        """Fewer of its rows than all may come from the input."""
        return any(self.geometry.window.padding[::2]) or self.lines > 1

    @property
    def padding(self) -> int:
        """A word of padding."""
        return int(
            self.element.encode(np.full(self.element.per_word, self.geometry.zero_point)).view("<u4")[0]
        )

    @cached_property
    def fill(self) -> Routine:
        return fill_routine(self.isa, math.gcd(self.column_bytes, 16))

    @property
    def element(self) -> Format:
        """The format of a value in the band."""
        return self.geometry.activation

    @property
    def blocks(self) -> int:
        return -(-self.geometry.channels // self.channels)

    @property
    def filters(self) -> int:
        """The output channels that read one block."""
        return self.channels * self.geometry.filters // self.geometry.channels

    @property
    def pixel_bytes(self) -> int:
        """The distance from one patch to the next."""
        return self.geometry.pixel_step * self.column_bytes

    @property
    def source_column_bytes(self) -> int:
        """The bytes between two input columns that a run reads."""
        return self.geometry.column_step * self.geometry.channels * self.geometry.activation.bytes

    @property
    def source_row_bytes(self) -> int:
        """The bytes between two input rows that a window reads."""
        g = self.geometry
        return g.window.dilation[0] * g.width * g.channels * g.activation.bytes

    @property
    def overread_bytes(self) -> int:
        missing = self.blocks * self.channels - self.geometry.channels
        return missing * self.geometry.activation.bytes + (15 if self.isa is Isa.HELIUM else 3)

    @property
    def overshoots(self) -> bool:
        """Copying a column may spill into the next."""
        return False

    def scratch_bytes(self, pixels: int) -> int:
        return self.geometry.columns(pixels) * self.column_bytes + 16  # copies and loads may overshoot

    @property
    @abstractmethod
    def column_bytes(self) -> int: ...

    @abstractmethod
    def taps(self) -> np.ndarray:
        """For each element of a patch, the index of its weight in a filter; -1 for a hole."""

    @abstractmethod
    def staging(self) -> Staging | None: ...

    @cached_property
    def _estimate(self) -> Estimate:
        """The cost of staging away from the top and bottom borders."""
        staging = self.staging()
        usual = staging and next(iter(staging.copies.values()), staging.copy_row)
        return usual.estimate(self.cpu) if usual else Estimate({}, 0)

    @property
    def code_bytes(self) -> int:
        return self._estimate.code_bytes

    def cycles(self, pixels: int) -> float:
        """What the routines take to stage one run."""
        return self._estimate.cycles(columns=self.geometry.columns(pixels))

    def block_cycles(self, pixels: int, lines: int) -> float:
        """What one block of one band takes before its tiles run, the C included."""
        in_c = guesses.PADDED_BAND if self.geometry.window.needs_pad else guesses.BAND
        return self.cpu.compiled(in_c) + self.cycles(pixels)


class BandOfRows(Band):
    """Holds its rows one after another, for DSP cores. Only those that lie outside the image are filled."""

    @property
    def pads_y(self) -> bool:
        return any(self.geometry.window.padding[::2])

    @cached_property
    def fill(self) -> Routine:
        return fill_routine(Isa.DSP, 16)


class InPlace(Band):
    """The input itself, when its patches are contiguous and need no padding."""

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        window = geometry.window
        is_contiguous = window.kernel[1] == 1 or window.dilation[1] == geometry.groups == 1
        return window.kernel[0] == 1 and is_contiguous and not window.needs_pad

    @property
    def column_bytes(self) -> int:
        return self.source_column_bytes

    def scratch_bytes(self, pixels: int) -> int:
        return 0

    def taps(self) -> np.ndarray:
        return np.arange(self.geometry.window.kernel[1] * self.channels)

    def staging(self) -> None:
        return None


@cache
def fill_routine(isa: Isa, unit_bytes: int) -> Routine:
    """Writes a repeating pattern over `bytes`, which like the address is a multiple of `unit_bytes`."""
    code = Routine("fill", isa, ("void *band", "uint32_t pattern", "int bytes"), "Pad part of a band.")
    band, pattern, count = code.registers(band="r0", pattern="r1", bytes="r2")
    if isa is Isa.HELIUM:
        code.vdup_32(padding := code.register("padding", "q0"), pattern)
        with code.tail_predicated_loop("vector", count, 8):
            code.vstrb_8(padding, post(band, 16))
        return code
    size = min(unit_bytes, 4)
    with code.countdown("unit", count, unit_bytes, times="units"):
        for offset in range(0, unit_bytes, size):
            code.emit(f"str{ACCESS_SUFFIXES[size]}", pattern, at(band, offset))
        code.adds(band, unit_bytes)
    return code
