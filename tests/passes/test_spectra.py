"""However a model spells its audio front end, it becomes one layer; what only looks like one stays."""

from dataclasses import replace

import numpy as np
import pytest
from sketches import Sketch, outputs_of

from tvm_cmsis_ext import api
from tvm_cmsis_ext.layers.formula import Bounds
from tvm_cmsis_ext.layers.signal.spectra import windowed_dft
from tvm_cmsis_ext.passes import optimize

pytestmark = pytest.mark.relax
Net = pytest.importorskip("onnx_models").Net
reference = pytest.importorskip("tvm_cmsis_ext.checking.onnx")

LENGTH, HOP, SAMPLES, BINS, FRAMES = 32, 12, 80, 17, 5
WINDOW = np.hanning(LENGTH + 1)[:-1]
ANGLES = 2 * np.pi * np.outer(range(BINS), range(LENGTH)) / LENGTH
COSINES, SINES = np.cos(ANGLES) * WINDOW, np.sin(ANGLES) * WINDOW
BANK = np.stack([np.interp(range(BINS), (2 * at, 2 * at + 2, 2 * at + 4), (0, 1, 0)) for at in range(7)], 1)


def stft(net, x):
    return net.STFT(net.Unsqueeze(x, [2]), HOP, WINDOW)


def squared_parts(net, bins):
    return [net.Pow(net.Gather(bins, part, axis=-1), 2.0) for part in (0, 1)]


def as_torchaudio(net, x):
    scaled = net.Div(net.Transpose(stft(net, x), perm=[0, 2, 1, 3]), 3.0)
    powers = net.Pow(net.ReduceL2(scaled, [-1], keepdims=0), 2.0)
    return net.Log(net.Add(net.MatMul(net.Transpose(powers, perm=[0, 2, 1]), BANK), 1e-3))


def as_nnaudio(net, x, cosines=COSINES):
    parts = (
        net.Conv(net.Unsqueeze(x, [1]), each[:, None], strides=[HOP], pads=[6, 6])
        for each in (cosines, SINES)
    )
    return net.MatMul(BANK.T, net.Add(*(net.Pow(part, 2.0) for part in parts)))


def as_silero(net, x):
    both = net.Conv(net.Unsqueeze(x, [1]), np.concatenate([COSINES, -SINES])[:, None], strides=[HOP])
    return net.Sqrt(net.Add(*(net.Pow(net.Slice(both, [at], [at + BINS], [1]), 2.0) for at in (0, BINS))))


def from_gathered_frames(net, x):
    frames = net.Mul(net.Gather(x, np.add.outer(HOP * np.arange(FRAMES), range(25)), axis=1), WINDOW[3:28])
    bins = net.DFT(net.Unsqueeze(net.Pad(frames, [0, 0, 0, 0, 0, 7]), [3]), onesided=1)
    return net.Add(*squared_parts(net, bins))


def from_stacked_frames(net, x):
    cuts = [net.Slice(x, [HOP * at], [HOP * at + LENGTH], [1]) for at in range(FRAMES)]
    frames = net.Reshape(net.Concat(*cuts, axis=1), [-1, FRAMES, LENGTH])
    return net.MatMul(frames, np.concatenate([SINES, COSINES]).T)


def with_a_small_term(net, x):
    real, imaginary = squared_parts(net, stft(net, net.Mul(x, 1e-4)))
    return net.Add(net.Add(real, 1e-8), imaginary)


def with_the_bins_read_again(net, x):
    bins = stft(net, x)
    return net.Mul(bins, net.ReduceSumSquare(bins, [-1]))


def layers_of(build, path, signals):
    net = Net(20)
    run = api.run(net.save(path, build(net, net.input(signals, SAMPLES))), "host", check=True, samples=2)
    assert run.check.passed
    return run.program.graph.layers


@pytest.mark.parametrize("signals", [1, 2])
@pytest.mark.parametrize(
    ("build", "is_power", "others"),
    [
        (as_torchaudio, True, ["FloatElementwise"]),
        (as_nnaudio, True, ["Pad", "Transpose"]),
        (as_silero, True, ["FloatElementwise", "Transpose"]),
        (from_gathered_frames, True, []),
        (from_stacked_frames, False, ["Gather", "FloatElementwise"]),
    ],
)
def test_each_spelling_becomes_one_layer_on_the_signal(tmp_path, build, is_power, others, signals):
    layers = {type(layer).__name__: layer for layer in layers_of(build, tmp_path / "model.onnx", signals)}
    transform = layers.pop("Spectrogram")
    assert (transform.hop, transform.is_power, list(layers)) == (HOP, is_power, others)


@pytest.mark.parametrize("build", [with_a_small_term, with_the_bins_read_again])
def test_what_is_not_just_the_power_stays_apart(tmp_path, build):
    assert not any(
        getattr(layer, "is_power", False) for layer in layers_of(build, tmp_path / "model.onnx", 1)
    )


def test_a_logarithm_of_signed_sums_keeps_its_cases(tmp_path):
    def build(net, x):
        powers = net.ReduceSumSquare(stft(net, x), [-1], keepdims=0)
        return net.Log(net.Add(net.MatMul(powers, BANK * -1e-3), 9.0))

    assert layers_of(build, tmp_path / "model.onnx", 1)[0].bands.min() < 0


def test_frames_may_leave_the_end_of_each_signal_unread(tmp_path):
    (layer,) = layers_of(lambda net, x: transformed(net, framed(net, x)), tmp_path / "model.onnx", 2)
    assert layer.input.shape == (2, SAMPLES, 1) and layer.is_power


def test_filters_are_recognised_up_to_the_rounding_of_their_angles():
    angles = np.float32(2 * np.pi / 512) * np.outer(range(257), range(400)).astype(np.float32)
    window = np.hamming(400)
    waves = np.concatenate([np.cos(angles), np.sin(angles)])
    dft = windowed_dft((waves * window)[::-1])
    assert dft.length == 512 and np.allclose(dft.window, window, atol=1e-5)
    assert windowed_dft(SINES[:8]) is None  # too few to be worth it
    assert windowed_dft(np.sin(angles) * window).length == 512
    assert windowed_dft(waves * window + np.random.default_rng(0).normal(0, 1e-3, waves.shape)) is None


def powers(net, x):
    return net.ReduceSumSquare(stft(net, x), [-1], keepdims=0)


def cut(net, x, starts, length=LENGTH):
    return net.Gather(x, np.add.outer(starts, range(length)), axis=1)


def transformed(net, frames):
    return net.ReduceSumSquare(net.DFT(net.Unsqueeze(frames, [-1]), onesided=1), [-1], keepdims=0)


def waves(net, x, shape=(1, 1, -1), filters=COSINES[:, None], **attributes):
    return net.Conv(net.Reshape(x, shape), filters, **attributes)


def logarithm(net, values, term=900.0):
    return net.Log(net.Add(values, term))


def framed(net, x):
    return cut(net, x, [0, 12, 24])


SPARSE = np.kron(np.eye(4), [[1], [2], [-3], [1]])  # 16 by 4
AS_IMAGE = COSINES.reshape(BINS, 1, 1, LENGTH)
# Each is one condition short of a rewrite, or at its edge. `x` is one signal.
NEAR_MISSES = {
    "waves of two hops": lambda n, x: [
        n.Conv(signal := n.Unsqueeze(x, [1]), COSINES[:, None], strides=[8]),
        n.Conv(signal, SINES[:, None], strides=[12]),
    ],
    "dilated waves": lambda n, x: waves(n, x, dilations=[2]),
    "waves over two channels": lambda n, x: waves(
        n, x, (1, 2, -1), COSINES.reshape(BINS, 16, 2).swapaxes(1, 2)
    ),
    "waves over two rows": lambda n, x: waves(n, x, (1, 1, 2, -1), AS_IMAGE),
    "waves over a row of padding": lambda n, x: waves(
        n, x, (1, 1, 1, -1), AS_IMAGE, pads=[1, 0, 0, 0], strides=[2, 8]
    ),
    "sparse filters of two taps": lambda n, x: waves(n, x, (1, 8, -1), SPARSE.T.reshape(4, 8, 2)),
    "sparse filters in groups": lambda n, x: waves(
        n, n.Concat(x, x, axis=1), (1, 32, -1), SPARSE.T[..., None], group=2
    ),
    "a stack of sparse matrices": lambda n, x: n.MatMul(
        np.stack([SPARSE.T, -SPARSE.T]), n.Reshape(x, [16, 5])
    ),
    "a product of two signals": lambda n, x: n.MatMul(n.Reshape(x, [5, 16]), n.Reshape(x, [16, 5])),
    "padding with ones": lambda n, x: transformed(n, n.Pad(cut(n, x, [0, 12], 25), [0, 0, 0, 0, 0, 7], 1.0)),
    "padding in front": lambda n, x: n.DFT(
        n.Unsqueeze(n.Pad(cut(n, x, [0, 12], 25), [0, 0, 3, 0, 0, 4]), [-1]), onesided=1
    ),
    "padding of the whole signal": lambda n, x: transformed(
        n, n.Reshape(n.Pad(x, [0, 0, 0, 16]), [1, 3, LENGTH])
    ),
    "a window for each frame": lambda n, x: transformed(n, n.Mul(framed(n, x), np.outer([1, 2, 3], WINDOW))),
    "a window that is added": lambda n, x: transformed(n, n.Add(framed(n, x), WINDOW)),
    "a window that spreads one sample": lambda n, x: transformed(n, n.Mul(cut(n, x, [0, 12, 24], 1), WINDOW)),
    "frames times themselves": lambda n, x: transformed(n, n.Mul(frames := framed(n, x), frames)),
    "frames times others": lambda n, x: transformed(n, n.Mul(framed(n, x), cut(n, x, [1, 2, 3]))),
    "frames that leave a tail": lambda n, x: transformed(n, framed(n, x)),
    "frames that start late": lambda n, x: transformed(n, cut(n, x, [4, 8, 12])),
    "frames at uneven hops": lambda n, x: transformed(n, cut(n, x, [0, 12, 30, 42])),
    "frames of signals that leave a tail": lambda n, x: transformed(n, cut(n, x, [0, 4, 26, 30, 52, 56], 16)),
    "bins that are an output too": lambda n, x: [
        bins := stft(n, x),
        n.ReduceSumSquare(bins, [-1], keepdims=0),
    ],
    "one frame twice": lambda n, x: transformed(n, cut(n, x, [0, 0])),
    "one frame": lambda n, x: transformed(n, cut(n, x, [0])),
    "frames that skip samples": lambda n, x: transformed(
        n, n.Gather(x, np.add.outer([0, 12], range(0, 64, 2)), axis=1)
    ),
    "frames of a function": lambda n, x: transformed(n, framed(n, n.Abs(x))),
    "frames of a signal and a constant": lambda n, x: transformed(
        n, framed(n, n.Concat(np.zeros((1, 1)), n.Slice(x, [1], [SAMPLES], [1]), axis=1))
    ),
    "a negative power": lambda n, x: n.Neg(powers(n, x)),
    "a negative power, transposed": lambda n, x: n.Transpose(n.Neg(powers(n, x)), perm=[0, 2, 1]),
    "a small term in each bin": lambda n, x: n.Add(powers(n, n.Mul(x, 1e-5)), np.linspace(1e-9, 2e-9, BINS)),
    "a power with a ceiling": lambda n, x: n.Min(powers(n, n.Mul(x, 1e3)), 1e4),
    "bands of parts": lambda n, x: n.MatMul(n.Reshape(stft(n, x), [1, FRAMES, -1]), BANK.repeat(2, 0)),
    "bands across frames": lambda n, x: n.MatMul(n.Reshape(powers(n, x), [1, 1, -1]), BANK.repeat(FRAMES, 0)),
    "bands of bands": lambda n, x: n.MatMul(n.MatMul(powers(n, x), np.eye(BINS, 16, -1)), SPARSE),
    "a logarithm of parts": lambda n, x: logarithm(n, stft(n, x)),
    "a logarithm of signed bands": lambda n, x: logarithm(n, n.MatMul(powers(n, x), BANK * -0.1)),
    "a logarithm of signed sums of roots": lambda n, x: logarithm(n, n.MatMul(n.Sqrt(powers(n, x)), -BANK)),
    "a logarithm of sums of samples": lambda n, x: logarithm(n, n.MatMul(n.Reshape(x, [5, 16]), abs(SPARSE))),
    "a logarithm with a term for each bin": lambda n, x: logarithm(n, powers(n, x), np.arange(1.0, BINS + 1)),
    "a logarithm of a spread power": lambda n, x: logarithm(n, powers(n, x), np.ones((2, 1, 1))),
    "a logarithm of two powers": lambda n, x: logarithm(n, powers(n, x), powers(n, n.Abs(x))),
    "a logarithm of a magnitude twice": lambda n, x: logarithm(n, size := n.Sqrt(powers(n, x)), size),
    "a logarithm of a difference": lambda n, x: n.Log(n.Sub(900.0, powers(n, x))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_keep_the_values_that_onnxruntime_gives(name, tmp_path):
    net = Net(20)
    outputs = NEAR_MISSES[name](net, net.input(1, SAMPLES))
    path, sample = net.save(tmp_path / "model.onnx", *np.atleast_1d(outputs).tolist()), net.sample()
    (outputs,) = outputs_of(optimize(api.inspect(path)), [sample])
    for found, expected in zip(outputs, reference.run(path, sample), strict=True):
        np.testing.assert_allclose(found, expected, 0, 1e-4 * abs(expected).max())


@pytest.mark.parametrize("weights", [SPARSE.T, COSINES])
@pytest.mark.parametrize("more", [{"bias": 1}, {"activation": Bounds(0)}])
def test_a_layer_keeps_its_bias_and_its_clamp(weights, more):
    g = Sketch("float32")
    y = g.dense(g.input(2, weights.shape[1]), weights=weights.astype(np.float32))
    bias = np.full(len(weights), more.get("bias", 0), np.float32)
    g.layers[-1] = replace(g.layers[-1], **more | {"bias": bias})
    g.rewritten(y)
