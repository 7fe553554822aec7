"""DSP tiles that halve a convolution's multiplies with Winograd's F(4, 3) along its rows.

Flash holds the weights as they are. Each few filters are transformed into the workspace, and then meet every
pixel of a band that is as large as RAM allows.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.cursor import body_size
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, Staging
from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand
from tvm_cmsis_ext.codegen.kernels.weighted.dsp import winograd_loops as loops
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.matrix_loops import STEP_BYTES
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd_loops import CELL_BYTES, QUAD, SCALE, TAPS
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, overlapping_blocks, side_by_side, words
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.unit import Unit

_FORMS = ((1, 2), (2, 2), (4, 2), (4, 4), (8, 2), (8, 4))  # the lines of a band, and the quads of a tile
_UNROLLS = (6, 8, 12, 24)
_FEWEST_CHANNELS = 8  # in and out: with fewer, the transforms cost more than they save


@dataclass(frozen=True)
class WinogradBand(Band):
    """Holds one padded row at a time. Its cells, in the tiles' workspace, lie by quad, row and channel."""

    output_lines: int = 1

    @property
    def lines(self) -> int:
        return self.output_lines

    @property
    def column_bytes(self) -> int:
        return self.words * 4

    @property
    def words(self) -> int:
        return -(-self.channels // 4)

    @property
    def pieces(self) -> int:
        """A wider filter is several of three taps."""
        return -(-self.geometry.window.kernel[1] // TAPS)

    @property
    def line_bytes(self) -> int:
        return self.pieces * 2 * self.words * CELL_BYTES

    @property
    def quad_bytes(self) -> int:
        return self.height * self.line_bytes

    @cached_property
    def _row(self) -> CellBand:
        window = self.geometry.window
        one_row = Window((1, window.kernel[1]), window.stride, window.dilation)
        return CellBand(replace(self.geometry, window=one_row), self.cpu, self.channels)

    def scratch_bytes(self, pixels: int) -> int:
        return (pixels + -pixels % QUAD + TAPS * self.pieces - 1) * self.column_bytes

    def taps(self) -> np.ndarray:
        height, width = self.geometry.window.kernel
        row, piece, channel, tap = np.indices((height, self.pieces, 4 * self.words, TAPS))
        column = TAPS * piece + tap
        exists = (column < width) & (channel < self.channels)
        return np.where(exists, (row * width + column) * self.channels + channel, -1).ravel()

    def staging(self) -> Staging:
        return Staging({}, self._row.staging().copies[range(1)])

    @property
    def code_bytes(self) -> int:
        return self._row.code_bytes

    def cycles(self, pixels: int) -> float:
        return self.height * (self._row.cycles(pixels) + 2 * self.cpu.compiled(guesses.WINOGRAD_CALL))


@dataclass(frozen=True, eq=False)
class DspWinograd(Tiles):
    band: WinogradBand
    finish: ScalarFinish
    quads: int
    most_steps: int

    operator = "winograd"
    reads_any_memory = False

    @classmethod
    def variants(cls, geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator["DspWinograd"]:
        window = geometry.window
        slides = geometry.pixel_step == geometry.groups == 1 and window.kernel[1] >= TAPS
        is_large = (
            min(geometry.channels, geometry.filters) >= _FEWEST_CHANNELS and geometry.output_width >= TAPS
        )
        may_scale = not plan.is_raw and plan.fits(SCALE).all()
        if not (slides and is_large and geometry.activation is plan.encoding is INT8 and may_scale):
            return
        finish = ScaledFinish.of(plan, SCALE) or ScalarFinish(plan)
        tallest = geometry.output_height if window.stride[0] == window.dilation[0] == 1 else 1
        for lines, quads in (form for form in _FORMS if form[0] < 2 * tallest):
            band = WinogradBand(geometry, cpu, geometry.channels, lines)
            steps = window.kernel[0] * band.line_bytes // CELL_BYTES
            bodies = {body_size(steps, most) for most in _UNROLLS if cpu.part.code.holds(STEP_BYTES * most)}
            for most_steps in sorted(bodies or _UNROLLS[:1])[-3:]:
                yield cls(band, plan, finish, quads, most_steps)

    @property
    def pixel_multiple(self) -> int:
        return QUAD if self.band.lines > 1 else QUAD * self.quads

    def _shape(self, has_short_quads: bool) -> loops.WinogradShape:
        band, geometry, is_stacked = self.band, self.band.geometry, self.band.lines > 1
        return loops.WinogradShape(
            quads=self.quads,
            steps=geometry.window.kernel[0] * band.line_bytes // CELL_BYTES,
            most_steps=self.most_steps,
            patch_step=band.line_bytes if is_stacked else band.quad_bytes,
            output_step=geometry.output_width * geometry.filters * geometry.output.bytes
            if is_stacked
            else QUAD * geometry.output_step,
            pixel_step=geometry.output_step,
            is_stacked=is_stacked,
            has_short_quads=has_short_quads,
            finish=self.finish,
        )

    @cached_property
    def _whole(self) -> loops.WinogradShape:
        return self._shape(has_short_quads=False)

    @cached_property
    def _groups(self) -> list[range]:
        return overlapping_blocks(self.filters, self._whole.filters)

    @property
    def _layout(self) -> Layout:
        taps = {"word": self._whole.steps // 2, "byte": 4, "tap": TAPS}
        return Layout(
            self.requantization.encoding, {"filter": self._whole.filters}, taps, "word filter tap byte"
        )

    @cached_property
    def block_bytes(self) -> int:
        return len(self._groups) * (self._layout.bytes + 4 * self._whole.constants)

    def pack(self, channels: range) -> bytes:
        groups = np.array(self._groups)
        constants = np.stack([self.requantization.bias << SCALE, *self.finish.parameters().values()], axis=1)
        return side_by_side(
            [self._layout.pack(self._patch_weights(channels, 1)[groups]), words(constants[channels][groups])]
        )

    def workspace_bytes(self, run: int) -> int:
        quads = -(-run // self.pixel_multiple) * self.pixel_multiple // QUAD
        return self._whole.weight_bytes + quads * self.band.quad_bytes

    def weight_reads(self, pixels: int, lines: int) -> float:
        return 1

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        stacks = -(-lines // self.quads) if self._whole.is_stacked else 1
        rows = lines + self.band.geometry.window.kernel[0] - 1
        return {
            "rows": rows,
            "quads": -(-pixels // QUAD),
            "tiles": -(-pixels // self.pixel_multiple) * stacks,
        }

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return loops.tile_routine(self._shape(any(length % QUAD for length in run_lengths)))

    @property
    def _input_transform(self) -> Routine:
        band = self.band
        return loops.input_transform(band.column_bytes, band.words, band.pieces, band.quad_bytes)

    @property
    def _weight_transform(self) -> Routine:
        return loops.weight_transform(self._whole.steps // 2, self._whole.filters, self._whole.constants)

    def estimate(self, run_lengths: frozenset[int]) -> Estimate:
        cpu = self.band.cpu
        caller = Estimate({(): cpu.compiled(guesses.WINOGRAD_CALL)}, guesses.WINOGRAD_LOOP_BYTES)
        tiles = (super().estimate(run_lengths) + caller).repeated("tiles", cpu.part.code)
        groups = (self._weight_transform.estimate(cpu) + tiles).repeated(len(self._groups), cpu.part.code)
        return self._input_transform.estimate(cpu).repeated("rows", cpu.part.code) + groups

    @property
    def _cells(self) -> str:
        return f"(uint8_t *)scratch + {self._whole.weight_bytes}"

    def write_row(self, unit: Unit) -> str:
        cells = f"{self._cells} + ky * {self.band.line_bytes}"
        return f"{unit.routine(self._input_transform)}({cells}, band, (pixels + 3) / 4);"

    def write(self, unit: Unit, run_lengths: frozenset[int], expressions: Mapping[str, str]) -> str:
        return render(
            "kernels/weighted/dsp/winograd.c.j2",
            shape=self._whole,
            filters="BLOCK_FILTERS" if self.split else "FILTERS",
            band=self.band,
            cells=self._cells,
            filter_words=self.block_bytes // len(self._groups) // self._whole.filters // 4,
            transform=unit.routine(self._weight_transform),
            tile=unit.routine(self.routine(run_lengths)),
        ).strip()
