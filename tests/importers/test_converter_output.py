"""What TensorFlow's converter writes for common Keras layers, and how `--check` copes with it."""

import sys
from pathlib import Path

import numpy as np
import pytest

from tvm_cmsis_ext import api, frontend
from tvm_cmsis_ext.checking.stepwise import Stepper
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen.kernels import lanes
from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.layers import Lookup, Quantization
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_offloaded, assert_outputs

pytestmark = pytest.mark.relax

IMAGE = (1, 7, 6, 4)
CODES = np.arange(-128, 128, dtype=np.int8)


def apply(net, name, *inputs, sample=None, dtype=None, **options):
    output = net.tensor(inputs[0].sample if sample is None else sample, dtype or inputs[0].dtype)
    return net.operator(name, inputs, output, **options)


def checked(model, tmp_path, inputs=None, **options):
    path = Path(tmp_path, "model.tflite")
    path.write_bytes(model)
    return api.run(path, "host", inputs, check=True, samples=2, **options).check


def test_layer_normalization_runs_in_integers():
    net = Network()
    x = net.input((1, 9, 16))
    centred = net.binary("SUB", x, net.reduce("MEAN", x, [2], keep=True))
    real = net.convert(centred, "float32")
    squares = net.convert(apply(net, "SQUARE", real, sample=real.sample**2), "int8")
    variance = net.binary("ADD", net.reduce("MEAN", squares, [2], keep=True), net.constant(0.1))
    y = net.binary("MUL", centred, apply(net, "RSQRT", variance, sample=variance.sample**-0.5))
    assert_offloaded(net.module(y), ["Mean", "Subtract", "Lookup", "Mean", "Add", "InverseRoot", "Multiply"])
    assert_matches_tflm(net.build(y), "cortex-m55")


@pytest.mark.parametrize("name", ["ELU", "EXP", "LOG", "NEG", "RSQRT", "SQRT", "SQUARE"])
def test_a_float_function_between_conversions_is_a_table(name):
    net = Network()
    is_partial = name in ("LOG", "RSQRT", "SQRT")
    source = Quantization(float(np.float32(0.013)), -128 if is_partial else 9)
    real = net.convert(net.input((255,), quantization=source), "float32")
    y = net.convert(apply(net, name, real), "int8", Quantization(float(np.float32(0.031)), -20))
    assert_offloaded(net.module(y), ["Lookup"])
    assert_outputs(net.module(y), [CODES[None, 1:]], interpret(net.build(y), [CODES[None, 1:]]))


def test_a_tabulated_function_keeps_its_other_readers():
    net = Network()
    real = apply(net, "NEG", net.convert(net.input(IMAGE), "float32"))
    assert_matches_tflm(net.build(net.convert(real, "int8"), real))


def test_inverse_square_roots_match_tflm_on_every_code():
    net, outputs = Network(), []
    for scale in 10 ** net.rng.uniform(-5, 0, 40):
        x = net.input((256,), quantization=Quantization(float(np.float32(scale)), -128))
        outputs.append(apply(net, "RSQRT", x, sample=(np.arange(1, 257) * scale) ** -0.5))
    inputs = [CODES[None]] * len(outputs)
    assert_outputs(net.module(*outputs), inputs, interpret(net.build(), inputs))


def test_quantized_functions_that_tflm_lacks_match_litert(tmp_path):
    net = Network()
    x, positive = net.input((256,)), net.input((256,), quantization=Quantization(2**-5, -128))
    outputs = [apply(net, "GELU", x, approximate=flag) for flag in (False, True)]
    outputs += [apply(net, "EXP", x, sample=np.exp(x.sample)), apply(net, "SQRT", positive)]
    outputs.append(apply(net, "LOG", positive, sample=np.log(positive.sample)))
    assert all(isinstance(layer, Lookup) for layer in api.inspect(net.module(*outputs)).layers)
    assert checked(net.build(), tmp_path, [CODES, CODES]).largest_error == 0


def test_float_operators_that_tflm_lacks_match_litert(tmp_path):
    net = Network(dtype="float32")
    x = net.input(IMAGE)
    is_less = apply(net, "LESS", x, net.constant(1.0), dtype="bool")
    outputs = [apply(net, "GELU", x, approximate=flag) for flag in (False, True)]
    outputs += [
        apply(net, "POW", x, net.constant(1.7)),
        apply(net, "SELECT", is_less, x, outputs[0], dtype="float32"),
    ]
    outputs.append(apply(net, "LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=1.5, alpha=0.3, beta=0.75))
    outputs.append(net.move("REDUCE_PROD", x, x.sample.prod(3), [3]))
    outputs.append(net.move("REDUCE_MIN", x, x.sample.min(1), [1]))
    inputs = [net.rng.uniform(0.1, 2, IMAGE).astype("f")]
    assert checked(net.build(*outputs), tmp_path, inputs).largest_error < 2e-5


def test_a_softmax_of_two_classes_matches_tflm_on_every_lead():
    net, outputs = Network(), []
    for scale in 10 ** net.rng.uniform(-4, 0.5, 12):
        x = net.input((512, 2), quantization=Quantization(float(np.float32(scale)), 5))
        wide = net.tensor(x.sample, "int16", Quantization(2**-16, -32768))
        outputs += [net.softmax(x), net.operator("SOFTMAX", [x], wide, beta=0.7)]
    pairs = np.stack([np.tile(CODES, 2), np.repeat(CODES[[0, -1]], 256)], axis=1)
    inputs = [pairs[None]] * 12
    assert_outputs(net.module(*outputs), inputs, interpret(net.build(), inputs))


def test_a_quantized_state_can_be_filled():
    net = Network()
    x = net.input((1, 8))
    state = net.operator(
        "FILL", [net.integers([1, 8]), net.constant(0.5, x.quantization)], net.like(x, x.sample)
    )
    assert_matches_tflm(net.build(net.binary("ADD", x, state)))


def test_a_float_layer_has_its_macs_and_its_label():
    net = Network(dtype="float32")
    y = net.dense(net.pool("MAX_POOL_2D", net.conv(net.input(IMAGE), 5, 3, activation="RELU")), 2)
    layers = api.inspect(net.module(y)).layers
    assert [layer.macs for layer in layers if layer.macs] == [7 * 6 * 5 * 36, 9 * 5 * 2]
    assert layers[-1].label == f"tensor{y.index}"


def test_a_fallback_clips_what_it_has_just_stored():
    net = Network(1, "float32")
    assert_matches_tflm(net.build(net.pool("MAX_POOL_2D", net.input(IMAGE), 1, activation="RELU6")))


def test_a_formula_that_outgrows_the_registers_is_reported_as_c(monkeypatch):
    net = Network()
    module = net.module(net.binary("ADD", net.input(IMAGE), net.input(IMAGE)))
    assert api.compile(module, "cortex-m4").schedule[0].kernel.name == "dsp_add_s8"
    cramped = type("Cramped", (lanes.Thumb2,), {"machines": lanes.Thumb2.machines[:4]})
    monkeypatch.setattr(lanes, "_compilers", lambda *_: [cramped])
    assert api.compile(module, "cortex-m4").schedule[0].kernel.name == "portable_add_s8"


def dynamic_model():
    """Of any height and width, and stored with stale shapes."""
    net = Network()
    y = net.unary("LOGISTIC", net.conv(net.input(IMAGE), 5, 3))
    for tensor in net.graph.tensors:
        if not tensor.buffer:
            tensor.shape, tensor.shapeSignature = [1, 1, 1, tensor.shape[3]], [1, -1, -1, tensor.shape[3]]
    return net.build(y)


def test_another_input_shape_is_checked_with_litert(tmp_path):
    check = checked(dynamic_model(), tmp_path, input_shapes={0: (1, 9, 5, 4)})
    assert check.passed and check.largest_error == 0 and "LiteRT" in check.reference


def test_without_litert_the_check_names_its_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(Error, match="pip install ai-edge-litert"):
        checked(dynamic_model(), tmp_path, input_shapes={0: (1, 9, 5, 4)})


def test_operator_by_operator_the_arithmetic_is_still_tflms():
    net = Network()
    x = net.input((256,))
    outputs = [net.unary(name, x) for name in ("LOGISTIC", "TANH", "HARD_SWISH")] + [net.softmax(x)]
    values = Stepper(net.build(*outputs)).run([CODES])
    for output, expected in zip(outputs, interpret(net.build(), [CODES[None]]), strict=True):
        np.testing.assert_array_equal(values[output.index], expected[0])


def test_what_tflm_pads_wrongly_or_cannot_invoke_is_checked(tmp_path):
    net = Network()
    x = net.input(IMAGE, quantization=Quantization(0.25, 50))
    spread = net.move("SPACE_TO_BATCH_ND", x, np.zeros((6, 4, 3, 4)), [2, 3], [[1, 0], [1, 2]])
    assert checked(net.build(spread), tmp_path).passed
    net = Network()
    x = net.input((1, 9))
    index = net.operator("ARG_MAX", [x, net.integers(1)], net.tensor(np.zeros(1), "int64"), outputType=4)
    assert checked(net.build(index), tmp_path).passed


def test_a_refusal_names_the_rule_even_where_the_operator_arrives_in_parts():
    tiny = Quantization(1e-9, 0)
    net = Network(dtype="int16")
    wide_bias = net.conv(net.input((1, 3, 3, 2)), 2, quantization=tiny)
    x = net.input((1, 4), "int8")
    hard_swish = net.operator("HARD_SWISH", [x], net.tensor(x.sample, "int8", tiny))
    with pytest.raises(ModelError, match=r"(?s)2\^7 with an int64 bias.*below 128 times"):
        frontend.lower(net.module(wide_bias, hard_swish))
