"""The DSP loops for convolution and fully connected layers: two pixels by four channels.

A word of weights holds two taps of two channels, and `smlad` multiplies it by two 16-bit inputs. The channels
share halfwords (halfwords.py) or, where the sums could then overflow, a second `sxtb16` parts the weights.
A tile's weights meet every pixel of the run before the next tile's are read, so flash is read once a run.
A single pixel can also be read as int8 where it lies, and widened in registers.

    r0 patch    r2 weights    r1, r3, r4, r5 inputs and weights, then constants    r6 to r12, lr sums
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.counted import loop_until
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.halfwords import (
    part_shared_sums,
)
from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Spilled, begin_routine, pixel_loops
from tvm_cmsis_ext.codegen.row_copy import copy_words
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Past, Register

SMALL_SUM = 1 << 23
STEP_BYTES = 56  # of code, for eight dual multiplies with their loads
_REACH = scalar_reach(Isa.DSP, 4)
_TEMPORARIES = ("r1", "r3", "r4", "r5")


@dataclass(frozen=True)
class MatrixShape:
    band: Band
    steps: int  # words in a patch
    width: int  # the columns that are taken side by side, so that one pixel's word serves the other too
    is_wide: bool  # sums have 64 bits
    has_small_sums: bool  # all lie within SMALL_SUM of 0, from their first value to their last
    shares_halfwords: bool
    shares_constants: bool  # all channels have the same, so they wait in the frame
    filters: int
    has_pairs: bool
    most_steps: int
    copies: bool
    finishes: tuple[ScalarFinish, ScalarFinish]  # for the lower and the upper channel of a word

    @property
    def arguments(self) -> tuple[str, ...]:
        more = {"workspace": self.copies, "lines": self.band.lines > 1}
        return (*ARGUMENTS, *filter(more.get, more))

    @cached_property
    def _columns(self) -> list[int]:
        return sorted(range(self.width), key=lambda column: column % self.band.geometry.pixel_step)[::-1]

    @property
    def order(self) -> np.ndarray:
        """The word of a patch that each step takes."""
        return np.arange(self.steps).reshape(self.width, -1)[self._columns].T.ravel()

    def offset(self, step: int) -> int:
        """Where in a patch the word of a step lies."""
        return 4 * (step // self.width) + self._columns[step % self.width] * self.band.column_bytes

    @property
    def step_taps(self) -> int:
        return self.band.element.per_word

    @property
    def group(self) -> int:
        """The channels of a full tile."""
        return 2 if self.is_wide else 4

    @property
    def step_bytes(self) -> int:
        return STEP_BYTES if self.has_pairs or self.step_taps == 4 else STEP_BYTES * 2 // 3

    @property
    def rare_steps(self) -> int:
        """The unrolling for an odd pixel or a last, short tile, which must leave the cache to the rest."""
        return 2 * max(self.most_steps // 6, 1)

    @property
    def tiles(self) -> list[tuple[int, int]]:
        """The full tiles and the last, short one, as (channels, how many)."""
        full, rest = divmod(self.filters, self.group)
        return [(size, count) for size, count in ((self.group, full), (rest, 1)) if size and count]

    def tile_bytes(self, channels: int) -> int:
        constants = sum(len(self.finishes[channel % 2].parameters()) for channel in range(channels))
        return self.layout(channels).bytes + 4 * (channels + (0 if self.shares_constants else constants))

    def layout(self, channels: int) -> Layout:
        """A word for each two taps of two channels. Of four taps, sxtb16 pairs the first with the third."""
        return Layout(
            self.finishes[0].plan.encoding,
            channels={"pair": -(-channels // 2), "byte": 2},
            taps={"step": self.steps, "half": 2, "parity": self.step_taps // 2},
            order="step parity pair half byte",
        )


@contextmanager
def each_line(code: Routine, arguments: Sequence[str], geometry: Geometry, row_bytes: int) -> Iterator[None]:
    """If there are `lines`, repeats its body with the patch, output and count of each. It borrows r4."""
    if "lines" not in arguments:
        yield
        return
    patch, output, _, lines = kept = code.registers(patch="r0", output="r1", count="r3", lines="r4")
    code.ldr(lines, code.stack_argument(arguments.index("lines")))
    with code.countdown("line", lines, times="lines"):
        with Spilled(code, *kept):
            yield
        code.add_constant(patch, patch, geometry.window.stride[0] * row_bytes)
        code.add_constant(output, output, geometry.output_line_bytes)


@lru_cache(maxsize=128)
def matrix_routine(shape: MatrixShape, run_lengths: frozenset[int]) -> Routine:
    summary = f"{shape.filters} channels of each pixel, from patches of {4 * shape.steps} bytes."
    code = begin_routine(f"dsp_conv_{shape.band.geometry.activation}", Isa.DSP, shape.arguments, summary)
    with code.reorderable():
        _Loops(code, shape, run_lengths).emit()
    return code


class _Loops:
    """Emits the loops over tiles and pixels. A tile takes all 14 registers, so the rest is in the frame."""

    def __init__(self, code: Routine, shape: MatrixShape, run_lengths: frozenset[int]) -> None:
        self.code, self.shape, self.run_lengths = code, shape, run_lengths
        self.patch, self.output, self.stream = code.registers(patch="r0", output="r1", weights="r2")
        self.count = code.register("count", "r3")
        self.has_runs = max(run_lengths) > 1 or shape.band.lines > 1
        kept = (self.patch, self.output, self.count) if self.has_runs else ()
        self.at_start = {register: code.slot() for register in kept}  # of the run, for the next tile
        self.next_output, self.last_tile, self.last_step = code.slot(), code.slot(), code.slot()
        self.next_tile = code.slot() if shape.copies else None
        self.shared: dict[tuple[int, str], Address] = {}

    def emit(self) -> None:
        code, shape = self.code, self.shape
        for register, slot in (self.at_start or {self.output: self.next_output}).items():
            code.emit("str", register, slot)
        if shape.shares_constants:
            for half, finish in enumerate(shape.finishes):
                for name, values in finish.parameters().items():
                    code.load_constant(constant := code.register("constant", "r4"), values[0])
                    code.emit("str", constant, self.shared.setdefault((half, name), code.slot()))
        for channels, count in shape.tiles:
            is_main = channels == shape.tiles[0][0]
            size, times = count * shape.tile_bytes(channels), "tiles" if count > 1 else 1
            with loop_until(code, self.stream, size, self.last_tile, "tile", times):
                self._tile(channels, shape.most_steps if is_main else shape.rare_steps)

    def _tile(self, channels: int, most_steps: int) -> None:
        """Every pixel of some channels; then moves on to the next tile's weights."""
        code, shape, size = self.code, self.shape, self.shape.tile_bytes(channels)
        written = channels * shape.finishes[0].plan.output.bytes
        if not self.has_runs:
            _MatrixTile(self, 1, channels).emit(most_steps, moves=(0, written, size))
            return
        if self.next_tile:
            self._copy_weights(size, self.next_tile)
        for register, slot in self.at_start.items():
            code.ldr(register, slot)
        code.add(later := code.register("later", "r5"), self.output, written)
        code.emit("str", later, self.at_start[self.output])
        with each_line(
            code, shape.arguments, shape.band.geometry, shape.band.column_bytes // shape.band.height
        ):
            code.emit("str", self.output, self.next_output)
            for pixels in pixel_loops(code, self.count, self.run_lengths, shape.has_pairs):
                moves = pixels * shape.band.pixel_bytes, pixels * shape.band.geometry.output_step, 0
                _MatrixTile(self, pixels, channels).emit(most_steps, moves)
                most_steps = shape.rare_steps
        if self.next_tile:
            code.ldr(self.stream, self.next_tile)
        else:
            code.add_constant(self.stream, self.stream, size)

    def _copy_weights(self, size: int, next_tile: Address) -> None:
        code, copy = self.code, self.code.register("copy", "r1")
        code.ldr(copy, code.stack_argument(4))
        copy_words(code, copy, self.stream, size // 4, code.numbered("word", CORE_REGISTERS[3:]), self.patch)
        code.emit("str", self.stream, next_tile)
        code.ldr(self.stream, code.stack_argument(4))


class _MatrixTile:
    """Emits up to four channels of one or two pixels."""

    def __init__(self, loops: _Loops, pixels: int, channels: int) -> None:
        self.loops, self.code, self.shape = loops, loops.code, loops.shape
        self.patch, self.stream = Cursor(self.code, loops.patch), Cursor(self.code, loops.stream)
        self.words = itertools.count(0, 4)  # the offset of each next word of the stream
        free = list(CORE_REGISTERS[6:])
        self.sums = [
            self.code.numbered(f"sum{pixel}_", [free.pop(0) for _ in range(channels)])
            for pixel in range(pixels)
        ]
        wide = [total for row in self.sums for total in row if self.shape.is_wide]
        self.highs = {total: self.code.register(f"high_{total}", free.pop(0)) for total in wide}
        self.values = self.code.numbered("values", _TEMPORARIES[:2])
        self.temporaries = [*_TEMPORARIES, *free]
        self.is_full = (pixels, channels, self.shape.shares_halfwords) == (2, 4, True)
        # Of a channel's two sums, the one that is multiplied first starts from the bias in the other.
        self.starts = dict(zip(self.sums[-1], self.sums[0], strict=True)) if pixels == 2 else {}
        if self.is_full:
            self.starts[self.starts.pop(self.sums[1][3])] = self.sums[1][3]

    def emit(self, most_steps: int, moves: tuple[int, int, int]) -> None:
        """`moves` are how far the patch, the output and the weights have moved at the end."""
        code, shape = self.code, self.shape
        holders = [
            total for totals in zip(*self.sums, strict=True) for total in totals if total not in self.starts
        ]
        if len(holders) > 1 and not shape.band.cpu.timing.is_dual_issue:
            code.ldmia(Past(self.stream.register), holders)
            self.stream.position = 4 * len(holders)
            self.words = itertools.count(self.stream.position, 4)
        else:
            for holder in holders:
                code.ldr(holder, self._next_word())
        if self.highs:
            self._start_sums()
        for total, high in self.highs.items():
            code.asr(high, total, 31)

        has_room = len(self.sums) == 1 and shape.step_taps == 2 and len(self.temporaries) >= 7
        batch = 2 if has_room else 1  # steps whose loads go together
        for cells in unroll(shape.steps // shape.width, max(most_steps // shape.width, 1), self._loop):
            steps = range(cells.start * shape.width, cells.stop * shape.width)
            for start in range(0, len(steps), batch):
                if self.is_full:
                    self._full_step(steps[start])
                else:
                    self._steps(steps[start : start + batch])
        self._part_sums()
        self._finish(moves[1])
        self.patch.move_to(moves[0])
        self.stream.move_to(moves[2])

    def _start_sums(self) -> None:
        while self.starts:
            self.code.mov(*self.starts.popitem())

    @contextmanager
    def _loop(self, times: int, body: int) -> Iterator[None]:
        first_word = next(self.words)
        step_bytes = self.shape.layout(len(self.sums[0])).offset(step=body * self.shape.width)
        self.words = itertools.count(first_word, 4)
        with (
            self._turns(times, 4 * body),
            advancing({self.patch: 4 * body, self.stream: step_bytes}, times),
        ):
            yield
        self.words = itertools.count(first_word + step_bytes * times, 4)

    @contextmanager
    def _turns(self, times: int, patch_move: int) -> Iterator[None]:
        """No register is left to count in, but a small sum can spare its top byte."""
        code, loops, counter = self.code, self.loops, self.sums[-1][0]
        if not (self.shape.has_small_sums and times <= 128):
            self._start_sums()
            with loop_until(code, loops.patch, patch_move * times, loops.last_step, "steps", times):
                yield
            return
        code.add(counter, self.starts.pop(counter, counter), (2 * times - 1) * SMALL_SUM)
        self._start_sums()
        with code.repeated(times):
            top = code.place(code.new_label("steps"))
            yield
            code.subs(counter, counter, 2 * SMALL_SUM)
            code.bhs(top)
        code.add(counter, counter, SMALL_SUM)

    def _full_step(self, step: int) -> None:
        """In this order each register rests for one multiply before it is needed anew, so a core that issues
        two instructions at once can load or unpack it beside that multiply.
        """
        code, (first, second) = self.code, self.sums
        low, high = code.registers(taps01="r4", taps23="r5")
        offset, later = self.shape.offset(step), self.shape.offset(step) + self.shape.band.pixel_bytes
        if step % self.shape.width and self.shape.offset(step - 1) == later:
            left, right = self.values = self.values[::-1]
        else:
            left, right = self.values
            code.ldr(right, self._word(self.patch, later, is_next=False))
        code.ldr(low, self._next_word())
        code.ldr(left, self._word(self.patch, offset))
        code.ldr(high, self._next_word())
        self._add(second[1], right, low)
        self._add(first[1], left, low)
        code.sxtb16(low, low)
        self._add(first[3], left, high)
        self._add(second[3], right, high)
        code.sxtb16(high, high)
        for sums, values in ((second, right), (first, left)):
            self._add(sums[0], values, low)
            self._add(sums[2], values, high)

    def _steps(self, steps: range) -> None:
        """Loads first, since a load costs half as much straight after another."""
        code, shape, free = self.code, self.shape, list(self.temporaries)
        upper_taps = None if shape.shares_halfwords else code.register("upper_taps", free.pop())
        operands = []  # each has a word of two 16-bit values for each pixel, the last pixel first
        for step in steps:
            pixels = reversed(range(len(self.sums)))
            places = (
                self._word(self.patch, shape.offset(step) + pixel * shape.band.pixel_bytes, is_next=not pixel)
                for pixel in pixels
            )
            operands.append([self._load("values", free.pop(0), place) for place in places])
        if shape.step_taps == 4:
            operands.append([code.register("odd_values", free.pop(0))])
        in_step = list(shape.layout(len(self.sums[0])).walk("parity", "pair"))
        products = [
            (operands[step + parity], 2 * pair) for step in range(len(steps)) for parity, pair in in_step
        ]
        loaded = [self._load("taps", machine, self._next_in_a_row()) for machine in free[: len(products)]]
        if shape.step_taps == 4:
            (even,), (odd,) = operands
            code.sxtb16(odd, even, "ror #8")
            code.sxtb16(even, even)

        for index, (values, lower) in enumerate(products):
            taps = loaded[index] if index < len(loaded) else self._load("taps", free[0], self._next_word())
            if lower + 1 < len(self.sums[0]):
                if upper_taps:
                    code.sxtb16(upper_taps, taps, "ror #8")
                self._multiply(lower + 1, values, upper_taps or taps)
            code.sxtb16(taps, taps)
            self._multiply(lower, values, taps)

    def _multiply(self, channel: int, values: Sequence[Register], taps: Register) -> None:
        for row, pair in zip(reversed(self.sums), values, strict=True):
            self._add(row[channel], pair, taps)

    def _add(self, total: Register, values: Register, taps: Register) -> None:
        if total in self.highs:
            self.code.smlald(total, self.highs[total], values, taps)
        else:
            self.code.smlad(total, values, taps, self.starts.pop(total, total))

    def _next_word(self) -> Address:
        return self._word(self.stream, next(self.words))

    def _next_in_a_row(self) -> Address:
        """The next word by its offset: an M4 does not overlap a load with one that has moved its base."""
        return self.stream.at(next(self.words), _REACH)

    def _word(self, cursor: Cursor, offset: int, is_next: bool = True) -> Address:
        return cursor.stream(offset, self.shape.band.cpu.timing) if is_next else cursor.at(offset, _REACH)

    def _part_sums(self) -> None:
        """Leaves each channel's own sum in 32 bits, scaled as its finish expects."""
        code = self.code
        for total, high in self.highs.items():
            code.cmp(high, total, "asr #31")
            code.itt("ne")
            code.mvnne(total, 2**31)
            code.eorne(total, total, high, "asr #31")
        if self.shape.shares_halfwords:
            for row in self.sums:
                part_shared_sums(code, row, self.shape.finishes[1])

    def _finish(self, output_move: int) -> None:
        code, loops, geometry = self.code, self.loops, self.shape.band.geometry
        output, results = self.shape.finishes[0].plan.output, Cursor(code, loops.output)
        code.ldr(loops.output, loops.next_output)
        free = self.temporaries[:0:-1]  # the more of them are in use, the more loads can go together
        for channel, totals in enumerate(zip(*self.sums, strict=True)):
            finish = self.shape.finishes[channel % 2]
            constants = [
                self._load(name, machine, loops.shared.get((channel % 2, name)) or self._next_in_a_row())
                for name, machine in zip(finish.parameters(), free, strict=False)
            ]
            free = [*free[len(constants) :], *(each.machine for each in (*constants, *totals))]
            for total in totals:
                finish.apply(code, total, constants)
            for pixel, total in enumerate(totals):
                offset = pixel * geometry.output_step + channel * output.bytes
                code.emit(f"str{output.suffix}", total, results.at(offset, _REACH))
        results.move_to(output_move)
        code.emit("str", loops.output, loops.next_output)

    def _load(self, name: str, machine: str, address: Address) -> Register:
        self.code.ldr(register := self.code.register(name, machine), address)
        return register
