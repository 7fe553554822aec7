"""Helium tiles for depthwise layers whose filters stay in registers: a channel or two cross the whole run.

Their sums wait in a workspace until those of four channels are there. A second loop then finishes them, with
the parameters in registers. Neither loop loads a constant.

    words --gather--> window --vmladav--> sums --strd--> workspace --load--> results

The gather of a 3x3 filter has a row and a column to spare, so it serves two lines and two columns.
"""

from abc import abstractmethod
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, product
from operator import indexOf

import numpy as np

from tvm_cmsis_ext.codegen.cursor import WORD_REACH
from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.gathers import Gathers, load_filter
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import GroupLoop, GroupTiles
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.helium.workspace import PIXEL_BYTES, AnyRun, ShortRun
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Address, Instruction, Register, at, pre
from tvm_cmsis_ext.machine.listing import Line
from tvm_cmsis_ext.machine.overlap import Turn, aside, best_turn, overlap_counts, repeated_turns

_HELD_FILTERS = 4  # vectors
_LONGEST_START = 10  # instructions
_MOST_IN_LINE = 3  # tiles along a run


@dataclass(frozen=True, eq=False)
class HeliumChannels(GroupTiles):
    band: QuadBand

    arguments = (*ARGUMENTS, "channels", "lines", "workspace")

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
        """The columns of output that a gather serves. For the second, the filter is loaded from sooner."""
        band, geometry = self.band, self.band.geometry
        has_room = self.variants == 1 and band.next_pixel_lanes > 0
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
        return -(-self.band.next_pixel_lanes // 4) * 4 * (self.pixel_multiple - 1)

    @cached_property
    def layout(self) -> Layout:
        taps = {"line": self.variants, "step": self.steps, "lane": self.band.element.per_vector}
        return Layout(self.plan.encoding, {"channel": LANES}, taps, "channel step line lane")

    def _filters(self, channels: range) -> np.ndarray:
        taps = np.concatenate([self.band.taps(line) for line in range(self.variants)])
        weights = np.where(taps >= 0, self.plan.filters[channels][:, taps], 0)
        return np.pad(self.layout.pack(grouped(weights, LANES)), ((0, 0), (self.leading_zeros, 0)))

    def workspace_bytes(self, run: int) -> int:
        return (run + -run % self.pixel_multiple) * self.band.lines * PIXEL_BYTES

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

    def _emit(self, code: Routine, run_lengths: frozenset[int]) -> None:
        is_short = len(run_lengths) == 1 and max(run_lengths) <= _MOST_IN_LINE * self.pixel_multiple
        (_InLine if is_short else _Looped)(code, self, run_lengths).emit()


class _Passes(GroupLoop):
    tiles: HeliumChannels
    finishing: AnyRun | ShortRun
    channel_bytes = 4

    def __init__(self, code: Routine, tiles: HeliumChannels, run_lengths: frozenset[int]) -> None:
        super().__init__(code, tiles, run_lengths, weights="r3")
        self.workspace, self.patches = code.registers(workspace="r11", patches="r0")
        self.sums = code.numbered("sum", ("r2", "r4", "r6", "r8", "r10", "r12"))
        self.column_bytes = tiles.band.lines * PIXEL_BYTES
        self.vectors = [f"q{number}" for number in range(8)]
        self.gathers = Gathers(code, tiles.band, self.vectors, spare=self.sums[-1])
        sizes = tiles.steps, tiles.variants, tiles.pixel_multiple, tiles.pass_channels
        places = list(product(*map(range, sizes)))[:_HELD_FILTERS]
        self.held = dict(zip(places, code.numbered("filter", self.vectors[-len(places) :]), strict=True))
        self.windows = code.numbered("window", self.vectors[: -len(places)])
        self.passes = np.reshape(self._period, (-1, tiles.pass_channels)).tolist()  # their input channels
        self.distances = self._distances([self._last_gather(channels) for channels in self.passes])

    def emit(self) -> None:
        self.code.ldr(self.workspace, self.code.stack_argument(6))
        self._set_up()
        self._each_group(self._group)

    @abstractmethod
    def _set_up(self) -> None: ...

    @abstractmethod
    def _pass(self, index: int, lane: int) -> Turn: ...

    @abstractmethod
    def _place(self, offset: int, is_last: bool) -> Address:
        """Where a tile's sums go, at `offset` from its first."""

    def _last_gather(self, channels: list[int]) -> int:
        return self.gathers.offset(channels[-1], self.tiles.steps - 1)

    def _begin_at(self, anchor: int) -> None:
        self.code.mov(self.weights, self.code.register("first_weights", "r2"))
        self.code.add_constant(self.patches, self.patches, anchor)
        self.gathers.point_at(self.patches, self.sums[:4])

    def _group(self, group: int) -> Turn:
        code, count = self.code, LANES // self.tiles.pass_channels
        passes = [self._pass(group * count + index, lane=index * LANES // count) for index in range(count)]
        finish = self.finishing.group()
        with aside(code) as apart:
            code.place(code.new_label("finish"))  # its loads must not pass the stores before them
        lines = [*passes[0].middle, *passes[0].end, *chain(*chain(*passes[1:])), *apart, *finish.start]
        return Turn(passes[0].start, [*lines, *finish.middle], finish.end)

    def _hold_filters(self, lane: int) -> None:
        for place, vector in self.held.items():
            self._load_filter(vector, lane, *place)
        self.stream.move_to(0)

    @staticmethod
    def _longest_start(tile: list[Line]) -> int:
        """The start may overlap the finish before it, so it must not store to the workspace."""
        stores = (isinstance(line, Instruction) and line.mnemonic in ("str", "strd") for line in tile)
        return min(indexOf(stores, True), _LONGEST_START)

    def _tile(self, channels: list[int], lane: int, columns: int) -> None:
        """Every line of the columns that one gather serves."""
        code, tiles, band = self.code, self.tiles, self.tiles.band
        pixels, unused = list(product(range(band.lines), range(columns))), cycle(self.windows)
        # There are registers for three pixels, so a fourth takes the second's once that is stored.
        sums = [self.sums[2 * pair :][: len(channels)] for pair in (0, 1, 2, 1)[: len(pixels)]]
        waiting = list(zip(pixels, sums, strict=True))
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
        line, column = pixel
        address = self._place(column * self.column_bytes + line * PIXEL_BYTES, is_last)
        self.code.emit("strd" if len(sums) == 2 else "str", *sums, address)

    def _load_filter(
        self, vector: Register, lane: int, step: int, line: int, column: int, index: int
    ) -> None:
        tiles = self.tiles
        offset = tiles.leading_zeros + tiles.layout.offset(channel=lane + index, step=step, line=line)
        load_filter(vector, self.stream, offset - column * tiles.band.next_pixel_lanes, tiles.band.element)


class _Looped(_Passes):
    def _set_up(self) -> None:
        code, columns = self.code, self.tiles.pixel_multiple
        self.place, self.rewind, self.more_tiles = code.registers(place="r5", rewind="r0", more_tiles="r9")
        self.ends_on_half = columns == 2 and all(length % 2 and length > 1 for length in self.run_lengths)
        self.finishing = AnyRun(self, self.workspace, self.vectors)
        self.finishing.set_up(pixels := code.register("pixels", "r3"), self.sums[1:5])
        code.sub(self.more_tiles, pixels, 1)  # than the first
        self._begin_at(self._last_gather(self.passes[0]) - self.tile_bytes)
        if columns == 2:
            code.lsr(self.more_tiles, self.more_tiles, 1)
        code.load_constant(self.rewind, -self.tile_bytes)
        code.mla(self.rewind, self.rewind, self.more_tiles, self.rewind)
        code.add_constant(self.rewind, self.rewind, self.distances[0])
        if self.ends_on_half:
            code.sub(self.more_tiles, self.more_tiles, 1)

    def _pass(self, index: int, lane: int) -> Turn:
        code, tiles, channels = self.code, self.tiles, self.passes[index]
        anchor = self._last_gather(channels) - self.tile_bytes
        with aside(code) as start:
            code.add_constant(self.place, self.workspace, 4 * lane - PIXEL_BYTES)
            self._hold_filters(lane)
        with aside(code) as whole:
            self.gathers.start_tile(anchor, self.tile_bytes)
            self._tile(channels, lane, tiles.pixel_multiple)
        turn = best_turn(whole, range(1, self._longest_start(whole) + 1), tiles.band.cpu.timing)
        loop = repeated_turns(
            code, "more_whole_tiles" if self.ends_on_half else "more_tiles", self.more_tiles, turn
        )
        with aside(code) as end:
            if self.ends_on_half:
                self.gathers.start_tile(anchor, self.tile_bytes)
                self._tile(channels, lane, columns=1)
            if further := self.distances[index] - self.distances[0]:
                code.add_constant(self.place, self.rewind, further)
            self.gathers.move_by(self.place if further else self.rewind)
        return Turn([*start, *turn.start], loop, [*turn.end, *end])

    def _place(self, offset: int, is_last: bool) -> Address:
        """The pointer rests on the last pixel of the tile before."""
        return (pre if is_last else at)(self.place, offset + PIXEL_BYTES)


class _InLine(_Passes):
    """For one short length of run. Each gather steps from the one before, even from pass to pass."""

    def _set_up(self) -> None:
        (self.pixels,) = self.run_lengths
        self.columns = range(0, self.pixels, self.tiles.pixel_multiple)  # the first of each tile
        self._begin_at(self._last_gather(self.passes[0]) - self._first_step(0))
        self.finishing = ShortRun(self, self.workspace, self.vectors)
        self.finishing.set_up(self.pixels, self.sums[0])

    def _first_step(self, index: int) -> int:
        return self.distances[index - 1] - (len(self.columns) - 1) * self.tile_bytes

    def _pass(self, index: int, lane: int) -> Turn:
        channels = self.passes[index]
        with aside(self.code) as start:
            self._hold_filters(lane)
        with aside(self.code) as whole:
            for column in self.columns:
                step = self.tile_bytes if column else self._first_step(index)
                self.gathers.start_tile(self._last_gather(channels) - step, step)
                self.first_sum = 4 * lane + column * self.column_bytes
                self._tile(channels, lane, min(self.tiles.pixel_multiple, self.pixels - column))
        cut = self._longest_start(whole)
        return Turn([*start, *whole[:cut]], whole[cut:], [])

    def _place(self, offset: int, is_last: bool) -> Address:
        return at(self.workspace, self.first_sum + offset)
