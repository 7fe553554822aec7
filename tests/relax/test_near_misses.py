"""Forms that are one condition short of a rewrite. Each must still compute what onnxruntime does."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

from onnx_models import Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import onnx as reference
from tvm_cmsis_ext.checking.difference import largest_error
from tvm_cmsis_ext.targets.toolchain import Toolchain

SIZE = 6  # of most axes, so that a mistaken one still broadcasts
RAMP = np.linspace(0.5, 2, SIZE)


class Bench(Net):
    def __init__(self):
        super().__init__(opset=21)
        self.feeds = []

    def given(self, values):
        self.feeds.append(values)
        return self.input(*values.shape, dtype=values.dtype)

    def codes(self, *shape, dtype=np.int8):
        limits = np.iinfo(dtype)
        return self.given(self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True))

    def real(self, *shape, dtype=np.int8, size=2):
        return self.DequantizeLinear(self.codes(*shape, dtype=dtype), size / np.iinfo(dtype).max, dtype(5))

    def rounded(self, x, size=4, dtype=np.int8):
        return self.QuantizeLinear(x, size / np.iinfo(dtype).max, dtype(-3))

    def filters(self, *shape, axis=0, dtype=np.int8):
        most = np.iinfo(dtype).max
        scales = np.linspace(0.1, 0.4, shape[axis]) / most
        return self.DequantizeLinear(self.random.integers(-most, most, shape, dtype), scales, axis=axis)


def normalizations(net):
    codes, y = net.codes(1, SIZE, SIZE), net.DequantizeLinear(net.codes(1, SIZE, SIZE), 0.02, np.int8(5))
    by_row = RAMP[:, None]
    x, finer, shifted = (
        net.DequantizeLinear(codes, *each)
        for each in ((0.02, np.int8(5)), (0.01, np.int8(5)), (0.02, np.int8(50)))
    )

    def mean(values, axes=(-1,), keepdims=1):
        return net.ReduceMean(values, axes, keepdims=keepdims)

    def square(values):
        return net.Mul(values, values)

    def scores(deviations, variance, epsilon=0.01):
        return net.Div(deviations, net.Sqrt(net.Add(variance, epsilon)))

    def coarse(values, dtype=np.int8):
        return net.DequantizeLinear(net.rounded(values, 8, dtype), 8 / np.iinfo(dtype).max, dtype(-3))

    centred = net.Sub(x, mean(x))
    variance, raw = mean(square(centred)), mean(square(x))
    numerators = [
        net.Add(centred, 1.0),
        x,
        y,
        net.Sub(y, mean(x)),
        net.Sub(x, mean(y)),
        net.Sub(x, mean(x, [1])),
    ]
    numerators += [net.Sub(x, mean(x, keepdims=0)), *(net.Sub(each, mean(x)) for each in (finer, shifted))]
    variances = [raw, mean(square(centred), keepdims=0), mean(net.Pow(centred, 4.0)), mean(net.Abs(centred))]
    variances += [net.Mul(variance, by_row), net.Sub(9.0, variance), mean(square(net.Sub(x, mean(y))))]
    variances += [net.Add(mean(net.Mul(centred, net.Sub(y, mean(y)))), 3.0), net.Add(variance, by_row)]
    variances += [net.Sub(raw, each) for each in (mean(x), square(mean(y)), square(mean(x, [1])))]
    variances += [net.Sub(variance, square(mean(x)))]
    variances += map(coarse, (net.Add(variance, 2.0), net.Mul(variance, by_row), net.Sub(6.0, variance)))
    results = [scores(each, variance) for each in numerators] + [scores(centred, each) for each in variances]
    results.append(scores(x, mean(net.Mul(net.Abs(x), 2.66))))  # as large as the square at the largest code
    results.append(scores(centred, mean(net.Pow(centred, [2.0, 4.0] * 3))))
    results += [scores(y, raw), scores(x, mean(net.Abs(x))), scores(x, mean(net.Pow(x, 4.0)))]
    results += [net.Div(centred, net.Add(variance, 0.5)), net.Mul(centred, net.Div(2.0, net.Sqrt(variance)))]
    results.append(net.Div(centred, net.Sqrt(net.Neg(coarse(net.Mul(variance, -1.0))))))
    plain = scores(centred, variance)
    results += [
        net.Mul(plain, net.weights(SIZE, SIZE)),
        net.Add(plain, RAMP[:, None]),
        net.Mul(plain, np.ones((2, 1, 1))),
    ]
    images = net.real(2, 3, 4, 2)
    for axes in ([1], [0, 2], [1, 3], [0]):
        deviations = net.Sub(images, mean(images, axes))
        results.append(scores(deviations, mean(square(deviations), axes)))
    long, varied = net.real(2, 300), np.linspace(0.5, 2, 300)  # equal gains would be stored once
    results += [net.LayerNormalization(long, *each) for each in ((varied, varied * 0), (varied**0, varied))]
    wide = net.real(1, SIZE, SIZE, dtype=np.int16)
    results += [net.LayerNormalization(wide, RAMP), net.LayerNormalization(x, net.Reshape(mean(y), [-1]))]
    return [*map(net.rounded, results), net.rounded(plain, dtype=np.int16)]


def softmaxes(net):
    x, below = net.real(1, SIZE, SIZE), np.tri(SIZE, dtype=bool)
    holes = np.arange(SIZE) % 2 == 0
    by_column = net.DequantizeLinear(net.codes(1, SIZE, SIZE), RAMP / 60, axis=2)
    scores = [
        net.Mul(x, RAMP),
        net.Mul(x, -2.0),
        net.Add(x, RAMP * 2),
        by_column,
        net.real(SIZE, dtype=np.int16),
    ]
    scores += [net.Add(x, np.where(*each)) for each in ((below, 0, -1.5), (holes, 0, -np.inf))]
    scores += [net.Add(net.Mul(x, 100.0), np.where(below, 0, -120.0)), net.Where(below, x, -1.0)]
    scores.append(net.Where(below, net.real(SIZE), -np.inf))
    return [net.rounded(net.Softmax(each), 1) for each in scores]


def rectifiers(net):
    results = []
    for dtype in (np.int8, np.int16):
        x, y = (net.real(2, SIZE, SIZE, dtype=dtype) for _ in range(2))
        slopes = net.DequantizeLinear(np.int8([-90, 127, 3, 40, 80, -7]), 0.02)
        forms = [(x, 0.5, x), (y, 0.0, x), (x, 0.0, y)]
        chosen = [net.Where(net.Less(a, limit), net.Mul(b, slopes), x) for a, limit, b in forms]
        chosen.append(net.PRelu(x, [3000, 0.13, 0.22, 0.5, -0.04, 2]))  # int16 cannot hold both ends
        results += [net.rounded(each, 2, dtype) for each in chosen]
    return [*results, net.rounded(net.PRelu(x, RAMP))]


def selections(net):
    x, y, wide = (
        net.real(SIZE, SIZE),
        net.real(SIZE, SIZE, size=3),
        net.real(SIZE, SIZE, dtype=np.int16, size=900),
    )
    by_column = net.DequantizeLinear(net.codes(SIZE, SIZE), RAMP / 60, axis=1)
    below, total = np.tri(SIZE, dtype=bool), net.Add(x, y)
    in_float = [net.Pad(x, [1, 0, 0, 1], 0.123), net.Clip(wide, -100.01, 300.01), net.Concat(x, y, axis=0)]
    in_float += [net.Where(below, x, 0.123), net.Max(x, y), net.Transpose(by_column), net.Max(x, net.Exp(y))]
    in_float += [
        net.Add(net.Tanh(x), net.Sigmoid(y)),
        net.Mul(net.Tanh(x), RAMP),
        net.Add(x, np.ones((1, 1, 1))),
    ]
    in_codes = [net.Max(total, RAMP), net.Min(total, np.ones((1, 1, 1))), net.Clip(total, 1.0, -1.0)]
    in_codes += [
        net.Mul(total, -0.5),
        net.Mul(total, RAMP),
        net.Add(net.Mul(total, 0.5), 1.0),
        net.Mul(total, 0.0),
    ]
    places = net.Sub(net.Cast(net.given(np.int16([-9, 0, 100, 290])), to=7), -9)
    in_float.append(net.Neg(net.Gather(net.weights(300), places)))
    return [*in_float, *map(net.rounded, in_codes)]


def products(net):
    x, rows = net.real(1, SIZE, SIZE, SIZE), net.real(SIZE, SIZE)

    def convolved(**form):
        return net.Conv(x, net.filters(SIZE, SIZE, 1, 1, **form))

    results = [convolved(axis=1), convolved(dtype=np.int16), net.MatMul(rows, net.filters(SIZE, SIZE))]
    results += [
        net.Mul(convolved(), RAMP),
        net.Add(convolved(), RAMP[:, None]),
        net.Div(0.2, net.Add(convolved(), 9.0)),
    ]
    results += [
        net.Add(convolved(), np.ones((2, 1, 1, 1))),
        net.Mul(convolved(), np.reshape([0, -1, 2] * 2, (-1, 1, 1)) * 1.0),
    ]
    results += [net.Mul(net.Reshape(convolved(), [1, 3, 12, SIZE]), RAMP[:3, None, None])]
    results += [net.Add(net.Mul(x, RAMP), RAMP[:, None]), net.Div(1.0, net.Add(x, RAMP + 3))]
    results += [
        net.Add(convolved(), np.ones([1] * 5)),
        net.Div(convolved(), np.reshape([0, 1.0] * 3, (-1, 1, 1))),
    ]
    results += [
        net.MatMul(rows, net.Reshape(net.filters(4, 9), [SIZE, SIZE])),
        net.Add(x, np.where(RAMP > 1, -np.inf, 0)),
        net.DequantizeLinear(net.given(np.int32([-70000, 9, 100000])), 3e-5),
    ]
    unsigned = net.DequantizeLinear(
        net.random.integers(0, 256, (2, SIZE, 1, 1), np.uint8), 0.002, np.uint8(3)
    )
    padded = {"kernel_shape": [3, 3], "pads": [1] * 4}
    results += [
        net.AveragePool(x, **padded),
        net.AveragePool(net.real(1, 2, 5, 5), kernel_shape=[3, 3], dilations=[2, 2]),
    ]
    wide = net.real(1, 2, 4, 4, dtype=np.int16)
    in_int16 = (
        net.AveragePool(wide, **padded),
        net.Resize(wide, "", [1.0, 1, 2, 2], mode="linear"),
        net.Mul(x, RAMP),
    )
    return [
        *map(net.rounded, results),
        *(net.rounded(each, dtype=np.int16) for each in in_int16),
        net.Conv(x, unsigned),
    ]


def transposes(net):
    def turned(*order, shape=(2, 3, 4)):
        return net.Transpose(net.real(*shape), perm=order)

    def dense(x, depth, axis=1):
        return net.MatMul(net.Reshape(x, [-1, depth]), net.filters(depth, 5, axis=axis))

    results = [
        net.Reshape(turned(0, 2, 1), [2, 12]),
        dense(turned(1, 0, 2), 8),
        dense(turned(0, 2, 1), 12, axis=0),
    ]
    results += [
        dense(turned(0, 2, 1), 6),
        net.MatMul(net.Reshape(turned(0, 2, 1), [2, 12]), net.filters(3, 12, 5)),
    ]
    results += [
        net.Expand(turned(2, 0, 1), [2, 4, 2, 3]),
        net.Add(net.real(2, 3, 4), turned(1, 0, shape=(4, 3))),
    ]
    results += [net.Gather(turned(2, 0, 1), net.given(np.int64([[0, 1], [1, 1]])), axis=1)]
    results += [net.ReduceMax(turned(2, 0, 1), [1], keepdims=keeps) for keeps in (0, 1)]
    weights = net.DequantizeLinear(net.random.integers(-99, 99, (12, 12, 5), np.int8), 0.002)
    results.append(net.MatMul(net.Reshape(turned(0, 2, 1), [2, 12]), weights))
    square = net.Exp(turned(1, 0, shape=(SIZE, SIZE)))
    return [*map(net.rounded, results), net.QuantizeLinear(square, RAMP / 30, axis=1)]


def indexing(net):
    def floats(*shape):
        return net.Cast(net.codes(*shape), to=1)

    def indices(*shape):
        return net.given(net.random.integers(-3, 3, shape))

    x, square = floats(3, 3, 3), floats(3, 3)
    joined, cut = net.Concat(square, floats(3, 3), axis=0), net.Slice(x, [1], [3], [0])
    results = [
        net.Slice(joined, [2], [4], [0]),
        net.Slice(joined, [1], [2], [1]),
        net.Slice(cut, [1], [2], [1]),
    ]
    results += [
        net.Gather(joined, [4, 1]),
        net.ScatterElements(square, [[0, 1], [1, 0]], floats(2, 2), axis=1),
    ]
    results.append(net.ScatterND(square, [[0, 0], [1, 0], [0, 1], [1, 1]], floats(4)))
    results += [
        net.GatherElements(x, net.Expand(indices(*shape), [3, 3, 3]), axis=1)
        for shape in ([3], [3, 1, 1], [3, 3])
    ]
    results += [net.GatherElements(x, indices(1, 3, 1), axis=1), net.GatherND(x, indices(3, 1), batch_dims=1)]
    results += [net.Gather(floats(60), each) for each in (np.arange(40) * 7 % 60, np.zeros(40, int))]
    images = floats(1, 1, 3, 3)
    results += [net.Resize(images, "", [1, 1, 1.7, 1.7], mode=mode) for mode in ("linear", "nearest")]
    return [*results, net.PRelu(square, [0.5, 2, 0.1])]


def transposed_convolutions(net):
    x, codes = net.given(net.weights(1, 4, 3, 3)), net.real(1, 4, 3, 3)
    sparse = net.weights(4, 4, 2, 2) * np.kron(np.eye(2), np.ones((2, 2)))[..., None, None]
    sparse[0, 3, 1, 1] = 1  # all that keeps it from being two groups
    return [
        net.ConvTranspose(x, sparse, strides=[2, 2]),
        net.ConvTranspose(x, net.weights(4, 2, 2, 2), group=2, strides=[5, 4]),
        net.ConvTranspose(x, net.weights(4, 2, 1, 2), strides=[2, 3]),
        net.ConvTranspose(x, net.weights(4, 2, 2, 2), strides=[2, 2], pads=[0, 0, 5, 5]),
        net.ConvTranspose(x, net.weights(4, 2, 2, 2), pads=[0, 0, 2, 2]),
        net.rounded(net.ConvTranspose(codes, net.filters(4, 2, 2, 2, axis=1), dilations=[2, 1])),
    ]


def curves(net):
    x, unsigned = net.real(1, SIZE, 2, 2), net.real(1, SIZE, 2, 2, dtype=np.uint8)
    by_channel, long = RAMP.reshape(-1, 1, 1), net.Mul(x, RAMP.reshape(-1, 1, 1))
    for step in range(18):
        long = net.Tanh(net.Add(long, step / 9 - 1))
    sums = net.Conv(net.DequantizeLinear(net.codes(1, 1, 2, 2), 0.5), net.filters(SIZE, 1, 1, 1), RAMP / 7)
    return [
        net.rounded(net.Mul(net.Sigmoid(unsigned), by_channel)),
        net.rounded(net.Where(net.Less(x, 0.5), by_channel, -1.0)),
        net.rounded(net.Sigmoid(net.Mul(net.Add(x, 0.003), np.where(by_channel > 1, np.inf, 1)))),
        net.QuantizeLinear(net.Mul(net.Sigmoid(x), by_channel), 1e-4, np.uint16(3)),
        net.rounded(long, 1),
        net.rounded(net.Relu(sums), 4, np.int16),
    ]


def resizes(net):
    def resized(shape, scales, dtype=np.float32, **attributes):
        values = net.random.integers(-(2**30), 2**30, shape) if dtype == np.int32 else net.weights(*shape)
        return net.Resize(net.given(values.astype(dtype)), "", np.float32(scales), **attributes)

    return [
        resized((2, 3), [2, 2]),
        resized((1, 2, 3), [1, 2, 2]),
        resized((1, 2, 3, 3), [1, 2, 2, 2]),
        resized((1, 2, 3, 3), [1, 1, 1, 1]),
        resized((1, 1, 2, 2, 2), [1, 1, 2, 2, 2]),
        resized((1, 1, 3, 3), [1, 1, 2, 2], np.int32),
    ]


@pytest.mark.parametrize(
    "forms",
    [
        normalizations,
        softmaxes,
        rectifiers,
        selections,
        products,
        transposes,
        indexing,
        transposed_convolutions,
        curves,
        resizes,
    ],
)
def test_near_misses_keep_their_values(tmp_path, forms):
    net = Bench()
    path = net.save(tmp_path / "model.onnx", *forms(net))
    run = api.run(path, "host", net.feeds, toolchain=Toolchain(optimization="0"))
    pairs = enumerate(zip(run.outputs, reference.run(path, net.feeds), strict=True))
    wrong = [
        (number, largest_error(ours, theirs))
        for number, (ours, theirs) in pairs
        if ours.shape != theirs.shape or largest_error(ours, theirs) > (1e-4 if ours.dtype.kind == "f" else 1)
    ]
    assert not wrong
