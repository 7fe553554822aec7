"""Integer and channels-last inputs and outputs."""

import json

import numpy as np
import pytest

import tvm_cmsis_ext
from tvm_cmsis_ext.cli import main
from tvm_cmsis_ext.layers import Dequantize, Quantize, Transpose

pytestmark = pytest.mark.relax
onnx_models = pytest.importorskip("onnx_models")
BOTH = {"integer_io": True, "channels_last": True}


def image_to_image(net):
    """As many channels as columns, so that the shapes alone do not tell the layouts apart."""
    return [net.conv(net.Relu(net.conv(net.input(1, 4, 6, 4), 4, 5, 3, 3, pads=[1] * 4)), 5, 4, 1, 1)]


def normalized_and_joined(net):
    first = net.Mul(net.input(1, 2, 5, 4), np.float32([2, 3]).reshape(2, 1, 1))
    return [net.conv(net.Concat(first, net.input(1, 1, 5, 4), axis=1), 3, 1, 3, 3)]


def saved(build, folder, form="qdq-int8-per-channel"):
    net = onnx_models.Net()
    return net.save(folder / "model.onnx", *build(net), form=form)


@pytest.mark.parametrize(
    ("build", "form", "layouts", "transposes"),
    [
        (image_to_image, "qdq-int8-per-channel", ["NHWC", "NHWC"], 0),
        (image_to_image, "qdq-uint8", ["NHWC", "NHWC"], 0),
        (onnx_models.sequence, "qdq-int8-per-channel", ["NWC", ""], None),
        (normalized_and_joined, "qdq-int8-per-channel", ["NHWC", "NHWC", "NHWC"], None),
        (onnx_models.keras_cnn, "qdq-int8-per-channel", ["NHWC", ""], 0),
    ],
)
def test_adapted_models_still_match_the_file(build, form, layouts, transposes, tmp_path):
    result = tvm_cmsis_ext.run(saved(build, tmp_path, form), "host", check=True, samples=3, **BOTH)
    graph = result.program.graph
    assert result.check.passed
    assert [port.layout for port in (*graph.inputs, *graph.outputs)] == layouts
    ports = graph.inputs if build is onnx_models.keras_cnn else graph.inputs + graph.outputs  # a float tanh
    assert all(port.quantization and port.itemsize == 1 for port in ports)
    assert not any(isinstance(layer, Quantize | Dequantize) for layer in graph.layers)
    assert transposes in (None, sum(isinstance(layer, Transpose) for layer in graph.layers))


def test_the_values_are_the_same_and_the_header_says_how_they_lie(tmp_path):
    model = saved(image_to_image, tmp_path)
    plain = tvm_cmsis_ext.run(model, "host", samples=3)
    adapted = tvm_cmsis_ext.run(model, "host", np.moveaxis(plain.inputs[0], 2, -1), **BOTH)
    output = adapted.program.graph.outputs[0]
    real = (adapted.outputs[0].astype(np.float32) - output.zero_point) * np.float32(output.scale)
    np.testing.assert_array_equal(real, np.moveaxis(plain.outputs[0], 2, -1))
    assert "MODEL_INPUT_0_CHANNELS_LAST 0 /* NCHW */" in plain.program.files["model.h"]
    for line in ("INPUT_0_CHANNELS_LAST 1", "INPUT_0_SHAPE {1, 6, 4, 4}", "INPUT_0_SCALE", "OUTPUT_0_SCALE"):
        assert line in adapted.program.files["model.h"]


def test_the_hint_says_what_the_options_then_save(tmp_path, capsys):
    model = saved(lambda net: [net.conv(net.input(1, 3, 16, 16), 3, 4, 3, 3, strides=[2, 2])], tmp_path)

    def facts(*options):
        assert main(["compile", str(model), "-o", str(tmp_path / "out"), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    before = facts()
    assert before["saving"]["options"] == ["--integer-io", "--channels-last"]
    assert "--integer-io and --channels-last would save" in before["advice"][0]
    after = facts(*before["saving"]["options"])
    assert after["arena_bytes"] == before["arena_bytes"] - before["saving"]["arena_bytes"]
    assert after["advice"] == []


def test_an_input_that_is_computed_with_in_float_stays_float(tmp_path):
    graph = tvm_cmsis_ext.inspect(saved(image_to_image, tmp_path, form=None), integer_io=True)
    assert [port.dtype for port in (*graph.inputs, *graph.outputs)] == ["float32", "float32"]


def test_a_layout_is_not_guessed(tmp_path):
    model = saved(lambda net: [net.dense(net.Flatten(net.input(1, 3, 2, 2)), 12, 2)], tmp_path)
    with pytest.raises(tvm_cmsis_ext.Error, match="which axis of input 0"):
        tvm_cmsis_ext.inspect(model, channels_last=True)


def convolved(net, x, channels):
    return net.conv(x, channels, 2, 1, 1)


@pytest.mark.parametrize(
    ("shape", "build", "layout"),
    [
        ((1, 3, 1, 1), lambda net, x: convolved(net, x, 3), "NCHW"),
        ((1, 1, 4, 5), lambda net, x: convolved(net, x, 1), "NCHW"),
        ((1, 3, 4, 5), lambda net, x: convolved(net, net.Transpose(x, perm=[0, 3, 1, 2]), 5), "NHWC"),
        ((1, 3, 4, 5), lambda net, x: convolved(net, net.Transpose(x, perm=[0, 2, 1, 3]), 4), ""),
        ((1, 3, 4, 5), lambda net, x: convolved(net, net.Reshape(x, [1, 60, 1, 1]), 60), ""),
        ((1, 1, 4, 5), lambda net, x: convolved(net, net.Reshape(x, [1, 20, 1, 1]), 20), ""),
        ((1, 3, 4, 5), lambda net, x: convolved(net, net.MatMul(x, net.weights(5, 5)), 3), ""),
        (
            (1, 3, 4, 5),
            lambda net, x: convolved(net, net.Transpose(net.Reshape(x, [1, 4, 5, 3]), perm=[0, 3, 1, 2]), 3),
            "",
        ),
        ((1, 3, 4, 5), lambda net, x: convolved(net, net.Concat(x, x, axis=1), 6), "NCHW"),
    ],
)
def test_an_input_has_a_layout_only_if_one_of_its_axes_is_a_convolutions_channels(
    shape, build, layout, tmp_path
):
    path = saved(lambda net: [build(net, net.input(*shape))], tmp_path, form=None)
    assert tvm_cmsis_ext.inspect(path).inputs[0].layout == layout
