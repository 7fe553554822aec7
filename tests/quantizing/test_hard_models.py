"""Models that one range for each tensor would ruin, from ONNX and from TFLite, on data that was not seen."""

import numpy as np
import pytest

import tvm_cmsis_ext
from tvm_cmsis_ext import Error

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")
twins = pytest.importorskip("float_twins")
TRAIN, TEST = 120, 24


@pytest.fixture(params=["OnnxTwin", "TFLiteTwin"])
def net(request):
    return getattr(twins, request.param)()


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: (random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)


def samples(*shape):
    values = np.random.default_rng(1).normal(size=(TRAIN + TEST, 1, *shape)).astype(np.float32)
    return values[:TRAIN], values[TRAIN:]


def measured(model, train, test, axis=None, **options):
    """The result, and the least ratio of signal to noise that the generated code reaches."""
    result, found = twins.quantized_outputs(model, train, test, **options)
    return result, np.min(twins.decibels(twins.float_outputs(model, test), found, axis))


def precisions(result):
    return {layer.precision for layer in result.layers_in_order}


@pytest.mark.parametrize("ceiling", [np.inf, 6])
def test_channels_of_unlike_ranges_cost_no_wider_type(net, normal, ceiling, tmp_path):
    first, second = np.geomspace(1e-3, 1, 8), np.geomspace(1, 1e-3, 8)
    x = net.conv(net.input(1, 6, 6, 3), normal(8, 3, 3, 3) * first[:, None, None, None], 0, ceiling)
    x = net.conv(x, normal(8, 3, 3, 1) * (second / first)[:, None, None, None], 0, ceiling, groups=8)
    x = net.apply("Add", x, net.conv(x, normal(8, 1, 1, 8) * second[:, None, None, None] / second))
    result, ratio = measured(net.save(tmp_path, net.conv(x, normal(4, 1, 1, 8) / second)), *samples(6, 6, 3))
    assert ratio > 26 and precisions(result) == {"int8"}


@pytest.mark.parametrize("is_silu", [False, True])
def test_channels_of_unlike_ranges_around_a_curve_and_a_gate(net, normal, is_silu, tmp_path):
    ranges = np.geomspace(0.05, 50, 8)
    x = net.conv(net.input(1, 6, 6, 3), normal(8, 3, 3, 3) * ranges[:, None, None, None])
    x = net.apply("Mul", x, net.apply("Sigmoid", x)) if is_silu else net.apply("HardSwish", x)
    gate = net.conv(net.mean(x, keep=True), normal(8, 1, 1, 8) / ranges, np.linspace(-4, 1, 8))
    x = net.conv(net.apply("Mul", x, net.apply("Sigmoid", gate)), normal(4, 1, 1, 8) / ranges**1.5)
    assert measured(net.save(tmp_path, x), *samples(6, 6, 3))[1] > 22


def test_an_input_in_unlike_units_stays_wide(net, normal, tmp_path):
    units, means = np.float32([1e-3, 1, 40, 1e5, 0.1, 3]), np.float32([0, 20, 0, 3e5, 1, 0])
    x = net.apply("Div", net.apply("Sub", net.input(1, 6), means), units)
    model = net.save(tmp_path, net.dense(net.dense(x, normal(16, 6), 0.1, np.inf), normal(2, 16)))
    result, ratio = measured(model, *(each * units + means for each in samples(6)))
    assert (
        ratio > 28 and result.graph.inputs[0].dtype == "float32" and result.graph.outputs[0].dtype == "int8"
    )
    assert "Input 0 stays float32: one int8 scale cannot hold it." in result.notes


def test_an_output_of_pixels_and_scores_stays_wide(net, normal, tmp_path):
    x = net.dense(net.input(1, 6), normal(16, 6), 0.1, np.inf)
    boxes = net.apply(
        "Add", net.apply("Mul", net.dense(x, normal(4, 16)), 60.0), np.float32([80, 160, 240, 320])
    )
    model = net.save(tmp_path, net.join([boxes, net.apply("Sigmoid", net.dense(x, normal(3, 16)))]))
    result, ratio = measured(model, *samples(6), axis=(0, 1))
    assert ratio > 22 and result.graph.outputs[0].dtype != "int8"
    assert result.signal_to_noise[0] == pytest.approx(ratio, abs=4)


def test_a_power_is_not_rounded_before_its_logarithm(net, normal, tmp_path):
    x = net.dense(net.input(1, 16), normal(12, 16))
    bands = net.dense(net.apply("Mul", x, x), np.kron(np.eye(4), np.ones(3)))
    model = net.save(tmp_path, net.dense(net.apply("Log", net.apply("Add", bands, 1e-6)), normal(3, 4)))
    train, test = (
        each * np.geomspace(0.05, 1, len(each), dtype="float32")[:, None, None] for each in samples(16)
    )
    assert measured(model, train, test)[1] > 22


@pytest.mark.parametrize("outlier", [30, 1e4])
def test_an_outlier_sets_no_range_and_raises_no_score(net, normal, outlier, tmp_path):
    model = net.save(
        tmp_path, net.dense(net.dense(net.input(1, 8), normal(16, 8), 0.1, np.inf), normal(1, 16))
    )
    train, test = samples(8)
    train[7, 0, 2] = outlier
    result, ratio = measured(model, train, test)
    assert ratio > 28 and result.signal_to_noise[0] == pytest.approx(ratio, abs=4)
    assert "sample 7." in result.notes[0] and precisions(result) == {"int8"}


@pytest.mark.parametrize("activations", ["int8", "int16"])
def test_a_zero_or_faint_filter_keeps_its_bias(net, normal, activations, tmp_path):
    weights, bias = normal(4, 8) * np.float32([1, 0, 1e-12, 1])[:, None], np.float32([0, 2, -1.5, 0])
    model = net.save(tmp_path, net.dense(net.input(1, 8), weights, bias))
    result, found = twins.quantized_outputs(model, *samples(8), activations=activations)
    assert abs(found[:, 0, 1:3] - bias[1:3]).max() <= result.graph.outputs[0].scale
    assert precisions(result) == {activations}


def classifier(net, normal, folder):
    """Deep enough that the errors of 4-bit weights add up to other classes."""
    x = net.input(1, 24)
    for _ in range(8):
        x = net.dense(x, np.linalg.qr(normal(24, 24))[0])
    return net.save(folder, x)


def test_a_ruined_model_is_not_written(net, normal, tmp_path):
    model = classifier(net, normal, tmp_path)
    with pytest.raises(Error, match=r"would be ruined.* Leave out --weights int4"):
        tvm_cmsis_ext.quantize(model, samples(24)[0], model.with_stem("quantized"), weights="int4")
    assert list(tmp_path.iterdir()) == [model]


def test_int4_goes_only_as_far_as_the_loss_allows(net, normal, tmp_path):
    model, (train, _) = classifier(net, normal, tmp_path), samples(24)
    loose, tight = (
        tvm_cmsis_ext.quantize(model, train, model.with_stem("quantized"), weights="int4", max_loss=points)
        for points in (100, 3)
    )
    assert {layer.weights for layer in loose.layers_in_order} == {None, "int4"}
    assert tight.agreement.share >= 0.97 > loose.agreement.share
    assert "int8" in {layer.weights for layer in tight.layers_in_order}
