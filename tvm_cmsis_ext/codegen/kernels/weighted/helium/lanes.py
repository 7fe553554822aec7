"""Helium tiles for depthwise filters of one row: two pixels by four channels, a channel in each lane.

With so few rows a gather would bring mostly holes. Each tap is a widening load, `vmul` and `vadd`.
"""

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.formats import Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import GroupTiles, PixelPairs
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import at
from tvm_cmsis_ext.machine.overlap import Turn, aside

_WEIGHT_VECTORS = ("q4", "q5", "q6", "q7")


class HeliumLanes(GroupTiles):
    @property
    def layout(self) -> Layout:
        return Layout(self.plan.encoding, {"lane": LANES}, {"tap": self.taps}, "tap lane")

    @property
    def holds_weights(self) -> bool:
        return self.taps <= len(_WEIGHT_VECTORS)

    def _filters(self, channels: range) -> np.ndarray:
        return self.layout.pack(grouped(self.plan.filters[channels], LANES))

    def _emit(self, code: Routine, run_lengths: frozenset[int]) -> None:
        _Products(code, self, run_lengths).emit()


class _Products(PixelPairs):
    tiles: HeliumLanes
    loaded: int | None  # the offset in the patch of what `values` holds

    def __init__(self, code: Routine, tiles: HeliumLanes, run_lengths: frozenset[int]) -> None:
        super().__init__(code, tiles, run_lengths)
        self.channel_bytes = tiles.band.element.bytes
        self.patch = code.register("patch", "r6")
        self.spare = code.register("spare", "r11")
        self.values, self.product = code.registers(values="q2", product="q3")
        self.taps = code.numbered("tap", _WEIGHT_VECTORS[: tiles.taps])
        unused = code.numbered("parameter", _WEIGHT_VECTORS[tiles.taps :])
        self.temporaries = [*unused, self.product, self.values]

    def _start_group(self, channels: list[int]) -> None:
        if self.tiles.holds_weights:
            for tap, vector in enumerate(self.taps):
                self.code.vldrb_s32(vector, at(self.weights, self.tiles.layout.offset(tap=tap)))

    def _tile(self, pixels: int) -> Turn:
        self.source, self.loaded = Cursor(self.code, self.patch), None
        with aside(self.code) as start:
            self._load_values(0)
        with aside(self.code) as middle:
            self._sum(pixels)
        with aside(self.code) as end:
            self._finish(pixels)
        return Turn(start, middle, end)

    def _sum(self, pixels: int) -> None:
        code, band = self.code, self.tiles.band
        for tap in range(self.tiles.taps):
            weights = self.taps[tap % len(self.taps)]
            if not self.tiles.holds_weights:
                code.vldrb_s32(weights, self.stream.at(self.tiles.layout.offset(tap=tap)))
            for pixel, result in enumerate(self.results[:pixels]):
                self._load_values(tap * band.column_bytes + pixel * band.pixel_bytes)
                code.vmul_i32(self.product if tap else result, self.values, weights)
                if tap:
                    code.vadd_i32(result, result, self.product)
        self.source.move_to(self.tile_bytes)

    def _load_values(self, offset: int) -> None:
        if offset != self.loaded:  # at stride 1, one pixel's next column is the other's last
            suffix = self.tiles.band.element.vector_suffix
            self.code.emit(f"vldr{suffix}.s32", self.values, self.source.walk_to(offset))
            self.loaded = offset
