"""Each TFLite operator, in each form that its specification allows, against TFLM's interpreter."""

import numpy as np
import pytest
from conftest import installed_ir

from tvm_cmsis_ext import frontend
from tvm_cmsis_ext.layers import Conv2D, Fallback, Quantization
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_offloaded, assert_outputs, load_bytes

pytestmark = pytest.mark.relax

IMAGE = (1, 7, 6, 4)
CENTRED = Quantization(2**-5, 0)  # TFLM pads SPACE_TO_BATCH_ND with zero, whatever the zero point
ACTIVATIONS = ("NONE", "RELU", "RELU6", "RELU_N1_TO_1")


def convolutions(net, x):
    yield from (net.conv(x, 5, (3, 2), (2, 1), activation=activation) for activation in ACTIVATIONS)
    yield net.conv(x, 6, 3, dilation=(2, 1), padding="VALID", groups=2, per_channel=False)
    yield net.conv(x, 3, 3, bias=False)
    yield net.depthwise(x, 3, stride=2)
    yield net.depthwise(x, dilation=2, bias=False)
    yield net.depthwise(net.conv(x, 1), 4)


def dense_layers(net, x):
    yield net.dense(x, 5)
    yield net.dense(x, 7, "RELU6", flatten=True, per_channel=True)
    yield net.dense(x, 1, bias=False)


def transposed_convolutions(net, x):
    for padding in ("SAME", "VALID"):
        yield net.transpose_conv(x, 3, (3, 4), 2, padding, "RELU")
        yield net.transpose_conv(x, 2, (1, 2), (2, 3), padding, bias=False)


def matrix_products(net, x):
    yield net.matmul(x, x, adjoint_y=True)
    yield net.matmul(x, net.input((7, 6, 3)), adjoint_x=True)
    yield net.matmul(x, net.constant(net.rng.normal(1, 1, (4, 5))))
    yield net.matmul(x, net.constant(net.rng.normal(1, 1, (2, 1, 5, 4))), adjoint_y=True)


def pools(net, x):
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield net.pool(name, x, (3, 2), (2, 1), "SAME", "RELU_N1_TO_1")
        yield net.pool(name, x, IMAGE[1:3])


def arithmetic(net, x):
    for name in ("ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM"):
        yield net.binary(name, x, x)
        yield net.binary(name, net.input((6, 1)), x, "RELU6")
    yield net.binary("SUB", net.constant(0.7), x, "RELU")


def activations(net, x):
    yield from (net.unary(name, x) for name in ("RELU", "RELU6", "LOGISTIC", "TANH"))
    yield net.unary("LEAKY_RELU", x, alpha=0.13)
    yield from (net.softmax(x, beta) for beta in (1.0, 0.3))
    if net.dtype != "int16":
        yield net.unary("HARD_SWISH", x)
        yield net.operator("ELU", [x], net.tensor(np.maximum(x.sample, -1), x.dtype))
        yield from (net.binary("PRELU", x, net.constant(net.rng.normal(size=s))) for s in ((4,), (7, 1, 4)))


def reductions(net, x):
    yield from (
        net.reduce("MEAN", x, axes, keep) for axes in ((1, 2), (-1,), (2, 0)) for keep in (True, False)
    )
    if net.dtype != "int16":
        yield net.reduce("REDUCE_MAX", x, (1, 3))
        yield from (net.argmax(x, axis) for axis in (1, 3))


def reshapes(net, x):
    yield net.reshape(x, (-1, 12))
    yield net.move("SQUEEZE", x, x.sample[0])
    yield net.move("SQUEEZE", x, x.sample[0], squeezeDims=[-4])
    yield net.move("EXPAND_DIMS", x, x.sample[..., None], -1)
    yield net.transpose(x, (3, 1, 0, 2))


def slices(net, x):
    yield net.slice(x, np.s_[:, 1:6:2, ::-1, 3:0:-2])
    yield net.move("STRIDED_SLICE", x, x.sample[0, :, -2], [0, 3, -2, 0], [1, 0, 0, 99], [1] * 4,
                   shrinkAxisMask=5, beginMask=2, endMask=2)  # fmt: skip
    yield net.move("SLICE", x, x.sample[:, 2:, 1:3], [0, 2, 1, 0], [1, -1, 2, 4])
    yield net.move("REVERSE_V2", x, x.sample[:, :, ::-1], [2])
    yield from net.split(x, 3, axis=2)
    parts = [net.like(x, part) for part in np.split(x.sample, [1, 5], 1)]
    net.operator("SPLIT_V", [x, net.integers([1, -1, 2]), net.integers(1)], *parts, numSplits=3)
    yield from parts


def joins(net, x):
    yield net.concatenate([x, x, net.constant(net.rng.normal(size=(1, 7, 2, 4)), x.quantization)], 2)
    yield net.pad(x, [(1, 0), (0, 2), (3, 1), (0, 1)])
    widths = [(0, 0), (1, 2), (0, 1), (0, 0)]
    padded = net.like(x, np.pad(x.sample, widths))
    yield net.operator("PADV2", [x, net.integers(widths), net.constant(0.5, x.quantization)], padded)
    yield net.move("BROADCAST_TO", x, np.broadcast_to(x.sample, (2, 3, 7, 6, 4)), (2, 3, 7, 6, 4))
    yield net.operator("PACK", [x, x], net.like(x, np.stack([x.sample] * 2, 2)), valuesCount=2, axis=2)
    parts = [net.like(x, x.sample[..., channel]) for channel in range(4)]
    net.operator("UNPACK", [x], *parts, num=4, axis=-1)
    yield from parts


def resizes(net, x):
    for name in ("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR")[: 1 if net.dtype == "int16" else 2]:
        for options in ({}, {"alignCorners": True}, {"halfPixelCenters": True}):
            yield from (net.resize(name, x, size, **options) for size in ((14, 12), (4, 11)))


def blocks(net, x):
    x = net.requantize(x, x.dtype, x.quantization and CENTRED)
    yield net.move("DEPTH_TO_SPACE", x, x.sample.reshape(1, 14, 12, 1), blockSize=2)
    even = net.slice(x, np.s_[:, 1:, :, :])
    yield net.move("SPACE_TO_DEPTH", even, even.sample.reshape(1, 2, 2, 36), blockSize=3)
    spread = net.move("SPACE_TO_BATCH_ND", x, np.zeros((6, 4, 3, 4)), [2, 3], [[1, 0], [1, 2]])
    yield spread
    yield net.move("BATCH_TO_SPACE_ND", spread, np.zeros((1, 7, 6, 4)), [2, 3], [[0, 1], [2, 1]])
    yield net.move("GATHER", x, x.sample[:, :, [[1, 3, 5]]], [[1, 3, 5]], axis=2)


EVERY_TYPE = (convolutions, dense_layers, transposed_convolutions, matrix_products, pools, arithmetic,
              activations, reductions, reshapes, slices, joins, resizes)  # fmt: skip
FAMILIES = [
    *((family, dtype) for family in EVERY_TYPE for dtype in ("int8", "int16", "float32")),
    *((blocks, dtype) for dtype in ("int8", "float32")),
]


@pytest.mark.parametrize(("family", "dtype"), FAMILIES)
def test_operators_match_tflm(family, dtype):
    net = Network(1, dtype)
    model = net.build(*family(net, net.input(IMAGE)))
    run = assert_matches_tflm(model, tolerance=2e-5 if dtype == "float32" else 0)
    assert dtype == "float32" or not any(isinstance(layer, Fallback) for layer in run.program.graph.layers)


def test_operators_that_tflm_lacks_or_gets_wrong_do_as_numpy_does():
    net = Network()
    x = net.input(IMAGE)
    codes = net.rng.integers(-128, 128, IMAGE, np.int8)
    index = np.s_[..., None, 1:3]
    sliced = net.move(
        "STRIDED_SLICE", x, x.sample[index], [0, 0, 1], [0, 0, 3], [1] * 3, ellipsisMask=1, newAxisMask=2
    )
    offset = net.move("STRIDED_SLICE", x, x.sample[:, 2:5], [0, 2], [1, 3], [1, 1], offset=True)
    widths = [(0, 0), (1, 0), (0, 0), (0, 0)]
    padded = net.move("SPACE_TO_BATCH_ND", x, np.pad(x.sample, widths), [1, 1], widths[1:3])
    module = net.module(net.tile(x, (2, 1, 3, 1)), sliced, offset, padded)
    with_zero_points = np.pad(codes, widths, constant_values=x.quantization.zero_point)
    assert_outputs(
        module, [codes], [np.tile(codes, (2, 1, 3, 1)), codes[index], codes[:, 2:5], with_zero_points]
    )


def test_conversions_match_tflm():
    net = Network()
    codes = net.convert(net.input(IMAGE, "float32"), "int8", Quantization(2**-7, 3))
    wide = net.convert(net.convert(net.input(IMAGE, "uint8"), "int8"), "int16")
    outputs = [net.convert(codes, dtype) for dtype in ("uint8", "int8", "float32")]
    assert_matches_tflm(net.build(*outputs, net.convert(wide, "int8"), net.convert(wide, "float32")))


def test_a_float_operator_between_conversions_stays_in_float():
    net = Network()
    real = net.unary("TANH", net.convert(net.input(IMAGE), "float32"))
    y = net.convert(real, "int8")
    if installed_ir() == "relax":
        assert_offloaded(net.module(y), ["Dequantize", "FloatElementwise", "Quantize"])
    else:
        assert_offloaded(net.module(y), ["Dequantize", "Quantize"], left=["tanh"])
    assert_matches_tflm(net.build(y))


def test_int16_sums_are_as_wide_as_the_bias():
    net = Network(3, "int16")
    x = net.input(IMAGE)
    outputs = [net.conv(x, 8, 3, bias=bias) for bias in ("int32", "int64", False)]
    outputs += [net.dense(x, 9, bias=bias) for bias in ("int32", "int64", False)]
    graph = frontend.lower(net.module(*outputs))
    assert [layer.has_wide_sums for layer in graph.layers] == [False, True, True] * 2
    assert_matches_tflm(net.build(*outputs))


def test_activation_bounds_round_ties_away_from_zero():
    net = Network()
    y = net.conv(
        net.input(IMAGE), 4, activation="RELU_N1_TO_1", quantization=Quantization(float(np.float32(0.4)), 0)
    )
    assert frontend.lower(net.module(y)).layers[0].activation == (-3, 3)
    assert_matches_tflm(net.build(y))


@pytest.mark.parametrize("scales", [None, [0.0], [123.0]])
def test_the_scale_of_a_bias_is_ignored(scales):
    net = Network()
    y = net.conv(net.input(IMAGE), 5)
    run = assert_matches_tflm(net.build(y))
    net.graph.tensors[net.graph.operators[0].inputs[2]].quantization.scale = scales
    net.graph.tensors[net.graph.operators[0].inputs[2]].quantization.zeroPoint = scales and [0]
    assert_outputs(net.module(y), run.inputs, run.outputs)


def spread(net, x, block, pads):
    lengths = (np.add(x.shape[1:-1], np.sum(pads, 1)) // block).tolist()
    sample = np.resize(x.sample, (np.prod(block), *lengths, x.shape[-1]))
    return net.move("SPACE_TO_BATCH_ND", x, sample, block, pads)


def gathered(net, x, block, crops):
    lengths = np.multiply(x.shape[1:-1], block) - np.sum(crops, 1)
    return net.move("BATCH_TO_SPACE_ND", x, np.resize(x.sample, (1, *lengths, x.shape[-1])), block, crops)


def test_space_to_batch_around_a_convolution_is_dilation():
    net = Network()
    image = net.depthwise(
        spread(net, net.input(IMAGE, "int8", CENTRED), [2, 3], [[2, 3], [3, 3]]), padding="VALID"
    )
    image = gathered(net, image, [2, 3], [[0, 1], [0, 0]])
    signal = spread(net, net.input((1, 13, 3), "int8", CENTRED), [4], [[8, 3]])
    signal = net.conv(net.move("EXPAND_DIMS", signal, signal.sample[:, None], -3), 5, (1, 3), padding="VALID")
    signal = gathered(net, net.reshape(signal, (4, 4, 5)), [4], [[0, 3]])
    model = net.build(image, signal)
    convolutions = [layer for layer in frontend.lower(load_bytes(model)).layers if isinstance(layer, Conv2D)]
    assert [layer.window.dilation for layer in convolutions] == [(2, 3), (1, 4)]
    assert len(assert_matches_tflm(model).program.schedule) == 2
