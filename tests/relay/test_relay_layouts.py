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
