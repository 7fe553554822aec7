"""The tiles of matrix.py for inputs that a ReLU has thinned.

An input at its zero point adds nothing, so its weights are neither multiplied nor fetched from flash.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.loops import Variable, unless
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.matrix import GROUP, Pixel, ThumbMatrix, shares_words
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register

_ENTRY_BYTES = 8
_ENTRY_CODE_BYTES = 2 * (3 * GROUP + 1)  # to load an entry and its weights, and to multiply


@dataclass(frozen=True, eq=False)
class ThumbSkipping(ThumbMatrix):
    """Each tile tests each input."""

    skips_zeros = True

    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """One extension must turn a code less the zero point into its value."""
        return geometry.zero_point == 0 or (geometry.activation is INT8 and geometry.zero_point == -128)

    @cached_property
    def bias(self) -> np.ndarray:
        return self.finish.bias + self.band.geometry.zero_point * self.plan.filters.sum(axis=1)

    def weight_reads(self, pixels: int, lines: int) -> float:
        fits = self.band.cpu.part.constants.holds(self.block_bytes)
        is_by_tap = self.band.cpu.part.constants.fill_bytes <= min(self.filters, GROUP)
        return super().weight_reads(pixels, lines) * (1 - self.band.geometry.zeros * (is_by_tap and not fits))

    def _pixel(self, code: Routine) -> Pixel:
        return _SkippingPixel(code, self)


@dataclass(frozen=True, eq=False)
class ThumbListing(ThumbSkipping):
    """A pixel's other inputs are listed once for all its tiles, each with the offset of its weights."""

    arguments = (*ARGUMENTS, "workspace")

    def workspace_bytes(self, run: int) -> int:
        return _ENTRY_BYTES * (self.taps + 1)

    def _pixel(self, code: Routine) -> Pixel:
        return _ListingPixel(code, self)


class _SkippingPixel(Pixel):
    def _inputs(self, patch: Cursor, taps: range) -> Iterator[int]:
        """What is emitted for a tap may be skipped, so it must leave every cursor where it is."""
        code, geometry = self.code, self.tiles.band.geometry
        extend = "uxtb" if geometry.zero_point else f"sxt{self.element.suffix}"
        for tap in taps:
            self._load(patch, tap)
            code.subs(self.value, geometry.zero_point & 0xFF)
            with unless(code, self.tiles.band.cpu.timing, "eq", geometry.zeros):
                code.emit(extend, self.value, self.value)
                yield tap

    def _some_taps(self, sums: list[Register], patch: Cursor, stream: Cursor, taps: range) -> None:
        size = 4 if shares_words(sums) else 1
        reach = scalar_reach(Isa.THUMB1, size)
        for tap in taps:
            if (tap + 1) * len(sums) - stream.position > reach.stop:
                stream.move_to(tap * len(sums))
            for _ in self._inputs(patch, range(tap, tap + 1)):
                if not shares_words(sums):
                    self._multiply_bytes(sums, stream, tap)
                    continue
                for place, word in zip(range(0, len(sums), 4), self.words, strict=False):
                    self.code.ldr(word, stream.at(tap * len(sums) + place, reach))
                self._multiply_words(sums)


class _ListingPixel(Pixel):
    @cached_property
    def skipped(self) -> Variable:
        """The bytes of code that a tile's first turn skips."""
        return Variable(self.code)

    def _survey(self, total: Register) -> None:
        """The list ends with an offset that carries when it is added to an address."""
        code = self.code
        entries, offset = code.registers(entries="r2", offset="r5")
        code.ldr(entries, code.stack_argument(4))
        code.movs(offset, 0)
        code.movs(code.register("zero_point", "r6"), self.tiles.band.geometry.zero_point & 0xFF)
        for _ in self._surveyed_inputs():
            code.subs(total, total, self.value)
            code.stm(Past(entries), [self.value, offset])
        if self.tiles.unrolled > 1:
            code.ldr(lacking := self.product, code.stack_argument(4))
            code.subs(lacking, lacking, entries)
            code.movs(self.value, _ENTRY_BYTES * (self.tiles.unrolled - 1))
            code.ands(lacking, self.value)
            code.movs(self.value, _ENTRY_CODE_BYTES)
            code.muls(lacking, self.value)
            code.lsrs(lacking, lacking, _ENTRY_BYTES.bit_length() - 1)
            self.skipped.set(lacking)
        code.movs(offset, GROUP)
        code.negs(offset, offset)
        code.stm(Past(entries), [self.value, offset])

    def _inputs(self, patch: Cursor, taps: range) -> Iterator[int]:
        code, geometry = self.code, self.tiles.band.geometry
        for tap in taps:
            self._load(patch, tap)
            code.eors(self.value, code.register("zero_point", "r6"))  # for -128, the same as taking it away
            with unless(code, self.tiles.band.cpu.timing, "eq", geometry.zeros):
                if not geometry.zero_point:
                    code.emit(f"sxt{self.element.suffix}", self.value, self.value)
                yield tap
            code.adds(code.register("offset", "r5"), GROUP)

    def _taps(self, sums: list[Register], stream: Cursor) -> None:
        """Only a turn's last entry is tested for the end, so the first turn skips what the list lacks."""
        code, tiles = self.code, self.tiles
        entries, place = code.registers(entries="r0", place="r4")
        unrolled = tiles.unrolled if len(sums) == GROUP else 1
        top, done = code.new_label("entries"), code.new_label("done")

        def next_entry() -> None:
            code.ldm(Past(entries), [self.value, place])
            if len(sums) < GROUP:  # the end's offset is a multiple of GROUP too
                code.asrs(place, place, GROUP.bit_length() - 1)
                code.movs(self.product, len(sums))
                code.muls(place, self.product)
            code.adds(place, place, self.stream)

        code.ldr(entries, code.stack_argument(4))
        next_entry()
        code.bcs(done)
        if unrolled > 1:
            code.add(Register("pc"), self.skipped.read(self.product))
            code.nop()
        with code.repeated(tiles.taps * (1 - tiles.band.geometry.zeros) / unrolled):
            code.place(top)
            start = len(code.lines)
            for _ in range(unrolled):
                if shares_words(sums):
                    code.ldm(place, self.words[: len(sums) // 4])
                    self._multiply_words(sums)
                else:
                    self._multiply_bytes(sums, Cursor(code, place), 0)
                next_entry()
            assert unrolled == 1 or 2 * (len(code.lines) - start) == unrolled * _ENTRY_CODE_BYTES
            code.bcc(top)
        code.place(done)
