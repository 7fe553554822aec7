"""In Relay: int16 layers with zero points, and what is said of operators that no pattern takes."""

import pytest

relay = pytest.importorskip("tvm.relay", reason="needs the Relay environment")

import relay_models as m  # noqa: E402

import tvm_cmsis_ext  # noqa: E402
from tvm_cmsis_ext.errors import ModelError  # noqa: E402
from tvm_cmsis_ext.testing import assert_offloaded, assert_outputs  # noqa: E402

SCALE, ZERO = m.ends((0.125, 0))


def zero(point):
    return m.const(point, "int32")


def dense(x, input_zero=0, sums="int64"):
    weights = m.const(m.codes((5, 24)), "int8")
    return relay.qnn.dense(x, weights, zero(input_zero), zero(0), SCALE, SCALE, 5, sums)


def conv(x, input_zero=0, sums="int32"):
    weights, attrs = m.const(m.codes((3, 2, 4, 5)), "int8"), {"data_layout": "NHWC", "kernel_layout": "HWIO"}
    arguments = x, weights, zero(input_zero), zero(0), SCALE, SCALE, (3, 2), 5
    return relay.qnn.conv2d(*arguments, padding=1, out_dtype=sums, **attrs)


def int16(sums, output_zero=0):
    return relay.qnn.requantize(sums, m.const(2**-6), ZERO, m.const(16), zero(output_zero), out_dtype="int16")


def real(x):
    return relay.qnn.dequantize(x, SCALE, ZERO)


def assert_values_are_tvms(mod, cpu="host"):
    inputs = [codes // 2 for codes in m.inputs_for(mod)]  # TVM subtracts the zero point in 16 bits
    return assert_outputs(mod, inputs, m.evaluated(mod, inputs), cpu, tolerance=1)


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4"])
def test_an_int16_dense_layer_with_an_input_zero_point_is_offloaded(cpu):
    x = m.image((3, 24), "int16")
    biased = relay.nn.bias_add(dense(x, -9000, "int32"), m.const([7, -90000, 0, 1, 5000], "int32"))
    mod = m.module(int16(dense(x, -9000)), int16(biased))
    assert_offloaded(mod, ["FullyConnected"] * 2)
    assert assert_values_are_tvms(mod, cpu).program.graph.inputs[0].zero_point == -9000


def test_other_int16_zero_points_fall_back():
    rows, image = m.image((3, 24), "int16"), m.image(dtype="int16", name="y")
    mod = m.module(int16(dense(rows, 900), 50), int16(conv(image, -700, "int64")))
    assert_offloaded(mod, [], left=["qnn.dense", "qnn.conv2d"])
    assert_values_are_tvms(mod)


REASONS = {
    "Found no qnn.requantize after qnn.conv2d.": conv,
    "Found nn.relu in place of qnn.requantize after qnn.conv2d.": lambda x: relay.nn.relu(conv(x)),
    "Found no cast before nn.avg_pool2d.": lambda x: relay.nn.avg_pool2d(x, (2, 2), layout="NHWC"),
    "Found no qnn.quantize after nn.softmax.": lambda x: relay.nn.softmax(real(x)),
    "only when written as qnn.add.": lambda x: real(x) + real(x),
    "qnn.dequantize, nn.leaky_relu, qnn.quantize": lambda x: relay.qnn.leaky_relu(x, 0.1, *[SCALE, ZERO] * 2),
    "There is no integer kernel for abs.": relay.abs,
}


@pytest.mark.parametrize("cause", REASONS)
def test_the_reason_names_the_cause(cause):
    (layer,) = tvm_cmsis_ext.inspect(m.module(REASONS[cause](m.image()))).layers
    assert cause in layer.reason


@pytest.mark.parametrize(
    "cause, body",
    [
        (r"^sort .*float32 \[4\]", lambda: relay.sort(m.image((4,), "float32"))),
        (r"^exp .*float16", lambda: relay.exp(m.image((4,), "float16"))),
        (
            "Scales and zero points are constants",
            lambda: relay.qnn.add(*[m.image()] * 2, m.image((), "float32", "s"), ZERO, *[SCALE, ZERO] * 2),
        ),
    ],
)
def test_a_refusal_names_the_cause_and_nothing_inside_tvm(cause, body):
    with pytest.raises(ModelError, match=cause) as refusal:
        tvm_cmsis_ext.inspect(m.module(body()))
    assert not any(word in str(refusal.value) for word in ("Error", "Check failed", "#[version", "tir."))
