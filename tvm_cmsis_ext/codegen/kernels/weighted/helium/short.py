"""Helium tiles for a convolution whose patch fits one vector: four filters stay in registers along the run.

Two vectors are left for the two pixels' patches, and each takes a parameter while the other is multiplied.
"""

import numpy as np

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES
from tvm_cmsis_ext.codegen.kernels.weighted.helium.groups import GroupTiles, PixelPairs
from tvm_cmsis_ext.codegen.kernels.weighted.helium.shape import SWEEPS
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Lane, Register, at, post
from tvm_cmsis_ext.machine.overlap import Turn, aside, best_turn


class HeliumShortPatches(GroupTiles):
    operator = "conv"

    @staticmethod
    def suits(band: Band, plan: Requantization) -> bool:
        geometry = band.geometry
        is_short = len(band.taps()) <= band.element.per_vector and geometry.groups == 1
        return is_short and not plan.needs_saturation and geometry.output_width > 1

    @property
    def summary(self) -> str:
        return "Four channels at a time, from patches of one vector."

    def _filters(self, channels: range) -> np.ndarray:
        weights = grouped(self._patch_weights(channels, self.band.element.per_vector), LANES)
        return self.plan.encoding.encode(weights).reshape(len(weights), -1)

    def _emit(self, code: Routine, run_lengths: frozenset[int]) -> None:
        _HeldFilters(code, self, run_lengths).emit()


class _HeldFilters(PixelPairs):
    channel_bytes = 0

    def __init__(self, code: Routine, tiles: GroupTiles, run_lengths: frozenset[int]) -> None:
        super().__init__(code, tiles, run_lengths)
        self._period = [[0] * LANES]  # every group reads the same patches
        self.patch = code.register("patch", "r11")
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))
        self.spare = self.sums[0]
        self.temporaries = code.numbered("values", ("q2", "q3"))
        self.filters = code.numbered("filter", ("q4", "q5", "q6", "q7"))

    def _start_group(self, channels: list[int]) -> None:
        element = self.tiles.band.element
        for lane, vector in enumerate(self.filters):
            self.code.emit(f"vldrb.{element}", vector, at(self.weights, lane * element.per_vector))

    def _tile(self, pixels: int) -> Turn:
        code, band = self.code, self.tiles.band
        with aside(code) as sums:
            for values, result in zip(self.temporaries[:pixels], self.results, strict=False):
                self._load_patch(values, band.pixel_bytes if pixels == 2 else self.tile_bytes)
                self._sum(values, result)
        with aside(code) as finish:
            self._finish(pixels)
        return best_turn([*sums, *finish], range(1, len(sums) + len(finish) // 2), band.cpu.timing)

    def _load_patch(self, values: Register, step: int) -> None:
        element, is_near = self.tiles.band.element, step in VECTOR_REACH
        address = post(self.patch, step) if is_near else at(self.patch)
        self.code.emit(f"vldr{element.vector_suffix}.{element}", values, address)
        self.code.add_constant(self.patch, self.patch, 0 if is_near else step)

    def _sum(self, values: Register, result: Register) -> None:
        for low, high in SWEEPS:
            for lane in (low, high):
                self.code.emit(
                    f"vmladav.{self.tiles.band.element}", self.sums[lane], values, self.filters[lane]
                )
            self.code.vmov(Lane(result, high), Lane(result, low), self.sums[low], self.sums[high])
