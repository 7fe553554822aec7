"""Layers between int8 and int16, against onnxruntime."""

# ruff: noqa: E402
import itertools

import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

from qdq_models import WEIGHTED, QdqNet, kinds_in

CORES = ("host", "cortex-m55", "cortex-m4", "cortex-m0")
TYPES = ("int8", "int16")


def products(net, dtype):
    image, vectors = net.source(dtype, 1, 8, 6, 9), net.source(dtype, 1, 200)
    yield net.weighted("Conv", image, 10, 8, 3, 3, pads=[1] * 4)
    yield net.Relu(net.weighted("Conv", image, 8, 1, 3, 3, group=8, pads=[1] * 4))
    yield net.weighted("Gemm", vectors, 7, 200, transB=1)


@pytest.mark.parametrize("cpu", CORES)
def test_weighted_layers_change_the_type(tmp_path, cpu):
    net = QdqNet()
    for source, result in itertools.permutations(TYPES):
        for y in products(net, source):
            net.quantized(y, result)
    program = net.checked_run(tmp_path, cpu)
    assert kinds_in(program) == WEIGHTED
    assert cpu == "host" or not [entry for entry in program.schedule if "portable_conv" in entry.kernel.name]


@pytest.mark.parametrize("cpu", CORES)
def test_weighted_layers_give_floats_from_integer_sums(tmp_path, cpu):
    net = QdqNet()
    net.results += [y for source in TYPES for y in products(net, source)]
    net.results.append(net.Relu(net.weighted("Gemm", net.source("int16", 1, 1500), 5, 1500, transB=1)))
    assert kinds_in(net.checked_run(tmp_path, cpu)) == {
        "Conv2DToFloat",
        "FullyConnectedToFloat",
        "FullyConnected",
        "FloatElementwise",
    }


@pytest.mark.parametrize("cpu", CORES)
def test_arithmetic_takes_any_mix_of_types(tmp_path, cpu):
    net = QdqNet()
    images = {dtype: net.source(dtype, 1, 3, 5, 11) for dtype in TYPES}
    gates = {dtype: net.source(dtype, 1, 1, 1, 11, scale=0.7) for dtype in TYPES}
    for first, second, result in itertools.product(TYPES, repeat=3):
        for operator in (net.Mul, net.Add if first == result else net.Sub):
            net.quantized(operator(images[first], gates[second]), result)
    assert kinds_in(net.checked_run(tmp_path, cpu)) == {"Add", "Subtract", "Multiply"}


@pytest.mark.parametrize("cpu", CORES)
def test_pools_and_movement_change_the_type_and_scale(tmp_path, cpu):
    net = QdqNet()
    images = {dtype: net.source(dtype, 1, 6, 5, 7) for dtype in TYPES}
    window = {"kernel_shape": [3, 2], "strides": [2, 1]}
    for (source, x), result in itertools.product(images.items(), TYPES):
        if source == result and cpu != "host":
            continue
        net.quantized(net.AveragePool(x, **window), result)
        net.quantized(net.AveragePool(x, pads=[1] * 4, **window), result)
        net.quantized(net.GlobalAveragePool(x), result)
        net.quantized(net.ReduceMean(x, [2]), result)
        net.quantized(net.MaxPool(x, **window), result)
        if source != result:
            net.quantized(x, result)
            net.quantized(net.Concat(x, images[result], axis=1), result)
    assert not [
        kind for kind in kinds_in(net.checked_run(tmp_path, cpu)) if "Float" in kind or kind == "Fallback"
    ]


@pytest.mark.parametrize("cpu", CORES)
def test_a_float_input_is_normalized_by_channel(tmp_path, cpu):
    net, shape = QdqNet(), (1, 3, 6, 7)
    x = net.input(*shape)
    net.feeds[x] = net.random.uniform(0, 255, shape).astype(np.float32)
    means, spreads = np.reshape([[120.0, 110, 100], [60, 0.5, 3000]], (2, 3, 1, 1))
    for result in TYPES:
        net.quantized(net.Add(net.Mul(net.Div(net.Sub(x, means), spreads), spreads / 50), 0.5), result)
    assert "Fallback" not in kinds_in(net.checked_run(tmp_path, cpu))
