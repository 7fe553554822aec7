"""Helium tiles for depthwise layers: two pixels by four channels, one dot product for each output.

A gather collects one channel's window from a `QuadBand`, and `vmladav` multiplies it by the filter.
Filters that fit one vector stay in registers along the run.

    words --gather--> window --vmladav--> sum0 to sum3 --vmov--> result0, result1
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, product

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.gathers import Gathers, load_filter
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import GroupTiles, PixelPairs
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Lane, Register
from tvm_cmsis_ext.machine.overlap import Turn, aside

_PLACES = list(product(range(2), range(2)))  # of a group's filters, as (half, column)


@dataclass(frozen=True, eq=False)
class HeliumDepthwise(GroupTiles):
    band: QuadBand

    @property
    def steps(self) -> int:
        """The vectors in a filter."""
        return len(self.band.gathers)

    @cached_property
    def layout(self) -> Layout:
        """One vmov fills lanes 0 and 2, and another 1 and 3."""
        taps = {"step": self.steps, "lane": self.band.element.per_vector}
        channels = {"column": 2, "half": 2}
        return Layout(self.plan.encoding, channels, taps, "half column step lane")

    @property
    def held_filters(self) -> int:
        """Gathers and parameters take turns in two vectors, or they would wait for one another."""
        return 3 - self.finish.fixes_ties if self.steps == 1 else 0

    def _filters(self, channels: range) -> np.ndarray:
        return self.layout.pack(grouped(self._patch_weights(channels, 1), LANES))

    def _emit(self, code: Routine, run_lengths: frozenset[int]) -> None:
        _DotProducts(code, self, run_lengths).emit()


class _DotProducts(PixelPairs):
    tiles: HeliumDepthwise
    channel_bytes = 4

    def __init__(self, code: Routine, tiles: HeliumDepthwise, run_lengths: frozenset[int]) -> None:
        super().__init__(code, tiles, run_lengths)
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))
        self.spare = code.register("spare", "r11")
        vectors = [f"q{number}" for number in range(2, 8)]
        self.gathers = Gathers(code, tiles.band, vectors, self.spare)
        self.held = {
            place: code.register(f"filter{index}", vectors.pop())
            for index, place in enumerate(_PLACES[: tiles.held_filters])
        }
        self.temporaries = code.numbered("window", vectors)
        self.overlapped = -(-len(_PLACES) // tiles.steps)  # filters

    def _anchor(self, channels: list[int]) -> int:
        return self.gathers.offset(channels[-1], self.tiles.steps - 1) - self.tile_bytes

    def _point_at(self, address: Register) -> None:
        self.gathers.point_at(address, self.sums)

    def _move_by(self, distance: Register) -> None:
        self.gathers.move_by(distance)

    def _start_group(self, channels: list[int]) -> None:
        self.channels = channels
        for (half, column), vector in self.held.items():
            self._load_filter(vector, half=half, column=column)

    def _tile(self, pixels: int) -> Turn:
        self.unused = cycle(self.temporaries[::-1])
        with aside(self.code) as start:
            self.gathers.start_tile(self._anchor(self.channels), self.tile_bytes)
            for half, column in _PLACES[: self.overlapped]:
                self._channel(half, column, pixels)
        with aside(self.code) as middle:
            for half, column in _PLACES[self.overlapped :]:
                self._channel(half, column, pixels)
            self.gathers.end_tile()
        with aside(self.code) as end:
            self._move_to_lanes(1, pixels)
            self._finish(pixels)
        return Turn(start, middle, end)

    def _move_to_lanes(self, half: int, pixels: int) -> None:
        for pixel, result in enumerate(self.results[:pixels]):
            self.code.vmov(Lane(result, half + 2), Lane(result, half), *self.sums[2 * pixel : 2 * pixel + 2])

    def _channel(self, half: int, column: int, pixels: int) -> None:
        """The dot products of one filter, for each pixel of the tile."""
        code, band, channel = self.code, self.tiles.band, self.channels[half + 2 * column]
        if (half, column) == (1, 0):
            self._move_to_lanes(0, pixels)
        for step in range(self.tiles.steps):
            weights = self.held.get((half, column))
            if not weights:
                self._load_filter(weights := next(self.unused), half=half, column=column, step=step)
            for pixel in reversed(range(pixels)):
                window = next(each for each in self.unused if each != weights)
                self.gathers.gather(window, channel, step, pixel)
                total = self.sums[2 * pixel + column]
                code.emit(f"vmladav{'a' * bool(step)}.{band.element}", total, window, weights)

    def _load_filter(self, vector: Register, **place: int) -> None:
        load_filter(vector, self.stream, self.tiles.layout.offset(**place), self.tiles.band.element)
