"""Helium tiles for depthwise layers whose filters stay in registers: a channel or two cross the whole run.

Their sums wait in a workspace until those of four channels are there. A second loop then finishes them, with
the parameters in registers. Neither loop loads a constant.

    words --gather--> window --vmladav--> sums --strd--> workspace --load--> results

The gather of a 3x3 filter has a row and a column to spare, so it serves two lines and two columns.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, product

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.gathers import Gathers, load_filter
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import WORD_REACH, GroupLoop, GroupTiles
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Instruction, Register, at, post, pre
from tvm_cmsis_ext.machine.listing import Line
from tvm_cmsis_ext.machine.overlap import Turn, aside, best_turn, overlap_counts

_HELD_FILTERS = 4  # vectors
_LONGEST_START = 10  # instructions
_MOST_IN_LINE = 3  # tiles along a run
_PIXEL_BYTES = 4 * LANES  # of the workspace, which is laid out as [column][line][channel]


@dataclass(frozen=True, eq=False)
class HeliumChannels(GroupTiles):
    band: QuadBand

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*ARGUMENTS, "channels", "lines", "workspace")

    @property
    def steps(self) -> int:
        """The vectors in a filter."""
        return len(self.band.gathers)

    @property
    def variants(self) -> int:
        """How many times each filter is stored: once for each line that needs its taps in other lanes."""
        return 1 if self.band.is_shifted else self.band.lines

    @cached_property
    def pixel_multiple(self) -> int:
        """The columns of output that a gather serves. For the second, the filter is loaded a word sooner."""
        band, geometry = self.band, self.band.geometry
        has_room = self.variants == band.layers == geometry.pixel_step == 1 and geometry.window.kernel[1] < 4
        # No register is left to move the addresses with, so a tile's two gathers must.
        is_in_reach = 2 * band.pixel_bytes - 4 * (geometry.group_filters == 1) in WORD_REACH
        return 1 + (has_room and is_in_reach and geometry.output_width > 1)

    @property
    def pass_channels(self) -> int:
        """How many channels cross the run together."""
        return 1 + (2 * self.steps * self.variants * self.pixel_multiple <= _HELD_FILTERS)

    @property
    def leading_zeros(self) -> int:
        """The bytes before a group's first filter. The others follow the zeros that end a filter."""
        return 4 * (self.pixel_multiple - 1)

    @cached_property
    def layout(self) -> Layout:
        taps = {"line": self.variants, "step": self.steps, "lane": self.band.element.per_vector}
        return Layout(self.requantization.encoding, {"channel": LANES}, taps, "channel step line lane")

    def _filters(self, channels: range) -> np.ndarray:
        taps = np.concatenate([self.band.taps(line) for line in range(self.variants)])
        weights = np.where(taps >= 0, self.requantization.filters[channels][:, taps], 0)
        return np.pad(self.layout.pack(grouped(weights, LANES)), ((0, 0), (self.leading_zeros, 0)))

    def workspace_bytes(self, run: int) -> int:
        return (run + -run % self.pixel_multiple) * self.band.lines * _PIXEL_BYTES

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        turns = {
            "more_tiles": (pixels - 1) // self.pixel_multiple,
            "more_whole_tiles": pixels // 2 - 1,
            "more_pairs": (pixels * lines - 1) // 2,
        }
        return turns | overlap_counts("groups", self.groups)

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        looped = (_MOST_IN_LINE + 1) * self.pixel_multiple
        return frozenset(min(length, looped + length % self.pixel_multiple) for length in run_lengths)

    def _groups(self, code: Routine) -> GroupLoop:
        return _Passes(code, self)


class _Passes(GroupLoop):
    tiles: HeliumChannels
    channel_bytes = 4

    def __init__(self, code: Routine, tiles: HeliumChannels) -> None:
        super().__init__(code, tiles, weights="r3")
        self.workspace, self.place = code.registers(workspace="r11", place="r5")
        self.more_tiles = code.register("more_tiles", "r9")  # than the first
        self.sums = code.numbered("sum", ("r2", "r4", "r6", "r8", "r10", "r12"))
        self.column_bytes = tiles.band.lines * _PIXEL_BYTES
        self.second_pixel, self.more_pairs = code.slot(8), code.slot()
        self.vectors = [f"q{number}" for number in range(8)]
        self.gathers = Gathers(code, tiles.band, self.vectors, spare=self.sums[-1])
        sizes = tiles.steps, tiles.variants, tiles.pixel_multiple, tiles.pass_channels
        places = list(product(*map(range, sizes)))[:_HELD_FILTERS]
        self.held = dict(zip(places, code.numbered("filter", self.vectors[-len(places) :]), strict=True))
        self.windows = code.numbered("window", self.vectors[: -len(places)])
        self.passes = np.reshape(self._period, (-1, tiles.pass_channels)).tolist()  # their input channels
        self.distances = self._distances([self._anchor(channels) for channels in self.passes])

    def emit(self, run_lengths: frozenset[int]) -> None:
        columns, longest = self.tiles.pixel_multiple, max(run_lengths)
        self.ends_on_half = columns == 2 and all(length % 2 and length > 1 for length in run_lengths)
        is_short = len(run_lengths) == 1 and longest <= _MOST_IN_LINE * columns
        self.more_in_line = (longest - 1) // columns - self.ends_on_half if is_short else None
        self._set_up()
        self._each_group(self._group)

    def _set_up(self) -> None:
        code, patches = self.code, self.code.register("patches", "r0")
        code.mov(self.more_tiles, code.register("pixels", "r3"))
        code.mov(self.weights, code.register("first_weights", "r2"))
        code.ldr(self.workspace, code.stack_argument(6))
        self._find_second_pixel(pixels=self.more_tiles)
        code.add_constant(patches, patches, self._anchor(self.passes[0]))
        self.gathers.point_at(patches, self.sums[:4])
        code.sub(self.more_tiles, self.more_tiles, 1)
        if self.tiles.pixel_multiple == 2:
            code.lsr(self.more_tiles, self.more_tiles, 1)
        code.load_constant(self.rewind, -self.tile_bytes)
        code.mla(self.rewind, self.rewind, self.more_tiles, self.rewind)
        code.add_constant(self.rewind, self.rewind, self.distances[0])
        if self.ends_on_half:
            code.sub(self.more_tiles, self.more_tiles, 1)

    def _find_second_pixel(self, pixels: Register) -> None:
        """The finish takes two pixels at once: one above the other or, in one line, half a run apart."""
        code, geometry = self.code, self.geometry
        to_sums, to_output, more_pairs, lines = self.sums[1:5]
        code.lsr(to_sums, pixels, 1)
        code.load_constant(to_output, geometry.output_step)
        code.mul(to_output, to_output, to_sums)
        code.lsl(to_sums, to_sums, self.column_bytes.bit_length() - 1)
        code.sub(more_pairs, pixels, 1)
        code.lsr(more_pairs, more_pairs, 1)
        if self.tiles.band.lines == 2:
            code.ldr(lines, code.stack_argument(5))
            code.cmp(lines, 1)
            code.beq(found := code.new_label("found"))
            code.mov(to_sums, _PIXEL_BYTES)
            code.load_constant(to_output, geometry.output_width * geometry.filters * geometry.output.bytes)
            code.sub(more_pairs, pixels, 1)
            code.place(found)
        code.add(to_sums, to_sums, self.workspace)
        code.strd(to_sums, to_output, self.second_pixel)
        code.emit("str", more_pairs, self.more_pairs)

    def _anchor(self, channels: list[int]) -> int:
        return self.gathers.offset(channels[-1], self.tiles.steps - 1) - self.tile_bytes

    def _group(self, group: int) -> Turn:
        code, count = self.code, LANES // self.tiles.pass_channels
        passes = [self._pass(group * count + index, lane=index * LANES // count) for index in range(count)]
        finish = self._finish()
        with aside(code) as apart:
            code.place(code.new_label("finish"))  # its loads must not pass the stores before them
        lines = [*passes[0].middle, *passes[0].end, *chain(*chain(*passes[1:])), *apart, *finish.start]
        return Turn(passes[0].start, [*lines, *finish.middle], finish.end)

    def _pass(self, index: int, lane: int) -> Turn:
        code, tiles, channels = self.code, self.tiles, self.passes[index]
        with aside(code) as start:
            code.add_constant(self.place, self.workspace, 4 * lane - _PIXEL_BYTES)
            for place, vector in self.held.items():
                self._load_filter(vector, lane, *place)
            self.stream.move_to(0)
        with aside(code) as whole:
            self._tile(channels, lane, tiles.pixel_multiple)
        # The start may overlap the finish before it, so it must not store to the workspace.
        mnemonics = [line.mnemonic for line in whole if isinstance(line, Instruction)]
        first_store = mnemonics.index("strd" if len(channels) == 2 else "str")
        turn = best_turn(whole, range(1, min(first_store, _LONGEST_START) + 1), tiles.band.cpu.timing)
        if self.more_in_line is None:
            loop = self._repeat(
                "more_whole_tiles" if self.ends_on_half else "more_tiles", self.more_tiles, turn
            )
        else:
            loop = self.more_in_line * [*turn.end, *turn.start]
        with aside(code) as end:
            if self.ends_on_half:
                self._tile(channels, lane, columns=1)
            if further := self.distances[index] - self.distances[0]:
                code.add_constant(self.place, self.rewind, further)
            self.gathers.move_by(self.place if further else self.rewind)
        return Turn([*start, *turn.start], loop, [*turn.end, *end])

    def _tile(self, channels: list[int], lane: int, columns: int) -> None:
        """Every line of the columns that one gather serves."""
        code, tiles, band = self.code, self.tiles, self.tiles.band
        pixels, unused = list(product(range(band.lines), range(columns))), cycle(self.windows)
        # There are registers for three pixels, so a fourth takes the second's once that is stored.
        sums = [self.sums[2 * pair :][: len(channels)] for pair in (0, 1, 2, 1)[: len(pixels)]]
        waiting = list(zip(pixels, sums, strict=True))
        self.gathers.start_tile(self._anchor(channels), self.tile_bytes)
        for step in range(tiles.steps):
            windows = [next(unused) for _ in channels]
            for window, channel in zip(windows, channels, strict=True):
                self.gathers.gather(window, channel, step)
            for (line, column), totals in zip(pixels, sums, strict=True):
                while line == column == 1 and len(waiting) > 2:
                    self._store_sums(*waiting.pop(0), is_last=False)
                for index, window in enumerate(windows):
                    if band.is_shifted and (line, column) == (1, 0):
                        code.vshr_u32(window, window, 8)
                    which = step, line % tiles.variants, column, index
                    if not (weights := self.held.get(which)):
                        weights = next(each for each in unused if each != window)
                        self._load_filter(weights, lane, *which)
                    code.emit(f"vmladav{'a' * bool(step)}.{band.element}", totals[index], window, weights)
        for each in waiting:
            self._store_sums(*each, is_last=each is waiting[-1])
        self.gathers.end_tile()
        self.stream.move_to(0)

    def _store_sums(self, pixel: tuple[int, int], sums: list[Register], is_last: bool) -> None:
        """The pointer rests on the last pixel of the tile before."""
        line, column = pixel
        address = (pre if is_last else at)(self.place, column * self.column_bytes + (line + 1) * _PIXEL_BYTES)
        self.code.emit("strd" if len(sums) == 2 else "str", *sums, address)

    def _load_filter(
        self, vector: Register, lane: int, step: int, line: int, column: int, index: int
    ) -> None:
        tiles = self.tiles
        offset = tiles.leading_zeros + tiles.layout.offset(channel=lane + index, step=step, line=line)
        load_filter(vector, self.stream, offset - column * tiles.band.element.per_word, tiles.band.element)

    def _repeat(self, name: str, count: Register, turn: Turn) -> list[Line]:
        """What runs between the start of the first turn and the end of the last."""
        with aside(self.code) as loop, self.code.hardware_loop(name, count, may_be_zero=True, times=name):
            self.code.lines += [*turn.end, *turn.start]
        return loop

    def _finish(self) -> Turn:
        code, tiles, finish = self.code, self.tiles, self.tiles.finish
        sources = code.numbered("source", ("r5", "r8"))
        outputs = code.numbered("output", ("r2", "r4"))
        zero_point, more_pairs, scalar = code.registers(zero_point="r10", more_pairs="r6", scalar="r12")
        vectors = self.vectors.copy()
        held = {name: code.register(name, vectors.pop()) for name in finish.parameters}
        results, spare = code.numbered("result", vectors[:2]), code.register("spare", vectors[2])
        # Narrowing into another register frees a result for the next load, if no bound needs that register.
        homes = vectors[2 + finish.fixes_ties :][::-1]
        bounds = dict(zip(finish.bounds, code.numbered("bound", homes[: len(finish.bounds)]), strict=False))
        if len(bounds) < len(finish.bounds) and not finish.fixes_ties:
            bounds.clear()
        narrows_apart = finish.narrows and all(each.machine != spare.machine for each in bounds.values())

        def fetch_bound(mnemonic: str) -> Register:
            return bounds.get(mnemonic) or finish.load_bound(code, mnemonic, spare, scalar)

        with aside(code) as start:
            self._enable_channels()
            code.ldrd(sources[1], outputs[1], self.second_pixel)
            code.ldr(more_pairs, self.more_pairs)
            code.mov(sources[0], self.workspace)
            code.mov(outputs[0], self.output)
            code.add(outputs[1], outputs[1], self.output)
            finish.load_zero_point(code, zero_point)
            code.add(self.output, self.output, LANES * self.geometry.output.bytes)
            for name, vector in held.items():
                self._load_parameter(vector, name)
            for mnemonic, vector in bounds.items():
                finish.load_bound(code, mnemonic, vector, scalar)
            self._move_to_next_weights()
        with aside(code) as whole:
            for source, result in zip(sources, results, strict=True):
                code.vldrw_u32(result, post(source, self.column_bytes))
                finish.requantize(code, [result], held.__getitem__, zero_point, spare)
        cuts = range(len(whole) // 2 + 1, len(whole) + 1)
        with aside(code) as stores:
            for result, output in zip(results, outputs, strict=True):
                clamped = [spare if narrows_apart else result]
                finish.clamp_into(code, clamped, [result], fetch_bound)
                self._store(clamped, [output], self.geometry.output_step)
        turn = best_turn([*whole, *stores], cuts, tiles.band.cpu.timing)
        return Turn([*start, *turn.start], self._repeat("more_pairs", more_pairs, turn), turn.end)
