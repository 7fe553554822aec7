"""`--state` feeds outputs back in place, and `--fix` makes inputs constants."""

import json

import numpy as np
import pytest
from sketches import outputs_of

from tvm_cmsis_ext import api, cli
from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Duplicate, Quantization
from tvm_cmsis_ext.layers.state import Tie
from tvm_cmsis_ext.passes import feedback
from tvm_cmsis_ext.testing import Network

STATE = Quantization(0.05, -9)


def cell(folder, following=STATE):
    """From a frame, a gain and a state, to a result and the next state."""
    net = Network(seed=1)
    frame, gain, state = net.input((1, 6)), net.input((1, 6)), net.input((1, 4), quantization=STATE)
    mixed = net.dense(
        net.concatenate([net.convert(net.binary("MUL", frame, gain), "int8", STATE), state], 1), 4
    )
    (folder / "cell.tflite").write_bytes(
        net.build(net.dense(mixed, 3), net.convert(mixed, "int8", following))
    )
    return folder / "cell.tflite"


def recurrent_onnx(folder, form=None, names=("memory", "next_memory")):
    net = pytest.importorskip("onnx_models").Net()
    frame, memory = net.input(1, 6), net.input(1, 4, name=names[0])
    following = net.Tanh(net.Add(net.dense(frame, 6, 4), net.dense(memory, 4, 4)), name=names[1])
    return net.save(folder / "cell.onnx", net.dense(following, 4, 3), following, form=form)


@pytest.mark.parametrize(("cpu", "following"), [("cortex-m4", STATE), ("host", Quantization(0.1, 3))])
def test_the_outputs_are_those_of_a_caller_who_feeds_them_back(cpu, following, tmp_path):
    path = cell(tmp_path, following)
    run = api.run(path, cpu, samples=6, state={1: 2}, fix={1: 40}, check=True, profile=False)
    assert run.check.passed and len(run.inputs) == len(run.outputs) == 1
    assert not any(isinstance(layer, Duplicate) for layer in run.program.graph.layers)
    state, gain = np.full((1, 1, 4), STATE.zero_point, np.int8), np.full((1, 1, 6), 40, np.int8)
    for frame, found in zip(*run.inputs, *run.outputs, strict=True):
        expected, codes = tflm.interpret(path.read_bytes(), [frame[None], gain, state])
        steps = (codes.astype(int) - following.zero_point) * round(following.scale / STATE.scale)
        state = (steps + STATE.zero_point).clip(-128, 127).astype(np.int8)
        np.testing.assert_array_equal(found, expected[0])


def test_a_check_fails_if_the_state_is_not_what_the_file_would_get(tmp_path, monkeypatch):
    with_state = feedback._with_state

    def starting_wrongly(graph, state):
        return with_state(graph, type(state)(state.tensor, state.next, state.initial + 50))

    monkeypatch.setattr(feedback, "_with_state", starting_wrongly)
    assert api.run(cell(tmp_path), "host", state={1: 2}, check=True).check.failed_sample == 0


@pytest.mark.relax
def test_a_quantized_model_with_float_ends_keeps_its_state_as_codes(tmp_path):
    path = recurrent_onnx(tmp_path, "qdq-int8-per-channel")
    run = api.run(path, "host", state={"next_memory": "memory"}, check=True)
    assert run.check.passed
    assert [(state.label, state.tensor.dtype) for state in run.program.graph.states] == [("memory", "int8")]


@pytest.mark.relax
@pytest.mark.parametrize(
    ("names", "is_plain"),
    [
        (("state", "stateN"), True),
        (("h0", "hn"), True),
        (("c in", "c out"), True),
        (("gain", "scores"), False),
    ],
)
def test_state_is_suggested_where_the_names_make_it_plain(names, is_plain, tmp_path, capsys):
    command = ["inspect", str(recurrent_onnx(tmp_path, names=names)), "--cpu", "host", "--json"]
    for more, is_said in (([], is_plain), (["--state", f"{names[1]}={names[0]}"], False)):
        assert cli.main([*command, *more]) == 0
        facts = json.loads(capsys.readouterr().out)
        advice = " ".join(facts["advice"])
        assert [state["name"] for state in facts["states"]] == [names[0]] * bool(more)
        assert (f"{names[1]}={names[0]}" in advice) == is_said


@pytest.mark.relax
def test_the_batch_of_a_state_may_lie_along_any_axis(tmp_path):
    net = pytest.importorskip("onnx_models").Net()
    total = net.Add(net.input("batch", 3), net.input(2, "batch", 3, name="total"))
    path = net.save(tmp_path / "model.onnx", total)
    for batch, shapes in ((1, None), (4, {0: (4, 3), 1: (2, 4, 3)})):
        run = api.run(path, "host", np.ones((5, batch, 3)), state={0: "total"}, input_shapes=shapes)
        assert run.outputs[0].shape == (5, 2, batch, 3) and (run.outputs[0][-1] == 5).all()


@pytest.mark.relax
@pytest.mark.parametrize("form", [None, "qdq-int8-per-channel"])
def test_the_caches_of_causal_convolutions_shift_in_place(form, tmp_path):
    net, ties = pytest.importorskip("onnx_models").Net(), {}
    x = net.conv(net.input(1, 3, 2), 3, 4, 1)
    for name in ("first", "second"):
        window = net.Concat(net.input(1, 4, 6, name=name), x, axis=2)
        ties[net.Slice(window, [2], [8], [2])] = name
        x = net.Relu(net.conv(window, 4, 4, 3, dilations=[3]))
    run = api.run(net.save(tmp_path / "model.onnx", x, *ties, form=form), "host", state=ties, check=True)
    kinds = [type(layer).__name__ for layer in run.program.graph.layers]
    assert run.check.passed
    if form:  # its quantizer gives each cache's two ends unlike scales, which takes a table but no floats
        assert (kinds.count("Quantize"), kinds.count("Dequantize")) == (1, 1)
    else:
        assert (kinds.count("History"), kinds.count("Transpose")) == (2, 2)


@pytest.mark.relax
def test_a_fixed_input_of_an_onnx_model_may_give_a_shape(tmp_path, capsys):
    net = pytest.importorskip("onnx_models").Net()
    shape, x = net.input("rank", dtype="int64", name="shape"), net.input(1, 6)
    path = net.save(tmp_path / "model.onnx", net.Softmax(net.Reshape(x, shape)))
    assert cli.main(["run", str(path), "--cpu", "host", "--fix", "shape=3,2", "--check", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [port["shape"] for port in facts["inputs"] + facts["outputs"]] == [[1, 6], [3, 2]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"state": {"missing": 2}}, "no single output 'missing'"),
        ({"state": {0: 2}}, r"is int8 \(1, 3\), but input .* is int8 \(1, 4\)"),
        ({"state": {1: 2}, "fix": {2: 0}}, "only once"),
        ({"fix": {3: 0}}, "no single input 3"),
        ({"fix": {1: 0.5}}, "is int8, which cannot hold 0.5"),
        ({"fix": {1: 300}}, "cannot hold 300"),
        ({"fix": {1: [1, 2]}}, r"has shape \(1, 6\), but its value has \(2,\)"),
    ],
)
def test_what_does_not_fit_is_refused(options, message, tmp_path):
    with pytest.raises(Error, match=message):
        api.inspect(cell(tmp_path), **options)


def requantized(net, values, scale, dtype=np.int8):
    return net.DequantizeLinear(net.QuantizeLinear(values, scale, dtype(3)), scale, dtype(3))


@pytest.mark.relax
@pytest.mark.parametrize(
    ("read_as", "written_as", "initial"),
    [
        ((0.02,), (0.02,), ()),
        ((0.03,), (0.02,), ()),
        ((0.001, np.int16), (0.0003, np.int16), ()),
        (None, (0.02,), ()),
        ((0.02,), (0.02,), (2.0, -2.0, 0.5, 0.1)),
        (None, (0.02,), (9.0, 0.011, 0.5, 0.1)),  # which have no codes
        (None, None, ()),
    ],
)
def test_a_state_between_quantizers_is_what_onnxruntime_would_be_fed(read_as, written_as, initial, tmp_path):
    onnx, net = pytest.importorskip("onnx"), pytest.importorskip("onnx_models").Net(21)
    from tvm_cmsis_ext.checking.onnx import run
    from tvm_cmsis_ext.importers.onnx.ties import declare_ties

    frame, memory = net.input(1, 4), net.input(1, 4, name="memory")
    total = net.Add(frame, requantized(net, memory, *read_as) if read_as else memory)
    fixed = net.DequantizeLinear(np.int8([[1, 2, 3, 4]]), 0.25)
    model = net.model(
        total, following := requantized(net, net.Tanh(total), *written_as) if written_as else fixed
    )
    declare_ties(model, [Tie(following, "memory", initial)])
    onnx.save(model, path := tmp_path / "model.onnx")
    frames, state = [net.sample()[:1] for _ in range(4)], np.float32([initial or [0] * 4])
    for frame, (found,) in zip(frames, outputs_of(api.inspect(path), frames), strict=True):
        expected, state = run(path, [*frame, state])
        np.testing.assert_allclose(found, expected, atol=1e-6)
    for frame, (found, _) in zip(
        frames, outputs_of(api.inspect(path, fix={"memory": 0}), frames), strict=True
    ):
        np.testing.assert_allclose(found, frame[0], atol=1e-6)


def test_an_output_of_another_type_cannot_be_a_state():
    net = Network()
    x = net.input((1, 4))
    with pytest.raises(Error, match="is int16"):
        api.inspect(net.module(net.convert(x, "int16")), state={0: 0})
