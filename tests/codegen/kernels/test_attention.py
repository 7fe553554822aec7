"""Normalizations, softmax and batch matmul between quantizers, against onnxruntime."""

# ruff: noqa: E402
from itertools import permutations

import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

import tvm
from layerwise import assert_layers_match
from onnx_models import Codes, Net

from tvm_cmsis_ext import api, importers, partition_for_cmsisnn
from tvm_cmsis_ext.checking import onnx as onnxruntime
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

CPUS = ["host", "cortex-m55", "cortex-m4"]


def assert_matches(net, outputs, cpu, path, kind):
    """Each output is one layer of that kind. It is a step from onnxruntime only where rounding is close."""
    inputs = net.samples()
    program = api.compile(net.save(path, *outputs), cpu=cpu)
    run = (
        execute(program, inputs, Toolchain(sanitize=True, optimization="0"))
        if cpu == "host"
        else execute_watched(program, inputs)
    )
    kinds = [type(entry.layer).__name__ for entry in program.schedule]
    assert [each for each in kinds if each != "Transpose"] == [kind] * len(outputs)
    expected = zip(*(onnxruntime.run(path, sample) for sample in zip(*inputs, strict=True)), strict=True)
    for name, ours, theirs in zip(outputs, run.outputs, expected, strict=True):
        errors = np.abs(ours.astype(int) - np.stack(theirs))
        assert errors.max() <= 1, name
        assert errors.sum() <= 1 + errors.size // 100, name
    return kinds


def normalizations(net):
    for shape in (1, 19, 32), (2, 3, 7), (3, 150), (1, 2):
        yield net.LayerNormalization(net.real(*shape), net.weights(shape[-1]), net.weights(shape[-1]))
    yield net.LayerNormalization(net.real(2, 3, 6), net.weights(3, 6), axis=1, epsilon=0.1)
    yield net.LayerNormalization(net.real(2, 600), np.ones(600))
    yield net.RMSNormalization(net.real(5, 21), net.weights(21))
    yield net.InstanceNormalization(net.real(2, 6, 5, 7), net.weights(6), net.weights(6))
    for channels, groups in (16, 4), (18, 3), (6, 1), (140, 2):
        gains, offsets = net.weights(channels), net.weights(channels)
        yield net.GroupNormalization(net.real(1, channels, 11), gains, offsets, num_groups=groups)


@pytest.mark.parametrize("cpu", [*CPUS, "cortex-m0"])
def test_normalizations(cpu, tmp_path):
    net = Codes(opset=23)
    assert_matches(net, list(map(net.codes, normalizations(net))), cpu, tmp_path / "model.onnx", "Normalize")


def test_a_group_whose_squares_outgrow_a_word(tmp_path):
    net = Codes(opset=21)
    x = net.GroupNormalization(net.real(1, 8, 35000), net.weights(8), net.weights(8), num_groups=1)
    path, (codes,) = net.save(tmp_path / "model.onnx", net.codes(x)), net.samples()
    errors = api.run(path, "host", [codes[2]]).outputs[0].astype(int) - onnxruntime.run(path, [codes[2]])[0]
    assert np.abs(errors).max() <= 1


def spelled_out(net):
    x = net.real(4, 24)
    centred = net.Sub(x, net.mean(x))
    variance = net.mean(net.Pow(centred, 2.0))
    yield net.Add(
        net.Mul(net.Div(centred, net.Sqrt(net.Add(variance, 1e-3))), net.weights(24)), net.weights(24)
    )
    yield net.Div(centred, net.Sqrt(net.rounded(net.Add(net.rounded(variance, 0.06), 0.05), 0.06)))
    squares = net.mean(net.Mul(x, x))
    yield net.Mul(net.Mul(net.weights(24), x), net.Reciprocal(net.Sqrt(net.Add(squares, 1e-6))))
    yield net.Mul(x, net.rounded(net.Reciprocal(net.Sqrt(net.rounded(squares, 0.12))), 0.002))
    by_moments = net.Sub(squares, net.Mul(mean := net.mean(x), mean))
    yield net.Mul(net.Pow(net.Add(by_moments, 0.5), -0.5), net.Sub(x, mean))
    long = net.real(3, 400)  # 400^2 times its variance outgrows a word
    yield net.Div(long, net.Sqrt(net.rounded(net.mean(net.Mul(long, long)), 0.17)))

    grouped = net.Reshape(net.real(1, 8, 3, 5), [1, 2, -1])
    scores = net.Reshape(net.InstanceNormalization(grouped, np.ones(2), np.zeros(2)), [1, 8, 3, 5])
    yield net.Add(net.Mul(scores, net.weights(8, 1, 1)), net.weights(8, 1, 1))
    centred = net.Sub(x := net.real(1, 6, 3, 5), net.mean(x, 1))
    yield net.Div(centred, net.Sqrt(net.Add(net.mean(net.Mul(centred, centred), 1), 1e-6)))


def test_normalizations_that_are_spelled_out(tmp_path):
    net = Codes(opset=21)
    assert_matches(net, list(map(net.codes, spelled_out(net))), "host", tmp_path / "model.onnx", "Normalize")


def test_the_variance_of_another_tensor_or_axis_is_no_normalization(tmp_path):
    net = Codes(opset=21)
    x, y = net.real(6, 6), net.real(6, 6)
    pairs = (x, net.mean(net.Mul(y, y))), (net.Sub(x, net.mean(x, 0)), net.mean(net.Mul(x, x)))
    outputs = [net.codes(net.Div(top, net.Sqrt(net.Add(variance, 0.1)))) for top, variance in pairs]
    graph = api.inspect(net.save(tmp_path / "model.onnx", *outputs))
    assert "Normalize" not in [type(layer).__name__ for layer in graph.layers]


def test_a_group_normalization_between_convolutions_needs_no_transpose(tmp_path):
    net = Net(opset=20)
    grouped = net.Reshape(net.conv(net.input(1, 1, 12), 1, 8, 3), [1, 4, -1])
    scores = net.Reshape(net.InstanceNormalization(grouped, np.ones(4), np.zeros(4)), [1, 8, 10])
    path = net.save(tmp_path / "model.onnx", net.conv(scores, 8, 1, 3), form="qdq-uint8")
    kinds = assert_layers_match(onnxruntime, path, net.sample())
    assert kinds == {"Quantize": 1, "Conv2D": 2, "Normalize": 1, "Dequantize": 1}


def softmaxes(net):
    for depth in 3, 8, 23, 28, 29, 101:
        yield net.codes(net.Softmax(net.real(2, 3, depth)), 1 / 255, -128)
    for depth in 24, 70:
        yield net.codes(net.Softmax(net.Div(net.real(3, depth), 3.0)), 1 / 3000, -100)
    yield net.codes(net.Softmax(net.real(2, 5, 3), axis=1), 0.01, 0)
    causal = np.tril(np.ones((21, 21), bool))
    scores = net.real(1, 2, 21, 21)
    yield net.codes(net.Softmax(net.Add(scores, np.where(causal, 0, -np.inf))), 1 / 255, -128)
    yield net.codes(net.Softmax(net.Where(np.triu(causal, -4), net.Mul(scores, 0.5), -1e9)), 1 / 400, -128)


@pytest.mark.parametrize("cpu", CPUS)
def test_softmax_at_any_scale_and_under_masks(cpu, tmp_path):
    net = Codes(opset=21)
    assert_matches(net, list(softmaxes(net)), cpu, tmp_path / "model.onnx", "RescaledSoftmax")


def test_an_infinite_scale_after_a_mask_is_ignored(tmp_path):
    net, hidden = Codes(opset=21), np.triu(np.ones((5, 5), bool), 1)
    masked = net.rounded(net.Where(hidden, -np.inf, net.real(5, 5)), np.inf, 0)
    path = net.save(tmp_path / "model.onnx", net.codes(net.Softmax(masked), 1 / 255, -128))
    (shares,) = api.run(path, "host", [np.zeros((5, 5), np.int8)]).outputs
    np.testing.assert_allclose(shares + 128.0, ~hidden * 255 / np.arange(1, 6)[:, None], atol=0.51)


def test_a_mask_that_its_quantizer_erased_is_refused(tmp_path):
    net = Codes(opset=21)
    mask = net.DequantizeLinear(np.zeros((5, 5), np.int8), np.inf, np.int8(0))
    shares = net.Softmax(net.rounded(net.Add(net.real(5, 5), mask), np.inf, 0))
    with pytest.raises(ModelError, match=r"no longer says which scores it hides.*tvm-cmsis quantize"):
        api.inspect(net.save(tmp_path / "model.onnx", shares))


@pytest.mark.parametrize("cpu", [*CPUS, "cortex-m0"])
def test_matmul_of_heads(cpu, tmp_path):
    net, outputs = Codes(opset=21), []
    shapes = (6, 8, 8), (5, 24, 7), (1, 16, 4), (3, 7, 35), (4, 70, 9), (3, 200, 6), (2, 5, 130), (3, 9, 2)
    for index, (height, depth, width) in enumerate(shapes):
        first = net.real(1, 3, height, depth, zero_point=(-128, 0, 20)[index % 3])
        second = net.real(1, 1 if index == 1 else 3, depth, width, zero_point=(9, 0)[index % 2])
        outputs.append(net.codes(net.MatMul(first, second), 0.1371 * depth**0.7))
    assert_matches(net, outputs, cpu, tmp_path / "model.onnx", "BatchMatMul")


@pytest.mark.parametrize("cpu", CPUS)
def test_attention_streams_a_head_at_a_time(cpu, tmp_path):
    net = Codes(opset=21)
    x = net.rounded(net.LayerNormalization(net.real(1, 30, 24), net.weights(24)), 0.03, 3)
    heads = net.Reshape(x, [1, 30, 4, 6])
    values, keys = (net.Transpose(heads, perm=order) for order in ([0, 2, 1, 3], [0, 2, 3, 1]))
    scores = net.Add(net.rounded(net.MatMul(values, keys), 0.11, -20), np.triu(np.full((30, 30), -np.inf), 1))
    output = net.codes(net.MatMul(net.rounded(net.Softmax(scores), 1 / 255), values), 0.03)
    path, inputs = net.save(tmp_path / "model.onnx", output), net.samples()
    assert_layers_match(onnxruntime, path, [inputs[0][0]])
    run = api.run(path, cpu, inputs, ram="min")
    assert run.program.arena_bytes < 4 * 30 * 30 + 2 * 30 * 24
    np.testing.assert_array_equal(run.outputs, api.run(path, "host", inputs).outputs)


def test_a_normalization_of_16_bit_codes_runs_on_float_layers(tmp_path):
    net, zero = Codes(opset=23), np.int16(0)
    x = net.DequantizeLinear(net.input(2, 4, 9, dtype="int16"), 1e-3, zero)
    gains, by_channel = net.weights(9), net.weights(4)
    results = (
        net.LayerNormalization(x, gains, net.weights(9)),
        net.RMSNormalization(x, gains),
        net.InstanceNormalization(x, by_channel, by_channel),
    )
    path = net.save(tmp_path / "model.onnx", *(net.QuantizeLinear(each, 3e-4, zero) for each in results))
    codes = net.random.integers(-9000, 9000, (2, 4, 9)).astype(np.int16)
    assert "Fallback" not in assert_layers_match(onnxruntime, path, [codes])


@pytest.mark.parametrize("order", list(permutations(range(4)))[1::3])
def test_a_transposed_operand_is_moved_once_at_most(order, tmp_path):
    net = Codes(opset=21)
    second = net.Transpose(net.real(*(shape := np.array([2, 3, 4, 5])).tolist()), perm=order)
    output = net.codes(net.MatMul(net.real(6, int(shape[order[2]])), second), 0.3713)
    kinds = assert_matches(net, [output], "host", tmp_path / "model.onnx", "BatchMatMul")
    assert kinds.count("Transpose") == (order != (0, 1, 3, 2))


def test_only_the_step_that_is_read_is_normalized(tmp_path):
    net = Codes(opset=21)
    x = net.rounded(net.LayerNormalization(net.real(1, 20, 8), net.weights(8)), 0.03, 3)
    shares = net.codes(net.Softmax(x), 1 / 255, -128)
    path = net.save(tmp_path / "model.onnx", net.Gather(shares, np.int64(19), axis=1))
    inputs = [net.samples()[0][0]]
    run = api.run(path, "host", inputs)
    assert {entry.layer.output.size for entry in run.program.schedule} == {8}
    np.testing.assert_array_equal(run.outputs, onnxruntime.run(path, inputs))


def test_tvm_builds_a_partitioned_module_with_these_layers(tmp_path):
    net = Codes(opset=21)
    x = net.rounded(net.LayerNormalization(net.real(3, 8), net.weights(8)), 0.03, 3)
    path = net.save(tmp_path / "model.onnx", net.codes(net.Softmax(x), 1 / 255, -128))
    tvm.compile(partition_for_cmsisnn(importers.load(path)), "llvm").export_library(tmp_path / "model.so")
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())["main"]
    codes = net.samples()[0][0]
    np.testing.assert_array_equal([main(tvm.runtime.tensor(codes)).numpy()], onnxruntime.run(path, [codes]))
