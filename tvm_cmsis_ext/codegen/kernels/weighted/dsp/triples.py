"""DSP tiles in which one long multiply makes three products. triple_loops.py has the arithmetic.

Flash holds the weights as bytes. Each four filters are spread into the workspace, and then meet every pixel
of the band. A few weights that meet many pixels may be stored spread, and then a small band will do.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScaledFinish, levelled_finish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.lines import line_finish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import RowBand, band_heights
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.triple_loops import (
    FIELD_BITS,
    FIELD_OFFSET,
    FILTERS,
    TRIPLE,
    Cell,
    TripleLoops,
    spread_routine,
)
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, overlapping_blocks, side_by_side, words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.estimate import Estimate

_RUNS = (3, 6, 9, 12, 18, 24, 33, 48, 66)
_FEWEST_PIXELS, _MOST_PIXELS = 9, 150  # of a band: fewer cannot pay for spreading the weights
_FEWEST_USES, _MOST_STORED_BYTES = 128, 16384  # of weights that may take twice the flash, to lie spread
_WIDEST_KERNEL = 16  # a row's taps are unrolled in full
_FARTHEST_OUTPUT = 2000  # bytes between two pixels: one pointer must reach all three


@dataclass(frozen=True)
class TripleBand(RowBand):
    """A word holds a column and, 21 bits higher, the same column of the next pixel's patch.

    Words lie by row, channel and column if neighbouring triples share some, and otherwise by triple first.
    """

    run: int
    spare_cells: int  # past a patch, which meet weights of 0

    group = TRIPLE

    @cached_property
    def cell(self) -> Cell:
        return Cell(self.geometry.window.kernel[1], self.geometry.pixel_step)

    @property
    def cell_bytes(self) -> int:
        return 4 * self.cell.words(self.groups(self.run) if self.cell.overlaps else 1)

    @property
    def line_bytes(self) -> int:
        return self.channels * self.cell_bytes

    @property
    def triple_bytes(self) -> int:
        return 4 * TRIPLE * self.cell.step if self.cell.overlaps else self.height * self.line_bytes

    def spread_bytes(self, pixels: int) -> int:
        patches = 1 if self.cell.overlaps else self.groups(pixels)
        return patches * self.height * self.line_bytes + self.spare_cells * self.cell_bytes

    def taps(self) -> np.ndarray:
        height, width = self.geometry.window.kernel
        rows = np.arange(height * width * self.channels).reshape(height, width, -1)
        return rows[:, self.cell.taps].swapaxes(1, 2).ravel()

    @property
    def spread(self) -> Routine:
        steps = self.column_bytes, self.cell_bytes, self.triple_bytes
        return spread_routine(self.cell, self.channels, *steps, self.cpu.timing)

    @cached_property
    def _estimate(self) -> Estimate:
        """The distances in the band change only offsets."""
        return replace(self, run=TRIPLE, lines=1).spread.estimate(self.cpu)


@dataclass(frozen=True, eq=False)
class DspTriples(Tiles):
    band: TripleBand
    loops: TripleLoops

    reads_any_memory = False
    rereads_weights = False

    @classmethod
    def variants(cls, g: Geometry, plan: Requantization, cpu: Cpu) -> Iterator["DspTriples"]:
        widest, finish = g.widest_run, levelled_finish(plan)
        is_plain = g.activation is plan.encoding is INT8 and g.groups == 1
        is_in_reach = g.window.kernel[1] <= _WIDEST_KERNEL and g.output_step <= _FARTHEST_OUTPUT
        is_large = g.filters >= FILTERS and widest > 1 and widest * g.output_height >= _FEWEST_PIXELS
        if not (is_plain and is_in_reach and is_large and len(finish.parameters()) <= 2):
            return
        cells = (
            np.abs(plan.filters).reshape(g.filters, *g.window.kernel, -1).sum(axis=2).reshape(g.filters, -1)
        )
        chunks = _fewest_chunks(cells)
        spare = -cells.shape[1] % chunks
        size = (cells.shape[1] + spare) // chunks
        line = line_finish(plan, around=(around := chunks * FIELD_OFFSET - plan.bias))
        if line and (128 * cells[:, :size].sum(axis=1) + np.abs(line.nudges - around) < FIELD_OFFSET).all():
            finish = line
        loops = TripleLoops(g, cpu, finish, chunks, size, is_nudged=finish is line)
        stored = replace(loops, is_stored_spread=True)
        size = stored.packed_bytes * -(-g.filters // FILTERS)
        is_worth_storing = g.output_width * g.output_height >= _FEWEST_USES and size <= _MOST_STORED_BYTES
        for lines, run in product(band_heights(g), sorted({min(run, widest) for run in _RUNS})):
            band = TripleBand(g, cpu, g.channels, run, spare, lines=lines)
            if _FEWEST_PIXELS <= run * lines <= _MOST_PIXELS:
                yield cls(band, plan, loops)
            if is_worth_storing and cpu.part.constants.holds(size) and run * lines <= _MOST_PIXELS // 3:
                yield cls(band, plan, stored)

    @property
    def may_split(self) -> bool:
        return self.filters > FILTERS

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.loops.arguments

    @property
    def pixel_multiple(self) -> int:
        return TRIPLE

    @property
    def runs(self) -> list[int]:
        return [self.band.run]

    @cached_property
    def _groups(self) -> list[range]:
        return overlapping_blocks(self.filters, FILTERS)

    @cached_property
    def block_bytes(self) -> int:
        return len(self._groups) * self.loops.packed_bytes

    def workspace_bytes(self, run: int) -> int:
        return 0 if self.loops.is_stored_spread else self.loops.spread_bytes

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        return {"lines": lines, "triples": self.band.groups(pixels)}

    def pack(self, channels: range) -> bytes:
        """For each four filters: where their outputs start, their weights by tap, and their constants."""
        groups, plan, finish = np.array(self._groups), self.plan, self.loops.finish
        weights = self._patch_weights(channels, self.loops.taps)[groups].swapaxes(1, 2)
        if self.loops.is_stored_spread:
            in_bytes = words(weights.reshape(len(groups), -1, 2) @ [1, 1 << FIELD_BITS])
        else:
            in_bytes = weights[..., [0, 3, 2, 1]] + [128, 0, 128, 0]
        bias, starts = plan.bias - self.loops.chunks * FIELD_OFFSET, []
        adjustments = {"bias": bias}
        if isinstance(finish, ScaledFinish):
            adjustments = {"scale": 1 << finish.scale, "bias": bias << finish.scale}
            x, y = (
                (FIELD_OFFSET + finish.nudges + bias)[channels][groups]
                .reshape(len(groups), 2, 2)
                .transpose(2, 0, 1)
            )
            sums = x + (x + y << FIELD_BITS) + (y << 2 * FIELD_BITS)
            starts = [words(np.stack([sums, sums >> 32], axis=-1))] * self.loops.is_nudged
        constants = [*map(adjustments.__getitem__, self.loops.adjustments), *finish.parameters().values()]
        by_filter = words(np.stack(constants, axis=1)[channels][groups])
        return side_by_side([words(groups[:, :1] * plan.output.bytes), *starts, in_bytes, by_filter])

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        return frozenset([TRIPLE + any(length % TRIPLE for length in run_lengths)])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        band = self.band
        return self.loops.routine(
            len(self._groups), TRIPLE not in run_lengths, band.cell_bytes, band.triple_bytes
        )

    def _stand_in(self, run_lengths: frozenset[int]) -> Routine:
        """The distances in the band change only offsets, so one routine prices every band."""
        return _like_routine(self.loops, len(self._groups), TRIPLE not in self._alike(run_lengths))


@lru_cache(maxsize=256)
def _like_routine(loops: TripleLoops, groups: int, is_ragged: bool) -> Routine:
    cell = loops.cell
    return loops.routine(groups, is_ragged, 4 * cell.words(8 if cell.overlaps else 1), 4 * TRIPLE)


def _fewest_chunks(cells: np.ndarray) -> int:
    """Into how many equal parts the filters must be cut, for every sum of a part to fit its field.

    `cells` has, for each filter, the sum of the weights' sizes in each cell.
    """
    count = int(cells.sum(axis=1).max()) * 128 // FIELD_OFFSET + 1
    while True:
        size = -(-cells.shape[1] // count)
        if 128 * np.add.reduceat(cells, np.arange(0, cells.shape[1], size), axis=1).max() < FIELD_OFFSET:
            return -(-cells.shape[1] // size)
        count += 1
