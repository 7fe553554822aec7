"""Curves with a scale for each channel, from a layer's sums or from codes, against onnxruntime."""

# ruff: noqa: E402
import itertools

import numpy as np
import pytest

pytestmark = pytest.mark.relax
pytest.importorskip("onnx")

from qdq_models import WEIGHTED, QdqNet, kinds_in

CORES = ("host", "cortex-m55", "cortex-m4", "cortex-m0")
CHANNELS = 12
CURVES = {
    "hard_swish": lambda net, x: net.HardSwish(x),
    "gated_by_hard_sigmoid": lambda net, x: net.Mul(x, net.HardSigmoid(x, alpha=1 / 6)),
    "silu": lambda net, x: net.Mul(x, net.Sigmoid(x)),
    "gelu": lambda net, x: net.Gelu(x),
    "mish": lambda net, x: net.Mul(x, net.Tanh(net.Softplus(x))),
    "leaky_relu": lambda net, x: net.LeakyRelu(x, alpha=0.1),
    "sigmoid": lambda net, x: net.Sigmoid(x),
    "hard_sigmoid": lambda net, x: net.HardSigmoid(x, alpha=1 / 6),
    "tanh": lambda net, x: net.Tanh(x),
    "elu": lambda net, x: net.Elu(x),
    "relu": lambda net, x: net.Relu(x),
    "relu6": lambda net, x: net.Clip(x, 0.0, 6.0),
    "prelu": lambda net, x: net.PRelu(x, np.linspace(-0.3, 0.9, CHANNELS).reshape(-1, 1, 1)),
    "steep_prelu": lambda net, x: net.PRelu(x, np.linspace(0.001, 1.5, CHANNELS).reshape(-1, 1, 1)),
}
ONE_OF_EACH_SHAPE = ("hard_swish", "silu", "tanh", "relu6", "prelu")


def curves_for(cpu):
    return [CURVES[name] for name in (CURVES if cpu == "host" else ONE_OF_EACH_SHAPE)]


def shapes_in(program):
    return {type(entry.layer.shape).__name__ for entry in program.schedule if hasattr(entry.layer, "varying")}


@pytest.mark.parametrize(
    ("source", "result", "cpu"),
    [*itertools.product(["int8"], ["int8", "int16"], CORES), ("int16", "int8", "cortex-m55")],
)
def test_each_curve_is_computed_from_the_sums(tmp_path, source, result, cpu):
    net = QdqNet()
    x = net.source(source, 1, 8, 5, 7)
    for curve in curves_for(cpu):
        net.quantized(net.levelled(curve(net, net.weighted("Conv", x, CHANNELS, 8, 1, 1))), result)
    assert kinds_in(net.checked_run(tmp_path, cpu)) == {"Conv2D", "Curve", "Minimum"}


def test_a_clip_to_few_int16_codes_lets_a_gate_work_in_halfwords(tmp_path):
    net = QdqNet()
    x = net.source("int8", 1, 8, 5, 7)
    for name in ("hard_swish", "silu"):
        y = net.levelled(CURVES[name](net, net.weighted("Conv", x, CHANNELS, 8, 1, 1)), least=1.5)
        net.results.append(net.QuantizeLinear(net.Clip(y, -1.0, 1.0), np.float32(2**-9), np.int16(0)))
    program = net.checked_run(tmp_path, "cortex-m55")
    assert kinds_in(program) == {"Conv2D", "Curve"} and shapes_in(program) == {"Gated"}
    sweeps = [
        entry.kernel.trial.routines.values() for entry in program.schedule if "curve" in entry.kernel.name
    ]
    assert all("vqshl.s16" in routine.listing("f", program.cpu) for (routine,) in sweeps)


def test_a_jump_is_never_moved_by_rounding_the_sums(tmp_path):
    """Few inputs would meet it, so no run could be trusted to show that."""
    net = QdqNet()
    x = net.weighted("Conv", net.source("int16", 1, 8, 5, 7), 600, 8, 1, 1)
    net.quantized(net.ThresholdedRelu(x), "int8")
    assert "Curve" not in kinds_in(net.checked_run(tmp_path, "host"))


def test_the_wide_tensor_before_a_curve_is_never_whole(tmp_path):
    net = QdqNet()
    x = net.weighted("Conv", net.source("int8", 1, 1, 64, 16), 32, 1, 3, 3, pads=[1] * 4)
    net.quantized(net.levelled(net.HardSwish(x)), "int8")
    assert net.checked_run(tmp_path, "host", channels_last=True).arena_bytes < 1.25 * 64 * 16 * 32


@pytest.mark.parametrize("cpu", CORES)
def test_a_curve_follows_each_kind_of_weighted_layer(tmp_path, cpu):
    net = QdqNet()
    image, sequence = net.source("int8", 1, 12, 7, 9), net.source("int8", 1, 12, 21)
    vectors, steps = net.source("int8", 3, 40), net.source("int8", 1, 5, 16)
    for x, axis in [
        (net.weighted("Conv", image, 16, 12, 3, 3, pads=[1] * 4), 1),
        (net.weighted("Conv", image, 12, 1, 3, 3, group=12, pads=[1] * 4), 1),
        (net.weighted("Conv", image, 9, 4, 1, 3, group=3, strides=[2, 2]), 1),
        (net.weighted("ConvTranspose", image, 12, 5, 2, 2, axis=1, strides=[2, 2]), 1),
        (net.weighted("Conv", sequence, 12, 1, 7, group=12), 1),
        (net.weighted("Gemm", vectors, 21, 40, largest=7, transB=1), 1),
        (net.weighted("MatMul", steps, 16, 10, axis=1), 2),
    ]:
        net.quantized(net.levelled(net.HardSwish(x), axis), "int8")
    program = net.checked_run(tmp_path, cpu, ram="min")
    assert kinds_in(program) <= {*WEIGHTED, "Curve", "Interleave"} and shapes_in(program) == {"Gated"}
    assert cpu == "host" or not [entry for entry in program.schedule if "portable_conv" in entry.kernel.name]


@pytest.mark.parametrize("cpu", CORES)
def test_a_chain_on_codes_is_one_layer(tmp_path, cpu):
    net, chains = QdqNet(), 0
    gains = (np.geomspace(0.05, 10, CHANNELS) * np.resize([1, 1, -1], CHANNELS)).reshape(-1, 1, 1)
    pairs = ("int8", "int16"), ("int16", "int8"), ("int8", "int8"), ("int16", "int16")
    for source, result in pairs if cpu == "host" else [pairs[cpu == "cortex-m55"]]:
        x = net.source(source, 1, CHANNELS, 4, 6)
        moved = net.Add(net.Mul(x, gains), net.weights(CHANNELS, 1, 1))
        for y in (net.HardSwish(moved), CURVES["prelu"](net, moved), CURVES["silu"](net, x)):
            net.quantized(net.levelled(y), result)
        net.quantized(moved, result)
        chains += 4
    program = net.checked_run(tmp_path, cpu)
    computing = [entry for entry in program.schedule if type(entry.layer).__name__ != "Transpose"]
    assert kinds_in(program) <= {"Curve", "Conv2D"} and len(computing) == chains


@pytest.mark.parametrize("cpu", CORES)
def test_any_function_of_int16_codes_is_within_a_step_on_each(tmp_path, cpu):
    net = QdqNet()
    x = net.source("int16", 1, 2**16 if cpu == "host" else 2**8, scale=20.0)
    codes = np.arange(-(2**15), 2**15) if cpu == "host" else np.arange(-4, 252) ** 2 // 2
    net.feeds = dict.fromkeys(net.feeds, codes.astype(np.int16)[None])
    others = net.Sqrt(x), net.Gelu(x), net.Sigmoid(net.Mul(x, 100.0)), net.Exp(net.Neg(net.Abs(x)))
    for y in (net.Log(x), *others * (cpu == "host")):
        for result in ("int8", "int16"):
            net.quantized(y, result)
    assert kinds_in(net.checked_run(tmp_path, cpu, inputs=list(net.feeds.values()))) == {"Curve"}
