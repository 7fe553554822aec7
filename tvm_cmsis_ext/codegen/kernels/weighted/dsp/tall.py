"""A band of widened cells that serves several lines of output, so that an input is widened about once."""

import math

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.band import Staging
from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand
from tvm_cmsis_ext.machine import guesses


class TallBand(CellBand):
    """A patch takes some of the cells of each of its columns. Each cell starts on a word."""

    @property
    def cell_bytes(self) -> int:
        return super().cell_bytes + -super().cell_bytes % 4

    def taps(self) -> np.ndarray:
        height, width = self.geometry.window.kernel
        cells = np.arange(height * width * self.channels).reshape(height, width, -1)[..., self.channel_order]
        holes = (0, 0), (0, 0), (0, self.cell_bytes // self.element.bytes - self.channels)
        return np.pad(cells, holes, constant_values=-1).swapaxes(0, 1).ravel()

    def staging(self) -> Staging:
        return Staging({}, self._copy(1))

    def block_cycles(self, pixels: int, lines: int) -> float:
        geometry, rows = self.geometry, self.rows_for(lines)
        at_borders = min(sum(map(bool, geometry.window.padding[::2])) * lines / geometry.output_height, 1)
        filled = at_borders * geometry.columns(pixels) * self.column_bytes
        row = self.cpu.compiled(guesses.ROW_CALL) + self.cycles(pixels)
        filling = self.fill.estimate(self.cpu).cycles(units=filled / math.gcd(self.column_bytes, 16))
        return self.cpu.compiled(guesses.PADDED_BAND) + rows * row + filling
