"""Input data as users save it."""

import numpy as np
import pytest

from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import Fallback, Graph, Quantization, Quantize, Reshape, Tensor

IMAGE = Tensor("a", (1, 2, 3, 1), "int8", Quantization(0.5, -1))
LEVEL = Tensor("b", (1, 2), "float32")
ONE_INPUT = Graph((IMAGE,), (IMAGE,), ())
TWO_INPUTS = Graph((IMAGE, LEVEL), (IMAGE, LEVEL), (), input_labels=("image", "level"))
IMAGES = np.arange(24, dtype=np.int8).reshape(4, 1, 2, 3, 1)
LEVELS = np.arange(8, dtype=np.float32).reshape(4, 1, 2)


@pytest.mark.parametrize(
    ("shape", "count", "had_sample_axis"),
    [
        ((1, 2, 3, 1), 1, False),
        ((2, 3), 1, False),
        ((1, 1, 2, 3, 1), 1, True),
        ((4, 1, 2, 3, 1), 4, True),
        ((4, 2, 3, 1), 4, True),
        ((2, 2, 3), 2, True),
    ],
)
def test_axes_of_length_one_are_optional(shape, count, had_sample_axis):
    fitted = samples.given(ONE_INPUT, IMAGES[:count].reshape(shape))
    np.testing.assert_array_equal(fitted.arrays[0], IMAGES[:count], strict=True)
    assert fitted.had_sample_axis == had_sample_axis


def test_floats_are_quantized_with_ties_away_from_zero_and_saturate():
    [codes] = samples.given(ONE_INPUT, np.array([[0, 0.25, -0.25], [1.1, 1000, -np.inf]])).arrays
    assert codes.dtype == np.int8
    assert codes.ravel().tolist() == [-1, 0, -2, 1, 127, -128]


def test_every_way_to_save_two_inputs_gives_the_same_samples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("positions.npz", input_1=LEVELS, input_0=IMAGES, output_0=IMAGES)
    np.savez_compressed("names.npz", level=LEVELS, image=IMAGES)
    np.savez("plain.npz", IMAGES, LEVELS)
    np.save("image.npy", np.asfortranarray(IMAGES))
    np.save("level.npy", LEVELS.astype(">f8"))
    (tmp_path / "IMAGE.BIN").write_bytes(IMAGES.tobytes())
    (tmp_path / "both.bin").write_bytes(b"".join(IMAGES[i].tobytes() + LEVELS[i].tobytes() for i in range(4)))
    for inputs in (
        *["positions.npz", "names.npz", "plain.npz", "both.bin"],
        *[["image.npy", "level.npy"], ["IMAGE.BIN", LEVELS], {"image": IMAGES, "level": LEVELS}],
    ):
        for actual, expected in zip(samples.given(TWO_INPUTS, inputs).arrays, (IMAGES, LEVELS), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("graph", "inputs", "message"),
    [
        (ONE_INPUT, IMAGES[0].T, r"shape \(1, 3, 2, 1\), but the model takes \(1, 2, 3, 1\)"),
        (ONE_INPUT, IMAGES[:0], r"shape \(0,"),
        (ONE_INPUT, IMAGES.astype(np.uint8), "is uint8, but the model takes int8 codes, or floats"),
        (ONE_INPUT, np.full((2, 3), np.nan), "NaN"),
        (ONE_INPUT, [IMAGES, IMAGES], "1 input.* 2 were given"),
        (TWO_INPUTS, IMAGES, "2 input.* 1 were given"),
        (TWO_INPUTS, [IMAGES, LEVELS[:2]], r"different numbers of samples: \[2, 4\]"),
        (TWO_INPUTS, [IMAGES, LEVELS.astype(int)], "input 1 is int64, but the model takes float32"),
        (TWO_INPUTS, {"x": IMAGES, "y": LEVELS}, r"named \['image', 'level'\] or .*found \['x', 'y'\]"),
    ],
)
def test_data_that_does_not_fit_is_named(graph, inputs, message):
    with pytest.raises(Error, match=message):
        samples.given(graph, inputs)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("short.bin", bytes(7), "7 bytes, not a multiple of the 6"),
        ("empty.bin", b"", "0 bytes"),
        ("cut.npy", b"\x93NUMPY\x01", "not a whole NumPy file"),
        ("cut.npz", b"PK\x03\x04", "not a whole NumPy file"),
        ("photo.png", b"", r"\.npy, \.npz or raw \.bin"),
        ("absent.npy", None, "cannot read"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        samples.given(ONE_INPUT, tmp_path / name)


def test_saved_outputs_read_back(tmp_path):
    samples.save_outputs(tmp_path / "new" / "one.npy", [IMAGES], [IMAGE])
    np.testing.assert_array_equal(np.load(tmp_path / "new" / "one.npy"), IMAGES, strict=True)
    samples.save_outputs(tmp_path / "two.npz", [IMAGES, LEVELS], [IMAGE, LEVEL])
    np.testing.assert_array_equal(np.load(tmp_path / "two.npz")["output_1"], LEVELS, strict=True)
    samples.save_outputs(tmp_path / "two.bin", [IMAGES[1], LEVELS[1]], [IMAGE, LEVEL])
    assert (tmp_path / "two.bin").read_bytes() == IMAGES[1].tobytes() + LEVELS[1].tobytes()
    with pytest.raises(Error, match=r"use \.npz"):
        samples.save_outputs(tmp_path / "two.npy", [IMAGES, LEVELS], [IMAGE, LEVEL])


def test_seeded_samples_repeat_and_cover_the_range():
    first, again, other = (samples.seeded(TWO_INPUTS, 500, seed).arrays for seed in (1, 1, 2))
    np.testing.assert_array_equal(first[1], again[1])
    assert not np.array_equal(first[0], other[0])
    assert (first[0].min(), first[0].max()) == (-128, 127)


def test_seeded_samples_include_the_extremes():
    images, levels = samples.seeded(TWO_INPUTS, 8, 0).arrays
    assert [set(image.flat) for image in images[5:]] == [{-128}, {127}, {-128, 127}]
    assert [set(level.flat) for level in levels[5:7]] == [{-1}, {1}]


RAW, FLAT = Tensor("raw", (1, 4000), "float32"), Tensor("flat", (4000,), "float32")


def quantized_after(first, *quantizations):
    codes = [Tensor(f"codes{i}", FLAT.shape, "int8", each) for i, each in enumerate(quantizations)]
    return Graph((RAW,), tuple(codes), (first, *(Quantize(inputs=(FLAT,), output=each) for each in codes)))


def codes_reached(values, quantization):
    return len(np.unique(np.clip(np.round(values / quantization.scale) + quantization.zero_point, -128, 127)))


def test_seeded_floats_reach_every_code_of_each_quantization():
    quantizations = Quantization(20.0, -7), Quantization(1e-5, -128)
    graph = quantized_after(Reshape(inputs=(RAW,), output=FLAT), *quantizations)
    [values] = samples.seeded(graph, 4, 0).arrays
    assert [codes_reached(values, each) for each in quantizations] == [256, 256]


def test_seeded_floats_suit_a_model_that_normalises_its_pixels():
    divide = Fallback(inputs=(RAW,), output=FLAT, operators=("divide",), reason="", body="")
    quantization = Quantization(1 / 255, -128)
    [values] = samples.seeded(quantized_after(divide, quantization), 8, 0).arrays
    assert codes_reached(values / 255, quantization) > 250
