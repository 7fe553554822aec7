"""The loops of Helium tiles that hold their filters: over groups of four channels, and then along the run."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import chain, cycle

import numpy as np

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, WORD_REACH, Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES, VectorFinish, packed_parameters
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Tiles, side_by_side
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Register, at, post
from tvm_cmsis_ext.machine.overlap import (
    Turn,
    aside,
    overlap_counts,
    overlapped_hardware_turns,
    overlapped_loop,
)

_FEWEST_OVERLAPPED = 64  # groups in a whole layer, each of which saves about 7 cycles


class GroupTiles(Tiles):
    """Tiles that take a group of four channels at a time. Its parameters follow its filters."""

    operator = "depthwise"
    arguments: tuple[str, ...] = (*ARGUMENTS, "channels")
    may_split = False
    rereads_weights = False

    @property
    def summary(self) -> str:
        return "Depthwise {}x{}, four channels at a time.".format(*self.band.geometry.window.kernel)

    @property
    def groups(self) -> float:
        """How many groups a block has, on average."""
        return -(-self.band.geometry.filters // LANES) / self.band.blocks

    @cached_property
    def finish(self) -> VectorFinish:
        return VectorFinish.of(self.plan)

    @cached_property
    def filter_bytes(self) -> int:
        """The size of a group's weights, which its parameters follow."""
        return self._filters(range(1)).size

    @abstractmethod
    def _filters(self, channels: range) -> np.ndarray:
        """The weights of each group of four channels."""

    @abstractmethod
    def _emit(self, code: Routine, run_lengths: frozenset[int]) -> None: ...

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        pairs, singles = divmod(pixels, 2)
        return overlap_counts("groups", self.groups) | overlap_counts("pairs", pairs) | {"singles": singles}

    @property
    def overlaps_groups(self) -> bool:
        """Whether a group's last finish overlaps the next group's start. That takes a tile's worth of code,
        and a partial group's mask would have to change between the two."""
        geometry = self.band.geometry
        is_frequent = (
            geometry.output_height * geometry.filters >= _FEWEST_OVERLAPPED * LANES * self.band.lines
        )
        return is_frequent and self.filters >= 4 * LANES and geometry.filters % LANES == 0

    def pack(self, channels: range) -> bytes:
        parameters = packed_parameters(self.plan, self.finish.parameters, channels)
        return side_by_side([self._filters(channels), parameters])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(self.summary)
        with code.reorderable():
            self._emit(code, run_lengths)
        return code


class GroupLoop(ABC):
    """The loop over a block's groups of four channels."""

    channel_bytes: int  # between two channels in the band

    def __init__(self, code: Routine, tiles: GroupTiles, run_lengths: frozenset[int], weights: str) -> None:
        self.code, self.tiles, self.geometry, self.run_lengths = code, tiles, tiles.band.geometry, run_lengths
        self.output, self.weights = code.registers(output="r1", weights=weights)
        self.channels_left = code.register("channels_left", "r7")
        self.tile_bytes = tiles.pixel_multiple * tiles.band.pixel_bytes
        self.stream = Cursor(code, self.weights)
        self.has_partial_group = self.geometry.filters % LANES > 0

    @cached_property
    def _period(self) -> list[list[int]]:
        """The input channel of each lane, for the groups until lanes meet channels in the same way again."""
        multiplier = self.geometry.group_filters
        lanes = range(math.lcm(multiplier, LANES))
        return [[lane // multiplier for lane in lanes[first : first + LANES]] for first in lanes[::LANES]]

    def _distances(self, anchors: list[int]) -> list[int]:
        """The bytes from each of a period's places in the band to the next one."""
        return np.diff([*anchors, anchors[0] + self.channel_bytes * (self._period[-1][-1] + 1)]).tolist()

    def _each_group(self, group: Callable[[int], Turn]) -> None:
        code, turns = self.code, [group(index) for index in range(len(self._period))]
        end = code.new_label("end")

        def close(top: str, condition: str = "gt") -> None:
            code.subs(self.channels_left, self.channels_left, LANES)
            code.emit(f"b{condition}", top)

        code.ldr(self.channels_left, code.stack_argument(4))
        if len(turns) == 1 and turns[0].end and self.tiles.overlaps_groups:
            overlapped_loop(code, "groups", turns[0], close)
            return
        with code.repeated("groups"), code.repeated(1 / len(turns)):
            top = code.place(code.new_label("group"))
            for turn in turns:
                code.lines += chain(*turn)
                close(*((top, "gt") if turn is turns[-1] else (end, "le")))
        code.place(end)

    def enable_channels(self) -> None:
        if self.has_partial_group:
            self.code.vctp_32(self.channels_left)

    def load_parameter(self, vector: Register, name: str) -> Register:
        offset = self.tiles.filter_bytes + 16 * self.tiles.finish.parameters.index(name)
        self.code.vldrw_u32(vector, self.stream.at(offset, WORD_REACH))
        return vector

    def move_to_next_weights(self) -> None:
        self.stream.move_to(self.tiles.filter_bytes + 16 * len(self.tiles.finish.parameters))
        self.stream.position = 0

    def store(self, results: list[Register], outputs: list[Register], step: int) -> None:
        """Stores each result, and moves its pointer on by `step`."""
        is_near = step in VECTOR_REACH
        addresses = [post(each, step) if is_near else at(each) for each in outputs]
        self.tiles.finish.store(self.code, results, addresses, self.has_partial_group)
        for output in () if is_near else outputs:
            self.code.add_constant(output, output, step)


class PixelPairs(GroupLoop):
    """Sums and finishes two pixels at a time, in parts, so that a tile can overlap the finish before it."""

    patch: Register  # its pointer to the band, unless it has other ways to `_point_at` that and `_move_by`
    spare: Register  # a core register that is free between two tiles' sums
    temporaries: list[Register]  # the vectors that a finish may use: two or more if it fixes ties

    def __init__(self, code: Routine, tiles: GroupTiles, run_lengths: frozenset[int]) -> None:
        super().__init__(code, tiles, run_lengths, weights="r2")
        self.rewind = code.register("rewind", "r0")  # from the end of the run to its start
        self.zero_point, self.pixels = code.registers(zero_point="r4", count="r9")
        self.outputs = code.numbered("output", ("r3", "r5"))
        self.results = code.numbered("result", ("q0", "q1"))

    def _anchor(self, channels: list[int]) -> int:
        """Where a tile's pointer to the band starts, from its first patch."""
        return 0

    def _point_at(self, address: Register) -> None:
        self.code.mov(self.patch, address)

    def _move_by(self, distance: Register) -> None:
        self.code.add(self.patch, self.patch, distance)

    @abstractmethod
    def _start_group(self, channels: list[int]) -> None:
        """Begins a group whose lanes read the input `channels`."""

    @abstractmethod
    def _tile(self, pixels: int) -> Turn:
        """Sums, finishes and moves on to the next tile. Its start is what may interleave with a finish."""

    def emit(self) -> None:
        code, patches, tiles = self.code, self.code.register("patches", "r0"), self.spare
        code.mov(self.pixels, code.register("pixels", "r3"))
        self.tiles.finish.load_zero_point(code, self.zero_point)
        code.add_constant(patches, patches, self._anchor(self._period[0]))
        self._point_at(patches)
        code.add(tiles, self.pixels, 1)
        code.lsr(tiles, tiles, 1)
        code.load_constant(self.rewind, -self.tile_bytes)
        code.mul(self.rewind, self.rewind, tiles)
        self._each_group(self._group)

    def _group(self, group: int) -> Turn:
        """A group's turn, which starts as its first tile does and ends as its last."""
        code, geometry = self.code, self.geometry
        with aside(code) as start:
            self.enable_channels()
            self._start_group(self._period[group])
            code.mov(self.outputs[0], self.output)
            code.add_constant(self.outputs[1], self.output, geometry.output_step)
            code.add(self.output, self.output, LANES * geometry.output.bytes)
        run = self._along_run()
        with aside(code) as end:
            distances = self._distances([self._anchor(channels) for channels in self._period])
            code.add_constant(self.spare, self.rewind, distances[group])
            self._move_by(self.spare)
            self.move_to_next_weights()
        if not run.end:
            return Turn([], [*start, *run.middle, *end], [])
        return Turn([*start, *run.start], run.middle, [*run.end, *end])

    def _along_run(self) -> Turn:
        code, run_lengths = self.code, self.run_lengths
        odd, end = code.new_label("odd"), code.new_label("even")
        with aside(code) as halving:
            code.lsrs(LR, self.pixels, 1)
        tile = self._tile(2)
        with aside(code) as loop:
            overlapped_hardware_turns(code, "pairs", LR, tile)
        if not any(length % 2 for length in run_lengths):
            return Turn([*halving, *tile.start], loop, tile.end)
        with aside(code) as whole:
            if max(run_lengths) > 1:
                code.lines += halving
                if 1 in run_lengths:
                    code.beq(odd)
                with code.repeated("pairs_entered"):
                    code.lines += chain(tile.start, loop, tile.end)
            code.tst(self.pixels, 1)
            code.beq(end)
            code.place(odd)
            with code.repeated("singles"):
                code.lines += chain(*self._tile(1))
            code.place(end)
        return Turn([], whole, [])

    def _finish(self, pixels: int) -> None:
        code, finish, free = self.code, self.tiles.finish, self.temporaries
        results, outputs = self.results[:pixels], self.outputs[:pixels]
        slots = cycle(free[:-1] if finish.fixes_ties else free)
        finish.requantize(
            code, results, lambda name: self.load_parameter(next(slots), name), self.zero_point, free[-1]
        )
        finish.clamp(code, results, next(slots), self.spare)
        self.stream.move_to(0)
        self.store(results, outputs, 2 * self.geometry.output_step)
