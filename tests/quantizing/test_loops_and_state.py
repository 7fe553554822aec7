"""Recurrent layers become integer loops, and a model with state is fitted to sequences."""

import numpy as np
import pytest

import tvm_cmsis_ext
from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.layers import Fallback, Loop
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.testing import Network
from tvm_cmsis_ext.testing.recurrent import counted_loop

pytestmark = pytest.mark.relax
onnx_models = pytest.importorskip("onnx_models")
twins = pytest.importorskip("float_twins")
onnxruntime = pytest.importorskip("tvm_cmsis_ext.checking.onnx")


def assert_integer_loop(result):
    assert any(isinstance(layer, Loop) for layer in result.graph.layers)
    layers = list(innermost(result.graph.layers))
    assert not any(isinstance(layer, Fallback) or layer.output.dtype == "float32" for layer in layers)


@pytest.mark.parametrize(
    ("operator", "gates", "steps", "attributes"),
    [
        ("GRU", 3, 3, {"direction": "bidirectional"}),
        ("GRU", 3, 100, {"linear_before_reset": 1}),
        ("LSTM", 4, 3, {"direction": "reverse"}),
        ("RNN", 1, 3, {"activations": ["Relu"]}),
    ],
)
def test_an_onnx_operator_of_any_length(operator, gates, steps, attributes, tmp_path):
    net = onnx_models.Net(opset=14)
    ways, states = 1 + (attributes.get("direction") == "bidirectional"), 1 + (operator == "LSTM")
    weights = [
        net.random.normal(0, 0.5, (ways, *shape)) for shape in ((gates * 4, 5), (gates * 4, 4), (gates * 8,))
    ]
    x, initial = net.input(steps, 2, 5), [net.input(ways, 2, 4) for _ in range(states)]
    outputs = getattr(net, operator)(
        x, *weights, "", *initial, hidden_size=4, outputs=1 + states, **attributes
    )
    model, samples = net.save(tmp_path / "float.onnx", *outputs), [net.sample() for _ in range(24)]
    data = [np.stack(each) for each in zip(*samples, strict=True)]
    result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx")
    assert_integer_loop(result)
    run = tvm_cmsis_ext.run(result.path, "host", [each[:4] for each in data], check=True)
    assert run.check.passed
    exact = map(np.stack, zip(*(onnxruntime.run(model, sample) for sample in samples[:4]), strict=True))
    for wanted, port, codes in zip(exact, result.graph.outputs, run.outputs, strict=True):
        assert twins.decibels(wanted, port.real(codes)) > 28


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_loop_as_keras_writes_it_runs_in_tflm(activations, tmp_path):
    net = Network(6, "float32")
    x, state, rows = net.input((70, 1, 3)), net.constant(np.zeros((1, 4))), net.constant(np.zeros((70, 1, 4)))

    def step(counter, x, state, rows):
        element = net.operator("GATHER", [x, counter], net.like(x, x.sample[0]))
        gate = net.unary("LOGISTIC", net.dense(element, 4))
        state = net.binary("ADD", net.binary("MUL", gate, state), net.unary("TANH", net.dense(element, 4)))
        places = [counter, *[net.integers(0)] * 2]
        corner = net.operator("PACK", places, net.tensor(np.zeros(3), "int32"), valuesCount=3)
        operands = [rows, net.reshape(state, (1, 1, 4)), corner]
        return x, state, net.operator("DYNAMIC_UPDATE_SLICE", operands, net.like(rows, rows.sample))

    (model := tmp_path / "float.tflite").write_bytes(
        net.build(counted_loop(net, 70, [x, state, rows], step)[2])
    )
    data = np.random.default_rng(0).normal(size=(24, 70, 1, 3)).astype(np.float32)
    result, found = twins.quantized_outputs(model, data, data[:4], activations=activations)
    if activations == "int8":
        assert_integer_loop(result)
    inputs = tvm_cmsis_ext.run(result.path, "host", data[:4]).inputs
    assert np.array_equal(
        result.graph.outputs[0].real(tflm.interpret(result.path.read_bytes(), inputs)[0]), found
    )
    assert twins.decibels(twins.float_outputs(model, data[:4]), found) > 26


def test_a_state_is_fed_back_and_its_unlike_halves_are_kept_apart(tmp_path):
    """The first half is a sum that grows to hundreds, and the second stays within 1."""
    net = onnx_models.Net(opset=14)
    x, state, rate = net.input(1, 4, name="x"), net.input(2, 1, 4, name="state"), net.input(1, name="rate")
    total, last = (net.Gather(state, np.int64(half), axis=0) for half in range(2))
    total = net.Add(net.Mul(total, rate), net.Mul(x, 10.0))
    last = net.Tanh(net.Add(net.dense(last, 4, 4), net.Mul(total, 0.01)))
    packed = net.Concat(net.Unsqueeze(total, [0]), net.Unsqueeze(last, [0]), axis=0, name="next")
    model = net.save(tmp_path / "float.onnx", net.dense(last, 4, 2), packed)
    data = np.random.default_rng(0).normal(size=(600, 1, 4)).astype(np.float32)
    result = tvm_cmsis_ext.quantize(
        model, data[:500], tmp_path / "out.onnx", state={"next": "state"}, fix={"rate": 0.98}
    )
    run = tvm_cmsis_ext.run(result.path, "host", data[500:])  # the file declares its state
    exact, state = [], np.zeros((2, 1, 4), np.float32)
    for frame in data[500:]:
        output, state = onnxruntime.run(model, [frame, state, np.float32([0.98])])
        exact.append(output)
    assert twins.decibels(np.stack(exact), result.graph.outputs[0].real(run.outputs[0])) > 22


def test_a_front_end_stays_in_float_and_its_classifier_does_not(tmp_path):
    net = onnx_models.Net(opset=17)
    bins = net.STFT(net.input(1, 96, 1), np.int64(16), np.hanning(64), onesided=1)
    power = net.ReduceSum(net.Mul(bins, bins), [-1], keepdims=0)
    bands = net.Log(net.Add(net.MatMul(power, np.kron(np.eye(11), np.ones((3, 1)))), 1e-6))
    model = net.save(tmp_path / "float.onnx", net.dense(net.Flatten(bands), 33, 3))
    random = np.random.default_rng(0)
    data = (random.normal(size=(60, 1, 96, 1)) * np.geomspace(1e-3, 1, 60)[:, None, None, None]).astype(
        "float32"
    )
    result, found = twins.quantized_outputs(model, data, data[::10])
    kinds = [type(entry.layer).__name__ for entry in result.program.schedule]
    assert kinds[0] == "Spectrogram" and kinds[-1] == "FullyConnected"
    assert twins.decibels(twins.float_outputs(model, data[::10]), found) > 30
