"""`--stream` gives the model's outputs on the latest window, and only rows that are read are computed."""

import json

import numpy as np
import pytest
from temporal_networks import random_temporal

from tvm_cmsis_ext import api, cli
from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Conv2D, Pad, Quantization, Quantize
from tvm_cmsis_ext.passes.rows.silence import Silence
from tvm_cmsis_ext.testing import Network

Net = pytest.importorskip("onnx_models").Net

pytestmark = pytest.mark.relax


def saved(folder, net, *outputs):
    (folder / "model.tflite").write_bytes(net.build(*outputs))
    return folder / "model.tflite"


def assert_streams(path, hop, axis=1, cpu="host", **options):
    """Builds the windows by itself, so that it also judges what `--check` takes for them."""
    (port,) = api.inspect(path).inputs
    hops = port.shape[axis] // hop + 3
    run = api.run(path, cpu, samples=hops, stream=hop, stream_axis=axis, profile=False, check=True, **options)
    window, model = np.full(port.shape, port.zero_point, port.dtype), path.read_bytes()
    for sample, frames in enumerate(run.inputs[0]):
        window = np.concatenate([window, frames], axis).take(range(-port.shape[axis], 0), axis)
        for ours, theirs in zip(run.outputs, tflm.interpret(model, [window[None]]), strict=True):
            np.testing.assert_allclose(ours[sample], theirs[0], rtol=0, atol=1e-4)
    assert run.check.passed
    return run.program


def causal(net, frames=40):
    x = net.input((1, frames, 1, 8))
    for dilation in (1, 2, 4):
        x = net.binary("ADD", x, net.conv(x, 8, (3, 1), 1, (dilation, 1), (2 * dilation, 0, 0, 0)))
    return net.slice(x, np.s_[:, -1:, :, :])


def padded(net):
    x = net.conv(net.input((1, 48, 3, 1)), 8, 4, stride=2, activation="RELU")
    x = net.conv(net.depthwise(net.conv(net.depthwise(x), 8)), 8)
    return net.dense(net.reduce("MEAN", x, [1, 2]), 4)


def pixels_computed(program):
    outputs = (layer.output for layer in program.graph.layers if isinstance(layer, Conv2D))
    return [output.size // output.channels for output in outputs]


@pytest.mark.parametrize("seed", range(24))
def test_random_networks_stream_exactly(seed, tmp_path):
    axis = 1 + (seed % 5 == 4)
    net, outputs = random_temporal(seed, ("int8", "int8", "int16", "float32")[seed % 4], axis)
    ram = "min" if seed % 3 == 2 else None
    assert_streams(saved(tmp_path, net, *outputs), (1, 2, 4, 2, 3, 6, 8)[seed % 7], axis, ram=ram)


@pytest.mark.parametrize("seed", range(100, 108))
def test_random_networks_read_in_part_are_exact(seed, tmp_path):
    net, outputs = random_temporal(seed)
    ends = [net.slice(y, np.s_[:, -5::2, :, :]) if len(y.shape) == 4 else y for y in outputs]
    assert api.run(saved(tmp_path, net, *ends), "host", check=True).check.passed


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_padding_is_recomputed_on_each_core(cpu, tmp_path):
    net = Network(seed=1)
    program = assert_streams(saved(tmp_path, net, padded(net)), 2, cpu=cpu)
    rows = [1, 2, 2, 3, 2, 3, 3, 4, 3, 4]  # at the start and the end of each layer
    assert pixels_computed(program) == [2 * count for count in rows]


def test_a_hop_that_saves_nothing_is_exact_and_names_a_better_one(tmp_path, capsys):
    net = Network(seed=1)
    command = ["run", str(saved(tmp_path, net, padded(net))), "--cpu", "host", "--stream", "3", "--check"]
    assert cli.main(command) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "saves nothing" in text and "--stream 2 would save more" in text
    assert cli.main([*command, "--json"]) == 0
    stream = json.loads(capsys.readouterr().out)["stream"]
    assert (stream["hop"], stream["window"], stream["share_of_work"], stream["better"]["hop"]) == (
        3,
        48,
        1,
        2,
    )


@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_hop_near_the_window_is_exact(dtype, tmp_path):
    """With a long hop, both of the passes that cut rows make pieces of the same tensors."""
    net = Network(seed=3, dtype=dtype)
    x = net.input((1, 8, 1, 2))
    change = net.binary("SUB", net.slice(x, np.s_[:, 4:, :, :]), net.slice(x, np.s_[:, :4, :, :]))
    path = saved(tmp_path, net, net.conv(change, 2, (3, 1), padding="VALID"))
    for hop in (5, 6, 8):
        assert_streams(path, hop)


def test_the_width_is_time_in_an_image_of_one_line(tmp_path):
    net = Network(seed=3)
    path = saved(tmp_path, net, net.conv(net.input((1, 1, 12, 5)), 2, (1, 3)))
    assert api.inspect(path, stream=2).inputs[0].shape == (1, 1, 2, 5)


def test_a_tight_budget_keeps_fewer_rows(tmp_path):
    net = Network(seed=1)
    path = saved(tmp_path, net, padded(net))
    usual, least = api.compile(path, "host", stream=2), assert_streams(path, 2, ram="min")
    assert least.state_bytes < usual.state_bytes * 2 / 3
    assert api.compile(path, "host", stream=2, ram=least.ram_bytes).state_bytes == least.state_bytes


def test_a_causal_network_computes_what_its_last_step_reads(tmp_path):
    net = Network(seed=2)
    path = saved(tmp_path, net, causal(net))
    run = api.run(path, "host", check=True)
    assert run.check.passed
    assert pixels_computed(run.program) == [7, 3, 1]
    streamed = assert_streams(path, 1)
    assert pixels_computed(streamed) == [1, 1, 1]
    assert streamed.state_bytes <= (3 + 5 + 9) * 8 + 16


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_long_histories_are_indexed_and_short_ones_shift(cpu, tmp_path):
    """Rows of 23 bytes leave every copy unaligned."""
    net = Network(seed=7)
    x = net.conv(net.input((1, 70, 1, 23)), 23, (4, 1), padding="VALID")
    x = net.binary("ADD", x, net.conv(x, 23, (2, 1), 1, (41, 1), (41, 0, 0, 0)))
    program = assert_streams(saved(tmp_path, net, net.slice(x, np.s_[:, -1:, :, :])), 1, cpu=cpu)
    assert [entry.kernel.name for entry in program.schedule if "history" in entry.kernel.name] == [
        "shift_history",
        "index_history",
    ]


def test_frames_may_be_parts_of_a_flat_input(tmp_path):
    net = Network(seed=3)
    x = net.conv(net.reshape(net.input((1, 120)), (1, 20, 6, 1)), 4, 3, padding="VALID")
    path = saved(tmp_path, net, net.dense(x, 3, flatten=True))
    assert pixels_computed(assert_streams(path, 12)) == [2 * 4]
    assert assert_streams(path, 5).graph.stream.better.hop == 6


def test_other_layers_get_their_whole_window(tmp_path):
    net = Network(seed=4)
    x = net.conv(net.input((1, 12, 2, 3)), 4, (3, 1), padding="VALID")
    y = net.transpose_conv(net.softmax(net.slice(x, np.s_[:, ::-1, :, :])), 2)
    assert pixels_computed(assert_streams(saved(tmp_path, net, y), 1))[0] == 2


def test_shorter_inputs_are_given_whole(tmp_path):
    net = Network(seed=5)
    gain, left, right = net.input((1, 1, 1, 4)), net.input((1, 9, 1, 4)), net.input((1, 9, 1, 4))
    y = net.binary("MUL", net.conv(net.binary("ADD", left, right), 4, (3, 1)), gain)
    run = api.run(saved(tmp_path, net, y), "host", stream=2, check=True)
    assert [port.shape[1] for port in run.program.graph.inputs] == [1, 2, 2]
    assert run.check.passed


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (None, {}),
        ("qdq-int8-per-channel", {"stream_axis": -1}),
        ("qdq-uint8", {"channels_last": True, "integer_io": True}),
    ],
)
def test_onnx_sequences_stream(form, options, tmp_path):
    net = Net()
    x = net.conv(net.input(1, 3, 32), 3, 3, 1)
    x = net.Relu(net.conv(net.Pad(x, [0, 0, 2, 0, 0, 0]), 3, 8, 3))
    chomped = net.Slice(net.conv(x, 8, 8, 3, dilations=[2], pads=[4, 4]), [0], [-4], [2])
    y = net.dense(net.Gather(net.Tanh(net.Add(x, chomped)), -1, axis=2), 8, 4)
    run = api.run(net.save(tmp_path / "model.onnx", y, form=form), "host", stream=1, check=True, **options)
    assert run.check.passed
    assert not any(isinstance(layer, Pad) for layer in run.program.graph.layers)
    assert sum(layer.macs for layer in run.program.graph.layers) == 9 + 8 * 9 + 8 * 24 + 32


@pytest.mark.parametrize("is_onnx", [False, True])
def test_a_check_fails_on_rows_that_were_kept_wrongly(is_onnx, tmp_path, monkeypatch):
    if is_onnx:
        net = Net()
        x = net.conv(net.conv(net.input(1, 3, 16), 3, 4, 3), 4, 4, 3)
        path = net.save(tmp_path / "model.onnx", x, form="qdq-int8-per-channel")
    else:
        net = Network(seed=2)
        path = saved(tmp_path, net, causal(net))
    monkeypatch.setattr(Silence, "of", lambda _, tensor: np.full(tensor.shape, 99, tensor.dtype))
    assert api.run(path, "host", stream=1, check=True).check.failed_sample == 0


def test_a_slice_of_a_slice_is_one_copy(tmp_path):
    net = Network(seed=8)
    y = net.slice(net.slice(net.input((1, 9, 5, 6)), np.s_[:, ::-2, 1:, 1:]), np.s_[:, 3::-1, :, ::2])
    run = api.run(saved(tmp_path, net, y), "host", check=True)
    assert run.check.passed and len(run.program.schedule) == 1


def test_each_step_quantizes_only_its_own_frame(tmp_path):
    net = Network(seed=6)
    x = net.input((1, 4, 8), "float32")
    steps = [net.convert(x, "int8", Quantization(0.02 + step / 100, step)) for step in range(4)]
    ys = [net.slice(codes, np.s_[:, step : step + 1, :]) for step, codes in enumerate(steps)]
    run = api.run(saved(tmp_path, net, *ys), "host", check=True)
    assert run.check.passed
    assert [layer.output.size for layer in run.program.graph.layers if isinstance(layer, Quantize)] == [8] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": 0}, "positive whole number"),
        ({"stream": 41}, "has 40 along axis 1"),
        ({"stream": 1, "stream_axis": 2}, "has 1 along axis 2"),
        ({"stream": 1, "stream_axis": 4}, "has no axis 4"),
        ({"stream_axis": 1}, "give --stream HOP too"),
    ],
)
def test_a_bad_hop_is_refused(options, message, tmp_path):
    net = Network(seed=2)
    with pytest.raises(Error, match=message):
        api.compile(saved(tmp_path, net, causal(net)), "host", **options)
