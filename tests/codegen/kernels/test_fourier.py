"""Float transforms and sparse products on each kind of core, against numpy in double precision."""

import numpy as np
import pytest

from tvm_cmsis_ext import Error, Toolchain, api

pytestmark = pytest.mark.relax
Net = pytest.importorskip("onnx_models").Net

CPUS = ["cortex-m55", "cortex-m7", "cortex-m4", "cortex-m0", "host"]


def parts(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


class Cases(Net):
    """Each method adds an input and an output, and notes what that should be."""

    def __init__(self):
        super().__init__(20)
        self.feeds, self.expected = [], {}

    def fed(self, *shape):
        self.feeds.append(self.random.normal(size=shape).astype(np.float32))
        return self.input(*shape), self.feeds[-1].astype(float)

    def real(self, length, samples):
        x, values = self.fed(2, samples, 1)
        self.expected[self.DFT(x, length, onesided=1)] = parts(np.fft.rfft(values[..., 0], length))

    def inverse_real(self, length):
        x, values = self.fed(2, length // 2 + 1, 2)
        bins = values @ [1, 1j]
        bins[:, [0, -1][: 2 - length % 2]] = bins[:, [0, -1][: 2 - length % 2]].real
        self.expected[self.DFT(x, length, onesided=1, inverse=1)] = np.fft.irfft(bins, length)[..., None]

    def complex(self, length, inverse):
        x, values = self.fed(length, 2)
        self.expected[self.DFT(x, inverse=inverse)] = parts(
            (np.fft.fft, np.fft.ifft)[inverse](values @ [1, 1j])
        )

    def powers(self, length, signals, bands=None, more=17):
        (x, values), window = self.fed(signals, length + more, 1), np.hanning(length + 2)[1:-1]
        frames = np.lib.stride_tricks.sliding_window_view(values[..., 0], length, 1)[:, ::7]
        y, powers = (
            self.ReduceSumSquare(self.STFT(x, 7, window), [-1], keepdims=0),
            abs(np.fft.rfft(frames * window)) ** 2,
        )
        if bands:
            weights = self.banded(length // 2 + 1, bands)
            y, powers = self.MatMul(y, weights), powers @ weights
        self.expected[y] = powers

    def banded(self, depth, outputs):
        edges = np.linspace(0, 1, outputs + 2) ** 1.5 * (depth - 1)
        return np.stack([np.interp(range(depth), edges[at : at + 3], (0, 1, 0)) for at in range(outputs)], 1)

    def product(self, weights):
        x, values = self.fed(3, len(weights))
        self.expected[self.MatMul(x, weights)] = values @ weights

    def run(self, path, cpu, **options):
        toolchain = Toolchain(flags=("-Wall", "-Wextra", "-Werror"), sanitize=cpu == "host")
        run = api.run(
            self.save(path, *self.expected), cpu, self.feeds, toolchain=toolchain, profile=False, **options
        )
        for (name, expected), actual in zip(self.expected.items(), run.outputs, strict=True):
            np.testing.assert_allclose(actual, expected, 0, 1e-6 * abs(expected).max(), err_msg=name)
        return run.program


@pytest.mark.parametrize("cpu", CPUS)
def test_every_radix_and_direction(tmp_path, cpu):
    net = Cases()
    for length, samples in ((4, 4), (64, 21), (400, 400), (120, 101), (90, 53), (56, 56), (46, 46), (15, 15)):
        net.real(length, samples)
    for length in (48, 50, 9):
        net.inverse_real(length)
    net.complex(20, 0), net.complex(32, 1), net.complex(13, 1)
    net.powers(128, 1, 13), net.powers(60, 2), net.powers(16, 1), net.powers(80, 2, 10)
    net.product(net.banded(70, 9))
    net.product(
        net.random.normal(size=(40, 10)) * (net.random.random((40, 10)) < 0.15) * (np.arange(10) != 3)
    )
    kernels = [entry.kernel.name for entry in net.run(tmp_path / "model.onnx", cpu).schedule]
    assert sum("sparse_dense" in name for name in kernels) == 2
    assert not [name for name in kernels if "fallback" in name or "conv" in name]


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4"])
def test_a_logarithm_with_a_floor_is_accurate_and_keeps_infinities_and_nan(tmp_path, cpu):
    sizes = np.append(np.geomspace(1e-30, 3e38, 300), [0, 1, np.inf, np.nan])
    x, net = np.float32([*sizes, *-sizes]), Net(20)
    given = net.input(len(x))
    arguments = (
        net.Add(net.Abs(given), 1e-6),
        net.Max(given, 1e-10),
        net.Add(given, 1e-6),
        net.Clip(given, 0.0),
    )
    run = api.run(net.save(tmp_path / "model.onnx", *map(net.Log, arguments)), cpu, [x], profile=False)
    values = abs(x) + np.float32(1e-6), x.clip(1e-10), x + np.float32(1e-6)
    for actual, each in zip(run.outputs[:3], values, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(actual, np.log(each.astype(float)), 3e-7)
    assert np.isneginf(run.outputs[3][x <= 0]).all()


@pytest.mark.parametrize(("signals", "more"), [(1, 300), (6, 40)])
def test_frames_and_signals_are_computed_a_few_at_a_time(tmp_path, signals, more):
    net = Cases()
    net.powers(64, signals, more=more)
    ((name, powers),) = net.expected.items()
    net.expected = {net.ReduceMax(name, [2]): powers.max(2, keepdims=True)}
    assert net.run(tmp_path / "model.onnx", "host", ram="min").arena_bytes < 4 * powers.size


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda net: net.DFT(net.input(1, 8, 3)), "whose last holds the parts"),
        (lambda net: net.DFT(net.input(1, 8, 2), onesided=1), "one-sided, but its input is complex"),
        (lambda net: net.DFT(net.input(1, 8, 1), 0), "must be positive"),
        (lambda net: net.DFT(net.input(1, 8, 1), 2**17, onesided=1), "2 to 32,768 complex points"),
        (lambda net: net.STFT(net.input(1, 8, 1), 2, np.ones(16)), "frames of 16 do not fit"),
        (lambda net: net.STFT(net.input(1, 32, 1), 2, net.input(16)), "must be a constant"),
    ],
)
def test_what_cannot_be_transformed_is_named(tmp_path, build, message):
    net = Net(20)
    with pytest.raises(Error, match=message):
        api.inspect(net.save(tmp_path / "model.onnx", build(net)))
