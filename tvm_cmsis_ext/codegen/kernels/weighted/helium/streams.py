"""A band of cells that Helium fills a vector of a row at a time, not a cell at a time."""

import math
from dataclasses import dataclass

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.cells import COPY_PARAMETERS, CellBand
from tvm_cmsis_ext.machine.assembly import VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.instruction import Register, at, post


@dataclass(frozen=True)
class StreamedBand(CellBand):
    """For cells that lie side by side in the input: those of one row, or several to a vector."""

    @classmethod
    def in_place_of(cls, band: Band) -> Band:
        """`band` itself, unless it is of such cells."""
        if type(band) is not CellBand or band.source_column_bytes != band.cell_bytes:
            return band
        streamed = cls(band.geometry, band.cpu, band.channels, is_aligned=band.is_aligned)
        last_place = 15 // band.cell_bytes * band.column_bytes + 15 % band.cell_bytes
        can_scatter = band.cell_bytes <= 8 and last_place < 256**streamed._lane_bytes
        return streamed if streamed._is_plain_copy or can_scatter else band

    @property
    def overshoots(self) -> bool:
        return False

    @property
    def _is_plain_copy(self) -> bool:
        return self.column_bytes == self.cell_bytes

    @property
    def _lane_bytes(self) -> int:
        return math.gcd(self.cell_bytes, 4)

    @property
    def _vector_columns(self) -> float:
        return 16 / self.cell_bytes if self._is_plain_copy else 16 // self.cell_bytes

    def cycles(self, pixels: int) -> float:
        return self._estimate.cycles(vectors=math.ceil(self.geometry.columns(pixels) / self._vector_columns))

    def _copy(self, rows: int) -> Routine:
        summary = f"For each column, copy {rows} x {self.channels} values into the band."
        code = Routine("copy" if self._is_plain_copy else "scatter", self.isa, COPY_PARAMETERS, summary)
        if self._is_plain_copy:
            self._copy_row(code)
        else:
            self._scatter(code, rows)
        return code

    def _copy_row(self, code: Routine) -> None:
        band, source, count, size, values = code.registers(
            band="r0", source="r1", count="r2", size="r3", values="q0"
        )
        code.load_constant(size, self.cell_bytes)
        code.mul(count, count, size)
        with code.tail_predicated_loop("vector", count, 8, times="vectors"):
            code.vldrb_u8(values, post(source, 16))
            code.vstrb_8(values, post(band, 16))

    def _scatter(self, code: Routine, rows: int) -> None:
        """Each vector moves on by the whole cells in it. The next stores the lanes past those again."""
        band, source = (Cursor(code, each) for each in code.registers(band="r0", source="r1"))
        count, places, values = code.registers(count="r2", places="q0", values="q1")
        bits, suffix = 8 * self._lane_bytes, VECTOR_ACCESS_SUFFIXES[self._lane_bytes]
        with code.reorderable():
            self._find_places(code, places, values)
            self._count_lanes(code, count)
        columns = 16 // self.cell_bytes
        steps = {source: columns * self.cell_bytes, band: columns * self.column_bytes}
        with code.tail_predicated_loop("vector", count, bits, times="vectors"), advancing(steps):
            for row in range(rows):
                code.vldrb_u8(values, source.at(row * self.source_row_bytes))
                band.move_to(row * self.cell_bytes)
                code.emit(f"vstr{suffix}.{bits}", values, at(band.register, places))

    def _find_places(self, code: Routine, places: Register, cells: Register) -> None:
        """Where each lane goes: as far on as it was, and a gap further for each cell before its own."""
        scalar, bits = code.register("scalar", "r12"), 8 * self._lane_bytes
        gap = self.column_bytes - self.cell_bytes
        code.mov(scalar, 0)
        code.emit(f"vidup.u{bits}", places, scalar, self._lane_bytes)
        if self.cell_bytes == self._lane_bytes:
            code.load_constant(scalar, self.column_bytes // self.cell_bytes)
            code.emit(f"vmul.i{bits}", places, places, scalar)
            return
        code.load_constant(scalar, -(-(1 << (bits - 1)) // self.cell_bytes))
        code.emit(f"vqdmulh.s{bits}", cells, places, scalar)
        code.load_constant(scalar, gap)
        code.emit(f"vmla.s{bits}", places, cells, scalar)

    def _count_lanes(self, code: Routine, count: Register) -> None:
        """Turns a count of columns into one of lanes, those that are stored twice included."""
        scalar, full = code.registers(factor="r12", full_vectors="r3")
        cell_lanes, spare_lanes = (
            size // self._lane_bytes for size in (self.cell_bytes, 16 % self.cell_bytes)
        )
        if spare_lanes:
            code.sub(full, count, 1)
            code.mov(scalar, 16 // self.cell_bytes)
            code.udiv(full, full, scalar)
        if cell_lanes > 1:
            code.mov(scalar, cell_lanes)
            code.mul(count, count, scalar)
        if spare_lanes:  # a power of two, for every cell of up to 8 bytes
            code.add(count, count, full, f"lsl #{spare_lanes.bit_length() - 1}")
