"""DSP tiles that halve a convolution's multiplies with Winograd's F(4, 3) along its rows, and halve those of
a 3x3 one again down its columns.

Flash holds the weights as they are. Each few filters are transformed into the workspace, and then meet every
pixel of a band that is as large as RAM allows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np

from tvm_cmsis_ext.codegen.cursor import body_size
from tvm_cmsis_ext.codegen.kernels.weighted.dsp import winograd_transforms as transforms
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish, levelled_finish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import RowBand, band_heights
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd_loops import (
    ROW_BYTES,
    SUMS,
    Products,
    Quads,
    finish_routine,
    multiply_routine,
)
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd_transforms import POINTS, QUAD, TAPS
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, overlapping_blocks, side_by_side, words
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.unit import Unit

SCALE = 3  # each transform leaves the outputs shifted left by this
_RUNS = (1, 2, 4, 8)  # quads
_UNROLLS = (8, 16, 24)  # steps: for a small cache of code, for 36 points in a row, and for a large cache
_FEWEST_STEPS = 12  # of a part of a filter: with fewer, loading and storing the sums costs too much
_FEWEST_CHANNELS = 8  # in and out: with fewer, the transforms cost more than they save


@dataclass(frozen=True)
class WinogradBand(RowBand):
    """A plane holds its words by quad, row, piece and channel. If the columns are transformed too, each row
    of a patch has its own six planes, which hold them by patch and channel.
    """

    run: int
    patches: int  # of a tile
    is_square: bool  # a patch gives four lines
    piece: int = TAPS  # a wider filter is several pieces of so many taps

    @property
    def group(self) -> int:
        return POINTS + 1 - self.piece

    @property
    def words(self) -> int:
        return -(-self.channels // 4)

    @property
    def pieces(self) -> int:
        return -(-self.geometry.window.kernel[1] // self.piece)

    @property
    def points(self) -> int:
        return POINTS ** (1 + self.is_square)

    @property
    def steps(self) -> int:
        """The words of a patch in one plane."""
        return 2 * self.words * self.pieces * (1 if self.is_square else self.geometry.window.kernel[0])

    @property
    def is_stacked(self) -> bool:
        """A tile's patches lie one above the other, and share rows."""
        return self.lines > 1 and not self.is_square

    @property
    def line_bytes(self) -> int:
        return POINTS * self.plane_bytes if self.is_square else 8 * self.words * self.pieces

    @property
    def quad_bytes(self) -> int:
        return self.height * self.line_bytes if self.is_stacked else 4 * self.steps

    @property
    def fills_tiles(self) -> bool:
        if self.is_square:
            return self.lines > 1 and (self.patches == 2 or self.groups(self.run) * self.lines > 2 * QUAD)
        return self.is_stacked or self.patches == 2

    def tiles(self, pixels: int, lines: int) -> int:
        if self.is_stacked:
            return self.groups(pixels) * -(-lines // self.patches)
        return -(-self.groups(pixels) * self.groups(lines) // self.patches)

    @cached_property
    def plane_bytes(self) -> int:
        quads = self.groups(self.run) if self.is_stacked else self.tiles(self.run, self.lines) * self.patches
        return quads * self.quad_bytes

    def spread_bytes(self, pixels: int) -> int:
        return self.points * self.plane_bytes

    @property
    def turns(self) -> int:
        return 2 + self.is_square

    @property
    def columns(self) -> Routine:
        return transforms.input_columns(self.line_bytes, self.line_bytes >> self.is_shared)

    def spread_rows(self, lines: int) -> int:
        return POINTS * self.groups(lines) if self.is_square else super().spread_rows(lines)

    @property
    def surplus_bytes(self) -> int:
        return -self.geometry.window.kernel[1] % self.piece * self.column_bytes + -self.channels % 4

    def taps(self) -> np.ndarray:
        """Of four channels, 0 and 2 make a pair for each tap, and then 1 and 3. A word holds two pairs."""
        height, width = self.geometry.window.kernel
        row, piece, four, word, upper, odd = np.indices((height, self.pieces, self.words, self.piece, 2, 2))
        half, tap = divmod(2 * word + odd, self.piece)
        column, channel = self.piece * piece + tap, 4 * four + 2 * upper + half
        exists = (column < width) & (channel < self.channels)
        return np.where(exists, (row * width + column) * self.channels + channel, -1).ravel()

    @property
    def spread(self) -> Routine:
        return transforms.input_rows(
            self.column_bytes, self.words, self.pieces, self.piece, self.quad_bytes, self.plane_bytes
        )


@dataclass(frozen=True, eq=False)
class DspWinograd(Tiles):
    """The workspace holds the sums of a tile, and then the planes of its filters.

    Long filters may be transformed in `parts`, a row each. It then holds the sums of all the band's tiles.
    """

    band: WinogradBand
    finish: ScalarFinish
    parts: int = 1

    operator = "winograd"
    reads_any_memory = False
    rereads_weights = False

    @classmethod
    def variants(cls, g: Geometry, plan: Requantization, cpu: Cpu) -> Iterator["DspWinograd"]:
        slides = g.pixel_step == g.groups == 1 and g.window.kernel[1] >= TAPS
        is_large = min(g.channels, g.filters) >= _FEWEST_CHANNELS and g.output_width >= TAPS
        if not (slides and is_large and g.activation is plan.encoding is INT8) or plan.is_raw:
            return
        heights = band_heights(g) if g.window.stride[0] == 1 else [1]
        forms = [(False, piece) for piece in _best_pieces(g.window.kernel[1])]
        for is_square, piece in forms + [(True, TAPS)] * (g.window.kernel == (TAPS, TAPS)):
            runs = sorted({min(run * (POINTS + 1 - piece), g.widest_run) for run in _RUNS})
            scale = SCALE << is_square
            finish = levelled_finish(plan, scale)
            if not plan.fits(scale).all() or len(finish.parameters()) > 2:
                return
            for run, patches in product(runs, (2, 4)):
                tall = QUAD if is_square else patches
                for lines in sorted({each + -each % tall for each in heights if each > tall // 2} | {1}):
                    band = WinogradBand(g, cpu, g.channels, run, patches, is_square, piece, lines=lines)
                    if band.fills_tiles:
                        yield cls(band, plan, finish)
                    if band.is_stacked and band.steps >= _FEWEST_STEPS * g.window.kernel[0] > _FEWEST_STEPS:
                        yield cls(band, plan, finish, g.window.kernel[0])

    @property
    def runs(self) -> list[int]:
        return [self.band.run]

    @property
    def pixel_multiple(self) -> int:
        return self.band.group

    @cached_property
    def _products(self) -> Products:
        band, steps = self.band, self.band.steps // self.parts
        return Products(
            band.patches,
            band.points,
            steps,
            body_size(steps, _UNROLLS[2 if band.cpu.part.code.holds(4096) else band.is_square]),
            band.line_bytes if band.is_stacked else band.quad_bytes,
            band.plane_bytes,
            self.parts > 1,
        )

    def _quads(self, run_lengths: frozenset[int]) -> Quads:
        band, geometry, filters = self.band, self.band.geometry, self._products.filters
        return Quads(
            filters=filters,
            pixels=band.group,
            sums_step=ROW_BYTES if band.is_square else 4 * filters,
            output_step=geometry.output_line_bytes if band.lines > 1 else band.group * geometry.output_step,
            pixel_step=geometry.output_step,
            is_stacked=band.lines > 1,
            may_be_short=any(length % band.group for length in run_lengths),
            scale=SCALE << band.is_square,
            finish=self.finish,
        )

    @cached_property
    def _groups(self) -> list[range]:
        return overlapping_blocks(self.filters, self._products.filters)

    @property
    def _layout(self) -> Layout:
        band = self.band
        taps = {"four": band.steps // 2 * (TAPS if band.is_square else 1), "byte": 4 * band.piece}
        return Layout(INT8, {"filter": self._products.filters}, taps, "four filter byte")

    @cached_property
    def _constants(self) -> int:
        """The words that come with a tile's weights."""
        return self._products.filters * (2 + len(self.finish.parameters()))

    @cached_property
    def block_bytes(self) -> int:
        return len(self._groups) * (self._layout.bytes + 4 * self._constants)

    def pack(self, channels: range) -> bytes:
        groups, finish, least = np.array(self._groups), self.finish, SCALE << self.band.is_square
        scale = finish.scale if isinstance(finish, ScaledFinish) else np.full_like(finish.plan.bias, least)
        inverse = pow(3, -1 - self.band.is_square, 2**32) << scale - least
        constants = np.stack([inverse, finish.plan.bias << scale, *finish.parameters().values()], axis=1)
        return side_by_side(
            [words(constants[channels][groups]), self._layout.pack(self._patch_weights(channels, 1)[groups])]
        )

    @property
    def _sums(self) -> int:
        band = self.band
        return SUMS * band.points * (band.tiles(band.run, band.lines) if self.parts > 1 else 1)

    def workspace_bytes(self, run: int) -> int:
        return 4 * self._sums + self._products.weight_bytes

    @property
    def band_passes(self) -> float:
        band = self.band
        return 1 + band.is_square + len(self._groups) * max(self.parts * band.lines / band.height, 1)

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        band, tiles = self.band, self.band.tiles(pixels, lines)
        finishes = band.groups(pixels) * band.groups(lines) if band.is_square else tiles
        return {"tiles": tiles, "finishes": finishes / tiles, "quads": band.groups(pixels) * lines / finishes}

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return multiply_routine(self._products)

    def routine_stack(self, run_lengths: frozenset[int]) -> int:
        return finish_routine(self._quads(run_lengths)).stack_bytes

    @property
    def _weight_transform(self) -> Routine:
        band, products = self.band, self._products
        return transforms.weights(products.steps // 2, band.piece, products.filters, band.is_square)

    def estimate(self, run_lengths: frozenset[int]) -> Estimate:
        cpu, cache = self.band.cpu, self.band.cpu.part.code
        call = Estimate({(): cpu.compiled(guesses.ROW_CALL)}, guesses.WINOGRAD_LOOP_BYTES // 2)
        finishes = (finish_routine(self._quads(run_lengths)).estimate(cpu) + call).repeated("finishes", cache)
        like = self._products._replace(plane_bytes=256)  # which changes one constant
        tile, transform = multiply_routine(like).estimate(cpu) + call, self._weight_transform.estimate(cpu)
        if self.parts > 1:
            clearing = self.band.fill.estimate(cpu).cycles(units=self._sums / 4)
            group = (transform + call + tile.repeated("tiles", cache)).repeated(self.parts, cache)
            group += finishes.repeated("tiles", cache) + Estimate({(): clearing}, 0)
        else:
            group = transform + (tile + finishes).repeated("tiles", cache)
        groups = group.repeated(len(self._groups), cache)
        if self.band.is_square:
            return groups + self.band.columns.estimate(cpu)
        return groups

    def write(self, unit: Unit, run_lengths: frozenset[int], expressions: Mapping[str, str]) -> str:
        band = self.band
        return render(
            "kernels/weighted/dsp/winograd.c.j2",
            band=band,
            quads=self._quads(run_lengths),
            filters="BLOCK_FILTERS" if self.split else "FILTERS",
            filter_words=self.block_bytes // len(self._groups) // self._products.filters // 4,
            sums=self._sums,
            parts=self.parts,
            part_words=self._layout.bytes // self.parts // 4,
            clear=self.parts > 1 and unit.routine(band.fill),
            constants=self._constants,
            columns=band.is_square and unit.routine(band.columns),
            transform=unit.routine(self._weight_transform),
            multiply=unit.routine(self.routine(run_lengths)),
            finish=unit.routine(finish_routine(self._quads(run_lengths))),
        ).strip()


def _best_pieces(width: int) -> list[int]:
    """The taps of a piece that take the fewest products for an output."""
    products = {taps: -(-width // taps) / (POINTS + 1 - taps) for taps in (TAPS, 4, 5)}
    return [taps for taps in products if products[taps] == min(products.values())]
