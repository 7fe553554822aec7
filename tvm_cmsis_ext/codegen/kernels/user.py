"""The call of a user's own C function."""

import numpy as np

from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import UserFunction
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit


class UserCall(Kernel[UserFunction]):
    takes_row_ranges = False

    def __init__(self, layer: UserFunction, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.name, self.scratch_bytes = f"user_{layer.function}", layer.scratch_bytes
        self.c_stack_bytes = layer.stack_bytes + 4 * len(layer.arguments)

    def write(self, unit: Unit) -> str:
        layer = self.layer
        if layer.cycles is None:
            unit.compiled(guesses.USER_VALUE, max(each.size for each in (*layer.inputs, *layer.outputs)))
        else:
            unit.cycles += layer.cycles
        arguments = {f"input{at}": f"const {literals.c_type(x.dtype)} *" for at, x in enumerate(layer.inputs)}
        arguments |= {
            f"output{at or ''}": f"{literals.c_type(x.dtype)} *" for at, x in enumerate(layer.outputs)
        }
        numbers = [self._number(unit, value) for value in layer.arguments]
        texts, types = zip(*arguments.items(), ("scratch", "void *"), *numbers, strict=True)
        # The definition takes its linkage from this prototype, so two models can each hold a copy.
        linkage = "static __attribute__((noinline)) TVM_CMSIS_PLACED" if layer.source else "extern"
        unit.helper(f"{linkage} void {layer.function}({', '.join(types)});")
        if layer.source:
            unit.helper(layer.source)
        return f"{layer.function}({', '.join(texts)});\n"

    @staticmethod
    def _number(unit: Unit, value: float) -> tuple[str, str]:
        if isinstance(value, int):
            return str(int(value)), "int32_t"
        unit.include("<math.h>")  # for an infinity
        return literals.real(np.float32(value)), "float"
