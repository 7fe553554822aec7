"""However a model spells its audio front end, it becomes one layer; what only looks like one stays."""

import numpy as np
import pytest

from tvm_cmsis_ext import api
from tvm_cmsis_ext.layers.signal.spectra import windowed_dft

pytestmark = pytest.mark.relax
Net = pytest.importorskip("onnx_models").Net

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


def test_filters_are_recognised_up_to_the_rounding_of_their_angles():
    angles = np.float32(2 * np.pi / 512) * np.outer(range(257), range(400)).astype(np.float32)
    window = np.hamming(400)
    waves = np.concatenate([np.cos(angles), np.sin(angles)])
    dft = windowed_dft((waves * window)[::-1])
    assert dft.length == 512 and np.allclose(dft.window, window, atol=1e-5)
    assert windowed_dft(SINES[:8]) is None  # too few to be worth it
    assert windowed_dft(np.sin(angles) * window).length == 512
    assert windowed_dft(waves * window + np.random.default_rng(0).normal(0, 1e-3, waves.shape)) is None
