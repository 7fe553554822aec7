"""A band for depthwise layers on DSP cores, whose words each hold two neighbouring columns of one channel.

It is ordered by row, pair of columns and channel. An int8 zero point is subtracted as the values are widened,
so padding is 0, and a tile that knows where the padding is can leave it out.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.band import BandOfRows, Staging
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.allocation import Draft, emit_allocated
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.instruction import Register

REACH = scalar_reach(Isa.DSP, 4)
_UNROLLED_WORDS = 24  # of a row whose length is known


def subtracted_point(geometry: Geometry) -> int:
    """What the band takes from each code. int16 codes have no room to move."""
    return geometry.zero_point if geometry.activation is INT8 else 0


@dataclass(frozen=True)
class PairBand(BandOfRows):
    """A block of this band has a multiple of four channels."""

    pairs: int  # in a row
    inside: range | None = None  # the columns of a whole line that are not padding, if it holds only those

    template = "kernels/weighted/dsp/pairs.c.j2"

    @property
    def is_whole(self) -> bool:
        return self.inside is not None

    @property
    def has_lone_columns(self) -> bool:
        is_odd = (self.geometry.pixel_step | self.geometry.window.kernel[1]) % 2
        return self.pads_x or bool(is_odd and not self.is_whole)

    @property
    def padding(self) -> int:
        return (self.geometry.zero_point - subtracted_point(self.geometry)) % 2**16 * 0x10001

    @property
    def column_bytes(self) -> int:
        return 2 * self.channels

    @property
    def pair_bytes(self) -> int:
        return 2 * self.column_bytes

    @property
    def row_bytes(self) -> int:
        return self.pairs * self.pair_bytes

    @property
    def overread_bytes(self) -> int:
        """A whole line's odd last column is staged with whatever follows it."""
        missing = (self.blocks * self.channels - self.geometry.channels) * self.geometry.activation.bytes
        return missing + len(self.inside or ()) % 2 * self.source_column_bytes

    def scratch_bytes(self, pixels: int) -> int:
        return self.height * self.row_bytes

    def taps(self) -> np.ndarray:
        return np.arange(math.prod(self.geometry.window.kernel))

    def staging(self) -> Staging:
        return Staging({}, self.stage_pairs)

    @cached_property
    def _estimate(self) -> Estimate:
        return _staging_estimate(replace(self, pairs=self.pairs if self.is_whole else 1, lines=1))

    def block_cycles(self, pixels: int, lines: int) -> float:
        rows = min(self.rows_for(lines), self.geometry.height)
        pairs, lone = (self.pairs, 0) if self.is_whole else divmod(self.geometry.columns(pixels), 2)
        in_c = self.cpu.compiled(guesses.PAIR_BAND) + self.pads_x * rows * self.cpu.compiled(
            guesses.PAIR_FILL
        )
        staging = self._estimate.cycles(rows=rows, pairs=pairs, lone=lone or self.pads_x)
        return in_c / self.blocks + staging

    @cached_property
    def stage_pairs(self) -> Routine:
        counts = ["int rows"] if self.is_whole else ["int rows", "int pairs"]
        code = self._begin("widen_pairs", counts, "pairs of columns")
        rows = code.register("rows", "r2")
        if self.is_whole and self.pairs * self.channels <= _UNROLLED_WORDS:
            with code.countdown("row", rows, times="rows"):
                self._emit(code, 2 * self.pairs, self.row_bytes, self.source_row_bytes)
            return code
        to, source, left = code.registers(band="r0", source="r1", left="r8")
        starts = dict(zip((to, source), code.registers(band_row="r12", source_row="lr"), strict=True))
        with code.countdown("row", rows, times="rows"):
            for pointer, start in starts.items():
                code.mov(start, pointer)
            code.mov(left, self.pairs if self.is_whole else code.register("pairs", "r3"))
            with code.countdown("pair", left, times="pairs"):
                self._emit(code, 2, self.pair_bytes, 2 * self.source_column_bytes)
            code.add_constant(to, starts[to], self.row_bytes)
            code.add_constant(source, starts[source], self.source_row_bytes)
        return code

    @cached_property
    def stage_column(self) -> Routine:
        """Stages a column whose partner is padding, or is not read."""
        code = self._begin("widen_column", ["int rows"], "one column")
        with code.countdown("row", code.register("rows", "r2"), times="rows"):
            self._emit(code, 1, self.row_bytes, self.source_row_bytes)
        return code

    def _begin(self, stem: str, counts: list[str], what: str) -> Routine:
        summary = f"For each row, stage {what} of {self.channels} channels."
        code = Routine(stem, Isa.DSP, ["void *band", "const void *source", *counts], summary)
        if zero_point := subtracted_point(self.geometry):
            code.load_constant(code.register("offsets", "r9"), -zero_point % 2**16 * 0x10001)
        return code

    def _emit(self, code: Routine, columns: int, band_step: int, source_step: int) -> None:
        """Stages one column or an even number, and moves the pointers on."""
        draft, element = Draft(Isa.DSP), self.geometry.activation
        band, source = (Cursor(draft, each) for each in code.registers(band="r0", source="r1"))
        for column in range(0, columns, 2):
            for channel in range(0, self.channels, element.per_word):
                start = column * self.source_column_bytes + channel * element.bytes
                words = [draft.virtual("codes") for _ in range(min(columns, 2))]
                for index, word in enumerate(words):
                    draft.ldr(word, source.at(start + index * self.source_column_bytes, REACH))
                target = column // 2 * self.pair_bytes + 4 * channel
                if columns == 1:
                    self._spread(draft, band, target, words[0])
                else:
                    self._interleave(draft, band, target, *words)
        band.move_to(band_step)
        source.move_to(source_step)
        machines = ("r4", "r5", "r6", "r7", "r10", "r11")[: 6 if self.cpu.timing.is_dual_issue else 4]
        emit_allocated(code, draft.scheduled(len(machines), self.cpu.timing), machines)

    def _interleave(self, draft: Draft, band: Cursor, target: int, left: Register, right: Register) -> None:
        lower, upper = draft.virtual("lower"), draft.virtual("upper")
        draft.pkhbt(lower, left, right, "lsl #16")
        draft.pkhtb(upper, right, left, "asr #16")
        for halves in (lower, upper):
            for pair in self._widened(draft, halves):
                draft.emit("str", pair, band.stream(target, self.cpu.timing))
                target += 4

    def _spread(self, draft: Draft, band: Cursor, target: int, word: Register) -> None:
        widened = self._widened(draft, word)
        for index, halves in enumerate(widened):
            draft.strh(halves, band.at(target + 4 * index, REACH))
            draft.lsr(halves, halves, 16)
            draft.strh(halves, band.at(target + 4 * (index + len(widened)), REACH))

    def _widened(self, draft: Draft, word: Register) -> list[Register]:
        """The even values of `word` and the odd ones, as halfwords."""
        if self.geometry.activation is not INT8:
            return [word]
        even, odd = draft.virtual("even"), draft.virtual("odd")
        offsets = [draft.register("offsets", "r9")] if self.geometry.zero_point else []
        draft.emit("sxtab16" if offsets else "sxtb16", even, *offsets, word)
        draft.emit("sxtab16" if offsets else "sxtb16", odd, *offsets, word, "ror #8")
        return [even, odd]


@lru_cache(256)
def _staging_estimate(band: PairBand) -> Estimate:
    """Bands that differ only in their size run the same instructions, which are slow to schedule."""
    pairs = band.stage_pairs.estimate(band.cpu)
    if not band.has_lone_columns:
        return pairs
    return pairs + band.stage_column.estimate(band.cpu).repeated("lone", band.cpu.part.code)
