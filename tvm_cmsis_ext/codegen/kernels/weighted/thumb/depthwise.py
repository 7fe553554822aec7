"""Thumb-1 tiles for depthwise layers: up to six pixels of one channel, three taps of a row at a time."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.channelwise import ChannelwiseTiles
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4, Format
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.estimating import cheapest_finish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.finish import SUM_REGISTERS, ThumbFinish
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, at

_TAP_REGISTERS = ("r3", "r4", "r5")
_BYTE_REACH = scalar_reach(Isa.THUMB1, 1)


@dataclass(frozen=True, eq=False)
class ThumbDepthwise(ChannelwiseTiles):
    @cached_property
    def _finish(self) -> ThumbFinish:
        return cheapest_finish(self.plan, self.band)

    @property
    def _encoding(self) -> Format:
        return self.plan.encoding

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        return super().counts(pixels, lines) | self._finish.counts(pixels * self.filters)

    def _begin(self, summary: str) -> Routine:
        self._finish.begin_routine(code := super()._begin(summary))
        return code

    def _pack_channels(self, channels: range) -> list[np.ndarray]:
        filters = self.plan.filters[channels]
        weights = self._encoding.encode(
            np.pad(filters, ((0, 0), (0, -filters.shape[1] % self._encoding.per_word)))
        )
        return [words(self._finish.bias[channels, None]), weights, self._finish.pack(channels)]

    def _tile(self, code: Routine, pixels: int) -> None:
        band, geometry, (patch, output, weights) = self.band, self.band.geometry, self._pointers(code)
        value, product, later = code.registers(value="r6", product="r7", later="r1")
        sums, taps = code.numbered("sum", SUM_REGISTERS[:pixels]), code.numbered("tap", _TAP_REGISTERS)
        saved = {register: code.slot() for register in (patch, output)}
        for register, slot in saved.items():
            code.emit("str", register, slot)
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
                byte, bit = divmod((row * width + tap) * self._encoding.bits, 8)
                if (step := byte - stream.position) not in _BYTE_REACH:
                    code.adds(later, step)
                    source.position += step
                code.ldrb(register, stream.at(byte, _BYTE_REACH))
                if self._encoding is INT4:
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
        stream.move_to(-(-height * width // self._encoding.per_word) * 4)

        code.ldr(output, saved[output])
        self._finish.begin_channels(code)
        self._finish.begin_channel(code, sums)
        results = Cursor(code, output, taps[1])
        for pixel, total in enumerate(sums):
            self._finish.store(code, total, results, pixel * geometry.output_step)
        for register, slot in saved.items():
            code.ldr(register, slot)
        code.adds(output, geometry.output.bytes)
