"""Channels-first modules from TVM's own ONNX importer become NHWC layers."""

import numpy as np
import pytest

from tvm_cmsis_ext import api, partition_for_cmsisnn
from tvm_cmsis_ext.layers import Fallback, Transpose
from tvm_cmsis_ext.reports import summary

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")
onnx_models = pytest.importorskip("onnx_models")

pytestmark = pytest.mark.relax


def images(net):
    x = net.Relu(net.conv(net.input(1, 3, 12, 10), 3, 8, 3, 2, pads=[1, 0, 2, 1], strides=[2, 1]))
    x = net.MaxPool(x, kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1)
    x = net.Add(x, net.conv(net.conv(x, 8, 16, 3, 3, group=8, pads=[1] * 4), 16, 8, 1, 1))
    x = net.ConvTranspose(x, net.weights(8, 4, 2, 3), net.weights(4), strides=[2, 1])
    return net.dense(net.Flatten(x), 4 * 6 * 7, 5)


def sequences(net):
    x = net.Relu(net.conv(net.input(2, 3, 30), 3, 6, 5, pads=[2, 1], strides=[2]))
    x = net.conv(net.MaxPool(x, kernel_shape=[2], strides=[2]), 6, 6, 3, group=6, dilations=[2], pads=[4, 0])
    return net.Flatten(net.GlobalAveragePool(net.conv(x, 6, 4, 1)))


def imported(build, form, tmp_path):
    from tvm.relax.frontend.onnx import from_onnx

    net = onnx_models.Net()
    path = net.save(tmp_path / "model.onnx", build(net), form=form)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (sample,) = net.sample()
    (expected,) = onnxruntime.InferenceSession(path, options).run(None, {"input0": sample})
    return from_onnx(onnx.load(path)), sample, expected


@pytest.mark.parametrize("build", [images, sequences])
@pytest.mark.parametrize("form", ["qdq-int8-per-channel", "qdq-uint8", None])
def test_no_layer_is_left_in_plain_c(build, form, tmp_path):
    mod, sample, expected = imported(build, form, tmp_path)
    run = api.run(mod, "host", [sample])
    layers = run.program.graph.layers
    assert not [layer.reason for layer in layers if isinstance(layer, Fallback)]
    assert sum(isinstance(layer, Transpose) for layer in layers) == 1
    step = layers[-1].input.scale if form else 1e-5
    np.testing.assert_allclose(run.outputs[0], expected, rtol=0, atol=1.01 * step)


def test_a_layer_that_is_refused_all_the_same_still_runs(tmp_path):
    def grouped(net):
        return net.ConvTranspose(
            net.input(1, 4, 3, 5), net.weights(4, 3, 3, 2), strides=[2, 1], group=2, output_padding=[1, 0]
        )

    mod, sample, expected = imported(grouped, None, tmp_path)
    np.testing.assert_allclose(api.run(mod, "host", [sample]).outputs[0], expected, atol=1e-5)


def test_the_partitioner_converts_on_request_and_keeps_the_entrys_name(tmp_path):
    mod, _, _ = imported(images, "qdq-int8-per-channel", tmp_path)
    mod["forward"] = mod["main"].with_attr("global_symbol", "forward")
    del mod["main"]
    refused, converted = (partition_for_cmsisnn(mod, convert_layout=each) for each in (False, True))
    assert "forward" in converted and "main" not in converted
    assert any("Found NCHW" in getattr(layer, "reason", "") for layer in api.inspect(refused).layers)
    assert "convert_layout=True" in " ".join(summary.of_graph(api.inspect(refused))["advice"])
    for each in (converted, mod):
        assert not any(isinstance(layer, Fallback) for layer in api.inspect(each).layers)


def test_near_misses_keep_the_values_that_tvm_gives():
    import tvm
    from tvm import relax
    from tvm.relax import op

    from tvm_cmsis_ext.relax.normal_form.layouts import with_channels_last
    from tvm_cmsis_ext.relax.rewriting import build, floats

    random, shape = np.random.default_rng(0), (1, 4, 4, 4)  # so that a mistaken axis still fits
    x, ramp = relax.Var("x", relax.TensorType(shape, "float32")), np.arange(1, 5)

    def outputs(builder):
        scales, points = floats(ramp / 50), relax.const(np.zeros(4, np.int32))
        return [
            op.nn.softmax(op.nn.max_pool2d(x, 2), 1),
            op.nn.adaptive_avg_pool2d(x, (2, 2)),
            op.image.resize2d(x, (5, 6), method="cubic", cubic_alpha=-0.3),
            op.image.resize2d(
                x, (5, 6), (0.1, 0.2, 0.7, 0.9), coordinate_transformation_mode="tf_crop_and_resize"
            ),
            op.add(op.reshape(x, (4, 4, 4)), floats(ramp[:, None])),
            op.add(op.reshape(x, (4, 4, 4)), floats(np.outer(ramp, ramp))),
            op.add(op.reshape(x, (8, 8)), floats(np.arange(8))),
            op.add(op.reshape(x, (64, 1)), floats(ramp)),
            op.add(op.reshape(x, (16, 4)), op.sum(op.reshape(x, (16, 4)), 0)),
            op.quantize(op.reshape(x, (4, 4, 4)), scales, points, axis=0),
            op.dequantize(op.astype(op.abs(x), "uint8"), floats(0.5), relax.const(1), out_dtype="float16"),
        ]

    mod, sample = build([x], outputs), tvm.runtime.tensor(random.normal(size=shape).astype(np.float32))
    machines = (
        relax.VirtualMachine(tvm.compile(each, "llvm"), tvm.cpu()) for each in (with_channels_last(mod), mod)
    )
    for found, expected in zip(*(machine["main"](sample) for machine in machines), strict=True):
        np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=1e-5, strict=True)
