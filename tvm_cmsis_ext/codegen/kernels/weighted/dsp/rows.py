"""A band that is made a row at a time, by a routine that changes the values as it spreads them.

It serves several lines of output, so an input is spread about once. The routine reads a row where it lies, or
from a padded copy if the run meets the border.
"""

import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

from tvm_cmsis_ext.codegen.kernels.weighted.band import BandOfRows, Staging
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.row_copy import copy_cycles, copy_function
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.unit import Unit

SPREAD_PARAMETERS = ("void *band", "const void *row", "int groups")


def band_heights(geometry: Geometry, choices: Iterable[int] = (1, 2, 4, 8)) -> list[int]:
    """The numbers of lines that are worth trying. More than one needs rows that follow one another."""
    window = geometry.window
    is_dense = window.dilation[0] == 1 and window.stride[0] <= window.kernel[0]
    return sorted({min(lines, geometry.output_height) for lines in choices}) if is_dense else [1]


@dataclass(frozen=True)
class RowBand(BandOfRows):
    is_shared: bool = field(default=False, kw_only=True)  # two cores each spread every other row of it

    template = "kernels/weighted/dsp/rows.c.j2"

    @property
    @abstractmethod
    def group(self) -> int:
        """The pixels that are spread together."""

    @property
    @abstractmethod
    def line_bytes(self) -> int:
        """The distance between two of its rows."""

    @abstractmethod
    def spread_bytes(self, pixels: int) -> int:
        """The band's size without the padded copy of a row, which follows."""

    @property
    @abstractmethod
    def spread(self) -> Routine: ...

    @property
    def turns(self) -> int:
        """The steps in which it is made and then read, of which each needs all of the one before."""
        return 2

    def spread_rows(self, lines: int) -> int:
        return self.rows_for(lines)

    @property
    def surplus_bytes(self) -> int:
        """How far `spread` reads past the columns of its last group."""
        return 0

    @property
    def column_bytes(self) -> int:
        return self.source_column_bytes

    def groups(self, pixels: int) -> int:
        return -(-pixels // self.group)

    def padded_bytes(self, pixels: int) -> int:
        size = self.geometry.columns(self.groups(pixels) * self.group) * self.column_bytes
        return (size + -size % 16) * self.geometry.window.needs_pad

    def scratch_bytes(self, pixels: int) -> int:
        return self.spread_bytes(pixels) + (self.padded_bytes(pixels) << self.is_shared) + self.surplus_bytes

    @property
    def overread_bytes(self) -> int:
        return (self.group - 1) * self.pixel_bytes + self.surplus_bytes

    def copy_function(self, unit: Unit) -> str:
        return copy_function(unit, self.channels)

    def staging(self) -> Staging:
        return Staging({}, self.spread)

    def block_cycles(self, pixels: int, lines: int) -> float:
        geometry, cpu = self.geometry, self.cpu
        row = cpu.compiled(guesses.ROW_CALL) + self._estimate.cycles(groups=self.groups(pixels))
        at_borders = min(sum(map(bool, geometry.window.padding[1::2])) * pixels / geometry.output_width, 1)
        row += at_borders * copy_cycles(
            cpu, self.channels, geometry.columns(pixels) * geometry.column_step, 1
        )
        in_c = guesses.PADDED_BAND if geometry.window.needs_pad else guesses.BAND
        return cpu.compiled(in_c) + math.ceil(self.spread_rows(lines) / (1 + self.is_shared)) * row
