"""A band for depthwise layers in which each word holds one channel's values from several rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, Staging
from tvm_cmsis_ext.codegen.kernels.weighted.cells import COPY_PARAMETERS
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Register, at, post


@dataclass(frozen=True)
class QuadBand(Band):
    """Laid out as [column][layer][channel][row]: one gather of four words brings up to 16 taps.

    A band of two lines serves both from the same gathers. Either each row has filters of its own,
    or each word holds three kernel rows and the input row below them, and is shifted for the lower pixel.
    """

    is_shifted: bool = False

    @property
    def word_rows(self) -> int:
        return self.element.per_word

    @property
    def layer_rows(self) -> int:
        """The kernel rows that one word serves."""
        return self.word_rows - self.is_shifted

    @property
    def layers(self) -> int:
        return -(-(self.height - self.is_shifted) // self.layer_rows)

    @property
    def vectors(self) -> int:
        """Vectors of input that hold the block's channels."""
        return -(-self.channels // self.element.per_vector)

    @property
    def overshoots(self) -> bool:
        """Where whole rows are staged, a vector runs on into the next column, so that none is part empty."""
        is_whole = self.source_column_bytes == self.channels * self.element.bytes
        return is_whole and self.layers == 1 and self.channels % self.element.per_vector > 0

    @property
    def word_step(self) -> int:
        """The bytes between two words of one channel."""
        return 4 * (self.channels if self.overshoots else self.vectors * self.element.per_vector)

    @property
    def column_bytes(self) -> int:
        return self.layers * self.word_step

    def scratch_bytes(self, pixels: int) -> int:
        spare_words = -self.layers * self.geometry.window.kernel[1] % 4  # gathered, and multiplied by 0
        # Whole vectors are stored, and the last group's gathers take four channels.
        past_the_end = spare_words * self.word_step + 16 * self.word_rows * self.overshoots
        return self.geometry.columns(pixels) * self.column_bytes + past_the_end

    def cycles(self, pixels: int) -> float:
        columns = self.geometry.columns(pixels)
        return self._estimate.cycles(
            turns=-(-columns * self.source_column_bytes // 16) if self.overshoots else columns
        )

    @property
    def next_pixel_lanes(self) -> int:
        """How much further on in a gather the next pixel's window lies; 0 if a gather does not hold both."""
        has_room = self.layers == self.geometry.pixel_step == 1 and self.geometry.window.kernel[1] < 4
        return self.word_rows * has_room

    @property
    def gathers(self) -> np.ndarray:
        """For each vector of a window, the four words that it brings, counted in `word_step`s."""
        words = self.layers * self.geometry.window.kernel[1]
        return np.arange(words + -words % 4).reshape(-1, 4)

    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the column of each value that is gathered. One that only a shift uses has row -1."""
        columns, layers = np.divmod(self.gathers[..., None], self.layers)
        places = np.arange(self.word_rows)
        return np.where(places < self.layer_rows, layers * self.layer_rows + places, -1), columns

    def taps(self, line: int = 0) -> np.ndarray:
        (height, width), (rows, columns) = self.geometry.window.kernel, self._cells()
        is_tap = (rows >= line) & (rows < line + height) & (columns >= 0) & (columns < width)
        return np.where(is_tap, (rows - line) * width + columns, -1).ravel()

    def staging(self) -> Staging:
        geometry, window = self.geometry, self.geometry.window
        cases: dict[range, None] = {}
        for lines in range(self.lines, 0, -1):
            for y in range(geometry.output_height - lines + 1):
                top = y * window.stride[0] - window.padding.top
                rows = range(window.kernel[0] + lines - 1)
                inside = [row for row in rows if 0 <= top + row * window.dilation[0] < geometry.height]
                cases |= {range(inside[0], inside[-1] + 1): None} if inside else {}
        ordered = sorted(cases or [range(self.height)], key=len, reverse=True)
        return Staging({rows: self._interleave(rows) for rows in ordered})

    def _interleave(self, inside: range) -> Routine:
        summary = f"For each column, interleave rows {inside[0]} to {inside[-1]} and pad the rest."
        code = Routine("interleave", Isa.HELIUM, COPY_PARAMETERS, summary)
        band, source = (Cursor(code, each) for each in code.registers(band="r0", source="r1"))
        columns, zero = code.registers(columns="r2", zero_point="r3")
        rows = code.numbered("row", [f"q{number}" for number in range(self.word_rows)])
        bits = self.element.bits
        offsets = [layer * self.layer_rows for layer in range(self.layers)]

        def pad(offset: int) -> None:
            for index, vector in enumerate(rows):
                if offset + index not in inside and offset + index < self.height:
                    code.emit(f"vdup.{bits}", vector, zero)

        code.load_constant(zero, self.geometry.zero_point)
        if self.layers == 1:
            pad(0)
        if self.overshoots:  # count vectors
            code.load_constant(size := code.register("size", "r12"), self.source_column_bytes)
            code.mul(columns, columns, size)
            code.add(columns, columns, 15)
            code.lsr(columns, columns, 4)
        with (
            code.hardware_loop("column", columns, times="turns"),
            code.reorderable(),
            advancing({source: 16 if self.overshoots else self.source_column_bytes}),
        ):
            for offset in offsets:
                if self.layers > 1:
                    pad(offset)
                for vector in range(1 if self.overshoots else self.vectors):
                    for index, row in enumerate(rows):
                        if offset + index in inside:
                            start = (offset + index - inside.start) * self.source_row_bytes
                            code.vldrb_u8(row, source.at(start + 16 * vector))
                    store_interleaved(band, band.position, rows)
        return code


def store_interleaved(cursor: Cursor, offset: int, vectors: Sequence[Register]) -> None:
    """Stores words that each hold one lane of every vector, and leaves the cursor past them."""
    cursor.move_to(offset)
    for part in range(count := len(vectors)):
        address = post(cursor.register, 0) if part == count - 1 else at(cursor.register)
        cursor.code.emit(f"vst{count}{part}.{32 // count}", list(vectors), address)
    cursor.position += 16 * count
