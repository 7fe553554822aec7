"""`quantize`, on TFLite and ONNX files."""

import json

import numpy as np
import pytest

import tvm_cmsis_ext
from tvm_cmsis_ext import Error
from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.layers import Fallback
from tvm_cmsis_ext.quantizing.data import split
from tvm_cmsis_ext.testing import Network

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")
onnx_models = pytest.importorskip("onnx_models")
onnxruntime = pytest.importorskip("tvm_cmsis_ext.checking.onnx")
twins = pytest.importorskip("float_twins")


def uniform(*shape):
    return np.random.default_rng(1).uniform(-1, 2, shape).astype(np.float32)


def saved(build, folder):
    """A float ONNX file, and data for it. Each channel of a sample has its own level, so that means vary."""
    net = onnx_models.Net(opset=14)
    path = net.save(folder / "float.onnx", *build(net))
    arrays = [np.stack(each) for each in zip(*(net.sample() for _ in range(80)), strict=True)]
    levels = (net.random.uniform(-1, 1, (*x.shape[:3], *[1] * (x.ndim - 3))).astype(x.dtype) for x in arrays)
    return path, [x + level for x, level in zip(arrays, levels, strict=True)]


def in_plain_c(result):
    return [layer.operators for layer in result.graph.layers if isinstance(layer, Fallback)]


def closeness(model, data, result):
    """For each output of the generated code, the float file's energy over that of the error, in dB."""
    run = tvm_cmsis_ext.run(result.path, "host", data)
    assert tvm_cmsis_ext.run(result.path, "host", [each[:2] for each in data], check=True).check.passed
    exact = map(
        np.stack, zip(*(onnxruntime.run(model, sample) for sample in zip(*data, strict=True)), strict=True)
    )
    found = (port.real(codes) for port, codes in zip(run.program.graph.outputs, run.outputs, strict=True))
    return [10 * np.log10(np.sum(x**2) / np.sum((x - y) ** 2)) for x, y in zip(exact, found, strict=True)]


def mlp(net):
    return [net.dense(net.Relu(net.dense(net.input("batch", 6), 6, 8)), 8, 4)]


@pytest.fixture
def float_tflite(tmp_path):
    """With no signature, and a split of which one part is not read."""
    net = Network(seed=1, dtype="float32")
    x = net.conv(net.input((1, 6, 5, 3)), 8, kernel=3, activation="RELU")
    x = net.split(net.binary("ADD", x, net.depthwise(x)), 2)[0]
    (path := tmp_path / "float.tflite").write_bytes(net.build(net.dense(x, 5, flatten=True)))
    return path


@pytest.mark.parametrize(
    ("options", "ends"), [({}, "int8"), ({"activations": "int16"}, "int16"), ({"float_io": True}, "float32")]
)
def test_tflite_runs_in_tflm_and_follows_the_float_model(float_tflite, options, ends, tmp_path):
    from tvm_cmsis_ext.checking.tflm import interpret

    data = uniform(100, 1, 6, 5, 3)
    result = tvm_cmsis_ext.quantize(float_tflite, data, tmp_path / "out.tflite", **options)
    assert [port.dtype for port in result.graph.inputs + result.graph.outputs] == [ends, ends]
    assert in_plain_c(result) == []
    run = tvm_cmsis_ext.run(result.path, "host", data, check=True)
    (exact,) = interpret(float_tflite.read_bytes(), [data])
    measured = twins.decibels(exact, result.graph.outputs[0].real(run.outputs[0]), (0, 1)).min()
    assert run.check.passed and measured > 28
    assert result.signal_to_noise == [pytest.approx(measured, abs=3)]


def test_a_rare_peak_that_is_no_outlier_is_not_clipped(float_tflite, tmp_path):
    data = uniform(200, 1, 6, 5, 3)
    data[::20, 0, 0, 0, 0] = 9
    (port,) = tvm_cmsis_ext.quantize(float_tflite, data, tmp_path / "out.tflite").graph.inputs
    assert port.real(np.int8(127)) >= 9 - port.scale


@pytest.mark.parametrize("name", ["mobilenet", "resnet", "keras_cnn", "sequence", "unet", "attention"])
def test_onnx_is_standard_offloaded_and_close(name, tmp_path):
    model, data = saved(getattr(onnx_models, name), tmp_path)
    result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx")
    onnx.checker.check_model(result.path, full_check=True)
    assert {node.domain for node in onnx.load(result.path).graph.node} == {""}
    assert in_plain_c(result) == []
    assert result.graph.inputs[0].dtype == "int8"
    assert result.graph.outputs[0].dtype == "int8" or "Output 0 stays int16" in result.notes[-1]
    assert closeness(model, data, result)[0] > 24


@pytest.mark.parametrize(
    "masked",
    [
        lambda net, scores: net.Add(scores, np.triu(np.full((5, 5), -np.inf), 1)),
        lambda net, scores: net.Where(np.tri(5, dtype=bool), scores, -1e9),
        lambda net, scores: net.Where(~np.tri(5, dtype=bool), -np.inf, scores),
    ],
)
def test_a_mask_of_minus_infinity_does_not_swamp_the_scores(masked, tmp_path):
    def build(net):
        x = net.input(1, 5, 4)
        scores = net.MatMul(x, net.Transpose(x, perm=[0, 2, 1]))
        return [net.MatMul(net.Softmax(masked(net, scores)), x)]

    result = tvm_cmsis_ext.quantize(*saved(build, tmp_path), tmp_path / "out.onnx")
    assert in_plain_c(result) == [] and result.signal_to_noise[0] > 30


def test_nothing_is_rounded_inside_a_normalization(tmp_path):
    def build(net):
        grouped = net.Reshape(net.conv(net.input(1, 2, 12), 2, 6, 3), [1, 3, -1])
        x = net.Reshape(net.InstanceNormalization(grouped, np.ones(3), np.zeros(3)), [1, 6, 10])
        x = net.conv(net.Add(net.Mul(x, net.weights(6, 1)), net.weights(6, 1)), 6, 4, 3)
        root = net.Sqrt(net.Add(net.ReduceMean(net.Pow(x, 2.0), axes=[-1]), 1e-6))
        return [net.Mul(net.Mul(x, net.Reciprocal(root)), np.linspace(0.8, 1.2, 8))]

    model, data = saved(build, tmp_path)
    result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx")
    kinds = [type(layer).__name__ for layer in result.graph.layers]
    assert [kind for kind in kinds if kind not in ("Transpose", "Reshape")] == ["Conv2D", "Normalize"] * 2
    assert closeness(model, data, result)[0] > 25


def test_onnx_takes_the_other_types(tmp_path):
    model, data = saved(mlp, tmp_path)

    def quantized(**options):
        result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx", **options)
        types = {
            tensor.data_type for tensor in onnx.load(result.path).graph.initializer if len(tensor.dims) == 2
        }
        return result.graph.inputs[0].dtype, types, result.signal_to_noise[0]

    narrow, usual, wide = quantized(weights="int4"), quantized(float_io=True), quantized(activations="int16")
    assert narrow[:2] == ("int8", {onnx.TensorProto.INT4})
    assert usual[:2] == ("float32", {onnx.TensorProto.INT8})
    assert wide[:2] == ("int16", {onnx.TensorProto.INT8})
    assert 10 < narrow[2] < usual[2] < wide[2]


def test_the_command_says_what_it_cost_on_samples_that_it_held_out(tmp_path, capsys):
    model, (data,) = saved(mlp, tmp_path)
    labels = twins.float_outputs(model, data).argmax(-1).ravel()
    held_out = split([data], are_consecutive=False).held_out
    labels[held_out[:5]] = (labels[held_out[:5]] + 1) % 4
    np.savez(tmp_path / "data.npz", input_0=data, labels=labels)
    files = ["--data", tmp_path / "data.npz", "--labels", tmp_path / "data.npz", "-o", tmp_path / "out.onnx"]
    words = list(map(str, ["quantize", model, *files, "--cpu", "cortex-m4"]))
    assert main([*words, "--report", str(tmp_path / "noise.html")]) == 0
    text = capsys.readouterr().out
    assert "Float accuracy      75.00% (15 of 20)" in text and "only 80 different samples" in text
    assert main([*words, "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    run = tvm_cmsis_ext.run(tmp_path / "out.onnx", "host", data[held_out], labels=labels[held_out])
    program = tvm_cmsis_ext.compile(tmp_path / "out.onnx", "cortex-m4")
    assert facts["accuracy"]["hits"] == run.accuracy.hits
    assert (facts["estimated_cycles"], facts["ram_bytes"]) == (program.estimated_cycles, program.ram_bytes)
    noises = [loss["at_outputs_db"] for loss in facts["losses"]]
    assert noises == sorted(noises) and len(noises) == 3
    assert (tmp_path / "noise.html").read_text().count('<td class="bar">') == 3


def test_the_classes_of_a_segmentation_lie_along_its_channels(tmp_path):
    model, (data,) = saved(lambda net: [net.conv(net.input(1, 2, 4, 5), 2, 3, 1, 1)], tmp_path)
    labels = twins.float_outputs(model, data).argmax(axis=2)
    result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx", labels=labels)
    assert result.float_accuracy == (20 * 4 * 5, 20 * 4 * 5) and result.accuracy.share > 0.95


def test_a_layer_is_kept_wide_by_its_name(float_tflite, tmp_path):
    def build(net):
        x = net.Relu(net.dense(net.dense(net.input(1, 6), 6, 8), 8, 8), name="body.0")
        return [net.dense(net.dense(x, 8, 8), 8, 4)]

    model, data = saved(build, tmp_path)
    for kept, dtype in (("int16", "int16"), ("float", "float32")):
        result = tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx", keep={"body": kept})
        assert [layer.precision for layer in result.layers_in_order][:3] == ["int8", dtype, dtype]
    with pytest.raises(Error, match=r"no layer or module 'bodi'\. Did you mean 'body\.0'"):
        tvm_cmsis_ext.quantize(model, data, tmp_path / "out.onnx", keep={"bodi": "float"})


@pytest.mark.parametrize(
    ("data", "output", "message"),
    [
        (uniform(20, 7), "out.onnx", r"shape \(20, 7\), but the model takes \(1, 6\)"),
        (np.ones((20, 6)), "out.onnx", "input 0 is constant"),
        (uniform(3, 6), "out.onnx", "3 different samples, too few"),
        (uniform(1, 6).repeat(50, axis=0), "out.onnx", "1 different sample, too few"),
        (np.where(uniform(20, 6) > 1.9, np.nan, 1), "out.onnx", "NaN or infinity, first in sample"),
        (uniform(20, 6), "out.tflite", "is a .onnx file"),
        (uniform(20, 6), "float.onnx", "would overwrite"),
    ],
)
def test_bad_data_or_a_bad_name_writes_nothing(data, output, message, tmp_path):
    model, _ = saved(mlp, tmp_path)
    before = model.read_bytes()
    with pytest.raises(Error, match=message):
        tvm_cmsis_ext.quantize(model, data, tmp_path / output)
    assert list(tmp_path.iterdir()) == [model] and model.read_bytes() == before


def test_a_quantized_model_is_not_quantized_again(float_tflite, tmp_path):
    for model, data in (saved(mlp, tmp_path), (float_tflite, uniform(20, 6, 5, 3))):
        once = tvm_cmsis_ext.quantize(model, data, model.with_stem("once")).path
        with pytest.raises(Error, match="already quantized"):
            tvm_cmsis_ext.quantize(once, data, model.with_stem("twice"))
