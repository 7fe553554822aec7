"""Quantized NCHW modules become NHWC layers."""

import numpy as np
import pytest

from tvm_cmsis_ext import api, partition_for_cmsisnn
from tvm_cmsis_ext.layers import Fallback, Transpose

relay = pytest.importorskip("tvm.relay")
m = pytest.importorskip("relay_models")

pytestmark = pytest.mark.relay


def network(layout, weight_zero=0):
    """Takes and gives NCHW, whichever layout it computes in."""

    def ordered(nchw):
        return [nchw["NCHW".index(axis)] for axis in layout]

    def conv(x, ohwi, **attrs):
        usual = "OIHW" if layout == "NCHW" else "HWOI" if "groups" in attrs else "HWIO"
        return m.conv(x, ohwi, usual, data_layout=layout, **attrs)

    x = m.image((1, 4, 9, 8))
    x = x if layout == "NCHW" else relay.transpose(x, ordered(range(4)))
    x = relay.clip(conv(x, (6, 3, 2, 4), padding=(1, 0, 2, 1), weight_zero=weight_zero), 4, 127)
    y = conv(
        m.pad(x, ordered([(0, 0), (0, 0), (1, 1), (2, 0)])), (6, 3, 3, 1), groups=6, weight_zero=weight_zero
    )
    x = m.max_pool(m.binary(relay.qnn.add, x, y), layout=layout)
    gains = m.codes((6, 1, 1))
    x = m.binary(relay.qnn.mul, x, m.const(gains if layout == "NCHW" else gains.ravel(), "int8"))
    x = relay.concatenate([x, conv(x, (2, 1, 1, 6))], layout.index("C"))
    pooled = m.average_pool(x, layout=layout, pool_size=(2, 2), strides=(1, 1))
    outputs = [pooled, m.softmax(x, axis=layout.index("C"))]
    outputs = [y if layout == "NCHW" else relay.transpose(y, (0, 3, 1, 2)) for y in outputs]
    return m.module(relay.qnn.dequantize(outputs[0], *m.ends(m.OUTPUT)), outputs[1])


def test_it_gives_the_same_layers_and_bits_as_in_nhwc():
    inputs = m.inputs_for(network("NCHW"))
    ours, twin = (api.run(network(layout), "host", inputs) for layout in ("NCHW", "NHWC"))
    kinds = [sorted(type(layer).__name__ for layer in run.program.graph.layers) for run in (ours, twin)]
    assert kinds[0] == kinds[1] and Fallback.__name__ not in kinds[0]
    assert kinds[0].count(Transpose.__name__) == 3
    for found, expected in zip(ours.outputs, twin.outputs, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_a_layer_that_is_refused_all_the_same_still_runs():
    inputs = m.inputs_for(network("NCHW"))
    ours, twin = (api.run(network(layout, weight_zero=3), "host", inputs) for layout in ("NCHW", "NHWC"))
    assert any(isinstance(layer, Fallback) for layer in ours.program.graph.layers)
    np.testing.assert_array_equal(ours.outputs[0], twin.outputs[0])


def test_the_partitioner_converts_on_request_and_keeps_the_entrys_name():
    mod = type(network("NCHW"))({"forward": network("NCHW")["main"]})
    refused, converted = (partition_for_cmsisnn(mod, convert_layout=each) for each in (False, True))
    assert [m.composites(each).count("cmsis-nn.qnn_conv2d") for each in (refused, converted)] == [0, 3]
    assert "forward" in [name.name_hint for name in converted.get_global_vars()]
    for each in (converted, mod):
        assert not any(isinstance(layer, Fallback) for layer in api.inspect(each).layers)


def as_from_onnx(dtype):
    """The QDQ form: every operator is in float, between a dequantize and a quantize."""

    def rounded(real, scale, point=-9):
        ends = m.const(scale), m.const(point + 128 * (dtype == "uint8"), "int32")
        return relay.qnn.dequantize(relay.qnn.quantize(real, *ends, out_dtype=dtype), *ends)

    def known(codes, scales, axis=0):
        return relay.qnn.dequantize(
            m.const(codes, codes.dtype.name), m.const(scales), m.const(0, "int32"), axis
        )

    def conv(x, scale, *oihw, **attrs):
        scales = np.linspace(1e-3, 2e-3, oihw[0], dtype=np.float32)
        sums = relay.nn.conv2d(x, known(m.codes(oihw), scales), padding=oihw[2] // 2, **attrs)
        return relay.nn.bias_add(
            sums, known(m.codes(oihw[0]).astype(np.int32) * 9, np.float32(scale) * scales)
        )

    x = rounded(relay.nn.relu(conv(rounded(m.image((1, 3, 8, 6), "float32"), 0.02), 0.02, 4, 3, 3, 3)), 0.03)
    x = rounded(relay.nn.max_pool2d(x, 2, 2), 0.03)
    x = rounded(x + rounded(conv(x, 0.03, 4, 1, 3, 3, groups=4), 0.02, 7), 0.05)
    x = rounded(relay.concatenate([x, rounded(relay.nn.avg_pool2d(x, 3, padding=1), 0.05)], 1), 0.05)
    x = rounded(relay.nn.batch_flatten(rounded(relay.nn.global_avg_pool2d(x), 0.04)), 0.04)
    weights = relay.transpose(known(m.codes((8, 5)), np.linspace(1e-3, 2e-3, 5), 1), (1, 0))
    return m.module(rounded(relay.nn.dense(x, weights), 0.01)), 0.01


def as_from_pytorch():
    """uint8 codes, sums that are clipped as int32, and a type of the prelude's kind beside the function."""
    scales, zero = np.linspace(1e-3, 2e-3, 4, dtype=np.float32), m.const(0, "int32")
    x = relay.qnn.quantize(m.image((1, 3, 8, 6), "float32"), *m.ends((0.02, 70)), out_dtype="uint8")
    x = relay.nn.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)], 70.0)
    x = relay.qnn.conv2d(
        x,
        m.const(m.codes((4, 3, 3, 3)), "int8"),
        m.const(70, "int32"),
        zero,
        m.const(0.02),
        m.const(scales),
        (3, 3),
        4,
    )
    x = relay.qnn.requantize(
        x, m.const(np.float32(0.02) * scales), zero, *m.ends((0.01, 40)), 1, out_dtype="int32"
    )
    x = relay.maximum(relay.cast(relay.clip(x, 0, 255), "uint8"), relay.cast(m.const(40, "int32"), "uint8"))
    x = relay.nn.adaptive_avg_pool2d(relay.cast(relay.nn.max_pool2d(x, 2, 2), "int32"), (1, 1))
    mod = m.module(relay.qnn.dequantize(relay.cast(x, "uint8"), *m.ends((0.01, 40))))
    name = relay.GlobalTypeVar("Option")
    mod[name] = relay.TypeData(name, [], [relay.Constructor("Nothing", [], name)])
    return mod, 0.01


@pytest.mark.parametrize(
    "build", [lambda: as_from_onnx("int8"), lambda: as_from_onnx("uint8"), as_from_pytorch]
)
def test_what_tvms_importers_give_is_offloaded_and_within_a_step_of_tvm(build):
    mod, step = build()
    inputs = m.inputs_for(mod)
    run, (expected,) = api.run(mod, "host", inputs), m.evaluated(mod, inputs)
    assert not [layer.reason for layer in run.program.graph.layers if isinstance(layer, Fallback)]
    assert sum(isinstance(layer, Transpose) for layer in run.program.graph.layers) == 1
    assert expected.std() > 5 * step
    np.testing.assert_allclose(run.outputs[0], expected, rtol=0, atol=1.01 * step)
