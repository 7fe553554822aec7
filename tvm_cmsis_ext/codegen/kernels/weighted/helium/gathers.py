"""How a depthwise tile reads a `QuadBand`'s windows, and the filters that meet them."""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.codegen.cursor import WORD_REACH, Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Format
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Lane, Register, at, pre


class Gathers:
    """The vectors of addresses that gathers read. Offsets count from the first patch of a tile.

    A tile's last gather moves them on, since one that followed it closely would have to wait.
    """

    def __init__(self, code: Routine, band: QuadBand, free: list[str], spare: Register) -> None:
        """Takes the vectors that it needs out of `free`."""
        self.code, self.band, self.spare = code, band, spare
        places = band.gathers * band.word_step
        is_even = not np.ptp(np.diff(places))  # gathers whose words are spaced alike share their addresses
        self.first_words = places[:1] if is_even else places
        self.step_bytes = 4 * band.word_step * is_even
        self.vectors = code.numbered("words", [free.pop(0) for _ in self.first_words])

    def offset(self, channel: int, step: int, pixel: int = 0) -> int:
        return 4 * channel + step * self.step_bytes + pixel * self.band.pixel_bytes

    def point_at(self, address: Register, spares: Sequence[Register]) -> None:
        for words, offsets in zip(self.vectors, self.first_words.tolist(), strict=True):
            for word, offset in zip(spares, offsets, strict=True):
                self.code.add_constant(word, address, offset)
            for lane in range(2):
                self.code.vmov(Lane(words, lane + 2), Lane(words, lane), *spares[lane::2])

    def move_by(self, distance: Register) -> None:
        for words in self.vectors:
            self.code.vadd_i32(words, words, distance)

    def start_tile(self, anchor: int, tile_bytes: int) -> None:
        self.positions, self.last = dict.fromkeys(self.vectors, anchor), anchor + tile_bytes

    def gather(self, window: Register, channel: int, step: int, pixel: int = 0) -> None:
        words, offset = self.vectors[step % len(self.vectors)], self.offset(channel, step, pixel)
        if offset - self.positions[words] not in WORD_REACH:
            self._move_to(words, self.last if offset - self.last in WORD_REACH else offset)
        address = at(words, distance := offset - self.positions[words])
        is_on_the_way = (
            self.last - self.positions[words] not in WORD_REACH and self.last - offset in WORD_REACH
        )
        if distance and (offset == self.last or is_on_the_way):
            address, self.positions[words] = pre(words, distance), offset
        self.code.vldrw_u32(window, address)

    def end_tile(self) -> None:
        for words in self.vectors:
            self._move_to(words, self.last)

    def _move_to(self, words: Register, offset: int) -> None:
        if step := offset - self.positions[words]:
            self.code.load_constant(self.spare, abs(step))
            self.code.emit("vadd.i32" if step > 0 else "vsub.i32", words, words, self.spare)
        self.positions[words] = offset


def load_filter(vector: Register, stream: Cursor, offset: int, element: Format) -> None:
    if element is INT8 and offset % 4 == stream.position % 4 == 0:  # as words, which reach further
        stream.code.vldrw_u32(vector, stream.at(offset, WORD_REACH))
    else:
        stream.code.emit(f"vldrb.{element}", vector, stream.at(offset))
