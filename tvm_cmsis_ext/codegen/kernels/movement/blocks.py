"""Layers that move a few unbroken blocks of bytes."""

import math

from tvm_cmsis_ext.codegen.kernels.loops import total
from tvm_cmsis_ext.codegen.row_copy import counted_copy
from tvm_cmsis_ext.layers import Duplicate, History
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


def moved(unit: Unit, target: str, source: str, size: int, grain: int) -> str:
    """A statement that moves bytes down, or to another buffer. `grain` divides their number and places."""
    return f"{counted_copy(unit, grain, size // grain)}({target}, {source}, {size});\n" if size else ""


class Blocks(Kernel[Duplicate | History]):
    takes_row_ranges = False

    @property
    def name(self) -> str:  # type: ignore[override]
        return "shift_history" if isinstance(self.layer, History) else "copy_whole"

    def write(self, unit: Unit) -> str:
        """A duplicate is a history that keeps nothing."""
        inputs, output = self.layer.inputs, self.layer.output
        new, grain = inputs[-1], math.gcd(*(tensor.nbytes for tensor in inputs))
        shift = moved(unit, "output", f"input0 + {new.size}", output.nbytes - new.nbytes, grain)
        end = total("output", output.size - new.size)
        return shift + moved(unit, end, f"input{len(inputs) - 1}", new.nbytes, grain)
