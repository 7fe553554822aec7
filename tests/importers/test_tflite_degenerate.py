"""Scales, zero points and loops at their extremes, as converters and damaged files have them."""

import tracemalloc

import numpy as np
import pytest
from variable_models import assign

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.testing import Network, assert_matches_tflm
from tvm_cmsis_ext.testing.recurrent import counted_loop

pytestmark = pytest.mark.relax


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_variable_starts_at_the_zero_point_of_its_first_assignment(dtype):
    net = Network()
    first, second, read = (
        net.tensor(np.zeros((1, 4)), dtype, Quantization(0.5, point)) for point in (-100, 20, 5)
    )
    net.graph.inputs = [first.index, second.index]
    net.operator("READ_VARIABLE", [net.variable("kept")], read)
    assign(net, "kept", first)
    assign(net, "kept", second)
    assert_matches_tflm(net.build(read))


@pytest.mark.parametrize("cpu", ["host", "cortex-m55", "cortex-m4"])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_zeros_of_scale_0_and_the_tiny_scales_after_them(dtype, cpu):
    """An unrolled LSTM's first state."""
    net = Network(1, dtype)
    x = net.input((1, 8))

    def scaled(value, scale):
        net.graph.tensors[value.index].quantization.scale = np.float32([scale])
        return value

    zeros = net.tensor(np.zeros((1, 8)), dtype, Quantization(1, 0))
    net.graph.tensors[zeros.index].buffer = net.graph.tensors[
        net.stored(np.zeros((1, 8), dtype)).index
    ].buffer
    products = [net.binary("MUL", *pair) for pair in ((x, zeros), (zeros, x))]
    products.append(net.dense(zeros, 8, bias=False))
    sums = [net.binary("ADD", scaled(each, 3.6e-43), x) for each in products]
    sums.append(net.binary("MUL", products[0], x))
    scaled(zeros, 0)
    assert_matches_tflm(net.build(*sums), cpu)


def test_an_endless_loop_that_carries_much_is_refused_in_little_memory(monkeypatch):
    monkeypatch.setattr("tvm_cmsis_ext.importers.tflite.counting.MOST_STEPS", 1000)
    net = Network(dtype="float32")

    def step(_, x, totals):
        return net.unary("TANH", x), net.operator(
            "ADD", [totals, net.integers(1)], net.like(totals, totals.sample)
        )

    y, _ = counted_loop(net, 2**30, [net.input((2,)), net.integers([0] * 40_000)], step)
    pytest.importorskip("tvm_cmsis_ext.importers.tflite.converter")  # or its import would be traced
    tracemalloc.start()
    with pytest.raises(ModelError, match="does not end within 1,000 steps"):
        net.module(y)
    assert tracemalloc.get_traced_memory()[1] < 50e6
    tracemalloc.stop()
