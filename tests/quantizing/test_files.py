"""Files as old converters and other tools leave them."""

import numpy as np
import pytest

from tvm_cmsis_ext.testing import Network

pytestmark = pytest.mark.relax
onnx_models = pytest.importorskip("onnx_models")
twins = pytest.importorskip("float_twins")
flatbuffers = pytest.importorskip("ai_edge_litert.tools.flatbuffer_utils")


def normal(*shape):
    return np.random.default_rng(0).normal(size=(40, *shape)).astype(np.float32)


def with_old_codes(model):
    for code in model.operatorCodes:
        code.builtinCode = 0


def with_dynamic_length(model):
    for tensor in (each for each in model.subgraphs[0].tensors if not each.buffer):
        tensor.shapeSignature = [-1, 1, -1, tensor.shape[3]]
        tensor.shape = [1, 1, 1, tensor.shape[3]]


@pytest.mark.parametrize("change", [with_old_codes, flatbuffers.strip_strings, with_dynamic_length])
def test_a_tflite_file_gives_what_a_clean_one_does(change, tmp_path):
    net = Network(seed=1, dtype="float32")
    file = net.build(net.conv(net.conv(net.input((1, 1, 12, 2)), 4, (1, 3), activation="RELU"), 3))
    change(model := flatbuffers.read_model_from_bytearray(file))
    (tmp_path / "clean.tflite").write_bytes(file)
    flatbuffers.write_model(model, str(tmp_path / "other.tflite"))
    data, options = normal(1, 1, 12, 2), {"input_shapes": {0: (1, 1, 12, 2)}}
    clean, other = (
        twins.quantized_outputs(tmp_path / name, data, data[:3], **options)[1]
        for name in ("clean.tflite", "other.tflite")
    )
    np.testing.assert_array_equal(clean, other)


def test_float16_weights_become_int8(tmp_path):
    net, weights = Network(dtype="float32"), normal(8)[:4].astype(np.float16)
    real = net.operator("DEQUANTIZE", [net.stored(weights)], net.tensor(weights, "float32"))
    y = net.operator(
        "FULLY_CONNECTED", [net.input((1, 8)), real, None], net.tensor(np.zeros((1, 4)), "float32")
    )
    (path := tmp_path / "half.tflite").write_bytes(net.build(y))
    result, found = twins.quantized_outputs(path, normal(1, 8), normal(1, 8))
    assert result.layers_in_order[-1].weights == "int8"
    assert twins.decibels(normal(1, 8) @ weights.T, found) > 30


@pytest.mark.parametrize("groups", [2, 4])
def test_a_grouped_transposed_convolution_keeps_its_bias(groups, tmp_path):
    net = onnx_models.Net(opset=14)
    y = net.ConvTranspose(
        net.input(1, 4, 1, 6), net.weights(4, 4 // groups, 1, 3), net.weights(4), group=groups
    )
    path, data = net.save(tmp_path / "float.onnx", y), normal(1, 4, 1, 6)
    assert twins.decibels(twins.float_outputs(path, data), twins.quantized_outputs(path, data, data)[1]) > 30


def test_assigning_to_a_slice_is_a_copy_of_codes(tmp_path):
    net = onnx_models.Net(opset=18)
    x = net.input(1, 4, 3)
    y = net.ScatterND(
        x, np.array([[0, 1], [0, 2]]), net.Reshape(net.Tanh(net.Slice(x, [1], [3], [1])), [2, 3])
    )
    path, data = net.save(tmp_path / "float.onnx", y), normal(1, 4, 3)
    result, found = twins.quantized_outputs(path, data, data)
    assert {layer.output.dtype for layer in result.graph.layers} == {"int8"}
    assert twins.decibels(twins.float_outputs(path, data), found) > 30
