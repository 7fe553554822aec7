"""The float32 layers and their kernels, against TFLM."""

import math
import random
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from kernel_calls import InUnevenSteps

from tvm_cmsis_ext import api, frontend
from tvm_cmsis_ext.checking import litert
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.kernels.elementwise.kernel import Elementwise, TabulatedTanh
from tvm_cmsis_ext.codegen.kernels.floats.dense import AccumulatingFloatDense
from tvm_cmsis_ext.codegen.kernels.weighted import choice
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.errors import TargetError
from tvm_cmsis_ext.layers import Fallback, FloatConv2D, FloatElementwise, FloatFullyConnected, Graph, Tensor
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.passes import optimize
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network
from tvm_cmsis_ext.testing.flatbuffer import load_bytes

pytestmark = pytest.mark.relax
CPUS = ("cortex-m55", "cortex-m4", "host")


def weighted_layers(net):
    x, line = net.input((1, 7, 9, 6)), net.input((1, 1, 23, 5))
    yield net.conv(x, 13, 3, activation="RELU")
    yield net.conv(x, 2, (2, 3), 2, activation="RELU6")
    yield net.conv(x, 9, 1, activation="RELU_N1_TO_1")
    yield net.conv(x, 6, 3, dilation=2, groups=2)
    yield net.conv(net.pad(x, [(0, 0), (1, 0), (2, 1), (0, 0)]), 1, 3, padding="VALID")
    yield net.conv(line, 7, (1, 4))
    yield net.depthwise(x, activation="RELU6")
    yield net.depthwise(x, 1, (2, 5), 2, padding="VALID")
    yield net.depthwise(x, 2)
    yield net.depthwise(net.input((1, 12, 14, 2)), 1, 11, padding="VALID")
    yield net.depthwise(line, 1, (1, 7), dilation=(1, 2), activation="RELU")
    yield net.dense(x, 29, "RELU", flatten=True)
    yield net.dense(x, 1, flatten=True)
    yield net.dense(line, 10)
    yield net.dense(net.conv(x, 3), 7, "RELU6", flatten=True)
    yield net.transpose_conv(x, 3)


def other_layers(net):
    x, y, rows = net.input((1, 7, 9, 6)), net.input((1, 7, 9, 6)), net.input((2, 5, 13))
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield net.pool(name, x)
        yield net.pool(name, x, 3, 2, "SAME", "RELU6")
        yield net.pool(name, net.input((1, 5, 22, 8)), (2, 20), 1)
    for name, axes in (("MEAN", (1, 2)), ("SUM", (0, 2)), ("REDUCE_MAX", (1,))):
        yield net.reduce(name, x if name == "MEAN" else rows, axes)
        yield net.reduce(name, rows, (2,))
    yield net.softmax(rows, beta=3)
    yield net.softmax(net.input((3, 4)))
    yield net.operator("LOG_SOFTMAX", [rows], net.like(rows, rows.sample))
    yield net.matmul(rows, net.input((1, 13, 11)))
    yield net.matmul(rows, rows, adjoint_y=True)
    yield net.binary("ADD", x, y, "RELU")
    yield net.binary("SUB", net.input((1, 7, 9, 1)), y)
    yield net.binary("MUL", net.binary("MAXIMUM", x, y), net.input((6,)), "RELU6")
    yield net.binary("PRELU", x, net.constant(np.linspace(-1, 2, 6).reshape(1, 1, 6)))
    yield net.binary(
        "ADD", net.binary("MUL", y, net.constant(np.linspace(-1, 2, 6))), net.constant(np.linspace(-1, 2, 6))
    )
    yield net.binary("MUL", x, net.unary("LOGISTIC", x))
    yield net.unary("LEAKY_RELU", net.unary("TANH", rows), alpha=0.2)
    yield net.unary("HARD_SWISH", y)
    yield net.binary(
        "ADD", net.binary("MUL", net.unary("TANH", wide := net.input((9, 150))), net.input((150,))), wide
    )
    yield net.binary("MUL", net.unary("TANH", net.binary("ADD", wide, net.input((9, 1)))), net.input((150,)))
    yield net.resize("RESIZE_BILINEAR", x, (10, 5), halfPixelCenters=True)
    yield net.resize("RESIZE_NEAREST_NEIGHBOR", x, (10, 20))
    yield net.argmax(rows, 1)
    yield net.operator("DIV", [x, y], net.like(x, x.sample))


class InHalves(Network):
    """Stores each float constant as float16, behind a DEQUANTIZE, as the converter's float16 mode does."""

    def _store(self, value, stored):
        if stored.dtype != np.float32:
            return super()._store(value, stored)
        super()._store(halves := self.tensor(stored, "float16"), stored.astype(np.float16))
        return self.operator("DEQUANTIZE", [halves], value)


@cache
def case_of(layers, network=Network):
    net = network(seed=1, dtype="float32")
    file = net.build(*layers(net))
    graph = frontend.lower(load_bytes(file))
    assert not any(isinstance(layer, Fallback) for layer in graph.layers)
    inputs = samples.seeded(graph, 2, 0).arrays
    expected = interpret(file, inputs) if network is Network else in_litert(file, inputs)
    return optimize(graph), inputs, expected


def in_litert(file, inputs):
    results = map(litert.Interpreter(file, "the model").invoke, zip(*inputs, strict=True))
    return [np.stack(values) for values in zip(*results, strict=True)]


def assert_close(outputs, expected):
    for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_allclose(actual, wanted, 1e-5, 1e-5, err_msg=f"output {index}")


def run(graph, inputs, cpu, toolchain=None):
    execution = execute if cpu == "host" else execute_watched
    flags = ("-Wall", "-Wextra", "-Werror")
    toolchain = toolchain or Toolchain(sanitize=cpu == "host", optimization="0", flags=flags)
    return execution(program.generate(graph, Cpu.parse(cpu)), inputs, toolchain).outputs


@pytest.mark.parametrize(
    ("cpu", "layers", "network", "seed"),
    [
        *((cpu, layers, Network, 0) for cpu in CPUS for layers in (weighted_layers, other_layers)),
        *((cpu, weighted_layers, InHalves, 1) for cpu in CPUS[:2]),
        ("cortex-m7", weighted_layers, Network, 2),
    ],
)
def test_any_kernel_computes_any_rows(cpu, layers, network, seed, monkeypatch):
    draw = random.Random(seed)

    def any_kernel(layer, cpu, library):
        is_weighted = isinstance(layer, FloatConv2D | FloatFullyConnected)
        ways = choice.every_float_kernel(layer, cpu) if is_weighted else []
        others = AccumulatingFloatDense.ways(layer, cpu) if isinstance(layer, FloatFullyConnected) else []
        others = others if is_weighted else kernels_for(layer, cpu, library)
        kernel = others[-1] if others else draw.choice(ways or kernels_for(layer, cpu, library))
        assert cpu.core == "host" or not is_weighted or kernel.accumulates_rows or ways
        return [InUnevenSteps(kernel) if layer.reach(0) or kernel.accumulates_rows else kernel]

    graph, inputs, expected = case_of(layers, network)
    monkeypatch.setattr(program, "kernels_for", any_kernel)
    assert_close(run(graph, inputs, cpu), expected)


def classifier(net):
    x = net.conv(net.input((1, 12, 10, 3)), 8, 3, activation="RELU")
    x = net.binary("ADD", x, net.depthwise(x, activation="RELU6"))
    x = net.pool("MAX_POOL_2D", net.unary("TANH", x))
    yield net.softmax(net.dense(x, 5, flatten=True))


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m55+nomve.fp", "cortex-m33", "cortex-m4"])
def test_the_bits_do_not_depend_on_the_compiler_or_the_float_abi(cpu):
    graph, inputs, expected = case_of(classifier)
    generated = program.generate(graph, Cpu.parse(cpu), ram="min")
    assert any(entry.calls > 1 for entry in generated.schedule)
    soft = {"float_abi": "soft", "flags": ("-mfloat-abi=soft",)}
    clang = shutil.which("clang") or shutil.which("clang-19") or "gcc"
    toolchains = Toolchain(), Toolchain(optimization="s", **soft), Toolchain(clang, "3", **soft)
    first, *others = (execute(generated, inputs, toolchain).outputs for toolchain in toolchains)
    assert_close(first, expected)
    np.testing.assert_array_equal(others, [first] * 2)


def test_init_refuses_to_run_with_the_fpu_off():
    graph, inputs, _ = case_of(classifier)
    generated = program.generate(graph, Cpu.parse("cortex-m4"))
    without_fpu = replace(generated, cpu=Cpu.parse("cortex-m4+nofp"))
    vars(without_fpu)["files"] = generated.files
    with pytest.raises(TargetError, match="init function"):
        execute(without_fpu, inputs)


@pytest.mark.parametrize("cpu", ["cortex-m0", "cortex-m55+nofp"])
def test_cores_with_no_fpu_get_c(cpu):
    graph, inputs, expected = case_of(classifier)
    assert_close(run(graph, inputs, cpu), expected)


def test_float16_weights_stay_that_size_where_the_core_converts_them():
    def layers(net):
        yield net.dense(net.input((1, 256)), 32)

    for cpu, share in (("cortex-m55", 0.5), ("cortex-m4", 0.5), ("cortex-m0", 1)):
        graphs = (case_of(layers, network)[0] for network in (InHalves, Network))
        halves, whole = (kernels_for(*each.layers, Cpu.parse(cpu))[0].constant_bytes for each in graphs)
        assert halves / whole == pytest.approx(share, abs=0.01)


X = Formula.operand(0)
TABULATED = X.apply("tanh"), X * X.apply("tanh") * -1
FUNCTIONS = [  # a formula, its definition in float64, and the relative error allowed
    (X.apply("exp"), np.exp, 4e-7),
    (X.apply("log"), np.log, 3e-7),
    (X.apply("tanh"), np.tanh, 5e-7),
    (TABULATED[0], np.tanh, 2e-6),
    (TABULATED[1], lambda x: -x * np.tanh(x), 2e-6),
    (X.apply("sigmoid"), lambda x: 1 / (1 + np.exp(-x)), 5e-7),
    (X.apply("erf"), np.vectorize(math.erf), 5e-7),
    (X.apply("sqrt"), np.sqrt, 0),
    (X / 6, lambda x: x / 6, 0),
    (X / -0.75, lambda x: x / -0.75, 0),
    (X / 2**127, lambda x: x / 2**127, 0),  # its reciprocal is subnormal
    (X.clamp(Bounds(0, 6)), lambda x: x.clip(0, 6), 0),
    (X.clamp(Bounds(-1, 1)), lambda x: x.clip(-1, 1), 0),
]


@pytest.mark.parametrize("cpu", CPUS)
def test_functions_are_accurate_and_keep_infinities_and_nan(cpu, monkeypatch):
    def kernel_for(layer, cpu, library):
        return [(TabulatedTanh if layer.formula in TABULATED and cpu.has_fpu else Elementwise)(layer, cpu)]

    monkeypatch.setattr(program, "kernels_for", kernel_for)
    sizes = np.concatenate(
        [np.geomspace(1e-30, 3e38, 500), np.linspace(0, 20, 1500), [87, 88.7, 88.8, np.inf]]
    )
    x = np.concatenate([sizes, -sizes, [np.nan]]).astype(np.float32)
    source, *outputs = (Tensor(f"t{index}", x.shape, "float32") for index in range(len(FUNCTIONS) + 1))
    layers = (
        FloatElementwise(inputs=(source,), output=output, formula=formula, operators=())
        for output, (formula, *_) in zip(outputs, FUNCTIONS, strict=True)
    )
    results = run(Graph((source,), tuple(outputs), tuple(layers)), [x[None]], cpu)
    for (formula, definition, error), (actual,) in zip(FUNCTIONS, results, strict=True):
        with np.errstate(all="ignore"):
            expected = definition(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(actual, expected, error, 3e-38, err_msg=formula.operation)


def test_a_channels_first_onnx_model_needs_no_plain_c_and_transposes_only_its_input(tmp_path):
    onnx_models = pytest.importorskip("onnx_models")
    net, draw = onnx_models.Net(opset=17), np.random.default_rng(0)

    def values(*shape):
        return draw.uniform(0.1, 1, shape).astype(np.float32) * draw.choice(np.float32([-1, 1]), shape)

    x = net.Conv(net.input(1, 3, 8, 8), values(6, 3, 3, 3), values(6), pads=[1, 1, 1, 1])
    x = net.Relu(net.BatchNormalization(x, values(6), values(6), values(6), abs(values(6))))
    x = net.HardSwish(
        net.ConvTranspose(net.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), values(6, 4, 1, 1))
    )
    x = net.Mul(x, net.Sigmoid(net.Conv(net.GlobalAveragePool(x), values(4, 4, 1, 1), values(4))))
    path = net.save(
        tmp_path / "model.onnx", net.Softmax(net.Gemm(net.Flatten(x), values(5, 64), values(5), transB=1))
    )
    result = api.run(path, "host", check=True)
    assert result.check.passed
    kinds = "Transpose FloatConv2D FloatPool FloatConv2D FloatElementwise FloatReduce FloatConv2D"
    kinds += " FloatElementwise FloatElementwise FloatFullyConnected FloatSoftmax"
    assert sorted(type(layer).__name__ for layer in result.program.graph.layers) == sorted(kinds.split())


@pytest.mark.parametrize("quantizes_weights", [False, True])
def test_a_stray_float_layer_of_a_quantized_onnx_model_is_a_float_layer(quantizes_weights, tmp_path):
    onnx_models = pytest.importorskip("onnx_models")
    net, codes = onnx_models.Net(opset=17), np.arange(-18, 18, dtype=np.int8).reshape(2, 2, 3, 3)
    x, zero = net.input(1, 2, 5, 5), np.int8(0)
    if quantizes_weights:
        y = net.Conv(x, net.DequantizeLinear(codes, 0.013))
    else:
        y = net.Conv(
            net.DequantizeLinear(net.QuantizeLinear(x, 0.02, zero), 0.02, zero), codes * np.float32(0.013)
        )
    result = api.run(net.save(tmp_path / "model.onnx", net.QuantizeLinear(y, 0.05, zero)), "host", check=True)
    kinds = {type(layer) for layer in result.program.graph.layers}
    assert result.check.passed and FloatConv2D in kinds and Fallback not in kinds
