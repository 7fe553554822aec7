"""Runs kernels as the tests choose, not as the planner would."""

import numpy as np

from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.targets.runner import execute


def assert_computes(graph, inputs, expected, cpu, toolchain=None, execute=execute):
    outputs = execute(program.generate(graph, Cpu.parse(cpu)), inputs, toolchain).outputs
    for tensor, actual, wanted in zip(graph.outputs, outputs, expected, strict=True):
        layer = graph.producers.get(tensor.name)
        maker = f"{type(layer).__name__} of {[each.shape for each in layer.inputs]}" if layer else "a view"
        message = f"{maker} to {tensor.shape}"
        np.testing.assert_array_equal(actual, wanted, err_msg=message)


class _Wrapped(Kernel):
    name = "wrapped"
    takes_row_ranges = False
    code_bytes = constant_bytes = 0

    def __init__(self, kernel):
        super().__init__(kernel.layer, kernel.cpu)
        self.kernel = kernel
        self.scratch_bytes, self.overread_bytes = kernel.scratch_bytes, kernel.overread_bytes

    def cycles(self, rows):
        return 0


class OverItsInput(_Wrapped):
    """Has a kernel write where it reads."""

    def write(self, unit):
        return f"input0 = memcpy(output, input0, {self.layer.input.nbytes});\n{self.kernel.write(unit)}"


class InUnevenSteps(_Wrapped):
    """Calls a kernel on one row, then two, then one..., with the pointers that its contract promises."""

    def write(self, unit):
        layer, kernel = self.layer, self.kernel
        tensors = {f"input{index}": tensor for index, tensor in enumerate(layer.inputs)} | {
            "output": layer.output
        }
        rows = (layer.input if kernel.accumulates_rows else layer.output).rows
        starts = [row for row in range(rows) if row % 3 != 2]
        steps = []
        for taken in map(range, starts, [*starts[1:], rows]):
            reaches = [layer.reach(index) for index in range(len(layer.inputs))]
            firsts = [
                reach.needed(taken, x.rows).start - reach.needed(range(1), x.rows).start if reach else 0
                for reach, x in zip(reaches, layer.inputs, strict=True)
            ]
            firsts = [taken.start, 0] if kernel.accumulates_rows else [*firsts, taken.start]
            steps += [
                taken.start,
                len(taken),
                *(row * x.size // x.rows for row, x in zip(firsts, tensors.values(), strict=True)),
            ]
        table, width = unit.constant("calls", np.array(steps, np.int32)), len(tensors) + 2
        starts = "".join(f"__auto_type {name}_start = {name};\n" for name in tensors)
        moves = "".join(f"{name} = {name}_start + step[{index + 2}];\n" for index, name in enumerate(tensors))
        return (
            f"{starts}for (int i = 0; i < {len(steps)}; i += {width}) {{ const int32_t *step = {table} + i;\n"
            f"first_row = step[0], rows = step[1];\n{moves}{kernel.write(unit)}}}\n"
        )
