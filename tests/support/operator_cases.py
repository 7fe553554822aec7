"""One model for each family of operators, with a branch for each awkward case."""

import itertools

import numpy as np

from tvm_cmsis_ext.layers import Quantization

CHANNELS = (1, 3, 4, 13, 16, 37, 144)
BROADCASTS = [
    ((1, 5, 7, 3), (1, 5, 7, 3)),
    ((1, 4, 4, 16), (1, 4, 4, 16)),
    ((1, 3, 2, 37), (1, 1, 1, 37)),
    ((1, 1, 1, 3), (1, 4, 5, 3)),
    ((1, 3, 2, 19), (1, 3, 2, 1)),
    ((2, 1, 3, 1), (1, 4, 1, 5)),
    ((2, 3, 4, 70), (2, 1, 1, 70)),
    ((1,), (5, 9)),
    ((1, 1), (1, 1)),
]


def binary(net):
    names = ("ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM")
    activations = itertools.cycle(("NONE", "RELU", "NONE", "RELU6"))
    for first, second in BROADCASTS:
        x, y = net.input(first), net.input(second)
        yield from (net.binary(name, x, y, next(activations)) for name in names)
    x = net.input((1, 6, 10, 3))
    for name, shape in itertools.product(names[:3], ((), (3,), (10, 1), x.shape)):
        yield net.binary(name, x, net.constant(net.rng.normal(1, 1, shape)), next(activations))
    yield net.binary("SUB", net.constant(net.rng.normal(1, 1, (3,))), x)
    yield net.binary("MUL", x, x)
    for shape in ((1, 1, 3), (6, 10, 3), (1, 1, 1)):
        slopes = net.stored(net.rng.integers(-128, 128, shape).astype(np.int8), np.float32([0.011]), 0)
        yield net.binary("PRELU", x, slopes)


def unary(net):
    is_int8 = net.dtype == "int8"
    for scale in (0.003, 0.0625, 0.11) if is_int8 else (2**-12, 2**-11, 0.00007, 0.0009):
        x = net.input((1, 61, 7, 3), quantization=Quantization(float(np.float32(scale)), -37 * is_int8))
        yield from (net.unary(name, x) for name in ("RELU", "LOGISTIC", "TANH", *["HARD_SWISH"] * is_int8))
        yield from (net.unary("LEAKY_RELU", x, alpha=alpha) for alpha in (0.25, 0.3, -1.7))
    yield net.unary("RELU6", x)


def norms(net):
    for first, second in BROADCASTS:
        x, y = net.input(first), net.input(second)
        squares = net.tensor((x.sample - y.sample) ** 2, net.dtype)
        yield net.operator("SQUARED_DIFFERENCE", [x, y], squares)
    for shape in ((1, 61, 7, 3), (5, 1), (2, 2, 301), (1, 4000), (400, 2)):
        x = net.input(shape)
        yield net.operator("ABS", [x], net.tensor(abs(x.sample), net.dtype))
        if net.dtype == "int8":
            yield net.operator("L2_NORMALIZATION", [x], net.tensor(x.sample, "int8", Quantization(2**-7, 0)))


def conversions(net):
    is_int8 = net.dtype == "int8"
    for shape in ((1, 5), (1, 9, 11, 7)):
        x = net.input(shape)
        yield from (net.convert(x, dtype) for dtype in ("int8", "int16", "float32", *["uint8"] * is_int8))
        yield net.convert(net.input(shape, "float32"), net.dtype)
    if is_int8:
        yield net.convert(x, "uint8", Quantization(x.quantization.scale, x.quantization.zero_point + 128))
        yield net.convert(net.input(shape, "uint8"), "int8")


def pools(net):
    windows = itertools.cycle(
        [(2, 2, "VALID"), (3, 2, "SAME"), (3, 1, "SAME"), ((1, 7), (1, 3), "SAME"), (5, 1, "VALID")]
    )
    activations = itertools.cycle(("NONE", "NONE", "RELU6"))
    inputs = [net.input((1 + (channels == 3), 7, 6, channels)) for channels in CHANNELS]
    for x, name in itertools.product(inputs, ("MAX_POOL_2D", "AVERAGE_POOL_2D")):
        yield from (net.pool(name, x, *next(windows), next(activations)) for _ in range(2))
        yield net.pool(name, x, (7, 6))
    large, line = net.input((1, 19, 17, 5)), net.input((1, 1, 30, 6))
    for name in ("MAX_POOL_2D", "AVERAGE_POOL_2D"):
        yield net.pool(name, large, (19, 17))
        yield net.pool(name, large, 17, 5, "SAME")
        yield net.pool(name, line, (1, 2))
        yield net.pool(name, line, (4, 4), 2, "SAME")
    for cells in ((16, 16), (257, 1)):  # the most whose sum fits a halfword, and one more
        yield net.pool("AVERAGE_POOL_2D", net.input((1, *cells, 5)), cells)


def reductions(net):
    names = ["MEAN", "SUM", *["REDUCE_MAX"] * (net.dtype == "int8")]
    x = net.input((2, 5, 6, 13))
    for name, axes in itertools.product(names, ((1, 2), (1,), (2,), (3,), (0,), (1, 3), (0, 1, 2, 3))):
        yield net.reduce(name, x, axes, keep=len(axes) != 2)
    for shape, axes in (((1, 20, 15, 9), (1, 2)), ((1, 7, 7, 48), (1, 2)), ((3, 301), (1,)), ((3, 41), (1,))):
        y = net.input(shape)
        yield from (net.reduce(name, y, axes) for name in names)
    yield from (net.reduce(name, net.input((1, 1, 4, 3)), (1,), keep=True) for name in names)
    if net.dtype == "int8":
        yield from (net.argmax(x, axis) for axis in (0, 2, 3))


def softmaxes(net):
    for shape, beta in (
        ((1, 1), 1),
        ((1, 2), 1),
        ((5, 10), 0.1),
        ((1, 3, 2, 37), 1),
        ((2, 300), 6),
        ((40, 3), 50),
    ):
        x = net.input(shape)
        yield net.softmax(x, beta)
        if net.dtype == "int8":
            wide = net.tensor(x.sample, "int16", Quantization(2**-16, -32768))
            yield net.operator("SOFTMAX", [x], wide, beta=beta)


def movements(net):
    for channels in (1, 2, 3, 8, 37):
        x = net.input((1, 6, 9, channels))
        yield net.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)])
        yield net.slice(x, np.s_[:, 1:6:2, 2:7, :])
        yield net.transpose(x, (0, 3, 1, 2))
        yield net.concatenate([x, net.input((1, 6, 9, 5)), x])
        yield net.resize("RESIZE_NEAREST_NEIGHBOR", x, (12, 18))
    x = net.input((2, 4, 5, 6))
    yield net.pad(x, [(1, 0), (0, 0), (1, 1), (2, 1)])
    yield net.pad(net.input((1, 1, 40, 8)), [(0, 0), (1, 1), (0, 0), (0, 0)])
    yield net.slice(x, np.s_[::-1, 3:0:-2, ::-1, 1::3])
    yield net.slice(x, np.s_[1:, 1:3, :, :])
    yield from (net.transpose(x, axes) for axes in ((0, 2, 3, 1), (3, 2, 1, 0), (0, 2, 1, 3)))
    yield from (net.concatenate([x, x], axis) for axis in range(3))
    yield from net.split(x, 3)


def resizes(net):
    names = ["RESIZE_NEAREST_NEIGHBOR", *["RESIZE_BILINEAR"] * (net.dtype == "int8")]
    shapes = itertools.cycle(((1, 5, 4, 1), (2, 3, 6, 7), (1, 1, 7, 20), (1, 6, 5, 16), (1, 4, 1, 3)))
    modes = ({}, {"alignCorners": True}, {"halfPixelCenters": True})
    for name, mode, size in itertools.product(names, modes, ((10, 8), (7, 13), (2, 3), (1, 9))):
        yield net.resize(name, net.input(next(shapes)), size, **mode)


def transposed_convolutions(net):
    geometries = ((3, 2), (2, 2), (4, 2), (3, 1), (1, 2), ((5, 2), (3, 1)))
    x = net.input((1, 4, 3, 5))
    for (kernel, stride), padding in itertools.product(geometries, ("SAME", "VALID")):
        yield net.transpose_conv(x, 3, kernel, stride, padding)
    yield net.transpose_conv(net.input((2, 1, 2, 3)), 4, 3, 2, activation="RELU")


def matmuls(net):
    for first, second in (
        ((3, 1), (1, 5)),
        ((2, 4, 19), (2, 19, 7)),
        ((2, 1, 3, 32), (3, 32, 9)),
        ((2, 243), (243, 6)),
        ((2, 5, 8), (2, 8, 34)),
    ):
        yield net.matmul(net.input(first), net.input(second))
    x = net.input((2, 5, 12))
    yield net.matmul(x, x, adjoint_y=True)
    yield net.matmul(x, x, adjoint_x=True)
    yield from (net.matmul(x, net.constant(net.rng.normal(0.5, 1, shape))) for shape in ((12, 7), (2, 12, 3)))
    yield net.matmul(net.constant(net.rng.normal(0.5, 1, (3, 5))), x)


FAMILIES = (
    binary,
    unary,
    norms,
    conversions,
    pools,
    reductions,
    softmaxes,
    movements,
    resizes,
    transposed_convolutions,
    matmuls,
)
