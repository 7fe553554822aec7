"""The call that asks the user's function for rows of an input."""

from tvm_cmsis_ext.layers import InputRows
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class ReadRows(Kernel[InputRows]):
    name = "read_input"
    returns_status = True

    def write(self, unit: Unit) -> str:
        unit.compiled(guesses.READ_ROWS)
        return f"return {unit.prefix}_read_input({self.layer.index}, output, first_row, rows);"
