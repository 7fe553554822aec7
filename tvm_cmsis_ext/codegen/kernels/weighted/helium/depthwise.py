"""Helium tiles for depthwise layers: two pixels by four channels, one dot product for each output.

A gather collects one channel's window from a `QuadBand`, and `vmladav` multiplies it by the filter.
Filters that fit one vector stay in registers along the run.

    words --gather--> window --vmladav--> sum0 to sum3 --vmov--> result0, result1
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, product

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import WORD_REACH, Groups, GroupTiles
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Lane, Register, at, pre

_PLACES = list(product(range(2), range(2)))  # of a group's filters, as (half, column)


@dataclass(frozen=True, eq=False)
class HeliumDepthwise(GroupTiles):
    band: QuadBand

    @property
    def steps(self) -> int:
        """The vectors in a filter."""
        return len(self.band.gathers)

    @property
    def variants(self) -> int:
        """How many times each filter is stored: once for each line that needs its taps in other lanes."""
        return 1 if self.band.is_shifted else self.band.lines

    @cached_property
    def layout(self) -> Layout:
        """One vmov fills lanes 0 and 2, and another 1 and 3."""
        taps = {"line": self.variants, "step": self.steps, "lane": self.band.element.per_vector}
        channels = {"column": 2, "half": 2}
        return Layout(self.requantization.encoding, channels, taps, "half column step line lane")

    @property
    def held_filters(self) -> int:
        """Gathers and parameters take turns in two vectors, or they would wait for one another."""
        return 3 - self.finish.fixes_ties if self.steps == self.variants == 1 else 0

    def _filters(self, channels: range) -> np.ndarray:
        taps = np.concatenate([self.band.taps(line) for line in range(self.variants)])
        weights = np.where(taps >= 0, self.requantization.filters[channels][:, taps], 0)
        return self.layout.pack(grouped(weights, LANES))

    def _groups(self, code: Routine) -> Groups:
        return _DotProducts(code, self)


class _Addresses:
    """A vector of the addresses that a gather reads. Offsets count from the first patch of a tile."""

    position: int
    last: int  # the tile's last gather moves the vector on: one that followed closely would have to wait

    def __init__(self, code: Routine, register: Register, spare: Register) -> None:
        self.code, self.register, self.spare = code, register, spare

    def gather(self, window: Register, offset: int) -> None:
        if offset - self.position not in WORD_REACH:
            self.move_to(self.last if offset - self.last in WORD_REACH else offset)
        address = at(self.register, offset - self.position)
        if offset == self.last != self.position:
            address, self.position = pre(self.register, offset - self.position), offset
        self.code.vldrw_u32(window, address)

    def move_to(self, offset: int) -> None:
        if step := offset - self.position:
            self.code.load_constant(self.spare, abs(step))
            self.code.emit("vadd.i32" if step > 0 else "vsub.i32", self.register, self.register, self.spare)
        self.position = offset


class _DotProducts(Groups):
    tiles: HeliumDepthwise
    window: Register  # the last that was gathered
    channel_bytes = 4

    def __init__(self, code: Routine, tiles: HeliumDepthwise) -> None:
        super().__init__(code, tiles)
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))
        # Gathers whose words are spaced alike share their addresses.
        places = tiles.band.gathers * tiles.band.word_step
        is_even = not np.ptp(np.diff(places))
        self.first_words = places[:1] if is_even else places
        self.step_bytes = 4 * tiles.band.word_step * is_even
        vectors = [f"q{number}" for number in range(2, 8)]
        machines = [vectors.pop(0) for _ in self.first_words]
        self.words = [_Addresses(code, each, self.spare) for each in code.numbered("words", machines)]
        self.held = {
            place: code.register(f"filter{index}", vectors.pop())
            for index, place in enumerate(_PLACES[: tiles.held_filters])
        }
        self.temporaries = code.numbered("window", vectors)
        self.overlapped = -(-len(_PLACES) // (tiles.steps * tiles.variants))  # filters

    def _anchor(self, channels: list[int]) -> int:
        return self._offset(channels[-1], self.tiles.steps - 1, pixel=0) - self.tile_bytes

    def _point_at(self, address: Register) -> None:
        for words, offsets in zip(self.words, self.first_words.tolist(), strict=True):
            for word, offset in zip(self.sums, offsets, strict=True):
                self.code.add_constant(word, address, offset)
            for lane in range(2):
                self.code.vmov(
                    Lane(words.register, lane + 2), Lane(words.register, lane), *self.sums[lane::2]
                )

    def _move_by(self, distance: Register) -> None:
        for words in self.words:
            self.code.vadd_i32(words.register, words.register, distance)

    def _start_group(self, channels: list[int]) -> None:
        self.channels = channels
        for (half, column), vector in self.held.items():
            self._load_filter(vector, half=half, column=column)

    def _start_tile(self, pixels: int) -> None:
        for words in self.words:
            words.position = self._anchor(self.channels)
            words.last = words.position + self.tile_bytes
        self.unused = cycle(self.temporaries[::-1])
        for half, column in _PLACES[: self.overlapped]:
            self._channel(half, column, pixels)

    def _sum(self, pixels: int) -> None:
        for half, column in _PLACES[self.overlapped :]:
            self._channel(half, column, pixels)
        for words in self.words:
            words.move_to(words.last)

    def _collect(self, pixels: int) -> None:
        self._move_to_lanes(1, pixels)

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
            for pixel in range(pixels)[:: 1 if band.is_stacked else -1]:
                if not (pixel and band.is_stacked):
                    self.window = next(each for each in self.unused if each != weights)
                    self.words[step % len(self.words)].gather(self.window, self._offset(channel, step, pixel))
                elif band.is_shifted:
                    code.vshr_u32(self.window, self.window, 8)
                else:
                    weights = next(each for each in self.unused if each != self.window)
                    self._load_filter(weights, half=half, column=column, step=step, line=1)
                adds = "a" if step else ""
                code.emit(
                    f"vmladav{adds}.{band.element}", self.sums[2 * pixel + column], self.window, weights
                )

    def _offset(self, channel: int, step: int, pixel: int) -> int:
        return 4 * channel + step * self.step_bytes + pixel * self.tiles.band.pixel_bytes

    def _load_filter(self, vector: Register, **place: int) -> None:
        offset, element = self.tiles.layout.offset(**place), self.tiles.band.element
        if element is INT8:  # as words, which reach further
            self.code.vldrw_u32(vector, self.stream.at(offset, WORD_REACH))
        else:
            self.code.emit(f"vldrb.{element}", vector, self.stream.at(offset))
