"""Writes the new rows of a ring over its oldest, and copies out those that are read."""

from tvm_cmsis_ext.codegen.row_copy import counted_copy
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers.state import Ring
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class RingRows(Kernel[Ring]):
    name = "index_history"
    takes_row_ranges = False

    @property
    def row_bytes(self) -> int:
        return self.layer.output.nbytes // self.layer.length

    @property
    def new_rows(self) -> int:
        return self.layer.inputs[2].nbytes // self.row_bytes

    def write(self, unit: Unit) -> str:
        layer, copied = self.layer, self.new_rows + sum(map(len, self.layer.reads))
        unit.compiled(guesses.RING_ROW, copied)
        return render(
            "kernels/recurrent/ring.c.j2",
            layer=layer,
            copy=counted_copy(unit, self.row_bytes, copied, copied),
            row=layer.output.size // layer.length,
            row_bytes=self.row_bytes,
            new_rows=self.new_rows,
        )
