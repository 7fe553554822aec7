"""The methods of quantizing, each on its own: what must stay exact does, and what should gain does."""

import numpy as np
import pytest
from tflite_cases import CASES, Bench

from tvm_cmsis_ext.checking import tflm
from tvm_cmsis_ext.importers.tflite.operators import ANY
from tvm_cmsis_ext.importers.tflite.operators import OPERATORS as COMPILED
from tvm_cmsis_ext.quantizing import data, weights
from tvm_cmsis_ext.quantizing.channels import Channels
from tvm_cmsis_ext.quantizing.curves import curves_of, with_open_curves
from tvm_cmsis_ext.quantizing.equalizing import equalized
from tvm_cmsis_ext.quantizing.format import Runner
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.preparing import prepared
from tvm_cmsis_ext.quantizing.ranges import fitted, ranges_of
from tvm_cmsis_ext.quantizing.statistics import Extremes, observed
from tvm_cmsis_ext.quantizing.tflite.operators import OPERATORS
from tvm_cmsis_ext.testing import random_model
from tvm_cmsis_ext.testing.random_graphs import STEPS

pytestmark = pytest.mark.relax
onnx_models = pytest.importorskip("onnx_models")
twins = pytest.importorskip("float_twins")
FORMATS = {
    name: pytest.importorskip(f"tvm_cmsis_ext.quantizing{name}").FORMAT for name in (".onnx", ".tflite")
}


def studied(path, feeds=None):
    """The format, the network with all its curves open, those, its statistics, and its samples."""
    form, random = FORMATS[path.suffix](path, {}), np.random.default_rng(0)
    ports = [form.network.tensors[name] for name in form.network.inputs]
    samples = [
        {
            port.name: random.normal(size=port.shape).astype("f4")
            if port.dtype == "float32"
            else feeds[place][-1]
            for place, port in enumerate(ports)
        }
        for _ in range(20)
    ]
    network = prepared(form, form.network, samples)
    curves = list(curves_of(network))
    opened = with_open_curves(network, curves, form.mixes_precisions)
    channels = Channels(opened, curves)
    axes = {name: channels.axis(name) for name in network.activations(network.tensors)}
    statistics = observed(network, axes, Runner(form, Plan(network), axes)(samples), len(samples))
    return form, network, curves, statistics, samples


def assert_factors_change_nothing(path):
    """Returns whether there were any."""
    form, network, curves, statistics, samples = studied(path)
    changed, _ = equalized(form, network, curves, statistics)
    (other := path.with_stem("equalized")).write_bytes(form.write(Plan(changed)))
    given = np.stack([each[network.inputs[0]] for each in samples])
    exact = twins.float_outputs(path, given)
    assert twins.decibels(exact, twins.float_outputs(other, given)) > 60 or not exact.var()
    return any(not np.array_equal(changed.array(name), network.array(name)) for name in network.weighted)


def test_factors_change_no_output_of_random_tflite_graphs(tmp_path):
    found, in_float = [], [step for step in STEPS if "quantize" not in step.lower()]
    for seed in range(40):
        (path := tmp_path / "float.tflite").write_bytes(
            random_model(seed, 8, "float32", in_float, shape=(1, 6, 5, 4))
        )
        if len(FORMATS[".tflite"](path, {}).network.inputs) == 1:
            found.append(assert_factors_change_nothing(path))
    assert sum(found) > 10


@pytest.mark.parametrize(
    ("between", "passes"),
    [
        (lambda net, x: net.MaxPool(net.LeakyRelu(x), kernel_shape=[2, 2]), True),
        (lambda net, x: net.Clip(x, 0.0, 6.0), True),
        (lambda net, x: net.Clip(x, -1.0, 2.0), False),
        (lambda net, x: net.Add(x, net.weights(4, 1, 1)), True),
        (
            lambda net, x: net.Mul(
                net.Relu(x), net.HardSigmoid(net.conv(net.GlobalAveragePool(x), 4, 4, 1, 1))
            ),
            True,
        ),
        (lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1]), True),
        (lambda net, x: net.Pad(x, [0, 0, 1, 1, 0, 0, 1, 1], 0.5), False),
        (lambda net, x: net.Add(x, net.Pad(net.conv(x, 4, 2, 1, 1), [0, 1, 0, 0, 0, 1, 0, 0])), True),
        (lambda net, x: net.Slice(x, [-1], [-9], [1], [-1]), False),
        (lambda net, x: net.Concat(*net.Split(x, axis=1, outputs=2)[::-1], axis=1), True),
        (lambda net, x: net.Concat(x, net.conv(x, 4, 4, 1, 1), axis=2), True),
        (lambda net, x: net.Transpose(x, perm=[0, 2, 1, 3]), False),
        (
            lambda net, x: net.Reshape(
                net.Transpose(net.Reshape(x, [1, 2, 2, 4, 4]), perm=[0, 2, 1, 3, 4]), [1, 4, 4, 4]
            ),
            False,
        ),
        (lambda net, x: net.ConvTranspose(x, net.weights(4, 4, 2, 2), strides=[2, 2]), True),
        (lambda net, x: net.Softmax(x, axis=1), False),
    ],
)
def test_factors_pass_only_the_onnx_operators_that_they_can(between, passes, tmp_path):
    net = onnx_models.Net(opset=14)
    x = net.conv(between(net, net.conv(net.input(1, 3, 4, 4), 3, 4, 1, 1)), 4, 2, 1, 1)
    assert assert_factors_change_nothing(net.save(tmp_path / "float.onnx", x)) == passes


@pytest.mark.parametrize(
    "name", [name for name, entry in OPERATORS.items() if entry.precisions and name != "SPACE_TO_BATCH_ND"]
)
def test_tflm_runs_each_operator_in_each_precision_that_is_listed(name, tmp_path):
    """Not SPACE_TO_BATCH_ND, which TFLM pads with what its memory held."""
    net = Bench()
    net.start(name, "float32", "int32" if name.startswith("ARG") else "float32", False)
    options = {option: values[0] for option, values in COMPILED[name].options.items() if values is not ANY}
    outputs = list(CASES[name](net, **options))
    net.model.operatorCodes[0].version = 2 if name == "BROADCAST_TO" else 1  # LiteRT has no first
    (path := tmp_path / "float.tflite").write_bytes(net.build(*outputs))
    form, network, _, statistics, samples = studied(path, net.feeds)
    exact = tflm.interpret(
        path.read_bytes(), [np.stack([each[port] for each in samples]) for port in network.inputs]
    )
    for precision in OPERATORS[name].precisions:
        ranges = ranges_of(network, statistics.extremes)
        plan = Plan(network, dict.fromkeys(ranges, precision), ranges)
        stored = {each: weights.rounded(plan, each, "int8", statistics, form) for each in network.weighted}
        given = [plan.port(port).codes(np.stack([each[port] for each in samples])) for port in network.inputs]
        found = tflm.interpret(form.write(Plan(network, plan.precisions, ranges, stored)), given)
        for output, wanted, codes in zip(network.outputs, exact, found, strict=True):
            noise = np.square(wanted - plan.port(output).real(codes)).mean()
            assert noise <= wanted.var() * (0.1 if name.startswith("ARG") else 0.01)


def test_weights_make_up_for_each_other_and_the_bias_for_their_mean(tmp_path):
    """The second layer's inputs go together, and have a mean."""
    net = onnx_models.Net(opset=14)
    hidden = net.Gemm(net.input(8, 4), net.weights(80, 4), np.full(80, 3.0), transB=1)
    form, network, _, statistics, samples = studied(
        net.save(tmp_path / "float.onnx", net.dense(hidden, 80, 6))
    )
    last, plan = network.operators[-1], Plan(network, {}, ranges_of(network, statistics.extremes))
    x = np.concatenate([run[hidden] for run in Runner(form, plan, [hidden])(samples)])
    errors = []
    for seen in (None, statistics):
        rounded = weights.rounded(plan, last.inputs[1], "int4", seen, form)
        changes = weights.real_values(network, last.inputs[1], rounded) - network.array(last.inputs[1])
        errors.append(x @ changes.T + rounded.biases[last.inputs[2]] - network.array(last.inputs[2]))
    assert errors[1].var() < errors[0].var(axis=0).mean() / 10 and abs(errors[1].mean(axis=0)).max() < 1e-4


def test_a_range_reaches_past_few_samples_and_stops_at_a_bound():
    peaks = np.random.default_rng(0).normal(size=(100, 1))
    (low,), (high,) = fitted(Extremes(peaks.clip(-1, 0), peaks.clip(0), values=1))
    assert low == -1 and 3.3 < high < 6


def test_what_only_a_relu_sees_has_no_codes_below_zero(tmp_path):
    net = onnx_models.Net(opset=14)
    x = net.conv(net.input(1, 2, 4, 4), 2, 3, 1, 1)
    path = net.save(tmp_path / "float.onnx", net.Relu(net.MaxPool(x, kernel_shape=[2, 2])))
    _, network, _, statistics, _ = studied(path)
    assert ranges_of(network, statistics.extremes)[x]["int8"].zero_point == -128


def test_peaks_that_many_samples_have_are_no_outliers():
    values = np.random.default_rng(0).normal(size=(200, 30)).astype(np.float32)
    values[range(0, 120, 4), range(30)] = 100
    split = data.split([values], are_consecutive=False)
    assert not split.outliers and sorted(split.fitted + split.held_out) == list(range(200))
