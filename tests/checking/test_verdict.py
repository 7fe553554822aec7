"""A check passes a right model, fails a wrong one, and says why."""

from dataclasses import replace

import numpy as np
import pytest
from variable_models import assign, read

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.checking.verdict import REFERENCES, check_outputs
from tvm_cmsis_ext.reports import summary, text
from tvm_cmsis_ext.testing import Network
from tvm_cmsis_ext.testing.recurrent import counted_loop, lstm


@pytest.mark.parametrize(("second", "constant"), [(-100, (0,)), (100, ())])
def test_outputs_that_never_varied_are_named(second, constant, tmp_path):
    net = Network(0)
    (tmp_path / "model.tflite").write_bytes(net.build(net.dense(net.input((1, 8)), 4)))
    inputs = np.array([[-100] * 8, [second] * 8], np.int8)
    run = api.run(tmp_path / "model.tflite", "host", inputs, check=True)
    assert run.check.passed and run.check.constant_outputs == constant
    assert ("output 0 never varied" in text.run(summary.of_run(run))) == bool(constant)


def with_added_roundings(folder):
    """The Gemm becomes several layers of its name. The end magnifies how the pool's ties round."""
    net = pytest.importorskip("onnx_models").Net(21)

    def rounded(x, scale):
        return net.DequantizeLinear(net.QuantizeLinear(x, scale, np.int8(0)), scale, np.int8(0))

    x, term = rounded(net.input(1, 8), 0.02), rounded(net.input(1, 256), 0.02)
    weights = net.DequantizeLinear(net.random.integers(-127, 128, (8, 256), np.int8), 0.003)
    sums = rounded(net.Add(net.Gemm(x, weights, term), net.weights(256)), 0.037)
    pooled = net.AveragePool(net.Reshape(sums, [1, 4, 8, 8]), kernel_shape=[2, 2], strides=[2, 2])
    return net.save(folder / "model.onnx", net.QuantizeLinear(rounded(pooled, 0.037), 0.004, np.int8(0)))


@pytest.mark.relax
def test_roundings_that_add_up_pass_and_the_verdict_says_why(tmp_path):
    run = api.run(with_added_roundings(tmp_path), "host", check=True)
    assert run.check.passed and run.check.largest_error > 1 and run.check.judged_by_layer
    assert "only roundings adding up" in text.run(summary.of_run(run))


@pytest.mark.relax
def test_a_file_is_read_once_for_all_samples(tmp_path, monkeypatch):
    runtime, reads = pytest.importorskip("tvm_cmsis_ext.checking.onnx"), []
    monkeypatch.setattr(runtime, "read", lambda path, read=runtime.read: reads.append(path) or read(path))
    assert api.run(with_added_roundings(tmp_path), "host", check=True).check.samples > len(reads) == 1


def stateful_loop():
    """TFLM lacks GELU, and LiteRT rounds the rest otherwise."""
    net = Network(3)
    x = lstm(net, net.input((1, 4, 6)), 5)

    def step(_, value):
        curved = net.operator("GELU", [value], net.like(value, value.sample))
        return [net.requantize(net.dense(curved, 5), "int8", value.quantization)]

    with net.subgraph() as start:
        assign(net, "last", net.stored(np.full(x.shape, 7, np.int8)))
    net.operator("CALL_ONCE", [], initSubgraphIndex=start)
    (y,) = counted_loop(net, 3, [net.binary("ADD", x, read(net, "last", x))], step)
    assign(net, "last", x)
    return net.build(y)


@pytest.mark.relax
def test_loops_and_state_are_checked_one_operator_at_a_time(tmp_path, capfd):
    path = tmp_path / "model.tflite"
    path.write_bytes(stateful_loop())
    run = api.run(path, "host", samples=3, check=True)
    assert run.check.passed and run.check.largest_error == 0 and "LiteRT" in run.check.reference
    assert not capfd.readouterr().err  # TFLM complains of what it lacks
    run.outputs[0][2, 0, 0, 0] ^= 1
    assert check_outputs(REFERENCES["TFLite"], path, run.inputs, run.outputs, lambda _: {}).failed_sample == 2


@pytest.mark.relax
def test_a_step_after_a_float_layer_is_not_held_against_the_next(tmp_path):
    net = Network(2, "float32")
    codes = net.convert(net.unary("TANH", net.input((1, 4))), "int8")
    fine = net.requantize(codes, "int8", replace(codes.quantization, scale=codes.quantization.scale / 4))
    path = tmp_path / "model.tflite"
    path.write_bytes(net.build(codes, fine))
    inputs = [np.float32([[[0.01, 0.02, -0.03, 0]]])]
    first, second = interpret(path.read_bytes(), inputs)

    def judged(error):
        outputs = [first + 1, second + error]
        layers = {f"tensor{value.index}": ours[0] for value, ours in zip((codes, fine), outputs, strict=True)}
        return check_outputs(REFERENCES["TFLite"], path, inputs, outputs, lambda _: layers)

    assert judged(4).passed and not judged(8).passed
