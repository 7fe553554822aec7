"""Thumb-1 tiles for convolution and fully connected layers, of one pixel by eight channels.

A word holds a tap's weights for four channels. `muls` destroys an operand, so each product needs a copy,
and a shift makes one as cheaply as a move. The bytes above a weight are never masked off:

    sum[n] += value * (word >> 8 * n)        channel n's sum is then sum[n] - (sum[n + 1] << 8)

Weights gain 128 to be unsigned, which is taken back as 128 times the sum of the patch.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.estimating import cheapest_finish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.finish import SUM_REGISTERS, ThumbFinish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.loops import Variable, until
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    Spilled,
    Tiles,
    grouped,
    padded,
    pixel_loops,
    side_by_side,
    words,
)
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register

_SUM_REGISTERS = (*SUM_REGISTERS, "r6", "r7")
GROUP = len(_SUM_REGISTERS)
_SURVEYED_TAPS = 8  # in the body of the loop that sums a patch


@dataclass(frozen=True, eq=False)
class ThumbMatrix(Tiles):
    unrolled: int  # the most taps in a loop's body

    @cached_property
    def finish(self) -> ThumbFinish:
        return cheapest_finish(self.plan, self.band, is_alone=True)

    @property
    def pixel_multiple(self) -> int:
        return 1

    @cached_property
    def bias(self) -> np.ndarray:
        return self.finish.bias

    def layout(self, channels: int) -> Layout:
        return Layout(self.plan.encoding, {"channel": channels}, {"tap": self.taps}, "tap channel")

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        return {"pixels": pixels} | self.finish.counts(pixels * self.filters)

    def pack(self, channels: range) -> bytes:
        return b"".join(self._pack_tiles(part, size) for part, size in self._tiles_of(channels, GROUP))

    def _pack_tiles(self, channels: range, size: int) -> bytes:
        """For each tile: each tap's weights, and then each channel's bias and constants."""
        weights = self.layout(size).pack(grouped(self._patch_weights(channels, 1) + 128, size))
        constants = np.hstack([words(self.bias[channels, None]), self.finish.pack(channels)])
        return side_by_side([padded(weights, 4), grouped(constants, size)])

    def _pixel(self, code: Routine) -> "Pixel":
        return Pixel(code, self)

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        return frozenset([1])  # one loop takes any number of pixels

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels of each pixel, from patches of {self.taps} values.")
        self.finish.begin_routine(code)
        pixel = self._pixel(code)
        for _ in pixel_loops(code, code.register("count", "r3"), run_lengths, has_pairs=False):
            pixel.emit()
        return code


class Pixel:
    """Emits every channel of a pixel, and moves on to the next."""

    def __init__(self, code: Routine, tiles: ThumbMatrix) -> None:
        self.code, self.tiles, self.element = code, tiles, tiles.band.element
        self.patch, self.output, self.stream = code.registers(patch="r0", output="r1", weights="r2")
        self.value, self.product = code.registers(input="r1", product="r3")
        self.words, self.sums = code.numbered("word", ("r4", "r5")), code.numbered("sum", _SUM_REGISTERS)
        self.saved = Spilled(code, self.patch, self.output, self.stream)
        self.end, self.last_tile, self.excess, self.spilled = (Variable(code) for _ in range(4))
        self.saved.store()
        if tiles.filters >= 2 * GROUP:
            self.last_tile.set_past(self.stream, tiles.filters // GROUP * tiles.tile_bytes(GROUP), self.value)

    def emit(self) -> None:
        code, tiles = self.code, self.tiles
        code.ldr(self.patch, self.saved.slots[self.patch])
        code.movs(total := code.register("total", "r4"), 0)
        self._survey(total)
        code.lsls(total, total, 7)
        self.excess.set(total)
        code.ldr(self.stream, self.saved.slots[self.stream])
        whole, rest = divmod(tiles.filters, GROUP)
        if whole:
            with code.repeated(whole):
                top = code.place(code.new_label("tile"))
                self._tile(self.sums)
                if whole > 1:
                    code.cmp(self.stream, self.last_tile.read(self.product))
                    code.branch("ne", top)
        if rest:
            self._tile(self.sums[:rest])
        moves = {
            self.patch: tiles.band.pixel_bytes,
            self.output: tiles.band.geometry.output_step - tiles.filters * tiles.plan.output.bytes,
        }
        for pointer, move in moves.items():
            code.ldr(pointer, self.saved.slots[pointer])
            code.add_constant(pointer, pointer, move, self.product)
            code.emit("str", pointer, self.saved.slots[pointer])

    def _survey(self, total: Register) -> None:
        """Subtracts the patch's values from `total`."""
        for _ in self._surveyed_inputs():
            self.code.subs(total, total, self.value)

    def _surveyed_inputs(self) -> Iterator[int]:
        patch, end = Cursor(self.code, self.patch), Variable(self.code, self.code.register("end", "r8"))
        loop = partial(until, end, {patch: self.element.bytes}, self.product)
        for taps in unroll(self.tiles.taps, _SURVEYED_TAPS, loop):
            yield from self._inputs(patch, taps)

    def _inputs(self, patch: Cursor, taps: range) -> Iterator[int]:
        """Yields each tap, with its input in `value`."""
        for tap in taps:
            self._load(patch, tap)
            self.code.emit(f"sxt{self.element.suffix}", self.value, self.value)
            yield tap

    def _load(self, patch: Cursor, tap: int) -> None:
        address = patch.at(tap * self.element.bytes, scalar_reach(Isa.THUMB1, self.element.bytes))
        self.code.emit(f"ldr{self.element.suffix}", self.value, address)

    def _tile(self, sums: list[Register]) -> None:
        self._start(sums)
        stream, size = Cursor(self.code, self.stream, self.product), self.tiles.layout(len(sums)).bytes
        self._taps(sums, stream)
        stream.move_to(size + -size % 4)
        self._finish(sums)

    def _start(self, sums: list[Register]) -> None:
        """Each channel starts at the pixel's excess, which so goes into the sums below it too."""
        code, (excess, start) = self.code, self.words
        self.excess.load(excess)
        for place in reversed(range(4)):
            if is_below := shares_words(sums) and place < 3:
                code.lsls(start, start if place < 2 else excess, 8)
                code.adds(start, start, excess)
            for total in sums[place::4]:
                code.mov(total, start if is_below else excess)

    def _taps(self, sums: list[Register], stream: Cursor) -> None:
        self.code.ldr(self.patch, self.saved.slots[self.patch])
        patch = Cursor(self.code, self.patch)
        loop = partial(until, self.end, {patch: self.element.bytes, stream: len(sums)}, self.product)
        for taps in unroll(self.tiles.taps, self.tiles.unrolled, loop):
            self._some_taps(sums, patch, stream, taps)

    def _some_taps(self, sums: list[Register], patch: Cursor, stream: Cursor, taps: range) -> None:
        for tap in self._inputs(patch, taps):
            if shares_words(sums):
                self.code.ldm(Past(self.stream), self.words[: len(sums) // 4])
                stream.position += len(sums)
                self._multiply_words(sums)
            else:
                self._multiply_bytes(sums, stream, tap)

    def _multiply_words(self, sums: list[Register]) -> None:
        for channel, total in reversed(list(enumerate(sums))):
            word, shift = self.words[channel // 4], 8 * (channel % 4)
            if shift:
                self.code.lsrs(self.product, word, shift)
            self._accumulate(total, self.product if shift else word)

    def _multiply_bytes(self, sums: list[Register], stream: Cursor, tap: int) -> None:
        for place, total in enumerate(sums, tap * len(sums)):
            self.code.ldrb(self.product, stream.at(place, scalar_reach(Isa.THUMB1, 1)))
            self._accumulate(total, self.product)

    def _accumulate(self, total: Register, weight: Register) -> None:
        self.code.muls(weight, self.value)
        self.code.add(total, weight)

    def _finish(self, sums: list[Register]) -> None:
        """The sums in low registers wait in the frame, until high ones are free."""
        code, finish, size = self.code, self.tiles.finish, self.tiles.plan.output.bytes
        waiting = list(zip((self.end, self.spilled), sums[len(SUM_REGISTERS) :], strict=False))
        for variable, total in waiting:
            variable.set(total)
        sums = sums[: len(SUM_REGISTERS)] + sums[1 : 1 + len(waiting)]
        code.ldr(self.output, self.saved.slots[self.output])
        output = Cursor(code, self.output)
        finish.begin_channels(code)
        for channel, total in enumerate(sums):
            if channel == 4:
                for (variable, _), freed in zip(waiting, sums[len(SUM_REGISTERS) :], strict=True):
                    code.mov(freed, variable.read(self.product))
            above = sums[channel + 1] if shares_words(sums) and channel % 4 < 3 else None
            finish.store_alone(code, total, above, output, channel * size)
        output.move_to(len(sums) * size)
        code.emit("str", self.output, self.saved.slots[self.output])


def shares_words(sums: list[Register]) -> bool:
    """The last tile's weights are loaded as bytes, unless they fill words."""
    return len(sums) % 4 == 0
