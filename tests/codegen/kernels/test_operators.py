"""Every operator but convolution and fully connected, against TFLM, on each form of its kernel."""

import itertools
from functools import cache

import numpy as np
import pytest
from kernel_calls import InUnevenSteps, assert_computes
from operator_cases import FAMILIES, binary, movements, pools, reductions

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import kernels, program
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.passes.views import remove_reshapes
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
    inputs = samples.seeded(graph, 4, 0).arrays
    for values in inputs:
        if values.dtype.kind != "f":  # the first two samples are the extremes
            values[0], values[1] = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
    return lower_to_kernels(remove_reshapes(graph)), inputs, interpret(model, inputs)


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


@pytest.mark.parametrize(
    ("family", "cpu"),
    [
        *((family, "host") for family in FAMILIES),
        *itertools.product((binary, pools, reductions), ("cortex-m55", "cortex-m4", "cortex-m0")),
        (binary, "cortex-m7"),
        (movements, "cortex-m55"),
        (movements, "cortex-m3"),
    ],
)
def test_any_range_of_rows(family, cpu, monkeypatch):
    def stepping(layer, *options):
        kernel = kernels.kernels_for(layer, *options)[-1]
        has_rows = any(layer.reach(index) for index in range(len(layer.inputs))) and kernel.takes_row_ranges
        return [InUnevenSteps(kernel) if has_rows or kernel.accumulates_rows else kernel]

    monkeypatch.setattr(program, "kernels_for", stepping)
    assert_computes(*case(family, "int8"), cpu, Toolchain(sanitize=cpu == "host", optimization="1"))
