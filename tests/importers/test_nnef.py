"""NNEF operations, in float and quantized, against Khronos's interpreter."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("nnef")

from layerwise import assert_layers_match
from nnef_models import entry, interpret, random_weights, write, write_quantized

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import nnef as reference

SHAPE = (1, 4, 7, 6)
WEIGHTS = random_weights(
    w=(6, 4, 3, 2), b=(1, 6), w_depth=(8, 1, 3, 3), w_point=(4, 8, 1, 1), w_group=(6, 2, 1, 3),
    w_dense=(5, 72), b_dense=(1, 5), w_line=(3, 4, 5), up=(4, 3, 3, 2), channel=(1, 4), float_mean=(1, 6),
)  # fmt: skip
WEIGHTS["float_variance"] = WEIGHTS["float_mean"] ** 2 + 0.1

CLASSIFIER = """
c = conv(x, w, b, stride = [2, 1], padding = [(1, 2), (0, 1)]);
r = relu6(c);
p = max_pool(r, size = [1, 1, 2, 3], stride = [1, 1, 1, 2], border = 'ignore');
f = reshape(p, shape = [-1], axis_start = 1);
d = linear(f, w_dense, b_dense);
y = softmax(d);
"""
WINDOWS = """
y_same = conv(x, w, b, stride = [2, 2]);
y_dilated = conv(x, w, 0.25, dilation = [2, 3], padding = [(0, 3), (1, 0)]);
y_grouped = conv(x, w_group, groups = 2);
y_depthwise = conv(x, w_depth, groups = 0);
line = reshape(x, shape = [0, 0, -1]);
y_line = conv(line, w_line, stride = [3]);
y_up = deconv(x, up, stride = [2, 3]);
y_up_sized = deconv(x, up, stride = [2, 2], padding = [(1, 1), (0, 0)], output_shape = [1, 3, 14, 13]);
y_max_zeros = max_pool(x, size = [1, 1, 3, 3], stride = [1, 1, 2, 2], border = 'constant');
y_mean_zeros = avg_pool(x, size = [1, 1, 3, 3], border = 'constant');
y_mean_inside = avg_pool(x, size = [1, 1, 3, 2], border = 'ignore');
y_max_channels = max_pool(x, size = [1, 2, 1, 1], stride = [1, 2, 1, 1], border = 'ignore');
y_max_cube = max_pool(x, size = [1, 3, 2, 2], border = 'ignore');
y_mean_channels = avg_pool(x, size = [1, 3, 1, 1], border = 'ignore');
y_area = area_downsample(y_depthwise, factor = [1, 2]);
y_nearest = nearest_upsample(x, factor = [2, 3]);
y_fewer = nearest_downsample(x, factor = [1, 2]);
y_linear = multilinear_upsample(x, factor = [2, 2]);
y_linear_left = multilinear_upsample(x, factor = [2, 2], method = 'asymmetric');
"""
ARITHMETIC = """
float_c = conv(x, w);
float_n = batch_normalization(float_c, float_mean, float_variance, b, float_mean, epsilon = 0.001);
y_folded = relu(float_n);
y_normal = batch_normalization(y_folded, float_mean, float_variance, b, float_mean, epsilon = 0.001);
y_shifted = add(x, channel);
y_prelu = prelu(x, channel);
y_swish = x * relu6(x + 3.0) / 6.0;
y_elu = elu(x);
y_mean = mean_reduce(x, axes = [2, 3]);
y_gated = mul(x, y_mean);
y_sum = sum_reduce(x, axes = [1]);
y_top = max_reduce(x, axes = [2]);
y_joined = concat([y_shifted, x, y_elu], axis = 1);
[y_first, y_rest] = split(y_folded, axis = 1, ratios = [1, 2]);
y_slice = slice(y_folded, axes = [2, 3], begin = [1, -3], end = [0, -1]);
y_turned = transpose(y_folded, axes = [0, 2, 1]);
y_stacked = stack([x, y_elu], axis = 2);
y_tiled = tile(x, repeats = [1, 2, 1, 1]);
y_padded = pad(x, padding = [(0, 0), (1, 0), (2, 1), (0, 3)], value = 0.5);
y_mirrored = pad(x, padding = [(0, 0), (0, 0), (2, 1), (0, 3)], border = 'reflect-even');
y_softmax = softmax(x, axes = [1]);
"""
FLOAT_ONLY = """
y_lrn = local_response_normalization(x, size = [1, 3, 1, 1], alpha = 0.5, beta = 0.75, bias = 2.0);
y_lrn_even = local_response_normalization(x, size = [1, 1, 2, 4]);
y_centred = local_mean_normalization(x, size = [1, 1, 3, 3]);
y_l2 = l2_normalization(x, axes = [1], epsilon = 0.001);
y_box = box(x, size = [1, 2, 2, 1], border = 'ignore');
y_rms = rms_pool(x, size = [1, 1, 2, 2]);
y_separable = separable_conv(x, w_depth, w_point);
y_faded = multilinear_upsample(x, factor = [2, 2], border = 'constant');
y_average, y_spread = moments(x, axes = [2, 3]);
y_product = matmul(x, x, transposeA = true);
y_chosen = select(x > channel, exp(x), -x);
y_index = argmax_reduce(x, axes = [1]);
"""
GRAPHS = {"classifier": CLASSIFIER, "windows": WINDOWS, "arithmetic": ARITHMETIC}


def image(shape=SHAPE):
    return np.random.default_rng(2).uniform(-1, 2, shape).astype(np.float32)


def assert_close(path, x, expected):
    outputs = api.run(path, "host", [x]).outputs
    assert len(outputs) == len(expected)
    for ours, theirs in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-5, strict=True)


@pytest.mark.parametrize("body", [*GRAPHS.values(), FLOAT_ONLY], ids=[*GRAPHS, "float-only"])
def test_float_models_match_the_interpreter(tmp_path, body):
    write(tmp_path, SHAPE, body, WEIGHTS)
    assert_close(tmp_path, image(), interpret(tmp_path, image()))


@pytest.mark.parametrize("signed", [True, False], ids=["int8", "uint8"])
@pytest.mark.parametrize("graph", GRAPHS)
def test_quantized_models_are_integer_throughout(tmp_path, graph, signed):
    codes = write_quantized(tmp_path, SHAPE, GRAPHS[graph], WEIGHTS, signed)
    assert "Fallback" not in assert_layers_match(reference, tmp_path, [codes])


def test_classifier_has_the_layers_and_interface_of_a_tflite_model(tmp_path):
    write_quantized(tmp_path, SHAPE, CLASSIFIER, WEIGHTS)
    graph = api.inspect(tmp_path)
    kinds = [type(layer).__name__ for layer in graph.layers]
    assert kinds.count("Transpose") == 1
    assert {"Conv2D", "MaxPool", "FullyConnected", "RescaledSoftmax"} <= set(kinds)
    assert (graph.input_labels, graph.output_labels) == (("x",), ("y",))
    assert (graph.inputs[0].shape, graph.inputs[0].dtype) == (SHAPE, "int8")
    assert graph.inputs[0].scale == pytest.approx(3 / 255, rel=0.02)
    assert graph.outputs[0].zero_point == -128


def test_pool_across_the_batch_is_not_taken_for_a_spatial_one(tmp_path):
    body = "y = max_pool(x, size = [2, 2, 1, 1], stride = [2, 2, 1, 1], border = 'ignore');"
    write(tmp_path, (4, 4, 4, 4), body, quantization=entry("x", 0.5) + entry("y", 0.5))
    codes = np.random.default_rng(0).integers(-128, 128, (4, 4, 4, 4), np.int8)
    assert_close(tmp_path, codes, [codes.reshape(2, 2, 2, 2, 4, 4).max(axis=(1, 3))])


@pytest.mark.parametrize("border", ["replicate", "reflect", "reflect-even"])
def test_border_of_a_window_is_that_of_a_pad(tmp_path, border):
    """The interpreter has these borders for `pad` alone."""
    pads, none = "(2, 1), (1, 2)", "(0, 0), (0, 0)"
    windows = """
    y_conv = conv({0}, w, b, padding = [{1}], border = '{2}');
    y_max = max_pool({0}, size = [1, 1, 3, 3], padding = [(0, 0), (0, 0), {1}], border = '{2}');
    y_mean = avg_pool({0}, size = [1, 1, 3, 3], padding = [(0, 0), (0, 0), {1}], border = '{2}');
    """
    padded = f"p = pad(x, padding = [{none}, {pads}], border = '{border}');"
    twin = write(tmp_path / "twin", SHAPE, padded + windows.format("p", none, "constant"), WEIGHTS)
    model = write(tmp_path / "model", SHAPE, windows.format("x", pads, border), WEIGHTS)
    assert_close(model, image(), interpret(twin, image()))


def test_quantization_operations_follow_their_definitions(tmp_path):
    body = """
    y_range = linear_quantize(x, -0.3, 1.1, bits = 8);
    y_narrow = min_max_linear_quantize(x, 0.2, 1.5, bits = 4, signed = true, symmetric = true);
    y_signed = zero_point_linear_quantize(x, 3, 0.005, bits = 8, signed = true, symmetric = false);
    y_symmetric = zero_point_linear_quantize(x, 0, 0.005, bits = 8, signed = true, symmetric = true);
    """
    x = image()

    def on_grid(low, high, steps):
        return (
            np.rint((x.clip(low, high) - low) / (high - low) * steps) / steps * (high - low) + low
        ).astype("f4")

    grids = [(-0.3, 1.1, 255), (0.2, 1.5, 14), (-131 * 0.005, 124 * 0.005, 255), (-0.635, 0.635, 254)]
    assert_close(write(tmp_path, SHAPE, body), x, [on_grid(*grid) for grid in grids])


def test_deconvolution_as_nnef_tools_writes_it(tmp_path):
    """Its input gets 32 bits, and its filter a flat list of scales for the second axis."""
    quantization = entry("x", 1.0) + entry("r", 1.0, -128, bits=32) + entry("y", 1.0)
    quantization += entry("w", [1.0, 3.0], [0, 0], symmetric=True)
    variables = {"w": np.int8([1, 1, 2, 2]).reshape(2, 2, 1, 1)}
    write(tmp_path, (1, 2, 1, 1), "r = relu(x); y = deconv(r, w);", variables, quantization)
    assert "Fallback" not in {type(layer).__name__ for layer in api.inspect(tmp_path).layers}
    assert_close(tmp_path, np.int8([4, 5]).reshape(1, 2, 1, 1), [np.int8([14, 42]).reshape(1, 2, 1, 1)])


def test_constant_of_zeros_may_have_scale_zero(tmp_path):
    quantization = entry("x", 1.0) + entry("y", 1.0) + entry("w", [0.0, 2.0], symmetric=True)
    write(tmp_path, (1, 1, 1, 1), "y = conv(x, w);", {"w": np.int8([0, 3]).reshape(2, 1, 1, 1)}, quantization)
    assert_close(tmp_path, np.full((1, 1, 1, 1), 4, np.int8), [np.int8([0, 24]).reshape(1, 2, 1, 1)])


def test_flat_list_of_bias_scales_runs_along_the_channels(tmp_path):
    variables = {"w": np.full((3, 1, 1, 1), 2, np.int8), "b": np.array([[10, 10, 10]], np.int32)}
    quantization = entry("x", 1.0) + entry("y", 1.0) + entry("w", [1.0, 2.0, 3.0], symmetric=True)
    quantization += entry("b", [1.0, 2.0, 3.0], [0, 0, 0], bits=32)
    write(tmp_path, (1, 1, 1, 1), "y = conv(x, w, b);", variables, quantization)
    assert_close(tmp_path, np.full((1, 1, 1, 1), 4, np.int8), [np.int8([18, 36, 54]).reshape(1, 3, 1, 1)])
