"""The kernel that scales vectors to unit length."""

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import L2Normalize
from tvm_cmsis_ext.layers.functions import HALF_ROOT_TWO
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class PortableL2Normalize(Kernel[L2Normalize]):
    name = "portable_l2_normalize_s8"
    in_place = True

    def write(self, unit: Unit) -> str:
        add_arithmetic(unit)
        vectors, depth = Count.vectors_of(self.layer.output), self.layer.output.channels
        with unit.repeated(vectors.amount):
            unit.compiled(guesses.L2_VECTOR)
            unit.compiled(guesses.L2_VALUE, depth)
        return render(
            "kernels/normalization/l2.c.j2",
            input=self.layer.input,
            vectors=vectors,
            half_root_two=HALF_ROOT_TWO,
        )
