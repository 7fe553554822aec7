"""ONNX models from onnxruntime's quantizer, against onnxruntime."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

import onnx_models
from layerwise import assert_layers_match, differences_from
from onnx_models import FORMS, Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import onnx as reference
from tvm_cmsis_ext.layers import Quantization

QDQ, QOPERATOR = "qdq-int8-per-channel", "qoperator-uint8"
CASES = [
    *(("mobilenet", form) for form in FORMS),
    *(
        (name, form)
        for name in ("resnet", "keras_cnn", "sequence", "unet", "attention")
        for form in (QDQ, QOPERATOR)
    ),
    ("pools", QDQ),
    ("pools", "qoperator-int8-per-channel"),
    ("movement", "qdq-uint8"),
    ("upsampling", QDQ),
]


def kinds_of(graph):
    return [kind for layer in graph.layers if (kind := type(layer).__name__) != "Reshape"]


def saved(folder, name, form, opset=14):
    net = Net(opset)
    return net, net.save(folder / "model.onnx", *getattr(onnx_models, name)(net), form=form)


@pytest.mark.parametrize(("name", "form"), CASES)
def test_quantized_models_are_integer_throughout(tmp_path, name, form):
    net, path = saved(tmp_path, name, form)
    assert "Fallback" not in assert_layers_match(reference, path, net.sample())


@pytest.mark.parametrize("form", [QDQ, QOPERATOR, None])
def test_resizing_in_every_coordinate_mode(tmp_path, form):
    net, path = saved(tmp_path, "resizing", form, opset=19)
    assert assert_layers_match(reference, path, net.sample())["ResizeBilinear"] == (4 if form else 0)


@pytest.mark.parametrize("name", ["resnet", "sequence", "upsampling"])
def test_float_models_run_through_the_fallback(tmp_path, name):
    net, path = saved(tmp_path, name, form=None)
    inputs = net.sample()
    for ours, theirs in zip(api.run(path, "host", inputs).outputs, reference.run(path, inputs), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5)


def test_only_the_input_is_transposed(tmp_path):
    """The flatten's transpose goes into the dense weights, and batch normalization is a depthwise layer."""
    kinds = kinds_of(api.inspect(saved(tmp_path, "resnet", QDQ)[1]))
    body = ["Conv2D", "MaxPool", "Conv2D", "Conv2D", "Add", "Lookup", "AveragePool", "FullyConnected"]
    assert kinds == ["Quantize", "Transpose", *body, "Dequantize"]


def test_channels_last_model_has_no_transpose(tmp_path):
    assert "Transpose" not in kinds_of(api.inspect(saved(tmp_path, "keras_cnn", QOPERATOR)[1]))


def test_old_opset_keeps_settings_in_attributes(tmp_path):
    net = Net(opset=10)
    x = net.Clip(net.conv(net.input(1, 2, 4, 5), 2, 4, 1, 1), min=-0.5, max=1.0)
    x = net.Resize(net.Pad(x, pads=[0, 0, 1, 0, 0, 0, 0, 2], value=0.5), [1.0, 1, 2, 1.5])
    first, second = net.Split(x, axis=1, split=[1, 3], outputs=2)
    path = net.save(
        tmp_path / "model.onnx", net.Squeeze(first, axes=[1]), net.Softmax(net.LRN(second, size=3))
    )
    assert_layers_match(reference, path, net.sample())


def quantized(net, real, scale, zero_point, **attributes):
    codes = net.QuantizeLinear(real, scale, zero_point, **attributes)
    return net.DequantizeLinear(codes, scale, zero_point, **attributes)


def test_everything_between_a_convolution_and_its_quantize_is_folded(tmp_path):
    """As quantization-aware training exports it. One channel's gain is zero, and two are nearly so."""
    net = Net()
    x = quantized(net, net.input(1, 3, 5, 5), 0.02, np.int8(-20))
    weights = quantized(net, net.weights(5, 3, 3, 3), np.linspace(0.01, 0.03, 5), np.int8([0] * 5), axis=0)
    gains, offsets = [1.5, -0.7, 0.0, 1e-12, 1e-44], [0.1, 0.5, 0.3, 0.7, 0.0]
    x = net.BatchNormalization(
        net.Conv(x, weights, net.weights(5)), gains, offsets, net.weights(5), [0.5] * 5
    )
    path = net.save(tmp_path / "model.onnx", quantized(net, net.Clip(x, 0.0, 1.0), 0.01, np.int8(-100)))
    kinds = assert_layers_match(reference, path, net.sample())
    assert kinds == {"Quantize": 1, "Transpose": 2, "Conv2D": 1, "Dequantize": 1}


def test_gemm_with_every_attribute(tmp_path):
    net = Net()
    x = quantized(net, net.input(6, 2), 0.02, np.uint8(60))
    weights = quantized(net, net.weights(6, 3), 0.01, np.uint8(100))
    y = net.Gemm(x, weights, net.weights(3), alpha=-0.5, beta=2.0, transA=1)
    path = net.save(tmp_path / "model.onnx", quantized(net, y, 0.03, np.uint8(128)))
    assert assert_layers_match(reference, path, net.sample())["FullyConnected"] == 1


@pytest.mark.parametrize("cpu", ["host", "cortex-m55", "cortex-m4", "cortex-m0"])
def test_sums_are_rounded_once(tmp_path, cpu):
    """TFLM's two roundings would move one value in twenty here. No sum comes near a tie."""
    net = Net()
    x = quantized(net, net.input(1, 1, 16, 16), 1.0, np.int8(0))
    weights = quantized(net, np.float32([[[[1]]], [[[-3]]]]), 1.0, np.int8(0))
    y = net.Conv(net.Concat(x, x, axis=1), weights, group=2), net.Conv(x, weights)
    path = net.save(tmp_path / "model.onnx", *(quantized(net, each, 7.0, np.int8(3)) for each in y))
    codes = [np.arange(-128, 128, dtype=np.float32).reshape(1, 1, 16, 16)]
    outputs = api.run(path, cpu, codes, profile=False).outputs
    np.testing.assert_array_equal(outputs, reference.run(path, codes))


def test_quantize_rounds_ties_to_even(tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", net.QuantizeLinear(net.input(6), 0.5, np.uint8(11)))
    ties = np.float32([-1.25, -0.75, -0.25, 0.25, 0.75, 1.25])
    assert api.run(path, "host", [ties]).outputs[0].tolist() == [9, 9, 11, 11, 13, 13]


@pytest.mark.parametrize("scales", [0.0, [0.0, 0.5]])
def test_constant_of_zeros_may_have_scale_zero(tmp_path, scales):
    net = Net()
    codes = np.int8([[0, 3], [0, -2]]) * np.any(scales)
    weights = net.DequantizeLinear(codes, scales, np.zeros(np.shape(scales), np.int8))
    y = net.MatMul(quantized(net, net.input(3, 2), 0.02, np.int8(0)), weights)
    path = net.save(tmp_path / "model.onnx", quantized(net, y, 0.05, np.int8(3)))
    assert assert_layers_match(reference, path, net.sample())["FullyConnected"] == 1


def test_integer_inputs_and_outputs_keep_their_order_type_and_layout(tmp_path):
    net = Net()
    image = net.input(1, 2, 3, 4, dtype="uint8", name='*/ "изображение"\n')
    x = net.DequantizeLinear(image, 0.5, np.uint8(7))
    y = net.Conv(x, net.DequantizeLinear(np.int8([[[[1]], [[2]]]] * 3), 0.25, np.int8(0)), name="bias")
    codes = net.QuantizeLinear(y, 1.0, np.uint8(3), name="weight")
    path = net.save(tmp_path / "model.onnx", net.MaxPool(codes, kernel_shape=[2, 2], name="z"), codes)
    graph = api.inspect(path)
    assert (graph.input_labels, graph.output_labels) == ((image,), ("z", "weight"))
    assert [
        (tensor.shape, tensor.dtype, tensor.quantization) for tensor in (*graph.inputs, *graph.outputs)
    ] == [
        ((1, 2, 3, 4), "uint8", Quantization(0.5, 7)),
        ((1, 3, 2, 3), "uint8", Quantization(1.0, 3)),
        ((1, 3, 3, 4), "uint8", Quantization(1.0, 3)),
    ]
    assert_layers_match(reference, path, [net.random.integers(0, 256, (1, 2, 3, 4), np.uint8)])


def test_equal_parts_of_a_split_are_told_apart(tmp_path):
    net = Net()
    parts = net.Split(net.conv(net.input(1, 2, 3, 3), 2, 4, 1, 1), axis=1, outputs=2)
    path = net.save(tmp_path / "model.onnx", *(net.conv(x, 2, 2, 1, 1) for x in parts), form=QOPERATOR)
    assert assert_layers_match(reference, path, net.sample())["Conv2D"] == 3


def test_where_between_quantized_tensors(tmp_path):
    net = Net()
    first, second = (net.input(2, 3, dtype="uint8") for _ in range(2))
    operands = [first, 0.5, np.uint8(3), second, 0.2, np.uint8(200), 0.7, np.uint8(60)]
    chosen = net.QLinearWhere(np.array([True, False, True]), *operands, domain="com.microsoft", name="y")
    inputs = list(net.random.integers(0, 256, (2, 2, 3), np.uint8))
    assert_layers_match(reference, net.save(tmp_path / "model.onnx", chosen), inputs)


def test_external_data_and_unsorted_nodes_give_the_same_model(tmp_path):
    net, path = saved(tmp_path, "sequence", QDQ)
    inputs, model = net.sample(), onnx.load(path)
    model.graph.node.reverse()
    onnx.save(model, tmp_path / "split.onnx", save_as_external_data=True, size_threshold=0)
    ours, split = (api.run(each, "host", inputs).outputs[0] for each in (path, tmp_path / "split.onnx"))
    np.testing.assert_array_equal(ours, split)


def test_sizes_are_worked_out_even_where_they_were_quantized(tmp_path):
    """PyTorch's `interpolate` computes them in float, and onnxruntime quantizes that multiplication."""
    net = Net()
    x = net.conv(net.input("batch", 2, 4, 4), 2, 2, 1, 1)
    sizes = net.Cast(net.Round(net.Mul(net.Cast(net.Shape(x), to=1), [1.0, 1, 2, 2])), to=7)
    y = net.conv(net.Resize(x, "", "", sizes), 2, 2, 1, 1)
    path = net.save(tmp_path / "model.onnx", y, form="qdq-uint8")
    assert assert_layers_match(reference, path, net.sample())["ResizeNearest"] == 1


def test_dynamic_lengths_come_from_input_shapes(tmp_path):
    net = Net()
    path = net.save(tmp_path / "model.onnx", net.conv(net.input("n", 2, "h", 5, name="x"), 2, 3, 2, 2))
    assert api.inspect(path, input_shapes={"x": (2, 2, 7, 5)}).outputs[0].shape == (2, 3, 6, 4)
    with pytest.raises(ValueError, match=r"'x' has the dynamic shape \?x2x\?x5: fix it with --input-shape"):
        api.inspect(path)


def test_check_names_the_first_wrong_tensor(tmp_path):
    net, path = saved(tmp_path, "keras_cnn", QOPERATOR)
    inputs, model = net.sample(), onnx.load(path)
    label = next(node.output[0] for node in model.graph.node if node.op_type == "QLinearConv")
    wrong = {label: np.zeros((1, 5, 4, 4), np.int8)}
    differences = differences_from(reference, path, inputs, reference.run(path, inputs), wrong)
    assert next(difference.label for difference in differences if difference.exceeded) == label
    assert api.run(path, "host", inputs, check=True).check.passed


@pytest.mark.parametrize("name", ["onnx_qdq_resnet", "onnx_qdq_uint8_bn", "onnx_qoperator", "nnef_quant"])
def test_shared_models_meet_their_tolerance(shared_model, name):
    model = shared_model(name)
    (output,) = api.run(model.path, "cortex-m55", model.inputs, profile=False).outputs
    assert np.abs(output.astype(float) - model.outputs[0]).max() <= model.facts["tolerance"]
