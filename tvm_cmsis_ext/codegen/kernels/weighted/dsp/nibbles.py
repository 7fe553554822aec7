"""DSP tiles for a dense layer on one vector that read 4-bit weights where they lie.

A halfword holds one tap of each channel, with 8 added, so one `and` makes an operand for `smlad`. The 8 is
taken back as 8 times the sum of the inputs.
"""

from dataclasses import dataclass
from functools import cached_property

from tvm_cmsis_ext.codegen.cursor import Cursor
from tvm_cmsis_ext.codegen.kernels.counted import counted, unrolled
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Spilled, Tiles, grouped, side_by_side, words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import at, post

UNROLLS = (4, 8)  # steps
_GROUP, _STEP, _OFFSET = 4, 4, 8


@dataclass(frozen=True, eq=False)
class DspNibbles(Tiles):
    most_steps: int

    @cached_property
    def steps(self) -> int:
        return -(-len(self.band.taps()) // _STEP)

    @property
    def finish(self) -> ScalarFinish:
        return ScalarFinish(self.plan)

    def pack(self, channels: range) -> bytes:
        """For each tile: the biases, a word for each two taps as sxtb16 pairs them, and the constants."""
        layout = Layout(
            INT4,
            {"channel": _GROUP},
            {"step": self.steps, "half": 2, "parity": 2},
            "step parity half channel",
        )
        weights = grouped(self._patch_weights(channels, _STEP), _GROUP) + _OFFSET
        bias = self.plan.bias[channels] + _OFFSET * 128 * _STEP * self.steps  # the inputs are summed unsigned
        constants = [words(grouped(values[channels], _GROUP)) for values in self.finish.parameters().values()]
        return side_by_side([words(grouped(bias, _GROUP)), layout.pack(weights), *constants])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels, from {_STEP * self.steps} inputs and 4-bit weights.")
        with code.reorderable():
            _NibbleLoops(code, self).emit()
        return code


class _NibbleLoops:
    def __init__(self, code: Routine, tiles: DspNibbles) -> None:
        self.code, self.tiles = code, tiles
        self.patch, self.output, self.stream, self.left = code.registers(
            patch="r0", output="r1", weights="r2", left="r3"
        )
        self.sums = code.numbered("sum", ("r4", "r5", "r6", "r7"))
        self.values, self.taps = code.numbered("values", ("r8", "r9")), code.numbered("taps", ("r10", "r11"))
        self.mask, self.operand = code.registers(mask="r12", operand="lr")
        self.excess = code.slot()

    def emit(self) -> None:
        code, (full, rest) = self.code, divmod(self.tiles.filters, _GROUP)
        self._sum_inputs()
        code.load_constant(self.mask, 0x000F000F)
        if full:
            with counted(code, "tile", full, self.left), Spilled(code, self.left):
                self._tile(_GROUP)
        if rest:
            self._tile(rest)

    def _sum_inputs(self) -> None:
        code, (total, zero, *_), value = self.code, self.sums, self.values[0]
        code.mov(total, 0)
        code.mov(zero, 0)
        with counted(code, "input", self.tiles.steps, self.left):
            code.ldr(value, post(self.patch, _STEP))
            code.eor(value, value, 0x80808080)
            code.usada8(total, value, zero, total)
        code.add_constant(self.patch, self.patch, -_STEP * self.tiles.steps)
        code.emit("str", total, self.excess)

    def _tile(self, channels: int) -> None:
        code, core, sums = self.code, self.tiles.band.cpu.timing, self.sums[:channels]
        patch, stream, (even, odd) = Cursor(code, self.patch), Cursor(code, self.stream), self.values
        code.ldr(self.operand, self.excess)
        for channel, total in enumerate(sums):
            code.ldr(total, stream.stream(4 * channel, core))
        for total in sums:
            code.sub(total, total, self.operand, "lsl #3")
        stream.move_to(4 * _GROUP)
        moves = {patch: _STEP, stream: 2 * _STEP}
        for steps in unrolled(code, "steps", self.tiles.steps, self.tiles.most_steps, self.left, moves):
            for step in steps:
                code.ldr(even, patch.stream(_STEP * step, core))
                for parity, taps in enumerate(self.taps):
                    code.ldr(taps, stream.stream(4 * (_GROUP + 2 * step + parity), core))
                code.sxtb16(odd, even, "ror #8")
                code.sxtb16(even, even)
                for values, taps in zip(self.values, self.taps, strict=True):
                    for channel, total in enumerate(sums):
                        operand = (self.operand, taps)[channel == channels - 1]
                        code.and_(operand, self.mask, taps, *([f"lsr #{4 * channel}"] if channel else []))
                        code.smlad(total, values, operand, total)
        patch.move_to(0)
        stream.move_to(4 * (_GROUP + 2 * self.tiles.steps))
        constants = [*self.values, *self.taps][: len(self.tiles.finish.parameters())]
        for channel, total in enumerate(sums):
            for index, constant in enumerate(constants):
                code.ldr(constant, at(self.stream, 4 * (_GROUP * index + channel)))
            self.tiles.finish.apply(code, total, constants)
            code.strb(total, post(self.output, 1))
        code.add(self.stream, self.stream, 4 * _GROUP * len(constants))
