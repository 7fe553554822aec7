"""1 / sqrt(x) in two sweeps, since its whole formula does not fit any core's registers."""

from tvm_cmsis_ext.codegen.kernels.lanes import Stream, Sweep, write_sweep
from tvm_cmsis_ext.codegen.kernels.loops import Count, block
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel, has_assembly
from tvm_cmsis_ext.layers import InverseRoot, Layer
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_BATCH = 64  # values, whose roots wait in scratch


class InverseRootKernel(TunedKernel[InverseRoot]):
    in_place = True

    def __init__(self, layer: InverseRoot, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.batch = min(layer.output.size, _BATCH)
        self.scratch_bytes = 4 * self.batch

    def write(self, unit: Unit) -> str:
        layer, dtype = self.layer, self.layer.input.dtype
        per_row = layer.output.size // layer.output.rows
        count = Count(1, "count", self.batch, share=per_row)
        values = Count.rows_of(layer.output) * per_row
        codes, roots = Stream("input0 + done", dtype), Stream("(int32_t *)scratch", "int32")
        code = Formula.operand(0, layer.input.limits)
        newton = layer.normalised(code)
        finish = layer.finish(code, Formula.operand(1, newton.bounds))
        sweeps = (
            Sweep("newton", newton, roots, (codes,), count),
            Sweep(self.operator, finish, Stream("output + done", dtype), (codes, roots), count),
        )
        return block(
            f"for (int done = 0, all = {values}; done < all; done += {self.batch})",
            f"const int count = all - done < {self.batch} ? all - done : {self.batch};\n"
            + "".join(write_sweep(unit, sweep) for sweep in sweeps),
        )


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    """The elementwise kernel computes it too, in C and with no scratch."""
    return [InverseRootKernel(layer, cpu)] if isinstance(layer, InverseRoot) and has_assembly(cpu.isa) else []
