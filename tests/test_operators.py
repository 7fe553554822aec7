"""Every operator but convolution and fully connected, against TFLM, on each form of its kernel."""

import itertools
from functools import cache

import numpy as np
import pytest
from operator_cases import FAMILIES, binary, movements, pools, reductions

from tvm_cmsis_ext import frontend, samples
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import kernels, program
from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.passes.views import remove_reshapes
from tvm_cmsis_ext.targets.cpu import Cpu
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, load_bytes

pytestmark = pytest.mark.relax
WARNINGS = ("-Wall", "-Wextra", "-Werror")


@cache
def case(family, dtype):
    net = Network(seed=3, dtype=dtype)
    model = net.build(*family(net))
    graph = frontend.lower(load_bytes(model))
    assert not [layer.reason for layer in graph.layers if hasattr(layer, "reason")]
    inputs, _ = samples.seeded(graph, 4, 0)
    for values in inputs:
        if values.dtype.kind != "f":  # the first two samples are the extremes
            values[0], values[1] = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    return lower_to_kernels(remove_reshapes(graph)), inputs, interpret(model, inputs)


def assert_computes(graph, inputs, expected, cpu, toolchain=None):
    outputs = execute(program.generate(graph, Cpu.parse(cpu)), inputs, toolchain).outputs
    for tensor, actual, wanted in zip(graph.outputs, outputs, expected, strict=True):
        layer = graph.producers[tensor.name]
        message = f"{type(layer).__name__} of {[each.shape for each in layer.inputs]} to {tensor.shape}"
        np.testing.assert_array_equal(actual, wanted, err_msg=message)


@pytest.mark.parametrize(
    ("dtype", "cpu", "uses_clang"),
    [
        ("int8", "cortex-m55", False),
        ("int8", "cortex-m4", True),
        ("int8", "cortex-m0", False),
        ("int16", "cortex-m55", True),
        ("int16", "cortex-m4", False),
        ("int16", "host", False),
    ],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_matches_tflm(family, dtype, cpu, uses_clang, request):
    compiler = {"compiler": request.getfixturevalue("clang"), "optimization": "s"} if uses_clang else {}
    assert_computes(*case(family, dtype), cpu, Toolchain(flags=WARNINGS, **compiler))


class InUnevenSteps(Kernel):
    """Calls a kernel on one row, then two, then one..., with the pointers that its contract promises."""

    name = "in_uneven_steps"
    takes_row_ranges = False

    def __init__(self, kernel):
        super().__init__(kernel.layer)
        self.kernel = kernel
        self.scratch_bytes, self.overread_bytes = kernel.scratch_bytes, kernel.overread_bytes

    def cycles(self, rows):
        return 0

    def write(self, unit):
        layer, kernel = self.layer, self.kernel
        tensors = {f"input{index}": tensor for index, tensor in enumerate(layer.inputs)} | {
            "output": layer.output
        }
        rows = (layer.input if kernel.folds_rows else layer.output).rows
        starts = [row for row in range(rows) if row % 3 != 2]
        steps = []
        for taken in map(range, starts, [*starts[1:], rows]):
            reaches = [layer.reach(index) for index in range(len(layer.inputs))]
            firsts = [
                reach.needed(taken, x.rows).start - reach.needed(range(1), x.rows).start if reach else 0
                for reach, x in zip(reaches, layer.inputs, strict=True)
            ]
            firsts = [taken.start, 0] if kernel.folds_rows else [*firsts, taken.start]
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


@pytest.mark.parametrize(
    ("family", "cpu"),
    [
        *((family, "host") for family in FAMILIES),
        *itertools.product((binary, pools, reductions), ("cortex-m55", "cortex-m4")),
        (movements, "cortex-m55"),
        (movements, "cortex-m3"),
    ],
)
def test_any_range_of_rows(family, cpu, monkeypatch):
    def stepping(layer, *options):
        kernel = kernels.kernels_for(layer, *options)[-1]
        has_rows = any(layer.reach(index) for index in range(len(layer.inputs))) and kernel.takes_row_ranges
        return [InUnevenSteps(kernel) if has_rows or kernel.folds_rows else kernel]

    monkeypatch.setattr(program, "kernels_for", stepping)
    assert_computes(*case(family, "int8"), cpu, Toolchain(sanitize=cpu == "host", optimization="1"))
