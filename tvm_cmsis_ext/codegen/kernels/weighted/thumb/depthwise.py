"""Thumb-1 tiles for depthwise layers: up to six pixels of one channel, three taps of a row at a time."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.estimating import cheapest_finish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.finish import SUM_REGISTERS, ThumbFinish
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    ARGUMENTS,
    Spilled,
    Tiles,
    padded,
    side_by_side,
    tile_widths,
    words,
)
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at

_TAP_REGISTERS = ("r3", "r4", "r5")
_BYTE_REACH = scalar_reach(Isa.THUMB1, 1)


@dataclass(frozen=True, eq=False)
class ThumbDepthwise(Tiles):
    width: int  # the pixels of a full tile

    operator = "depthwise"
    arguments = (*ARGUMENTS, "channels")
    may_split = False

    @property
    def pixel_multiple(self) -> int:
        return self.width

    @cached_property
    def _finish(self) -> ThumbFinish:
        return cheapest_finish(self.plan, self.band)

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        full, rest = divmod(pixels, self.width)
        channels = self.band.geometry.filters / self.band.blocks
        return {"full": full, "rest": rest, "channels": channels} | self._finish.counts(pixels * self.filters)

    def pack(self, channels: range) -> bytes:
        """For each channel: its bias, its weights, and the finish's constants."""
        encoding, multiplier = self.plan.encoding, self.band.geometry.group_filters
        weights = encoding.encode(padded(self.plan.filters[channels], encoding.per_word))
        parts = [words(self._finish.bias[channels, None]), weights, self._finish.pack(channels)]
        if multiplier > 1:  # the patch moves on only after an input's last filter
            moves_on = (np.array(channels) + 1) % multiplier == 0
            parts.append(words(moves_on[:, None] * self.band.element.bytes))
        return side_by_side(parts)

    @staticmethod
    def _pointers(code: Routine) -> list[Register]:
        return code.registers(patch="r0", output="r1", weights="r2")

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        height, width = self.band.geometry.window.kernel
        code = self._begin(f"Depthwise {height}x{width}, a channel at a time.")
        self._finish.begin_routine(code)
        patch, output, stream = self._pointers(code)
        count, spare = code.registers(count="r3", spare="r4")
        saved = Spilled(code, patch, output, stream, count)
        pixel_size, pixel_end = code.slot(), code.slot()  # of this block's channels in the output
        code.ldr(spare, code.stack_argument(4))
        if shift := self.band.geometry.output.bytes.bit_length() - 1:
            code.lsls(spare, spare, shift)
        code.emit("str", spare, pixel_size)

        for name, pixels in tile_widths(self.width, run_lengths).items():
            top, done = code.place(code.new_label(f"tile_of_{pixels}")), code.new_label("done")
            code.subs(count, pixels)
            code.branch("lt", done)
            with code.repeated(name), code.repeated(1 if name == "full" else 1 / pixels):
                code.ldr(spare, pixel_size)
                code.adds(spare, spare, output)
                code.emit("str", spare, pixel_end)
                with saved, code.repeated("channels"):
                    channel = code.place(code.new_label("channel"))
                    self._tile(code, pixels)
                    self._next_channel(code, patch, stream, spare)
                    code.ldr(spare, pixel_end)
                    code.cmp(output, spare)
                    code.branch("ne", channel)
                code.add_constant(patch, patch, pixels * self.band.pixel_bytes, spare)
                code.add_constant(output, output, pixels * self.band.geometry.output_step, spare)
                code.branch("", top)
            code.place(done)
            code.adds(count, pixels)
        return code

    def _next_channel(self, code: Routine, patch: Register, stream: Register, spare: Register) -> None:
        if self.band.geometry.group_filters == 1:
            code.adds(patch, self.band.element.bytes)
        else:
            code.ldr(spare, at(stream))
            code.adds(stream, 4)
            code.adds(patch, patch, spare)

    def _tile(self, code: Routine, pixels: int) -> None:
        """One channel: moves `weights` and `output` on to the next, and leaves `patch` where it was."""
        band, geometry, (patch, output, weights) = self.band, self.band.geometry, self._pointers(code)
        value, product, later = code.registers(value="r6", product="r7", later="r1")
        sums, taps = code.numbered("sum", SUM_REGISTERS[:pixels]), code.numbered("tap", _TAP_REGISTERS)
        saved = Spilled(code, patch, output)
        saved.store()
        code.ldm(Past(weights), [value])
        for total in sums:
            code.mov(total, value)
        # Signed loads take no constant. With `weights` and `later` to add, the patch reaches two columns.
        code.subs(patch, patch, weights)
        code.load_constant(later, band.column_bytes)
        code.adds(later, later, weights)

        source, stream = Cursor(code, patch, product), Cursor(code, weights)
        height, width = geometry.window.kernel
        for turn, (row, start) in enumerate(itertools.product(range(height), range(0, width, len(taps)))):
            held = dict(zip(range(start, width), taps, strict=False))
            for tap, register in held.items():
                byte, bit = divmod((row * width + tap) * self.plan.encoding.bits, 8)
                if (step := byte - stream.position) not in _BYTE_REACH:
                    code.adds(later, step)
                    source.position += step
                code.ldrb(register, stream.at(byte, _BYTE_REACH))
                if self.plan.encoding is INT4:
                    code.lsls(register, register, 28 - bit)
                    code.asrs(register, register, 28)
                else:
                    code.sxtb(register, register)
            uses = defaultdict(list)
            for (pixel, total), (tap, register) in itertools.product(enumerate(sums), held.items()):
                uses[pixel * geometry.pixel_step + tap].append((total, register))
            for column in sorted(uses, reverse=bool(turn % 2)):  # to and fro, which keeps the moves short
                pair, is_later = divmod(column - start, 2)
                source.move_to(
                    (start + 2 * pair) * band.column_bytes + row * band.channels * band.element.bytes
                )
                code.emit(f"ldrs{band.element.suffix}", value, at(patch, later if is_later else weights))
                for index, (total, weight) in enumerate(uses[column], 1):
                    target = value if index == len(uses[column]) else product
                    if target is product:
                        code.movs(product, value)
                    code.muls(target, weight)
                    code.add(total, target)
        stream.move_to(-(-height * width // self.plan.encoding.per_word) * 4)

        code.ldr(output, saved.slots[output])
        self._finish.begin_channels(code)
        self._finish.begin_channel(code, sums)
        results = Cursor(code, output, taps[1])
        for pixel, total in enumerate(sums):
            self._finish.store(code, total, results, pixel * geometry.output_step)
        saved.load()
        code.adds(output, geometry.output.bytes)
