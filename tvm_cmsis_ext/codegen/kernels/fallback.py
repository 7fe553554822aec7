"""The C that TVM wrote for operators that no pattern matched."""

from tvm_cmsis_ext.codegen.kernels.maths import with_own_maths
from tvm_cmsis_ext.layers import Fallback
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class TvmKernel(Kernel[Fallback]):
    name = "tvm_fallback"
    takes_row_ranges = False
    call_depth = 4  # it may call the maths library, and that the soft-float routines

    def __init__(self, layer: Fallback, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.scratch_bytes = layer.scratch_bytes
        self.c_stack_bytes = layer.stack_bytes

    def write(self, unit: Unit) -> str:
        unit.include("<math.h>")
        return self.priced(unit, with_own_maths(self.layer.body, unit))
