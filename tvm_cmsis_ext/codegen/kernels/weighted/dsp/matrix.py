"""DSP tiles for convolution and fully connected layers: their shortcuts, cost and layout of weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import product

import numpy as np

from tvm_cmsis_ext.codegen.cursor import body_size, scalar_reach
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.halfwords import (
    may_share_halfwords,
    shared_finishes,
    with_shared_halfwords,
)
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.lines import line_finish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.matrix_loops import SMALL_SUM, MatrixShape, matrix_routine
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.tall import TallBand
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT16
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    Tiles,
    grouped,
    side_by_side,
    words,
)
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa

_UNROLLS = (4, 6, 9, 12, 18, 36)  # steps
_MOST_BODIES = 3
_REACH = scalar_reach(Isa.DSP, 4)
_WIDEST_SIDE_BY_SIDE = 8  # a loop's body has a step for each column


@dataclass(frozen=True, eq=False)
class DspMatrix(Tiles):
    most_steps: int  # in a loop's body
    copies: bool = False  # each tile's weights run from the workspace

    @classmethod
    def variants(cls, band: Band, plan: Requantization) -> Iterator["DspMatrix"]:
        """Each unrolling that the code cache might hold, with and without a copy of the weights."""
        first, part = cls(band, plan, _UNROLLS[0]), band.cpu.part
        shape = first._shape
        if band.lines > 1 and shape.width != band.geometry.window.kernel[1]:
            return
        unrolls = (
            max(most // shape.width, 1) for most in _UNROLLS if part.code.holds(shape.step_bytes * most)
        )
        bodies = {shape.width * body_size(shape.steps // shape.width, most) for most in unrolls}
        may_copy = band.geometry.output_width > 2 and not part.constants.holds(first._tile_bytes)
        is_last_resort = band.geometry.output_width > 1 and not shape.has_pairs  # for want of RAM
        kept = sorted(bodies or _UNROLLS[:1])[-_MOST_BODIES:][: 1 if is_last_resort else None]
        for most_steps, copies in product(kept, (False, True)[: 1 + may_copy]):
            yield cls(band, plan, most_steps, copies)

    @property
    def arguments(self) -> tuple[str, ...]:
        return self._shape.arguments

    @property
    def pixel_multiple(self) -> int:
        return 1 + self._shape.has_pairs

    @property
    def reads_any_memory(self) -> bool:
        return not self.copies

    @cached_property
    def _tile_bytes(self) -> int:
        return self._shape.tile_bytes(min(self._shape.group, self.filters))

    @cached_property
    def block_bytes(self) -> int:
        return sum(count * self._shape.tile_bytes(size) for size, count in self._shape.tiles)

    def workspace_bytes(self, run: int) -> int:
        return self._tile_bytes * self.copies

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        return super().counts(pixels, lines) | {"lines": lines, "tiles": self.filters // self._shape.group}

    def weight_reads(self, pixels: int, lines: int) -> float:
        is_kept = self.copies or self.band.cpu.part.constants.holds(self._tile_bytes)
        return 1 if is_kept else lines * -(-pixels // self.pixel_multiple)

    @cached_property
    def shares_halfwords(self) -> bool:
        return may_share_halfwords(self.plan, [each for block in self.blocks for each in block[1::2]])

    @property
    def _has_pairs(self) -> bool:
        band = self.band
        reaches_both = band.pixel_bytes + 8 * _UNROLLS[-1] in _REACH and band.geometry.output_step in _REACH
        return band.geometry.output_width > 1 and band.element is INT16 and reaches_both

    @property
    def _width(self) -> int:
        """How many columns of a patch are taken side by side, a word of each in turn."""
        band, width = self.band, self.band.geometry.window.kernel[1]
        is_in_reach = width * band.column_bytes + band.pixel_bytes + 8 * _UNROLLS[-1] in _REACH
        shares_words = self._has_pairs and band.geometry.pixel_step < width
        is_regular = isinstance(band, CellBand) and width <= _WIDEST_SIDE_BY_SIDE and is_in_reach
        return width if is_regular and (shares_words or band.lines > 1) else 1

    @cached_property
    def _shape(self) -> MatrixShape:
        band, plan = self.band, self.plan
        finishes = _finishes(plan, self.shares_halfwords)
        nudges = finishes[0].nudges if isinstance(finishes[0], ScaledFinish) else 0
        return MatrixShape(
            band=band,
            steps=-(-len(band.taps()) // band.element.per_word),
            width=self._width,
            is_wide=plan.needs_saturation,
            has_small_sums=bool((plan.magnitudes + np.abs(nudges)).max() < SMALL_SUM),
            shares_halfwords=self.shares_halfwords,
            shares_constants=plan.is_uniform,
            filters=self.filters,
            has_pairs=self._has_pairs,
            most_steps=self.most_steps,
            copies=self.copies,
            finishes=finishes,
        )

    def pack(self, channels: range) -> bytes:
        return b"".join(self._pack_tiles(*tiles) for tiles in self._tiles_of(channels, self._shape.group))

    def _pack_tiles(self, channels: range, size: int) -> bytes:
        """For each tile: the biases, a word for each two taps of two channels, and the constants."""

        def in_pairs(values: np.ndarray) -> np.ndarray:  # [tile][pair][half]...
            return np.stack([grouped(tile, 2) for tile in grouped(values, size)])

        shape = self._shape
        bias = in_pairs(self.plan.bias[channels])
        by_word = self._patch_weights(channels, shape.step_taps).reshape(len(channels), shape.steps, -1)
        weights = in_pairs(by_word[:, shape.order].reshape(len(channels), -1))
        if shape.shares_halfwords:
            bias, weights = with_shared_halfwords(bias, weights)
        for half, finish in enumerate(shape.finishes):
            if isinstance(finish, ScaledFinish):
                nudges = in_pairs(np.broadcast_to(finish.nudges, finish.offsets.shape)[channels])[..., half]
                bias[..., half : 2 if shape.shares_halfwords else half + 1] += nudges[..., None]
        steps = shape.layout(size).pack(weights)
        constants = [
            words(values[channels][lane::size, None])
            for lane in range(size)
            for values in shape.finishes[lane % 2].parameters().values()
            if not shape.shares_constants
        ]
        return side_by_side([words(bias.reshape(len(bias), -1)[:, :size]), steps, *constants])

    def _alike(self, run_lengths: frozenset[int]) -> frozenset[int]:
        has_odd = any(length % self.pixel_multiple for length in run_lengths)
        return frozenset([min(max(run_lengths), 2) + (has_odd and max(run_lengths) > 1)])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return matrix_routine(self._shape, run_lengths)

    def _stand_in(self, run_lengths: frozenset[int]) -> Routine:
        """More tiles change only a count, and a taller band only offsets, so few routines price them all."""
        shape, band = self._shape, self.band
        filters = min(self.filters, 2 * shape.group + self.filters % shape.group)
        band = replace(band, lines=2) if isinstance(band, TallBand) else band
        return matrix_routine(replace(shape, band=band, filters=filters), self._alike(run_lengths))


@lru_cache(maxsize=8)
def _finishes(plan: Requantization, shares_halfwords: bool) -> tuple[ScalarFinish, ScalarFinish]:
    lower, upper = shared_finishes(plan) if shares_halfwords else (ScalarFinish(plan),) * 2
    return line_finish(plan) or lower, line_finish(plan, 8 * shares_halfwords) or upper
