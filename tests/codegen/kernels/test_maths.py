"""The maths functions of float layers: their values against the host's C library, and their RAM."""

import ctypes
import ctypes.util

import numpy as np
import pytest

from tvm_cmsis_ext.codegen.kernels.maths import REPLACED
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.layers import Fallback, Graph, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.packages import Loadable
from tvm_cmsis_ext.targets.profile import profile
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

pytestmark = pytest.mark.relax

# The rest of what TVM's C may call stays with the library.
KEPT = ("ceil", "copysign", "fabs", "floor", "nextafter", "round", "trunc")
FUNCTIONS = (*REPLACED, *KEPT)
BINARY = ("atan2", "copysign", "fmod", "hypot", "ldexp", "nextafter", "pow")
EXACT = ("sqrt", "fmod", "ldexp", "nearbyint")
LIBM = ctypes.CDLL(ctypes.util.find_library("m"))


def operands(dtype, count):
    """Pairs of edge values, then `count` seeded ones at each of several magnitudes."""
    limits, rng = np.finfo(dtype), np.random.default_rng(0)
    edges = np.array([0, limits.smallest_subnormal, 0.5, 1, 2, 2.5, 3, np.pi, 89, limits.max, np.inf])
    edges = np.array([*edges, *-edges, np.nan])
    spans = [rng.uniform(-span, span, (2, count)) for span in (1, 5, 110)]
    anywhere = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, (2, count)))
    return np.hstack(
        [np.reshape(np.meshgrid(edges, edges), (2, -1)), *spans, anywhere, [anywhere[0], spans[0][1]]]
    ).astype(dtype)


def program_of_every_function(pairs, cpu):
    x, y = (Tensor(name, pairs.shape[1:], pairs.dtype.name) for name in "xy")
    layers = []
    for name in FUNCTIONS:
        second = ", i % 300 - 150" if name == "ldexp" else ", input1[i]" if name in BINARY else ""
        call = f"{name}{'f' * (x.dtype == 'float32')}(input0[i]{second})"
        body = f"for (int i = 0; i < {x.size}; i++) output[i] = {call};"
        output = Tensor(name, x.shape, x.dtype)
        layers.append(Fallback(inputs=(x, y), output=output, operators=(name,), reason="", body=body))
    graph = Graph((x, y), tuple(layer.output for layer in layers), tuple(layers))
    return generate(graph, Cpu.parse(cpu), "model", "generated", None)


def from_libm(name, pairs):
    function = LIBM[name]
    function.restype = ctypes.c_double
    x, y = (list(map(ctypes.c_double, values)) for values in pairs.tolist())
    second = [i % 300 - 150 for i in range(len(x))] if name == "ldexp" else y
    return np.array(list(map(function, x, second))).astype(pairs.dtype)


@np.errstate(all="ignore")
def assert_close_to_libm(outputs, pairs):
    for name, (actual,) in zip(FUNCTIONS, outputs, strict=True):
        if name == "nextafter":  # its step is not a double's
            continue
        wanted = from_libm(name, pairs)
        steps = 0 if name in EXACT else 3
        if name in ("pow", "exp2", "exp10") and pairs.dtype == np.float64:
            steps = 32 + 2 * np.abs(np.log(np.abs(wanted)))
        is_same = (actual == wanted) & (np.signbit(actual) == np.signbit(wanted))
        is_near = (actual != wanted) & (np.abs(actual - wanted) / np.spacing(np.abs(wanted)) <= steps)
        wrong = ~(is_same | is_near | (np.isnan(actual) & np.isnan(wanted)))
        assert not wrong.any(), (name, pairs.T[wrong][:4], actual[wrong][:4], wanted[wrong][:4])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_are_those_of_the_c_library(dtype):
    pairs = operands(dtype, 2000)
    toolchain = Toolchain(sanitize=True, flags=("-Wall", "-Wextra", "-Werror"))
    execution = execute(program_of_every_function(pairs, "host"), list(pairs[:, None]), toolchain)
    assert_close_to_libm(execution.outputs, pairs)


@pytest.mark.parametrize(
    ("cpu", "compiler", "level", "dtype"),
    [
        ("cortex-m4", "gcc", "2", "float32"),
        ("cortex-m4", "clang", "0", "float32"),
        ("cortex-m3", "gcc", "0", "float64"),
        ("cortex-m55", "clang", "2", "float64"),
    ],
)
def test_no_static_data_and_no_stack_beyond_the_bound(cpu, compiler, level, dtype, request):
    pairs = operands(dtype, 10)[:, ::3]
    program = program_of_every_function(pairs, cpu)
    toolchain = Toolchain(request.getfixturevalue("clang") if compiler == "clang" else compiler, level)
    execution, costs = profile(program, list(pairs[:, None]), toolchain)
    assert_close_to_libm(execution.outputs, pairs)
    assert costs.static_bytes == 0
    assert costs.stack_bytes <= program.stack_bytes


@pytest.mark.parametrize(("cpu", "dtype"), [("cortex-m4", "float32"), ("cortex-m0", "float64")])
def test_no_function_keeps_a_model_from_being_loadable(cpu, dtype):
    program = program_of_every_function(np.zeros((2, 4), dtype), cpu)
    assert Loadable(program.cpu).files(program)["model.bin"].startswith(b"TVMC")
