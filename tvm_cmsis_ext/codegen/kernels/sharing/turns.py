"""Two cores make one band together, and then each reads it with half of the filters.

So neither the inputs nor the weights are spread twice, and the band takes its RAM once.
"""

from dataclasses import replace
from functools import cached_property

from tvm_cmsis_ext.codegen.kernels.sharing.kernel import SharedKernel
from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Halves
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import RowBand
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.codegen.writers.steps import LayerFunction
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit

_LOOP_BYTES, _LOOP_FRAME = 100, 80  # of the function that offers the turns: its code and its stack
_SKIP = 8  # instructions, for a turn to pass a band that is not its own


class InTurns(SharedKernel):
    """Its own function runs on the first core, and offers each turn of each band as a call to share."""

    is_shared = False

    def __init__(self, half: BandedConvolution, cpu: Cpu) -> None:
        assert isinstance(half.band, RowBand)
        self.band, self.run = replace(half.band, is_shared=True), half.run
        tiles = replace(half.tiles, band=self.band)
        kernel = BandedConvolution(half.layer, tiles, half.run, half.order, half.halves).with_side()
        assert kernel
        super().__init__(kernel, cpu, "turns")
        self.scratch_bytes = 2 * self.own_scratch + kernel.side_bytes

    @staticmethod
    def suits(half: BandedConvolution) -> bool:
        is_in_two = half.halves is Halves.CHANNELS and len(half.tiles.blocks) == 2
        return is_in_two and isinstance(half.band, RowBand) and half.geometry.row_is == "row"

    @cached_property
    def stack_bytes(self) -> int:
        return super().stack_bytes + _LOOP_FRAME

    @cached_property
    def code_bytes(self) -> int:
        return super().code_bytes + _LOOP_BYTES

    def _bands(self, rows: int) -> int:
        return sum(count for *_, count in self.band.geometry.bands(rows, self.run, self.band.lines))

    def cycles(self, rows: int) -> float:
        bands, compiled = self._bands(rows), self.cpu.compiled
        turn = compiled(guesses.SHARING) + compiled(guesses.BANDED_CALL) + bands * compiled(_SKIP)
        return self.kernel.cycles(rows) + bands * self.band.turns * turn

    def write(self, unit: Unit) -> str:
        body = (
            "const int turn = (uintptr_t)job->inputs[1] & 3;\n"
            "int earlier_bands = (uintptr_t)job->inputs[1] >> 2;\n"
            f"void *const side = (uint8_t *)scratch + {2 * self.own_scratch};\n{super().write(unit)}"
        )
        name, share = f"{unit.prefix}_turn_{len(unit.helpers)}", SharedKernel(self.kernel, self.cpu, "turns")
        function = LayerFunction(0, name, share, body, {}, (), 0, unit.prefix)
        unit.helper(render("kernels/loop_layer.c.j2", function=function, c=literals))
        return render("kernels/sharing/turns.c.j2", function=function, band=self.band, runs=self._bands(1))
