"""Depthwise layers on DSP cores. A band serves several lines, and each filter crosses all of it in turn.

An input is then widened about once, and a filter's weights are read from flash once for each band.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.depthwise_loops import DepthwiseLoops
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.depthwise_tile import DepthwiseTile
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.pairs import REACH, PairBand, subtracted_point
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import band_heights
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.unit import Unit

_WIDTHS = (4, 6, 8, 12)  # the pixels of a tile: even, so that the next starts on a word
_RUNS, _LINES, _BLOCKS = (1, 24, 64, 128), (1, 2, 4, 6, 8, 12, 32), (4, 8, 16)  # a band's sizes, to try
_SAVED_BYTES = 80  # the registers, counts and pointers that a routine keeps on the stack


@dataclass(frozen=True, eq=False)
class DspDepthwise(Tiles):
    band: PairBand
    loops: DepthwiseLoops
    run: int  # the pixels that a row of the band is laid out for

    operator = "depthwise"
    may_split = False
    reads_any_memory = False
    rereads_weights = False

    @classmethod
    def variants(cls, g: Geometry, plan: Requantization, cpu: Cpu) -> Iterator["DspDepthwise"]:
        finish, widest = _finish(plan), g.widest_run
        blocks = sorted({min(block, g.channels + -g.channels % 4) for block in _BLOCKS})
        ways = [DepthwiseLoops(g, cpu, finish, tile) for tile in _tiles(g, widest)]
        narrowest = DepthwiseLoops(g, cpu, finish, DepthwiseTile(g.window.kernel, g.pixel_step, range(2)))
        for loops in [each for each in ways if each.is_feasible] or [narrowest]:  # which always fits
            inside, width = loops.tile.inside, loops.width
            runs = sorted({min(run + -run % width, max(widest, width)) for run in _RUNS})
            for run, block, lines in product(runs, blocks, band_heights(g, _LINES)):
                band = PairBand(
                    g, cpu, block, -(-(len(inside) if inside else g.columns(run)) // 2), inside, lines=lines
                )
                # The estimate counts on every word of a tile being in reach of one pointer.
                farthest = (g.window.kernel[0] - 1) * band.row_bytes + g.columns(width) // 2 * band.pair_bytes
                if farthest in REACH or (run, block) == (runs[0], blocks[0]):
                    yield cls(band, plan, loops, run)

    def routine_stack(self, run_lengths: frozenset[int]) -> int:
        """A bound, since only the kernel that is chosen has its routine written."""
        return _SAVED_BYTES + 4 * len(self.loops.channel.names)

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.loops.arguments

    @property
    def runs(self) -> list[int]:
        return [self.run]

    @property
    def block_bytes(self) -> int:
        return self.filters * self.loops.weights[0].nbytes

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        tiles, rest = divmod(pixels, self.loops.width)
        filters = self.band.geometry.filters / self.band.blocks
        return {"filters": filters, "lines": lines, "tiles": tiles, "rest": rest}

    @property
    def band_passes(self) -> float:
        """Each filter reads a word of every pair of columns, and a line of the cache has eight."""
        return 1 + self.filters / max(self.band.channels / 8, 1)

    def pack(self, channels: range) -> bytes:
        return self.loops.weights[channels].tobytes()

    def add_weights(self, unit: Unit) -> str:
        """Nothing is read ahead, so no filler follows the weights."""
        return unit.constant("weights", self.loops.weights)

    def estimate(self, run_lengths: frozenset[int]) -> Estimate:
        return self.loops.estimate

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return self.loops.routine(self.band)


def _tiles(g: Geometry, widest: int) -> Iterator[DepthwiseTile]:
    """A narrow image's tile takes a whole line, and leaves out the padding at its ends."""
    is_narrow = g.row_is != "pixels" and g.column_step == 1 and widest <= _WIDTHS[-1]
    if is_narrow and not g.may_read_padding_alone and subtracted_point(g) == g.zero_point:
        left = g.window.padding.left
        inside = range(left, min(left + g.width, g.columns(widest)))
        yield DepthwiseTile(g.window.kernel, g.pixel_step, range(widest), inside)
    yield from (
        DepthwiseTile(g.window.kernel, g.pixel_step, range(width)) for width in _WIDTHS if width + 2 <= widest
    )


def _finish(plan: Requantization) -> ScalarFinish:
    """The weights are 16-bit, and shifted left so that the short finish applies."""
    levelled = 2 + plan.right.max() - plan.right  # makes every channel's last shift the same
    scales = [2] if levelled.max() > 8 or plan.encoding is INT4 else [levelled, 2]
    return next(filter(None, (ScaledFinish.of(plan, scale) for scale in scales)), ScalarFinish(plan))
