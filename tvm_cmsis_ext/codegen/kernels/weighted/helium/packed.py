"""A band for 3x3 depthwise layers of stride 2, in which one gather serves two outputs.

The columns of a whole line follow one another with no holes, so four words hold five of them:

    column   0 0 0 1 | 1 1 2 2 | 2 3 3 3 | 4 4 4 5
    row      0 1 2 0 | 1 2 0 1 | 2 0 1 2 | 0 1 2 0
"""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.weighted.cells import COPY_PARAMETERS
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand, store_interleaved
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa

_ROWS = 3
_COLUMNS, _WORDS = 4, 3  # after which the pattern repeats


@dataclass(frozen=True)
class PackedBand(QuadBand):
    template = "kernels/weighted/helium/packed.c.j2"
    is_whole = True
    overshoots = False
    next_pixel_lanes = 2 * _ROWS

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        window = geometry.window
        is_plain = window.kernel == window.extent == (_ROWS, _ROWS) and max(window.padding) < _ROWS
        return is_plain and window.stride[1] == 2 and geometry.activation is INT8

    @property
    def pixel_bytes(self) -> int:
        return _WORDS * self.word_step // 2

    def scratch_bytes(self, pixels: int) -> int:
        return (_WORDS * -(-self.geometry.output_width // 2) + 1) * self.word_step

    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        columns, rows = np.divmod(np.arange(16), _ROWS)
        return rows, columns

    def _interleave(self, inside: range) -> Routine:
        summary = f"Pack the columns of rows {inside[0]} to {inside[-1]}, and pad the rest."
        code = Routine("pack", Isa.HELIUM, COPY_PARAMETERS[:2], summary)
        with code.reorderable():
            _Packing(code, self, inside).emit()
        return code


class _Packing:
    def __init__(self, code: Routine, band: PackedBand, inside: range) -> None:
        self.code, self.band, geometry = code, band, band.geometry
        self.first_band, self.first_row = code.registers(first_band="r0", first_row="r1")
        self.words = Cursor(code, code.register("words", "r2"))
        pointers = code.numbered("row", ("r3", "r12", "r4")[: len(inside)])
        self.rows = {row: Cursor(code, pointer) for row, pointer in zip(inside, pointers, strict=True)}
        self.zero_point = code.register("zero_point", "r5")
        self.cells = code.numbered("cell", ("q0", "q1", "q2", "q3"))
        self.columns, left = geometry.columns(geometry.output_width), geometry.window.padding.left
        self.real = range(left, min(left + geometry.width, self.columns))  # the columns that are not padding

    def emit(self) -> None:
        code, band = self.code, self.band
        code.load_constant(self.zero_point, band.geometry.zero_point)
        with counted(code, "vector", band.vectors, code.register("vectors_left", "r6")):
            code.mov(self.words.register, self.first_band)
            for index, row in enumerate(self.rows.values()):
                code.add_constant(row.register, self.first_row, index * band.source_row_bytes)
            self._line()
            if band.vectors > 1:
                code.add(self.first_row, self.first_row, 16)
                code.add(self.first_band, self.first_band, 64)

    def _line(self) -> None:
        """Repeats of the pattern that meet no side of the image are alike."""
        first = -(-self.real.start // _COLUMNS)
        alike = max(self.real.stop // _COLUMNS - first, 0)
        self._pack(range(_WORDS * first))
        if alike:
            self.words.move_to(_WORDS * first * self.band.word_step)
            steps = dict.fromkeys(self.rows.values(), _COLUMNS * self.band.source_column_bytes)
            with (
                counted(self.code, "columns", alike),
                advancing(steps | {self.words: _WORDS * self.band.word_step}, alike),
            ):
                self._pack(range(_WORDS * first, _WORDS * (first + 1)))
        self._pack(range(_WORDS * (first + alike), -(-_ROWS * self.columns // 4)))

    def _pack(self, words: range) -> None:
        code, step = self.code, self.band.source_column_bytes
        for word in words:
            for place, cell in enumerate(self.cells, 4 * word):
                column, row = divmod(place, _ROWS)
                if row in self.rows and column in self.real:
                    cursor, offset = self.rows[row], (column - self.real.start) * step
                    is_next = offset == cursor.position and step in VECTOR_REACH
                    code.vldrb_u8(cell, cursor.step(step) if is_next else cursor.at(offset))
                elif column < self.columns:
                    code.vdup_8(cell, self.zero_point)
            store_interleaved(self.words, word * self.band.word_step, self.cells)
