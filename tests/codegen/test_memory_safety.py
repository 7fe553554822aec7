"""On seeded random graphs, generated code touches only its arena, its constants and the live stack."""

from functools import cache

import numpy as np
import pytest

from tvm_cmsis_ext import frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import load_bytes, random_cnn, random_model

pytestmark = pytest.mark.relax

CASES = [
    *((random_model, seed, "int8", ram) for seed, ram in enumerate([None, None, "min", "min"], 700)),
    (random_model, 704, "int16", None),
    (random_cnn, 705, "int8", None),
    (random_cnn, 706, "int8", "min"),
]


@cache
def prepared(build, seed, dtype):
    model = build(seed, steps=10, dtype=dtype)
    graph = passes.optimize(frontend.lower(load_bytes(model)))
    inputs = samples.seeded(graph, 2, seed).arrays
    return graph, inputs, interpret(model, inputs)


@pytest.mark.parametrize(("build", "seed", "dtype", "ram"), CASES)
@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "host"])
def test_no_stray_access(cpu, build, seed, dtype, ram):
    """QEMU watches the Helium and DSP kernels; AddressSanitizer and UBSan watch the portable ones."""
    graph, inputs, expected = prepared(build, seed, dtype)
    program = generate(graph, Cpu.parse(cpu), ram=ram)
    if cpu == "host":
        execution = execute(program, inputs, Toolchain(optimization="1", sanitize=True))
    else:
        execution = execute_watched(program, inputs)
        assert execution.stack_bytes <= program.stack_bytes
    for actual, wanted in zip(execution.outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
