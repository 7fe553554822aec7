"""WAV files and folders of them as a model's samples."""

import wave

import numpy as np
import pytest
from scipy.io import wavfile

from tvm_cmsis_ext import api
from tvm_cmsis_ext.data import labels, samples
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.passes.hops import with_hops
from tvm_cmsis_ext.testing import Network

PCM = np.arange(-5, 5, dtype=np.int16) * 1024


def labels_of(graph, folder):
    return labels.of_folders(graph, samples.given(graph, folder).clips)


def model(shape=(1, 4), dtype="float32", classes=2):
    return Graph((Tensor("in", shape, dtype),), (Tensor("out", (1, classes), "float32"),), ())


def write(path, values=PCM, rate=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    wavfile.write(path, rate, values)
    return path


def test_every_encoding_gives_the_same_consecutive_samples(tmp_path):
    forms = [
        PCM,
        PCM.astype(np.int32) << 16,
        PCM / np.float32(2**15),
        (PCM // 256 + 128).astype(np.uint8),
        np.stack([PCM, PCM], 1),
    ]
    files = [write(tmp_path / f"{index}.WAV", values) for index, values in enumerate(forms)]
    with wave.open(str(tmp_path / "24.wav"), "wb") as file:
        file.setparams((1, 3, 16000, 0, "NONE", ""))
        file.writeframes(b"".join((int(value) << 8).to_bytes(3, "little", signed=True) for value in PCM))
    expected = np.append(PCM, [0, 0]).reshape(3, 1, 4)
    for path in (*files, tmp_path / "24.wav"):
        np.testing.assert_array_equal(samples.given(model(), path).arrays[0], expected / 2**15)
        np.testing.assert_array_equal(samples.given(model(dtype="int16"), path).arrays[0], expected)


def test_channels_go_where_the_model_has_them(tmp_path):
    stereo = np.stack([PCM, -PCM], 1)
    path = write(tmp_path / "stereo.wav", stereo)
    for shape, expected in (((1, 10, 2), stereo), ((1, 2, 10), stereo.T)):
        np.testing.assert_array_equal(samples.given(model(shape, "int16"), path).arrays[0][0, 0], expected)


def test_subfolders_name_the_classes(tmp_path):
    for name, length in (
        ("yes/a.wav", 3),
        ("no/deep/b.wav", 5),
        ("no/c.wav", 8),
        (".cache/d.wav", 4),
        ("no/._c.wav", 4),
    ):
        write(tmp_path / name, PCM[:length])
    assert labels_of(model(), tmp_path).tolist() == [0, 0, 0, 1]
    assert labels_of(with_hops(model(), 2, None), tmp_path).tolist() == [
        -1,
        -1,
        -1,
        0,
        -1,
        -1,
        0,
        -1,
        1,
    ]
    assert labels_of(model(classes=3), tmp_path) is None
    (tmp_path / "yes").rename(tmp_path / "10"), (tmp_path / "no").rename(tmp_path / "2")
    assert labels_of(model(classes=11), tmp_path).tolist() == [10, 2, 2, 2]


def test_a_stream_is_as_accurate_as_its_window(tmp_path):
    net, random = Network(seed=1), np.random.default_rng(0)
    (tmp_path / "model.tflite").write_bytes(net.build(net.dense(net.input((1, 12)), 2)))
    for index in range(20):
        write(
            tmp_path / "clips" / "ab"[index % 2] / f"{index}.wav",
            random.integers(-30000, 30000, 12, np.int16),
        )
    whole, streamed = (
        api.run(tmp_path / "model.tflite", "host", tmp_path / "clips", stream=hop) for hop in (None, 4)
    )
    assert whole.accuracy == streamed.accuracy and whole.accuracy.total == 20
    np.testing.assert_array_equal(streamed.outputs[0][2::3], whole.outputs[0])


def test_bad_sound_is_named(tmp_path):
    write(tmp_path / "mixed" / "a.wav"), write(tmp_path / "mixed" / "b.wav", rate=8000)
    (tmp_path / "text.wav").write_text("not sound")
    (tmp_path / "empty").mkdir()
    for name, graph, message in (
        ("mixed", model(), "a.wav is at 16000 Hz and .*b.wav is at 8000 Hz"),
        ("text.wav", model(), "cannot read .*text.wav as sound"),
        ("missing.wav", model(), "No such file"),
        ("empty", model(), "no .wav file"),
        (write(tmp_path / "short.wav", PCM[:0]), model(), "holds no sound"),
        ("mixed/a.wav", model((1, 49, 10, 1)), "if that is a spectrogram"),
    ):
        with pytest.raises(Error, match=message):
            samples.given(graph, tmp_path / name)
