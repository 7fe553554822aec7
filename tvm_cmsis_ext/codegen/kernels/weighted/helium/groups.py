"""The loops around a Helium depthwise tile: over groups of four channels, and inside it along the run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from itertools import chain, cycle

import numpy as np

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES, VectorFinish, packed_parameters
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Tiles, side_by_side
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Register, at, post
from tvm_cmsis_ext.machine.overlap import Turn, aside, overlap_counts, overlapped_hardware_loop

WORD_REACH = range(-508, 509, 4)  # the offsets that a load of words can encode, gather or not


class GroupTiles(Tiles):
    """A tile's two pixels are side by side or, if the band has two lines, one above the other."""

    operator = "depthwise"
    may_split = False

    @property
    def arguments(self) -> tuple[str, ...]:
        return (*ARGUMENTS, "channels", "lines")

    @property
    def pixel_multiple(self) -> int:
        return 2 // self.band.lines

    @cached_property
    def finish(self) -> VectorFinish:
        return VectorFinish.of(self.requantization)

    @cached_property
    def filter_bytes(self) -> int:
        """The size of a group's weights, which its parameters follow."""
        return self._filters(range(1)).size

    @abstractmethod
    def _filters(self, channels: range) -> np.ndarray:
        """The weights of each group of four channels."""

    @abstractmethod
    def _groups(self, code: Routine) -> "Groups": ...

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        pairs, singles = divmod(pixels * lines, 2) if lines == self.band.lines else (0, pixels)
        groups = -(-self.band.geometry.filters // LANES) / self.band.blocks
        stacked = groups * (lines == 2)
        counts = {"groups": groups - stacked, "stacked_groups": stacked, "singles": singles}
        return counts | overlap_counts("pairs", pairs)

    def weight_reads(self, pixels: int, lines: int) -> float:
        return 1

    def pack(self, channels: range) -> bytes:
        parameters = packed_parameters(self.requantization, self.finish.parameters, channels)
        return side_by_side([self._filters(channels), parameters])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        height, width = self.band.geometry.window.kernel
        summary = f"Depthwise {height}x{width}, four channels at a time."
        code = self._begin(summary)
        with code.reorderable():
            self._groups(code).emit(run_lengths)
        return code


class Groups(ABC):
    """A tile is emitted in three parts, so that the first can overlap the finish of the tile before."""

    channel_bytes: int  # between two channels in the band
    temporaries: list[Register]  # the vectors that a finish may use: two or more if it fixes ties

    def __init__(self, code: Routine, tiles: GroupTiles) -> None:
        self.code, self.tiles, self.geometry = code, tiles, tiles.band.geometry
        self.patches, self.output, self.weights = code.registers(patches="r0", output="r1", weights="r2")
        self.zero_point, self.pixels, self.spare = code.registers(zero_point="r4", count="r9", spare="r11")
        self.rewind = code.register("rewind", "r0")  # from the end of the run to its start
        self.outputs = code.numbered("output", ("r3", "r5"))
        self.results = code.numbered("result", ("q0", "q1"))
        self.tile_bytes = tiles.pixel_multiple * tiles.band.pixel_bytes
        self.stream = Cursor(code, self.weights)
        self.has_partial_group = self.geometry.filters % LANES > 0

    def _anchor(self, channels: list[int]) -> int:
        """Where a tile's pointer to the band starts, from its first patch."""
        return 0

    @abstractmethod
    def _point_at(self, address: Register) -> None: ...

    @abstractmethod
    def _move_by(self, distance: Register) -> None: ...

    @abstractmethod
    def _start_group(self, channels: list[int]) -> None:
        """Begins a group whose lanes read the input `channels`."""

    @abstractmethod
    def _start_tile(self, pixels: int) -> None:
        """Emits as much of a tile's sums as is worth interleaving with a finish."""

    @abstractmethod
    def _sum(self, pixels: int) -> None:
        """Completes a tile's sums, and moves on to the next tile."""

    def _collect(self, pixels: int) -> None:  # noqa: B027
        """Brings into the results what is not there yet."""

    def emit(self, run_lengths: frozenset[int]) -> None:
        code = self.code
        code.mov(self.pixels, code.register("pixels", "r3"))
        code.load_constant(self.zero_point, self.tiles.finish.zero_point)
        self._find_first_group()
        if self.tiles.band.lines == 1:
            self._each_group(partial(self._side_by_side, run_lengths), "groups")
            return
        code.ldr(self.spare, code.stack_argument(5))
        code.cmp(self.spare, 1)
        code.beq(one_line := code.new_label("one_line"))
        self._each_group(self._stacked, "stacked_groups")
        code.b(end := code.new_label("end"))
        code.place(one_line)
        self._each_group(self._singles, "groups")
        code.place(end)

    @cached_property
    def _period(self) -> list[list[int]]:
        """The input channel of each lane, for the groups until lanes meet channels in the same way again."""
        multiplier = self.geometry.group_filters
        lanes = range(math.lcm(multiplier, LANES))
        return [[lane // multiplier for lane in lanes[first : first + LANES]] for first in lanes[::LANES]]

    def _find_first_group(self) -> None:
        code, tiles = self.code, self.pixels
        code.add_constant(self.patches, self.patches, self._anchor(self._period[0]))
        self._point_at(self.patches)
        if self.tiles.pixel_multiple == 2:
            code.add(tiles := self.spare, self.pixels, 1)
            code.lsr(tiles, tiles, 1)
        code.load_constant(self.rewind, -self.tile_bytes)
        code.mul(self.rewind, self.rewind, tiles)

    def _each_group(self, along_run: Callable[[], None], times: str) -> None:
        code, tiles, geometry = self.code, self.tiles, self.geometry
        code.ldr(channels_left := code.register("channels_left", "r7"), code.stack_argument(4))
        below = geometry.output_width * geometry.filters * geometry.output.bytes
        period, anchors = len(self._period), [self._anchor(channels) for channels in self._period]
        anchors.append(anchors[0] + self.channel_bytes * (self._period[-1][-1] + 1))
        top, end = code.new_label("group"), code.new_label("end")
        with code.repeated(times), code.repeated(1 / period):
            code.place(top)
            for group, channels in enumerate(self._period):
                if self.has_partial_group:
                    code.vctp_32(channels_left)
                self._start_group(channels)
                code.mov(self.outputs[0], self.output)
                code.add_constant(
                    self.outputs[1], self.output, below if tiles.band.lines == 2 else geometry.output_step
                )
                code.add(self.output, self.output, LANES * geometry.output.bytes)
                along_run()
                code.add_constant(self.spare, self.rewind, anchors[group + 1] - anchors[group])
                self._move_by(self.spare)
                group_bytes = tiles.filter_bytes + 16 * len(tiles.finish.parameters)
                code.add_constant(self.weights, self.weights, group_bytes)
                code.subs(channels_left, channels_left, LANES)
                if group < period - 1:
                    code.ble(end)
            code.bgt(top)
        code.place(end)

    def _side_by_side(self, run_lengths: frozenset[int]) -> None:
        code, odd, end = self.code, self.code.new_label("odd"), self.code.new_label("even")
        if max(run_lengths) > 1:
            code.lsrs(LR, self.pixels, 1)
            if 1 in run_lengths:
                code.beq(odd)
            self._pairs(LR)
        if any(length % 2 for length in run_lengths):
            code.tst(self.pixels, 1)
            code.beq(end)
            code.place(odd)
            with code.repeated("singles"):
                code.lines += chain(*self._tile(1))
            code.place(end)

    def _stacked(self) -> None:
        self._pairs(self.pixels)

    def _pairs(self, count: Register) -> None:
        turn = self._tile(2)
        overlapped_hardware_loop(self.code, "pairs", count, turn)

    def _singles(self) -> None:
        with self.code.hardware_loop("single", self.pixels, times="singles"):
            self.code.lines += chain(*self._tile(1))

    def _tile(self, pixels: int) -> Turn:
        with aside(self.code) as start:
            self._start_tile(pixels)
        with aside(self.code) as middle:
            self._sum(pixels)
        with aside(self.code) as end:
            self._collect(pixels)
            self._finish(self.results[:pixels], self.outputs[:pixels])
        return Turn(start, middle, end)

    def _finish(self, results: list[Register], outputs: list[Register]) -> None:
        code, finish, free = self.code, self.tiles.finish, self.temporaries
        slots = cycle(free[:-1] if finish.fixes_ties else free)

        def fetch(name: str) -> Register:
            offset = self.tiles.filter_bytes + 16 * finish.parameters.index(name)
            code.vldrw_u32(vector := next(slots), self.stream.at(offset, WORD_REACH))
            return vector

        finish.requantize(code, results, fetch, self.zero_point, spare=free[-1])
        finish.clamp(code, results, next(slots), self.spare)
        self.stream.move_to(0)
        step = self.tiles.pixel_multiple * self.geometry.output_step
        if step in VECTOR_REACH:
            finish.store(code, results, [post(each, step) for each in outputs], self.has_partial_group)
            return
        finish.store(code, results, [at(each) for each in outputs], self.has_partial_group)
        for output in outputs:
            code.add_constant(output, output, step)
