"""A band for 5x5 depthwise layers, whose windows fit eight words and so two gathers.

Four rows of a column fill a word, as in any `QuadBand`. The fifth row, and for two lines of output the sixth,
would leave a second word half empty, so that one also holds the column before:

    column     0    1    2    3    4
    rows 0-3   [a]  [a]  [a]  [a]  [b]        a: the first gather
    rows 4-5  .b]   [b    b]  [b    b]        b: the second
"""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.weighted.cells import COPY_PARAMETERS
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand, store_interleaved
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa


@dataclass(frozen=True)
class FoldedBand(QuadBand):
    @staticmethod
    def suits(geometry: Geometry) -> bool:
        """A band of nothing but padding is filled by C, which would not know the column before."""
        window = geometry.window
        return geometry.activation is INT8 and window.kernel == (5, 5) and max(window.padding) < 5

    @property
    def gathers(self) -> np.ndarray:
        return np.array([[0, 2, 4, 6], [8, 1, 5, 9]])

    def _cells(self) -> tuple[np.ndarray, np.ndarray]:
        rows, columns = super()._cells()
        is_folded = self.gathers[..., None] % 2
        return np.where(is_folded, [4, 5, 4, 5], rows), columns - is_folded * [1, 1, 0, 0]

    def scratch_bytes(self, pixels: int) -> int:
        """The last column's rows are stored again in the one after it."""
        return (self.geometry.columns(pixels) + 1) * self.column_bytes

    def _interleave(self, inside: range) -> Routine:
        summary = f"For each column, interleave rows {inside[0]} to {inside[-1]} and pad the rest."
        code = Routine("fold", Isa.HELIUM, COPY_PARAMETERS, summary)
        first_band, first_row, columns, zero = code.registers(
            first_band="r0", first_row="r1", columns="r2", zero_point="r3"
        )
        upper = code.numbered("upper", ("q0", "q1", "q2", "q3"))
        lower = code.numbered("lower", ("q4", "q5", "q6", "q7"))
        before, own = lower[:2], lower[2:]
        rows = dict(enumerate([*upper, *own][: self.height]))
        padded = [vector for row, vector in rows.items() if row not in inside]
        code.load_constant(zero, self.geometry.zero_point)
        for vector in padded:
            code.vdup_8(vector, zero)
        with counted(code, "vector", self.vectors, code.register("vectors_left", "r5")), code.reorderable():
            source = Cursor(code, first_row).copy(code.register("source", "r12"))
            band = Cursor(code, first_band).copy(code.register("band", "r4"))
            for vector in before:
                code.vdup_8(vector, zero)
            steps = {source: self.source_column_bytes, band: self.column_bytes}
            with code.hardware_loop("column", columns, times="turns"), advancing(steps):
                for row in inside:
                    code.vldrb_u8(rows[row], source.at((row - inside.start) * self.source_row_bytes))
                store_interleaved(band, 0, upper)
                store_interleaved(band, self.word_step, lower)
                for row, vector in zip(range(4, self.height), before, strict=False):
                    code.vmov(vector, rows[row])
            band.position = 0
            for vector in own:
                code.vdup_8(vector, zero)
            store_interleaved(band, self.word_step, lower)
            code.add(first_row, first_row, 16)
            code.add(first_band, first_band, 64)
        return code
