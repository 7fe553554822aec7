"""Copies and fills the pieces of a movement layer."""

import math
import sys

import numpy as np

from tvm_cmsis_ext.codegen.kernels.loops import merged, nested, stepped, turns
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer, Piece, pieces_of
from tvm_cmsis_ext.codegen.kernels.movement.runs import Runs, without_run, write_runs
from tvm_cmsis_ext.codegen.kernels.movement.walk import Walk
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.layers import Pad, Transpose
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_ROWS_OF_A_CALL = 4  # when streaming


class Copy(TunedKernel[CopyingLayer]):
    rows_of_a_call = _ROWS_OF_A_CALL  # that the order of its loops is chosen for

    @classmethod
    def ways(cls, layer: CopyingLayer, cpu: Cpu) -> list[Kernel]:
        if not isinstance(layer, Transpose):
            return [cls(layer, cpu)]
        return sorted([cls(layer, cpu), CopyOfManyRows(layer, cpu)], key=lambda way: way.cost().cycles)

    def write(self, unit: Unit) -> str:
        return "".join(self._piece(unit, piece) for piece in pieces_of(self.layer))

    def _piece(self, unit: Unit, piece: Piece) -> str:
        """The longest loop goes innermost, with the values that lie side by side as its runs."""
        walk, itemsize = Walk(unit, self.layer, piece), self.layer.output.itemsize
        loops, length = without_run(merged(walk.loops))
        inner = max(loops, key=lambda loop: loop.count.factor * min(loop.count.limit, self.rows_of_a_call))
        outer = [loop for loop in loops if loop is not inner]
        runs = Runs(
            count=inner.count,
            size=length * itemsize,
            target_step=inner.steps[0] * itemsize,
            source_step=inner.steps[1] * itemsize,
            alignment=math.gcd(walk.grain, *(step for loop in loops for step in loop.steps)) * itemsize,
            fills=piece.source is None,
        )
        target, source = stepped(outer, [str(walk.target), str(walk.source)])
        source = self._padding() if runs.fills else _address(f"input{piece.source}", source)
        unit.compiled(guesses.TABLE_TURN, walk.turns if walk.has_tables else 0)
        with unit.repeated(walk.turns * turns(outer)):
            unit.compiled(guesses.RUN, 1 if outer else 0)
            body = write_runs(unit, runs, self.isa, _address("output", target), source)
        return walk.around(nested(outer, body))

    def _padding(self) -> str:
        assert isinstance(self.layer, Pad)
        word = np.full(4, self.layer.value, self.layer.output.dtype).view("<u4")[0]
        return f"0x{word:08X}u"


class CopyOfManyRows(Copy):
    """For a transpose to many short rows, which long calls do best column by column."""

    rows_of_a_call = sys.maxsize


def _address(pointer: str, offset: str) -> str:
    """The offset is summed first, as its parts alone may leave the buffer."""
    offset = offset.removeprefix("0 + ")
    return pointer if offset == "0" else f"{pointer} + {offset if offset.isdigit() else f'({offset})'}"
