"""Thumb-1 tiles for int8 convolutions, in which each `muls` makes two products and adds them:

    (x0 + (x1 << 16)) * (w1 + (w0 << 16))  =  x0 * w1 + ((x0 * w0 + x1 * w1) << 16)

`asrs` takes the upper half, and leaves in the carry what a negative lower half has borrowed from it.
A run's inputs are spread into such pairs once, and so is each filter in turn. A step holds three pairs of
weights, and meets the three pairs of each pixel of a tile, which lie side by side:

    workspace    filter | tile 0: plane 0, plane 1, ... | tile 1 ...
    plane        three pairs of column 0, three of column 1, ...
"""

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.estimating import EstimatingFinish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.finish import SUM_REGISTERS, ThumbFinish
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.loops import Variable, until
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Tiles, side_by_side, words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register

_STEP = 3  # pairs
_STEP_BYTES = 4 * _STEP
_WORD_REACH, _BYTE_REACH = scalar_reach(Isa.THUMB1, 4), scalar_reach(Isa.THUMB1, 1)
_EVEN_BYTES, _SIGNS = 0x00FF00FF, 0x80808080


@dataclass(frozen=True, eq=False)
class ThumbPairs(Tiles):
    width: int  # the pixels of a tile
    span: int  # the columns of a patch, which its neighbours share; or 1, to take each patch as a column
    unrolled: int  # the most planes in a loop's body

    arguments = (*ARGUMENTS, "workspace")
    rereads_weights = False

    @property
    def pixel_multiple(self) -> int:
        return self.width

    @cached_property
    def finish(self) -> ThumbFinish:
        plan = self.plan
        return EstimatingFinish(plan) if EstimatingFinish.suits(plan) else ThumbFinish(plan)

    @cached_property
    def column_values(self) -> int:
        return len(self.band.taps()) // self.span

    @property
    def column_pairs(self) -> int:
        return -(-self.column_values // 2)

    @property
    def is_aligned(self) -> bool:
        """Columns are whole words, which give the pairs of their even and of their odd bytes."""
        steps = [self.column_values, self.band.pixel_bytes]
        if not self.band.scratch_bytes(1):
            steps.append(self.band.geometry.channels)
        return not any(step % 4 for step in steps)

    @property
    def plane_bytes(self) -> int:
        return (self.width + self.span - 1) * _STEP_BYTES

    @property
    def planes(self) -> int:
        return -(-self.column_pairs // _STEP)

    @property
    def filter_words(self) -> int:
        """The words of one filter's weights in flash, before they are spread."""
        return -(-self.span * self.column_pairs // 2)

    @property
    def fits_halves(self) -> bool:
        """Only two products of -128 and -128 overflow their half."""
        filters = self.plan.filters
        if self.plan.avoids_lowest_weight.all():
            return True
        return not (self._pairs(range(len(filters)))[0] == -128).all(axis=-1).any()

    def workspace_bytes(self, run: int) -> int:
        return 8 * self.filter_words + -(-run // self.width) * self.planes * self.plane_bytes

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        tiles = -(-pixels // self.width)
        columns = pixels / tiles + self.span - 1
        full, rest = (each / tiles for each in divmod(pixels, self.width))
        return {"tiles": tiles, "columns": columns, "full": full, "rest": rest} | self.finish.counts(
            pixels * self.filters
        )

    def _pairs(self, channels: range) -> tuple[np.ndarray, np.ndarray]:
        """[channel][pair][lower, upper] in the order of the steps, and which pairs start a step."""
        columns: np.ndarray = self._patch_weights(channels, 1).reshape(len(channels), self.span, -1)
        columns = np.pad(columns, ((0, 0), (0, 0), (0, self.column_values % 2)))
        if self.is_aligned:
            columns = columns.reshape(len(channels), -1, 2, 2).swapaxes(2, 3)
        column, pair = np.divmod(np.arange(self.span * self.column_pairs), self.column_pairs)
        order = np.lexsort((column, pair // _STEP))
        return columns.reshape(len(channels), -1, 2)[:, order, ::-1], pair[order] % _STEP == 0

    def pack(self, channels: range) -> bytes:
        """For each channel: its bias, its weights made unsigned, and the finish's constants."""
        pairs, starts_step = self._pairs(channels)
        carriers = pairs[:, starts_step].astype(np.int64) @ [1, 1 << 16]  # see `_Run._dot`
        bias = self.finish.bias[channels] - carriers.sum(axis=1)
        pairs = np.pad(pairs, ((0, 0), (0, pairs.shape[1] % 2), (0, 0)))
        weights = pairs.reshape(len(channels), -1, 2, 2).swapaxes(2, 3) + 128
        return side_by_side([words(bias[:, None]), weights, self.finish.pack(channels)])

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        return frozenset([self.width + any(length % self.width for length in run_lengths)])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        taps = self.span * self.column_values
        code = self._begin(f"{self.filters} channels of each pixel, from {taps} values taken in pairs.")
        self.finish.begin_routine(code)
        _Run(code, self, is_ragged=any(length % self.width for length in run_lengths)).emit()
        return code


class _Run:
    """Emits a call. If it `is_ragged`, its last tile may lack pixels, whose sums are dropped."""

    def __init__(self, code: Routine, tiles: ThumbPairs, is_ragged: bool) -> None:
        self.code, self.tiles, self.is_ragged = code, tiles, is_ragged
        self.patch, self.output, self.stream = code.registers(patch="r0", output="r1", weights="r2")
        self.pairs = code.register("pairs", "r1")
        self.workspace, self.output_step = code.stack_argument(4), tiles.band.geometry.output_step
        self.sums = code.numbered("sum", SUM_REGISTERS[: tiles.width])
        unused = iter(code.numbered("kept", SUM_REGISTERS[tiles.width :]))
        self.end, self.output_end, self.next_output = (Variable(code, next(unused, None)) for _ in range(3))
        self.first_output, self.run_bytes, self.bias, self.constants, self.last, self.last_full = (
            Variable(code) for _ in range(6)
        )

    def emit(self) -> None:
        code, tiles = self.code, self.tiles
        count, spare = code.registers(count="r3", spare="r4")
        self.first_output.set(self.output)
        self.constants.set(self.stream)
        self.last.set_past(self.stream, tiles.block_bytes, spare)
        code.load_constant(spare, self.output_step)
        code.muls(spare, count)
        self.run_bytes.set(spare)
        self._spread_inputs(count)
        self.constants.load(self.stream)
        with code.repeated(tiles.filters):
            top = code.place(code.new_label("channel"))
            self._spread_filter()
            self._channel()
            code.cmp(self.stream, self.last.read(spare))
            code.branch("ne", top)

    def _spread_inputs(self, count: Register) -> None:
        code, tiles, halo = self.code, self.tiles, self.tiles.span - 1
        columns, spare = code.registers(columns="r2", spare="r4")
        code.ldr(self.pairs, self.workspace)
        code.add_constant(self.pairs, self.pairs, 8 * tiles.filter_words, spare)
        if tiles.is_aligned:
            code.load_constant(code.register("signs", "r6"), _SIGNS)
            self._load_masks(spare)
            code.mov(code.register("offset", "r8"), spare)
        with code.repeated("tiles"):
            top = code.place(code.new_label("spread"))
            code.movs(columns, tiles.width + halo)
            code.subs(count, tiles.width)
            if self.is_ragged:
                code.bge(full := code.new_label("full"))
                code.adds(columns, columns, count)
                code.place(full)
            with code.countdown("column", columns, times="columns"):
                self._spread_column()
            code.add_constant(self.patch, self.patch, -halo * tiles.band.pixel_bytes, spare)
            code.add_constant(self.pairs, self.pairs, (tiles.planes - 1) * tiles.plane_bytes, spare)
            code.cmp(count, 1)
            code.branch("ge", top)

    def _spread_column(self) -> None:
        code, tiles = self.code, self.tiles
        first, second = code.registers(first="r4", second="r5")
        source, target = Cursor(code, self.patch, second), Cursor(code, self.pairs, second)

        def store(value: Register, pair: int) -> None:
            plane, place = divmod(pair, _STEP)
            code.emit("str", value, target.at(plane * tiles.plane_bytes + 4 * place, _WORD_REACH))

        def spread(pairs: range) -> None:
            for pair in pairs[:: 1 + tiles.is_aligned]:
                if tiles.is_aligned:
                    code.ldm(Past(self.patch), [first])
                    source.position += 4
                    code.eors(first, code.register("signs", "r6"))
                    self._split(first, second, code.register("offset", "r8"))
                    store(first, pair)
                    store(second, pair + 1)
                    continue
                for place, value in enumerate((first, second), 2 * pair):
                    code.ldrb(value, source.at(place, _BYTE_REACH))
                    code.sxtb(value, value)
                code.lsls(second, second, 16)
                code.adds(first, first, second)
                store(first, pair)

        chunk = 2 * _STEP  # pairs that are whole words and whole planes
        chunks = tiles.column_pairs // chunk
        loop = partial(
            until,
            Variable(code, code.register("end", "r9")),
            {source: 2 * chunk, target: 2 * tiles.plane_bytes},
            second,
        )
        for some in unroll(chunks, 1, loop) if chunks else ():
            spread(range(chunk * some.start, chunk * some.stop))
        spread(range(chunk * chunks, tiles.column_pairs))
        source.move_to(tiles.band.pixel_bytes)
        target.move_to(_STEP_BYTES)

    def _load_masks(self, offset: Register) -> None:
        """The mask for `_split`, and what makes both of its halves signed."""
        self.code.load_constant(self.code.register("mask", "r7"), _EVEN_BYTES)
        self.code.load_constant(offset, _SIGNS & _EVEN_BYTES)
        self.code.negs(offset, offset)

    def _split(self, even: Register, odd: Register, offset: Register) -> None:
        """Makes two signed pairs from the four unsigned bytes in `even`."""
        self.code.lsrs(odd, even, 8)
        for pair in (even, odd):
            self.code.ands(pair, self.code.register("mask", "r7"))
            self.code.add(pair, offset)

    def _spread_filter(self) -> None:
        """Leaves `pairs` at the first tile."""
        code, values = self.code, self.code.numbered("value", ("r3", "r4", "r5", "r6"))
        offset, stream = code.register("offset", "r0"), Cursor(code, self.stream)
        code.ldm(Past(self.stream), [offset])
        self.bias.set(offset)
        code.ldr(self.pairs, self.workspace)
        self._load_masks(offset)

        def spread(count: int) -> None:
            code.ldm(Past(self.stream), values[: 2 * count : 2])
            stream.position += 4 * count
            for word in range(count):
                self._split(values[2 * word], values[2 * word + 1], offset)
            code.stm(Past(self.pairs), values[: 2 * count])

        doubles, single = divmod(self.tiles.filter_words, 2)
        loop = partial(until, Variable(code, code.register("end", "r9")), {stream: 8}, values[0])
        for some in unroll(doubles, 4, loop):
            for _ in some:
                spread(2)
        if single:
            spread(1)

    def _channel(self) -> None:
        code, finish, (value, spare) = (
            self.code,
            self.tiles.finish,
            self.code.registers(value="r3", part="r4"),
        )
        self.constants.set(self.stream)
        code.movs(self.patch, self.pairs)
        self.first_output.load(self.output)
        self.next_output.set(self.output)
        code.adds(value, self.output, finish.plan.output.bytes)
        self.first_output.set(value)
        code.add(self.output, self.run_bytes.read(spare))
        self.output_end.set(self.output)
        if self.is_ragged:
            code.add_constant(self.output, self.output, -len(self.sums) * self.output_step, spare)
            self.last_full.set(self.output)
        with code.repeated("tiles"):
            top, done = code.place(code.new_label("tile")), code.new_label("done")
            self._tile()
            self.constants.load(self.stream)
            self.next_output.load(self.output)
            if finish.takes_r0:
                self.end.set(self.patch)
            finish.begin_channels(code)
            finish.begin_channel(code, self.sums)
            if self.is_ragged:
                code.cmp(self.output, self.last_full.read(spare))
                code.bls(full := code.new_label("full"))
                self._finish_ragged(done)
                code.place(full)
            output = Cursor(code, self.output, spare)
            with code.repeated("full"):
                for pixel, total in enumerate(self.sums):
                    finish.store(code, total, output, pixel * self.output_step)
            output.move_to(len(self.sums) * self.output_step)
            self.next_output.set(self.output)
            if finish.takes_r0:
                self.end.load(self.patch)
            code.cmp(self.output, self.output_end.read(spare))
            code.branch("ne", top)
        code.place(done)

    def _finish_ragged(self, done: str) -> None:
        """A pixel at a time, with the sums moving down."""
        code, spare = self.code, self.code.register("part", "r4")
        with code.repeated("rest"):
            top, output = code.place(code.new_label("ragged")), Cursor(code, self.output, spare)
            self.tiles.finish.store(code, self.sums[0], output, 0)
            output.move_to(self.output_step)
            for total, later in pairwise(self.sums):
                code.mov(total, later)
            code.cmp(self.output, self.output_end.read(spare))
            code.bne(top)
        code.b(done)

    def _tile(self) -> None:
        code, tiles, spare = self.code, self.tiles, self.code.register("value", "r3")
        self.bias.load(spare)
        for total in self.sums:
            code.mov(total, spare)
        code.ldr(self.pairs, self.workspace)
        patch, (whole, rest) = Cursor(code, self.patch), divmod(tiles.column_pairs, _STEP)
        for planes in unroll(
            whole, tiles.unrolled, partial(until, self.end, {patch: tiles.plane_bytes}, spare)
        ):
            for plane in planes:
                self._plane(patch, plane, _STEP)
        if rest:
            self._plane(patch, whole, rest)
        patch.move_to(tiles.planes * tiles.plane_bytes)

    def _plane(self, patch: Cursor, plane: int, pairs: int) -> None:
        code = self.code
        inputs, weights = code.numbered("x", ("r2", "r3", "r4")), code.numbered("w", ("r5", "r6", "r7"))
        for column in range(self.tiles.span):
            code.ldm(Past(self.pairs), weights[:pairs])
            for pixel, total in enumerate(self.sums):
                start = plane * self.tiles.plane_bytes + (column + pixel) * _STEP_BYTES
                if pairs == _STEP:
                    patch.move_to(start)
                    code.ldm(Past(self.patch), inputs)
                    patch.position += _STEP_BYTES
                else:
                    for pair, value in enumerate(inputs[:pairs]):
                        code.ldr(value, patch.at(start + 4 * pair, _WORD_REACH))
                self._dot(total, inputs[:pairs], weights)

    def _dot(self, total: Register, inputs: list[Register], weights: list[Register]) -> None:
        """The first carry has no addend of its own, so it takes a weight, which the bias cancels."""
        for value, weight in zip(inputs, weights, strict=False):
            self.code.muls(value, weight)
            self.code.asrs(value, value, 16)
            self.code.adcs(inputs[0], weight if value is inputs[0] else value)
        self.code.add(total, inputs[0])
