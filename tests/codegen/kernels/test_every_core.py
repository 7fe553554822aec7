"""Every family of kernels, and each candidate without weights, on every set of features that a CPU has."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import signal_cases
from tflite_cases import Bench, detector

from tvm_cmsis_ext import api, frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import program
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.cpu import ISAS, SUFFIXES, Cpu
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import load_bytes, recurrent

pytestmark = pytest.mark.relax


def distinct_cpus():
    """One name for each combination of instruction set and float units."""
    found = {}
    for count, core in itertools.product(range(len(SUFFIXES) + 1), ISAS):
        allowed = [suffix for suffix in SUFFIXES if core in SUFFIXES[suffix].cores]
        for suffixes in itertools.combinations(allowed, count):
            cpu = Cpu.parse("+".join([core, *suffixes]))
            found.setdefault((cpu.isa, cpu.has_fpu, cpu.has_fpv5, cpu.has_float_helium), cpu.name)
    return [name for name in found.values() if name != "host"]


def of_any_type(net):
    x, rows = net.input((1, 4, 5, 8)), net.input((2, 4, 19))
    yield net.conv(x, 5, 3, activation="RELU")
    yield net.depthwise(x)
    yield net.dense(rows, 6)
    yield net.matmul(rows, rows, adjoint_y=True)
    yield net.matmul(net.input((2, 131)), net.input((7, 131)), adjoint_y=True)
    yield net.binary("MUL", x, net.input((8,)), "RELU6")
    yield net.unary("TANH", rows)
    yield net.pool("AVERAGE_POOL_2D", x, 3, 2, "SAME")
    yield net.pool("MAX_POOL_2D", x, (4, 5))
    yield net.reduce("MEAN", rows, (2,))
    yield net.softmax(rows)
    yield net.transpose(x, (0, 3, 1, 2))
    yield net.convert(net.input((70,), "float32"), net.dtype) if x.quantization else net.argmax(x)


def of_int8(net):
    x, rows = net.input((1, 3, 4, 5)), net.input((3, 21))
    yield net.binary("ADD", x, net.input(x.shape))
    yield net.convert(rows, "float32")
    yield net.resize("RESIZE_BILINEAR", x, (5, 6))
    yield net.operator("LOG_SOFTMAX", [rows], net.tensor(rows.sample, "int8", Quantization(1 / 16, 127)))
    yield net.operator("L2_NORMALIZATION", [rows], net.tensor(rows.sample, "int8", Quantization(2**-7, 0)))
    yield recurrent.lstm(net, net.input((1, 2, 3)), 5)
    yield recurrent.svdf(net, rows, 4, 3)
    boxes = net.input((1, 12, 4), "int8", Quantization(2**-8, 0)), net.input((1, 12, 18))
    yield from detector(net, *(net.convert(each, "float32") for each in boxes))


@pytest.fixture(scope="module")
def tflite_case():
    net, outputs = Bench(), []
    net.start("", "int16", "int16", True)
    outputs += signal_cases.rfft(net, 32, 32) + signal_cases.window(net)
    given = [feed[:2] for feed in net.feeds]
    for net.dtype in ("float32", "int16", "int8"):
        outputs += of_any_type(net)
    model = net.build(*outputs, *of_int8(net))
    graph = passes.optimize(frontend.lower(load_bytes(model)))
    inputs = given + samples.seeded(graph, 2, 0).arrays[len(given) :]
    return graph, inputs, interpret(model, inputs), 0


@pytest.fixture(scope="module")
def onnx_case(tmp_path_factory):
    net = pytest.importorskip("onnx_models").Codes(opset=21)
    from tvm_cmsis_ext.checking import onnx as onnxruntime

    gains = net.weights(6)
    outputs = (
        net.codes(net.LayerNormalization(net.real(3, 21), net.weights(21), net.weights(21))),
        net.codes(net.InstanceNormalization(net.real(1, 6, 3, 3), gains, gains)),
        net.codes(net.Softmax(net.real(3, 23)), 1 / 255, -128),
        net.codes(net.MatMul(net.real(3, 19), net.real(19, 5)), 0.9),
        net.codes(net.input(70), 0.7),
    )
    path = net.save(tmp_path_factory.mktemp("cores") / "model.onnx", *outputs)
    *codes, reals = net.samples()
    inputs = [*codes, reals.astype(np.float32) * 1.3]
    expected = zip(*(onnxruntime.run(path, sample) for sample in zip(*inputs, strict=True)), strict=True)
    return api.compile(path, cpu="host").graph, inputs, list(map(np.stack, expected)), 1


@pytest.mark.parametrize("cpu", distinct_cpus())
@pytest.mark.parametrize("case", ["tflite_case", "onnx_case"])
def test_every_candidate_matches_its_runtime(case, cpu, request, monkeypatch):
    graph, inputs, expected, steps = request.getfixturevalue(case)
    cpu, expected, forced = Cpu.parse(cpu), dict(zip(graph.outputs, expected, strict=True)), {}
    for output, values in list(expected.items()):
        layer = graph.producers[output.name]
        if not isinstance(layer, FilterLayer) and not layer.more_outputs:
            for index in range(len(kernels_for(layer, cpu))):
                copy = replace(layer, output=replace(layer.output, name=f"{output.name} by {index}"))
                forced[copy], expected[replace(output, name=copy.output.name)] = index, values
            del expected[output]
            graph = replace(graph, layers=tuple(each for each in graph.layers if each is not layer))

    def candidates(layer, *options):
        kernels = kernels_for(layer, *options)
        return [kernels[forced[layer]]] if layer in forced else kernels

    monkeypatch.setattr(program, "kernels_for", candidates)
    graph = replace(graph, layers=(*graph.layers, *forced), outputs=tuple(expected), output_labels=())
    toolchain = Toolchain(optimization="0", flags=("-Wall", "-Wextra", "-Werror"))
    outputs = execute(program.generate(graph, cpu), inputs, toolchain).outputs
    for (tensor, wanted), actual in zip(expected.items(), outputs, strict=True):
        tolerance = 2e-5 if tensor.dtype == "float32" else steps
        np.testing.assert_allclose(
            actual, wanted, 2e-5 * (tensor.dtype == "float32"), tolerance, err_msg=tensor.name
        )
