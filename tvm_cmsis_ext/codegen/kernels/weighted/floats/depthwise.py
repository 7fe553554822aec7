"""Float tiles for depthwise layers: a few pixels of one value of channels.

The weights of a kernel row stay in registers while its inputs pass, so each input is loaded once for all
the pixels that read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import FloatTiles
from tvm_cmsis_ext.codegen.kernels.weighted.floats.units import FloatUnit
from tvm_cmsis_ext.codegen.kernels.weighted.formats import FLOAT32
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, grouped, padded, side_by_side
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import LR
from tvm_cmsis_ext.machine.unit import Unit

_INPUTS = 2  # registers that take turns, so that a load can overlap the multiplies before it
_LONGEST_ROW = 12  # of weights in registers


@dataclass(frozen=True, eq=False)
class FloatDepthwise(FloatTiles):
    operator = "depthwise"
    arguments = (*ARGUMENTS, "channels")

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        values = sum(self.kind.values_for(len(block)) for block in self.blocks)
        return super().counts(pixels, lines) | {"turns": lines * values / len(self.blocks)}

    def write(self, unit: Unit, run_lengths: frozenset[int], expressions: Mapping[str, str]) -> str:
        if self.band.lines == 1:
            return super().write(unit, run_lengths, expressions)
        geometry = self.band.geometry
        steps = {"patches": 4 * self.band.channels, "output": geometry.output_width * geometry.filters}
        moved = {name: f"{expressions[name]} + line * {step}" for name, step in steps.items()}
        call = super().write(unit, run_lengths, {**expressions, **moved})
        return f"for (int line = 0; line < {expressions['lines']}; line++) {call}"

    def weight_reads(self, pixels: int, lines: int) -> float:
        is_kept = self.band.cpu.part.constants.holds(self.tile_bytes(1))
        return 1 if is_kept else lines * super().weight_reads(pixels, lines)

    @cached_property
    def _pieces(self) -> list[tuple[int, range]]:
        """The taps that are in registers together, as a kernel row and some of its columns."""
        spare = len(self.kind.machines) - self.width - _INPUTS - self.kind.products
        (height, width), most = self.band.geometry.window.kernel, min(spare, _LONGEST_ROW)
        return [
            (row, range(width)[start : start + most])
            for row in range(height)
            for start in range(0, width, most)
        ]

    def pack(self, channels: range) -> bytes:
        """For each value of channels: the biases, and then the weights for one tap after another."""
        assert self.plan.bias is not None
        lanes, kernel = self.kind.lanes, self.band.geometry.window.kernel
        weights = grouped(self.plan.filters[channels].reshape(-1, *kernel), lanes)
        pieces = (
            weights[:, :, row, columns].swapaxes(1, 2).reshape(len(weights), -1)
            for row, columns in self._pieces
        )
        bias = FLOAT32.encode(grouped(self.plan.bias[channels], lanes))
        return side_by_side([bias, *(padded(self.plan.encoding.encode(piece), 4) for piece in pieces)])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        height, width = self.band.geometry.window.kernel
        code = self._begin(f"Depthwise {height}x{width}, {self.width} pixels at a time.")
        unit = self.kind(code, self.band.cpu)
        patches, outputs, weights, pixels = code.registers(
            patches="r0", outputs="r1", weights="r2", pixels="r3"
        )
        patch, output, stream, left = code.registers(patch="r4", output="r5", stream="r6", left="r7")
        code.ldr(LR, code.stack_argument(4))
        with (
            unit.channel_loop(),
            advancing({Cursor(code, each): 4 * unit.lanes for each in (patches, outputs)}),
        ):
            for copy, original in ((patch, patches), (output, outputs), (left, pixels)):
                code.mov(copy, original)
            for count in self._pixel_tiles(code, left, run_lengths):
                with code.reorderable():
                    code.mov(stream, weights)
                    self._tile(unit, count, Cursor(code, patch), Cursor(code, output), Cursor(code, stream))
            code.mov(weights, stream)
        return code

    def _tile(self, unit: FloatUnit, pixels: int, patch: Cursor, output: Cursor, stream: Cursor) -> None:
        band, stride = self.band, self.band.geometry.pixel_step
        totals = self._start(unit, stream, pixels, 1)
        inputs = cycle(*unit.temporaries(input=_INPUTS))
        for row, columns in self._pieces:
            _, weights = unit.temporaries(input=_INPUTS, weight=len(columns))
            self._load_weights(unit, weights, stream)
            weight_at = dict(zip(columns, weights, strict=True))
            for column in sorted({pixel * stride + column for pixel in range(pixels) for column in columns}):
                unit.load(
                    [value := next(inputs)], patch, column * band.column_bytes + 4 * row * band.channels
                )
                taps = ((total, column - pixel * stride) for pixel, (total,) in enumerate(totals))
                unit.accumulate([(total, weight_at[tap], value) for total, tap in taps if tap in columns])
        self._finish(unit, totals, output, unit.lanes)
        patch.move_to(pixels * band.pixel_bytes)
