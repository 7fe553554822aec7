"""ONNX beyond int8 from quantizer to quantizer, against onnxruntime. None of it may run as plain C."""

# ruff: noqa: E402
import itertools
import os
import random

import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

import onnx_models
from kernel_calls import InUnevenSteps
from layerwise import assert_layers_match, differences_from
from onnx_models import Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import onnx as reference
from tvm_cmsis_ext.codegen import kernels, program
from tvm_cmsis_ext.codegen.kernels.weighted.choice import every_banded_kernel, every_kernel_to_float
from tvm_cmsis_ext.layers import Conv2D, FullyConnected
from tvm_cmsis_ext.layers.unquantized import ToFloatLayer

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "1")))


def rounded(net, x, scale, zero_point):
    return net.DequantizeLinear(net.QuantizeLinear(x, scale, zero_point), scale, zero_point)


def product(net, x, *shape, **attributes):
    """A convolution or dense layer, of unit gain, with a scale for each filter."""
    codes = net.random.integers(-127, 128, shape).astype(np.int8)
    scales = net.random.uniform(0.5, 1, shape[0]) / 74 / np.sqrt(codes[0].size)
    weights, bias = net.DequantizeLinear(codes, scales, axis=0), net.weights(shape[0]) / 4
    return (
        net.Gemm(x, weights, bias, transB=1) if len(shape) == 2 else net.Conv(x, weights, bias, **attributes)
    )


def random_products(net, draw, dtype, count):
    """Each has an input of its own, and any zero point."""
    limits = np.iinfo(dtype)
    for _ in range(count):
        point = np.dtype(dtype).type(draw.choice((limits.min, draw.randint(limits.min, limits.max))))
        channels, filters = draw.choice((1, 3, 4, 8, 17)), draw.choice((1, 3, 8, 13))
        kind = draw.choice(("dense", "conv", "conv", "depthwise", "grouped"))
        shape = (draw.choice((1, 1, 2)), 2 * channels, draw.choice((1, 5)), draw.choice((4, 11)))
        if kind == "dense":
            shape = shape[0], draw.choice((7, 33, 300))
        x = rounded(net, net.input(*shape), 3 / (limits.max - limits.min), point)
        if kind == "dense":
            yield product(net, x, filters, shape[1])
            continue
        groups = {"conv": 1, "grouped": 2, "depthwise": shape[1]}[kind]
        size = draw.choice((1, 3))
        attributes = {"group": groups, "pads": [size // 2] * 4, "strides": [draw.choice((1, 2))] * 2}
        filters = groups if kind == "depthwise" else filters * groups
        yield product(net, x, filters, shape[1] // groups, size, size, **attributes)


@pytest.mark.parametrize("name", ["mobilenet", "resnet", "sequence", "unet", "attention"])
def test_int16_models(tmp_path, name):
    net = Net(opset=14)
    path = net.save(tmp_path / "model.onnx", *getattr(onnx_models, name)(net), form="qdq-int16")
    assert "Fallback" not in assert_layers_match(reference, path, net.sample())


def test_uint16_models_compute_in_int16(tmp_path):
    net = Net(opset=14)
    path = net.save(tmp_path / "model.onnx", *onnx_models.resnet(net), form="qdq-uint16")
    kinds = assert_layers_match(reference, path, net.sample())
    assert kinds["Conv2D"] == 3 and not {"Fallback", "Requantize", "FloatConv2D"} & set(kinds)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0", "host"])
def test_any_kernel_takes_int16_zero_points_and_gives_floats(tmp_path, monkeypatch, cpu, seed):
    net, draw = Net(opset=21), random.Random(seed)
    points = (np.int16(draw.choice((-32768, draw.randint(-32768, 32767)))) for _ in itertools.count())
    outputs = [net.QuantizeLinear(y, 1e-4, next(points)) for y in random_products(net, draw, "int16", 7)]
    outputs += random_products(net, draw, "int8", 4)
    outputs += map(net.Relu, random_products(net, draw, "int16", 2))
    deep = rounded(net, net.input(1, 400, 3, 3), 5e-5, np.int16(-32768))  # its sums may pass 32 bits
    outputs.append(net.QuantizeLinear(product(net, deep, 4, 400, 3, 3), 1e-4, np.int16(-900)))

    def any_kernel(layer, cpu, library):
        ways = every_kernel_to_float(layer, cpu) if isinstance(layer, ToFloatLayer) else []
        ways = every_banded_kernel(layer, cpu) if isinstance(layer, Conv2D | FullyConnected) else ways
        if not ways:
            return kernels.kernels_for(layer, cpu, library)
        kernel = draw.choice(ways)
        return [InUnevenSteps(kernel) if layer.reach(0) and draw.random() < 0.5 else kernel]

    monkeypatch.setattr(program, "kernels_for", any_kernel)
    path, inputs = net.save(tmp_path / "model.onnx", *outputs), net.sample()
    run = api.run(path, cpu, inputs)
    kinds = {type(entry.layer).__name__ for entry in run.program.schedule}
    assert "Fallback" not in kinds and kinds & {"Conv2DToFloat", "FullyConnectedToFloat"}
    assert not [each for each in differences_from(reference, path, inputs, run.outputs) if each.exceeded]


def test_each_helium_depthwise_tile_leaves_raw_sums(tmp_path, monkeypatch):
    """Such tiles have no constants to pack."""
    net, turns = Net(opset=21), itertools.count()
    outputs = []
    for _ in range(3):
        for taps, stride in ((3, 1), (19, 2)):
            x = rounded(net, net.input(1, 20, 1, 37), 0.01, np.int8(-7))
            outputs.append(product(net, x, 20, 1, 1, taps, group=20, strides=[1, stride]))

    def next_kind(layer, cpu, library):
        if not isinstance(layer, ToFloatLayer):
            return kernels.kernels_for(layer, cpu, library)
        kinds = list({type(each.tiles): each for each in every_kernel_to_float(layer, cpu)}.values())
        return [kinds[next(turns) // 2 % len(kinds)]]

    monkeypatch.setattr(program, "kernels_for", next_kind)
    path, inputs = net.save(tmp_path / "model.onnx", *outputs), net.sample()
    run = api.run(path, "cortex-m55", inputs, profile=False)
    assert len({type(entry.kernel.tiles) for entry in run.program.schedule if entry.layer.macs}) == 3
    assert not [each for each in differences_from(reference, path, inputs, run.outputs) if each.exceeded]


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "host"])
def test_int16_functions_are_within_a_step_for_every_code(tmp_path, cpu):
    net = Net(opset=21)
    signed, unsigned = net.input(256, 256, dtype="int16"), net.input(256, 256, dtype="uint16")
    x, y = net.DequantizeLinear(signed, 2e-4, np.int16(0)), net.DequantizeLinear(unsigned, 1e-4, np.uint16(9))
    shifted = net.DequantizeLinear(signed, 1e-4, np.int16(32767))
    outputs = [net.QuantizeLinear(f(x), 2**-15, np.int16(0)) for f in (net.Sigmoid, net.Tanh, net.Softmax)]
    outputs.append(net.QuantizeLinear(net.Sigmoid(shifted), 1e-5, np.int16(-32768)))
    outputs.append(net.QuantizeLinear(net.Tanh(shifted), 1e-6, np.int16(5)))  # too fine to interpolate
    outputs.append(net.QuantizeLinear(net.Mul(shifted, y), 6.6e-4, np.int16(32767)))
    outputs.append(net.QuantizeLinear(net.Sub(y, shifted), 2e-4, np.uint16(3)))
    outputs.append(net.QuantizeLinear(net.Add(net.HardSwish(x), y), 2e-4, np.int16(-30000)))
    path, codes = net.save(tmp_path / "model.onnx", *outputs), np.arange(2**16).reshape(256, 256)
    inputs = [codes.astype(np.int16), net.random.permutation(codes).T.astype(np.uint16, order="C")]
    run = api.run(path, cpu, inputs)
    kinds = {type(entry.layer).__name__ for entry in run.program.schedule}
    assert "Fallback" not in kinds and kinds >= {"Multiply", "Subtract", "FineSigmoid"}
    assert not [each for each in differences_from(reference, path, inputs, run.outputs) if each.exceeded]


def adaptive_average(net, x, size, counts):
    """As PyTorch exports it where windows differ: gathered, masked, and added up cell by cell."""
    starts, stops = (
        [-(-(np.arange(count) + end) * length // count) if end else np.arange(count) * length // count
         for length, count in zip(size, counts, strict=True)]
        for end in (0, 1)
    )  # fmt: skip
    lengths = [stop - start for start, stop in zip(starts, stops, strict=True)]
    rows, columns = (start[:, None] + np.arange(n.max()) for start, n in zip(starts, lengths, strict=True))
    places = np.stack(np.broadcast_arrays(rows[..., None, None], columns), -1).clip(0, np.array(size) - 1)
    cells = net.Transpose(net.GatherND(net.Transpose(x, perm=[2, 3, 0, 1]), places), perm=[4, 5, 0, 1, 2, 3])
    cells = net.Where((rows >= stops[0][:, None])[..., None, None], 0.0, cells)
    cells = net.Where(columns >= stops[1][:, None], 0.0, cells)
    total = None
    for row, column in itertools.product(range(rows.shape[1]), range(columns.shape[1])):
        cell = net.Gather(net.Gather(cells, row, axis=3), column, axis=4)
        total = net.Add(total, cell) if total else cell
    return net.Div(total, np.outer(*lengths).astype(np.float32))


@pytest.mark.parametrize("form", ["qdq-int8-per-channel", "qdq-int16"])
def test_prelu_log_softmax_and_adaptive_pooling(tmp_path, form):
    net = Net(opset=14)
    x = net.conv(net.input(1, 2, 7, 5), 2, 4, 1, 1)
    x = net.conv(net.PRelu(x, np.array([-0.5, 0.25, 1.5, 3]).reshape(4, 1, 1)), 4, 4, 1, 1)
    scores = net.dense(net.Flatten(adaptive_average(net, x, (7, 5), (5, 3))), 60, 6)
    path = net.save(tmp_path / "model.onnx", net.LogSoftmax(scores), net.LogSoftmax(x, axis=1), form=form)
    kinds = assert_layers_match(reference, path, net.sample())
    assert "Fallback" not in kinds and kinds["PRelu"] == (form != "qdq-int16")


def test_causal_pad_joins_its_convolution(tmp_path):
    net = Net(opset=14)
    x = net.conv(net.input(1, 3, 20), 3, 4, 1)
    widths = net.Concat([0, 0, 4], net.Reshape(np.zeros((3, 1), int), [-1]), axis=0)
    y = net.conv(net.Pad(x, widths), 4, 4, 3, dilations=[2])
    kinds = assert_layers_match(reference, net.save(tmp_path / "m.onnx", y, form="qdq-int16"), net.sample())
    assert not {"Fallback", "Pad"} & set(kinds)


def test_embedding_takes_negative_int64_indices(tmp_path):
    net = Net(opset=14)
    table = net.DequantizeLinear(net.random.integers(-128, 128, (7, 5)).astype(np.int8), 0.01, np.int8(3))
    y = rounded(net, net.Gather(table, net.input(1, 14, dtype="int64")), 0.01, np.int8(3))
    kinds = assert_layers_match(reference, net.save(tmp_path / "model.onnx", y), [np.arange(-7, 7)[None]])
    assert kinds == {"Gather": 1, "Dequantize": 1}
