"""What the float tiles share: their weights, their loop over pixels, and their start and finish."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.floats.units import FloatUnit
from tvm_cmsis_ext.codegen.kernels.weighted.formats import FLOAT16, FLOAT32, Format
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, begin_routine, tile_widths
from tvm_cmsis_ext.layers.formula import Bounds
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Register


@dataclass(frozen=True, eq=False)
class Filters:
    """What a float layer's tiles compute: the counterpart of `Requantization`."""

    filters: np.ndarray  # one row for each output channel
    bias: np.ndarray | None
    activation: Bounds
    is_matrix: bool = False  # they are the columns of a row-major matrix that is given at run time
    resumes: bool = False  # with no bias, the one pixel's totals start from what the output holds

    @property
    def encoding(self) -> Format:
        return Format.of(self.filters.dtype.name)


@dataclass(frozen=True, eq=False)
class FloatTiles(Tiles):
    plan: Filters  # type: ignore[assignment]
    kind: type[FloatUnit]
    width: int  # the pixels of a full tile

    @property
    def name(self) -> str:
        return f"{self.kind.name}_{self.operator}_f32{'_f16' * (self.plan.encoding is FLOAT16)}"

    @property
    def pixel_multiple(self) -> int:
        return self.width

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        full, rest = divmod(pixels, self.width)
        return {"full": full, "rest": rest}

    def _begin(self, summary: str) -> Routine:
        """A core with an FPU has Thumb-2, even where its band is staged in Thumb-1."""
        return begin_routine(self.name, self.band.cpu.isa, self.arguments, summary)

    def _pixel_tiles(self, code: Routine, left: Register, run_lengths: frozenset[int]) -> Iterator[int]:
        """Loops over `left` pixels. Yields the widths of the tiles to emit: a full one, and the rest."""
        widths = tile_widths(self.width, run_lengths)
        for name, width in widths.items():
            if run_lengths == {width}:
                yield width
                return
            done = code.new_label("done")
            code.subs(left, width)
            code.branch("lt", done)
            with code.repeated(name), code.repeated(1 if name == "full" else 1 / width):
                top = code.place(code.new_label(f"tile_of_{width}"))
                yield width
                code.subs(left, width)
                code.branch("ge", top)
            code.place(done)
            if name == "full" and "rest" in widths:
                code.adds(left, width)

    def _start(self, unit: FloatUnit, stream: Cursor, pixels: int, values: int) -> list[list[Register]]:
        """Each pixel's totals, which start at the bias."""
        totals = unit.totals(pixels, values)
        if self.plan.bias is None and not self.plan.resumes:
            for total in totals[0]:
                unit.fill(total, 0)
        else:
            unit.load(totals[0], stream)
        for others in totals[1:]:
            for other, total in zip(others, totals[0], strict=True):
                unit.copy(other, total)
        return totals

    def _load_weights(self, unit: FloatUnit, weights: Sequence[Register], stream: Cursor) -> None:
        (unit.load if self.plan.encoding is FLOAT32 else unit.load_halves)(weights, stream)

    def _finish(self, unit: FloatUnit, totals: list[list[Register]], output: Cursor, floats: int) -> None:
        """Clamps and stores the first `floats` lanes of each pixel, and moves on to the next tile's."""
        step, limits = self.band.geometry.output_step, unit.limits(self.plan.activation)
        for pixel, values in enumerate(totals):
            for total in values:
                unit.clamp(total, self.plan.activation, *limits)
            self._store(unit, floats, values, output, pixel * step)
        output.move_to(len(totals) * step)

    def _store(
        self, unit: FloatUnit, floats: int, values: list[Register], output: Cursor, offset: int
    ) -> None:
        unit.store(floats, values, output, offset)
