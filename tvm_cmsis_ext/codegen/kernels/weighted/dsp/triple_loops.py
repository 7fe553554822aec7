"""The DSP loops in which `smlal` makes three products: three pixels by four channels.

A word holds two values, 21 bits apart, and so the product of two words has three fields. For one tap of the
pixels a, b and c, and of the channels x and y:

                   bits 42 to 63    21 to 41    0 to 20
    (a, b) * (x, y)      b y       a y + b x      a x
    (b, c) * (x, y)      c y       b y + c x      b x

Each product that shares a field is also alone in another, so the six sums can be parted at the end. A field
holds a sum while the sizes of its weights add up to less than 2^13, and longer filters are cut into *chunks*.

    r0 patch    r2 weights    r1, r3, r4, r5 their words, then constants    r6 to r12, lr the four long sums
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, islice
from typing import NamedTuple

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, body_size, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.counted import loop_until, unrolled
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.matrix_loops import each_line
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import SPREAD_PARAMETERS
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, begin_routine
from tvm_cmsis_ext.codegen.row_copy import copy_words
from tvm_cmsis_ext.machine.allocation import Draft
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.effects import effects_of
from tvm_cmsis_ext.machine.instruction import Address, Instruction, Past, Register, at, post

TRIPLE, FILTERS = 3, 4  # the pixels and the channels of a tile
FIELD_BITS = 21
FIELD_OFFSET = 1 << FIELD_BITS - 1  # each sum starts from it, and so is never negative
_REST_BITS = 32 - FIELD_BITS  # of the middle field, in the low word
_REACH = scalar_reach(Isa.DSP, 4)
_TAP_BYTES = 8  # of spread weights
_UNROLLS = (32, 16, 12, 8, 6, 4)  # taps
_SPREAD_WORDS = 18  # in the body of the loop that spreads inputs


class Cell(NamedTuple):
    """The words that a triple reads of one channel of one row."""

    width: int  # of the kernel
    step: int  # the columns from one pixel to the next

    @property
    def taps(self) -> list[int]:
        """A row's taps, in an order in which one's second word is mostly the next one's first."""
        return sorted(range(self.width), key=lambda tap: tap % self.step)

    @property
    def columns(self) -> list[int]:
        return sorted({tap + later for tap in range(self.width) for later in (0, self.step)})

    @property
    def shared(self) -> int:
        """How many of its columns the triple before it reads too."""
        return max(self.width - (TRIPLE - 1) * self.step, 0)

    @property
    def overlaps(self) -> bool:
        return self.shared > 0

    def words(self, triples: int) -> int:
        return self.shared + triples * (len(self.columns) - self.shared)


@lru_cache(maxsize=256)
def spread_routine(
    cell: Cell, channels: int, column_bytes: int, cell_bytes: int, triple_bytes: int, core: Core
) -> Routine:
    summary = f"Spread one row of {channels} channels, two pixels to a word."
    code = Draft(Isa.DSP, "spread_inputs", SPREAD_PARAMETERS, summary)
    band, row = (Cursor(code, each) for each in code.registers(band="r0", row="r1"))
    triples, chunks = code.registers(triples="r2", chunks="r3")

    def spread(columns: Sequence[int]) -> None:
        most, moves = max(_SPREAD_WORDS // len(columns), 2), {band: cell_bytes, row: 1}
        for channel in chain.from_iterable(unrolled(code, "channels", channels, most, chunks, moves)):
            values = dict[int, Register]()
            for column in sorted(columns, key=lambda each: each % cell.step):
                for each in (column, column + cell.step):
                    if each not in values:
                        values[each] = code.virtual("value")
                        code.ldrsb(values[each], row.at(each * column_bytes + channel, _REACH))
                word = code.virtual("pair")
                code.add(word, values[column], values[column + cell.step], f"lsl #{FIELD_BITS}")
                code.emit("str", word, band.at(channel * cell_bytes + 4 * cell.columns.index(column), _REACH))

    with code.reorderable():
        if cell.overlaps:
            spread(cell.columns[: cell.shared])
            band.move_to(0)
            row.move_to(0)
        with (
            code.countdown("triple", triples, times="groups"),
            advancing({band: triple_bytes, row: TRIPLE * cell.step * column_bytes}),
        ):
            spread(cell.columns[cell.shared :])
    code.allocate(("r12", "lr", "r4", "r5", "r6", "r7"), core)
    return code


@dataclass(frozen=True, eq=False)
class TripleLoops:
    geometry: Geometry
    cpu: Cpu
    finish: ScalarFinish
    chunks: int
    cells: int  # of a chunk
    is_nudged: bool  # the finish takes the sums as they are, if each starts from a constant of its own
    is_stored_spread: bool = False  # flash holds the weights as the tile reads them

    @property
    def arguments(self) -> tuple[str, ...]:
        more = {"workspace": not self.is_stored_spread, "lines": self.geometry.output_height > 1}
        return (*ARGUMENTS, *filter(more.get, more))

    @cached_property
    def cell(self) -> Cell:
        return Cell(self.geometry.window.kernel[1], self.geometry.pixel_step)

    @property
    def taps(self) -> int:
        return self.chunks * self.cells * self.cell.width

    @cached_property
    def adjustments(self) -> tuple[str, ...]:
        """The constants that make a sum what the finish expects."""
        if self.is_nudged:
            return ()
        return ("scale", "bias") if isinstance(self.finish, ScaledFinish) else ("bias",)

    @property
    def starts_bytes(self) -> int:
        """The size of the long sums' first values, which come before a tile's weights."""
        return 4 * FILTERS * self.is_nudged

    @cached_property
    def constants(self) -> int:
        """The words that follow a tile's weights."""
        return FILTERS * (len(self.adjustments) + len(self.finish.parameters()))

    @property
    def packed_bytes(self) -> int:
        """A tile's share of flash."""
        return 4 + self.spread_bytes - (0 if self.is_stored_spread else 4 * self.taps)

    @property
    def spread_bytes(self) -> int:
        return self.starts_bytes + _TAP_BYTES * self.taps + 4 * self.constants

    def routine(self, groups: int, is_ragged: bool, cell_bytes: int, triple_bytes: int) -> Routine:
        """As unrolled as the code cache allows. If it `is_ragged`, a line's last triple may lack pixels."""
        summary = f"Three pixels by four channels, from {self.taps} taps."
        bodies = (body_size(self.cells, -(-taps // self.cell.width)) for taps in _UNROLLS)
        for most_cells in dict.fromkeys(bodies):
            code = begin_routine("dsp_triples_s8", Isa.DSP, self.arguments, summary)
            with code.reorderable():
                _Call(code, self, is_ragged, cell_bytes, triple_bytes, most_cells).emit(groups)
            size = sum(effects_of(line).size for line in code.lines if isinstance(line, Instruction))
            if self.cpu.part.code.holds_loop(size):
                break
        return code


class _Call:
    """A tile takes all 14 registers, so the rest is in the frame."""

    def __init__(
        self,
        code: Routine,
        loops: TripleLoops,
        is_ragged: bool,
        cell_bytes: int,
        triple_bytes: int,
        most_cells: int,
    ) -> None:
        self.code, self.loops, self.is_ragged, self.most_cells = code, loops, is_ragged, most_cells
        self.cell_bytes, self.triple_bytes = cell_bytes, triple_bytes
        self.patch, self.output, self.weights = code.registers(patch="r0", output="r1", weights="r2")
        self.count = code.register("count", "r3")
        self.workspace = code.stack_argument(4)
        self.next_output, self.left, self.last_cell = code.slot(), code.slot(), code.slot()
        # For each two channels: the low and the high word of their first product, and of their second.
        self.sums = [code.numbered(f"sums{pair}_", CORE_REGISTERS[6 + 4 * pair :][:4]) for pair in range(2)]

    def emit(self, groups: int) -> None:
        code, loops = self.code, self.loops
        first_patch, first_output, pixels, stream, last_tile = (code.slot() for _ in range(5))
        for register, slot in ((self.patch, first_patch), (self.output, first_output), (self.count, pixels)):
            code.emit("str", register, slot)
        with loop_until(code, self.weights, groups * loops.packed_bytes, last_tile, "filters", groups):
            code.ldr(offset := code.register("offset", "r4"), post(self.weights, 4))
            code.ldr(self.output, first_output)
            code.add(self.output, self.output, offset)
            if not loops.is_stored_spread:
                self._spread_weights()
                code.emit("str", self.weights, stream)
                code.ldr(self.weights, self.workspace)
            code.ldr(self.patch, first_patch)
            code.ldr(self.count, pixels)
            row_bytes = loops.geometry.channels * self.cell_bytes
            with each_line(code, loops.arguments, loops.geometry, row_bytes), code.repeated("triples"):
                top = code.place(code.new_label("triple"))
                self._tile()
                code.subs(self.count, TRIPLE)
                code.bgt(top)
            if loops.is_stored_spread:
                code.add_constant(self.weights, self.weights, loops.spread_bytes)
            else:
                code.ldr(self.weights, stream)

    def _spread_weights(self) -> None:
        """The outer bytes of a word, and then its inner ones, are x + 128 and y. As halfwords they are
        x + 128 and 256 y, which `smlad` adds up to x + 2^21 y.
        """
        code, stream = self.code, self.weights
        target, counter, mask, factors, offset = code.registers(
            target="r0", counter="r1", mask="r3", factors="r12", offset="lr"
        )
        code.emit("str", self.output, self.next_output)
        pairs = code.numbered("pair", CORE_REGISTERS[4:12])
        code.ldr(target, self.workspace)
        copy_words(code, target, stream, self.loops.starts_bytes // 4, pairs, counter)
        for register, value in ((mask, 0xFF0000FF), (factors, 1 + (1 << FIELD_BITS + 8)), (offset, -128)):
            code.load_constant(register, value)
        most = 4 << self.loops.cpu.timing.is_dual_issue
        for taps in unrolled(code, "spread", self.loops.taps, most, counter):
            for start in taps[::4]:
                some = pairs[: 2 * min(taps.stop - start, 4)]
                code.ldmia(Past(stream), some[1::2])
                for outer, inner in zip(some[::2], some[1::2], strict=True):
                    code.and_(outer, mask, inner)
                    code.and_(inner, mask, inner, "ror #16")
                for pair in some:
                    code.smlad(pair, pair, factors, offset)
                code.stmia(Past(target), some)
        copy_words(code, target, stream, self.loops.constants, pairs, counter)
        code.ldr(self.output, self.next_output)

    def _tile(self) -> None:
        code, loops = self.code, self.loops
        patch, weights = Cursor(code, self.patch), Cursor(code, self.weights)
        code.emit("str", self.output, self.next_output)
        code.emit("str", self.count, self.left)
        if loops.is_nudged:
            code.ldmia(Past(self.weights), [total for sums in self.sums for total in sums[:2]])
            for low, high, *copies in self.sums:
                code.mov(copies[0], low)
                code.mov(copies[1], high)
        else:
            self._clear()
        if loops.chunks == 1:
            self._chunk(patch, weights)
            self._finish(weights, [])
        else:
            self._finish(weights, self._chunks(patch, weights))
        patch.move_to(self.triple_bytes)
        weights.move_to(-loops.starts_bytes)

    def _chunks(self, patch: Cursor, weights: Cursor) -> list[list[Address]]:
        """Leaves the last chunk in the registers. Returns where the others' sums are, by pair of channels."""
        code, loops = self.code, self.loops
        earlier, last_chunk = [[code.slot() for _ in range(2 * TRIPLE)] for _ in self.sums], code.slot()
        top, done = code.new_label("chunk"), code.new_label("last_chunk")
        steps = {patch: loops.cells * self.cell_bytes, weights: loops.cells * loops.cell.width * _TAP_BYTES}
        code.add_constant(end := code.register("end", "r4"), self.weights, loops.chunks * steps[weights])
        code.emit("str", end, last_chunk)
        if loops.chunks > 2:
            code.mov(zero := code.register("zero", "r5"), 0)
            for slot in (slot for slots in earlier for slot in slots):
                code.emit("str", zero, slot)
        with code.repeated(loops.chunks):
            code.place(top)
            with advancing(steps, loops.chunks):
                self._chunk(patch, weights)
            code.ldr(end, last_chunk)
            code.cmp(self.weights, end)
            code.beq(done)
        with code.repeated(loops.chunks - 1):
            for sums, slots in zip(self.sums, earlier, strict=True):
                totals = self._parted(sums, slots if loops.chunks > 2 else [])
                for total, slot in zip(totals, slots, strict=True):
                    code.emit("str", total, slot)
            self._clear()
            code.b(top)
        code.place(done)
        return earlier

    def _clear(self) -> None:
        """The middle field starts from twice the offset, since a sum and its offset are taken from it."""
        code, first_high = self.code, self.sums[0][1]
        code.mov(first_high, FIELD_OFFSET << 2 * FIELD_BITS - 32)
        code.orr(first_high, first_high, 2 * FIELD_OFFSET >> _REST_BITS)
        for index, total in enumerate(total for sums in self.sums for total in sums):
            if total != first_high:
                code.mov(total, first_high if index % 2 else FIELD_OFFSET)

    def _chunk(self, patch: Cursor, weights: Cursor) -> None:
        for cells in unroll(self.loops.cells, self.most_cells, partial(self._loop, patch, weights)):
            for index in cells:
                self._cell(patch, weights, index)

    @contextmanager
    def _loop(self, patch: Cursor, weights: Cursor, times: int, body: int) -> Iterator[None]:
        steps = {patch: body * self.cell_bytes, weights: body * self.loops.cell.width * _TAP_BYTES}
        with (
            loop_until(self.code, self.weights, steps[weights] * times, self.last_cell, "cells", times),
            advancing(steps, times),
        ):
            yield

    def _cell(self, patch: Cursor, weights: Cursor, index: int) -> None:
        """Each register rests for a multiply before its next load, which a core may issue beside that."""
        code, cell = self.code, self.loops.cell
        first, second = code.numbered("values", ("r1", "r3"))
        taps, held = code.numbered("taps", ("r4", "r5")), None

        def load(register: Register, column: int) -> None:
            code.ldr(register, patch.at(index * self.cell_bytes + 4 * cell.columns.index(column), _REACH))

        for step, tap in enumerate(cell.taps, index * cell.width):
            if tap == held:
                first, second = second, first
            else:
                load(first, tap)
            for pair, register in enumerate(taps):
                code.ldr(register, weights.at(step * _TAP_BYTES + 4 * pair, _REACH))
            load(second, held := tap + cell.step)
            for product, values in enumerate((first, second)):
                for sums, register in zip(self.sums, taps, strict=True):
                    code.smlal(*sums[2 * product : 2 * product + 2], values, register)

    def _parted(self, sums: Sequence[Register], earlier: Sequence[Address]) -> list[Register]:
        """The sums of two channels, each for the three pixels, with those in the frame added."""
        code, (ay, by, cx, cy) = self.code, sums
        ax, bx = code.numbered("lowest", ("r4", "r5"))
        code.ubfx(bx, cx, 0, FIELD_BITS)
        code.ubfx(ax, ay, 0, FIELD_BITS)
        for low, high, other in ((ay, by, bx), (cx, cy, by)):
            code.subs(low, low, other, f"lsl #{FIELD_BITS}")
            code.sbc(high, high, other, f"lsr #{_REST_BITS}")
            code.lsr(low, low, FIELD_BITS)
            code.bfi(low, high, _REST_BITS, FIELD_BITS - _REST_BITS)
            code.lsr(high, high, FIELD_BITS - _REST_BITS)
        totals, carriers = [ax, bx, cx, ay, by, cy], code.numbered("earlier", ("r1", "r3"))
        for start in range(0, len(earlier), len(carriers)):
            for carrier, slot in zip(carriers, earlier[start:], strict=False):
                code.ldr(carrier, slot)
            for carrier, total in zip(carriers, totals[start:], strict=False):
                code.add(total, total, carrier)
        return totals

    def _finish(self, weights: Cursor, earlier: list[list[Address]]) -> None:
        code, finish, geometry = self.code, self.loops.finish, self.loops.geometry

        def constants(*names: str) -> list[Register]:
            registers = list(map(code.register, names, sorted(islice(free, len(names)))))
            if self.loops.cpu.timing.is_dual_issue or len(names) < 2:
                for register in registers:
                    code.ldr(register, weights.at(next(places), _REACH))
            else:
                weights.move_to(next(places))
                code.ldmia(Past(weights.register), registers)
                weights.position = next(places) + 4
            free.rotate(-len(names))
            return registers

        places = iter(range(self.loops.taps * _TAP_BYTES, self.loops.spread_bytes, 4))
        for pair, sums in enumerate(self.sums):
            free = deque([each.machine for each in self.sums[0]] if pair else ["r1", "r3"])
            totals = self._parted(sums, earlier[pair] if earlier else [])
            for pixels in (totals[:TRIPLE], totals[TRIPLE:]):
                if adjustments := constants(*self.loops.adjustments):
                    for total in pixels:
                        code.emit("mla" if adjustments[1:] else "add", total, total, *adjustments)
                parameters = constants(*finish.parameters())
                for total in pixels:
                    finish.apply(code, total, parameters)
            if not pair or earlier:
                code.ldr(self.output, self.next_output)
                code.ldr(self.count, self.left)
            self._store(totals, 2 * pair * geometry.output.bytes)
        code.add_constant(self.output, self.output, TRIPLE * geometry.output_step)

    def _store(self, totals: Sequence[Register], start: int) -> None:
        code, geometry = self.code, self.loops.geometry
        for pixel, condition in enumerate(("", "ge", "gt") if self.is_ragged else ("",) * TRIPLE):
            if condition == "ge":
                code.cmp(self.count, 2)
            if condition:
                code.itt(condition)
            for channel, total in enumerate(totals[pixel::TRIPLE]):
                offset = start + pixel * geometry.output_step + channel * geometry.output.bytes
                code.emit(f"str{geometry.output.suffix}{condition}", total, at(self.output, offset))
