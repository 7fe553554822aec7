"""Float tiles for convolution and dense layers: a few pixels by a few output channels.

The tiles of one set of channels run along the whole run, which keeps their weights in the cache. The loops
are here, and multiplies.py has what goes inside them.
"""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.counted import counted, unrolled
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import FloatTiles
from tvm_cmsis_ext.codegen.kernels.weighted.floats.units import FloatUnit
from tvm_cmsis_ext.codegen.kernels.weighted.formats import FLOAT32, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Spilled, grouped, padded, side_by_side
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR, Register
from tvm_cmsis_ext.machine.unit import Unit

_PATCHES = ("r0", "r4", "r5", "r6", "r7", "r8")  # a pointer for each pixel of a tile

Totals = list[list[Register]]  # by pixel


@dataclass(frozen=True, eq=False)
class FloatMatrix(FloatTiles):
    height: int  # the output channels of a full tile
    most_taps: int  # in the body of a loop

    def weight_reads(self, pixels: int, lines: int) -> float:
        is_kept = self.band.cpu.part.constants.holds(self._tile_bytes(min(self.height, self.filters)))
        return 1 if is_kept else pixels // self.width + pixels % self.width

    @property
    def block_bytes(self) -> int:
        parts = self._tiles_of(range(self.filters), self.height)
        return sum(len(channels) // size * self._tile_bytes(size) for channels, size in parts)

    def call(self, unit: Unit, vectors: str, output: str, weights: str, count: int) -> str:
        """The statement that runs it outside the banded loop, on `count` vectors."""
        routine = self.routine(frozenset([count]))
        return unit.call(routine, vectors, output, weights, count, **self.counts(count, 1))

    def _layout(self, size: int) -> Layout:
        lanes = self.kind.values_for(size) * self.kind.lanes
        return Layout(self.plan.encoding, {"channel": lanes}, {"tap": self.taps}, "tap channel")

    def _tile_bytes(self, size: int) -> int:
        layout = self._layout(size)
        return 4 * self._bias_lanes(size) * (self.plan.bias is not None) + layout.bytes + -layout.bytes % 4

    def pack(self, channels: range) -> bytes:
        return b"".join(self._pack_tiles(*tiles) for tiles in self._tiles_of(channels, self.height))

    def _pack_tiles(self, channels: range, size: int) -> bytes:
        """For each tile: its biases, and then its weights for one tap after another."""
        layout, bias = self._layout(size), self.plan.bias
        weights = padded(layout.pack(grouped(self._weights(channels), layout.sizes["channel"])), 4)
        if bias is None:
            return side_by_side([weights])
        return side_by_side(
            [FLOAT32.encode(grouped(self._biases(bias[channels]), self._bias_lanes(size))), weights]
        )

    def _weights(self, channels: range) -> np.ndarray:
        return self._patch_weights(channels, 1)

    def _biases(self, bias: np.ndarray) -> np.ndarray:
        """The lanes from which the totals start."""
        return bias

    def _bias_lanes(self, size: int) -> int:
        return self.kind.lanes * self._values(size)

    def _values(self, size: int) -> int:
        """The registers of one pixel's totals, for `size` channels."""
        return self.kind.values_for(size)

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels of each pixel, from patches of {self.taps} floats.")
        unit = self.kind(code, self.band.cpu)
        patch, output, stream, left = code.registers(patch0="r0", output="r1", weights="r2", left="r3")
        is_single = max(run_lengths) <= self.width and len(run_lengths) == 1
        saved = Spilled(code, *(patch, output, stream, left)[: 3 if is_single else 4])
        for channels, size in self._tiles_of(range(self.filters), self.height):
            with self._repeat(unit, len(channels) // size):
                with saved:
                    for pixels in self._pixel_tiles(code, left, run_lengths):
                        if not is_single:
                            code.ldr(stream, saved.slots[stream])
                        self._tile(unit, pixels, size, Cursor(code, output), Cursor(code, stream))
                code.add_constant(output, output, 4 * size)
                code.add_constant(stream, stream, 4 * size if self.plan.is_matrix else self._tile_bytes(size))
        return code

    @staticmethod
    @contextmanager
    def _repeat(unit: FloatUnit, times: int) -> Iterator[None]:
        """A loop whose count lives in the frame."""
        code = unit.code
        if times == 1:
            yield
            return
        with counted(code, "channels", times, unit.scalar), Spilled(code, unit.scalar):
            yield

    def _tile(self, unit: FloatUnit, pixels: int, size: int, output: Cursor, stream: Cursor) -> None:
        code = unit.code
        patches = [Cursor(code, each) for each in code.numbered("patch", _PATCHES[:pixels])]
        with code.reorderable():
            for pixel, patch in enumerate(patches[1:], 1):
                code.add_constant(patch.register, patches[0].register, pixel * self.band.pixel_bytes)
            totals = self._start(unit, output if self.plan.resumes else stream, pixels, self._values(size))
            output.move_to(0)
            depth = self._depth(unit, size)
            moves = dict.fromkeys(patches, 4 * depth)
            if self.plan.is_matrix:
                moves[stream] = 4 * self.filters * depth
            for steps in unrolled(
                code, "taps", self.taps // depth, max(self.most_taps // depth, 1), LR, moves
            ):
                for step in steps:
                    self._step(unit, totals, patches, stream, range(step * depth, (step + 1) * depth))
            if rest := self.taps % depth:
                self._step(unit, totals, patches, stream, range(self.taps)[-rest:])
            patches[0].move_to(pixels * self.band.pixel_bytes)
            self._finish(unit, totals, output, size)

    def _weights_of(
        self, unit: FloatUnit, weights: list[Register], stream: Cursor, tap: int, offset: int = 0
    ) -> None:
        if self.plan.is_matrix:
            unit.load(weights, stream, 4 * self.filters * tap + offset)
        else:
            self._load_weights(unit, weights, stream)

    @abstractmethod
    def _depth(self, unit: FloatUnit, size: int) -> int:
        """The taps of a step, once the totals have their registers."""

    @abstractmethod
    def _step(
        self, unit: FloatUnit, totals: Totals, patches: list[Cursor], stream: Cursor, taps: range
    ) -> None:
        """Adds the products of `taps`, and moves each pointer past them."""
