"""Transposed convolutions of many phases, or with dilation, which become a single convolution."""

import itertools

import numpy as np
import pytest

from tvm_cmsis_ext import api, passes
from tvm_cmsis_ext.codegen.program import generate
from tvm_cmsis_ext.layers import Graph, Quantization, Rescale, Sides, Tensor, TransposeConv2D, Window
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, assert_matches_tflm

pytestmark = pytest.mark.relax
GEOMETRIES = ((64, 32), (7, 5), (2, 9), ((1, 50), (1, 20)), ((5, 2), (3, 6)))  # kernel and stride


@pytest.mark.parametrize(("cpu", "dtype"), [("cortex-m55", "int8"), ("cortex-m4", "int8"), ("host", "int16")])
def test_large_strides_match_tflm(cpu, dtype):
    net = Network(dtype=dtype)
    x = net.input((2, 2, 3, 2))
    cases = itertools.product(GEOMETRIES, ("SAME", "VALID"))
    assert_matches_tflm(
        net.build(*(net.transpose_conv(x, 2, *each, padding) for each, padding in cases)), cpu
    )


@pytest.mark.parametrize(("kernel", "most_weights"), [(64, 4 * 64 * 64 * 4), (1, 4 * 2 * 2 * 4)])
def test_a_large_stride_gives_one_convolution_with_few_more_weights(kernel, most_weights):
    net = Network()
    program = api.compile(net.module(net.transpose_conv(net.input((1, 4, 4, 4)), 4, kernel, 32)))
    convolution, _ = program.graph.layers
    assert convolution.weights.size <= most_weights


def test_any_dilation_and_padding_give_the_sums_of_the_definition():
    rng = np.random.default_rng(0)
    codes = rng.integers(-2, 3, (1, 4, 3, 2), np.int8)
    source = Tensor("x", codes.shape, "int8", Quantization(1.0, 1))
    layers, expected = [], []
    for index in range(40):
        kernel, stride, dilation, cut = (tuple(rng.integers(1, 7, 2).tolist()) for _ in range(4))
        top, left = (int(rng.integers(each)) for each in cut)
        weights, bias = rng.integers(-3, 4, (3, *kernel, 2), np.int8), np.int32([5, -7, 0])
        sums = np.tile(bias, (1, 60, 60, 1))
        for y, x, row, column in np.ndindex(*codes.shape[1:3], *kernel):
            place = y * stride[0] + row * dilation[0], x * stride[1] + column * dilation[1]
            sums[0][place] += weights[:, row, column] @ (codes[0, y, x] - 1)
        height, width = rng.integers(1, 30, 2)
        expected.append(sums[:, top : top + height, left : left + width].clip(-128, 127))
        output = Tensor(f"y{index}", expected[-1].shape, "int8", Quantization(1.0, 0))
        window = Window(kernel, stride, dilation, Sides(top, left, 0, 0))
        fields = {"weights": weights, "bias": bias, "rescale": Rescale.of(1.0), "activation": output.limits}
        layers.append(TransposeConv2D(inputs=(source,), output=output, window=window, **fields))
    graph = passes.optimize(Graph((source,), tuple(layer.output for layer in layers), tuple(layers)))
    program = generate(graph, Cpu.parse("host"), "model", "generated", None)
    outputs = execute(program, [codes[None]], Toolchain(optimization="0", sanitize=True)).outputs
    for (actual,), wanted in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted)
