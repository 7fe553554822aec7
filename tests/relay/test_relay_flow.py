"""Whole Relay modules: TVM's own build, the fallback on a microcontroller, and the files that are loaded."""

import numpy as np
import pytest

relay = pytest.importorskip("tvm.relay", reason="needs the Relay environment")

import relay_models as m  # noqa: E402
import tvm  # noqa: E402
from tvm.contrib import graph_executor  # noqa: E402

import tvm_cmsis_ext  # noqa: E402
from tvm_cmsis_ext.errors import ModelError  # noqa: E402
from tvm_cmsis_ext.layers import Fallback  # noqa: E402
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_offloaded, assert_outputs  # noqa: E402


def mixed():
    """Two offloaded regions, one of two results and one of a tuple, with TVM's operators between them."""
    y = m.conv(m.image(), padding=1)
    pooled = m.max_pool(y)
    joined = relay.concatenate([relay.abs(pooled), relay.reverse(pooled, 1)], 3)
    return m.module(m.binary(relay.qnn.add, joined, m.const(m.codes(10), "int8")), relay.negative(y))


def test_a_mixed_module_runs_on_corstone_300():
    mod = mixed()
    inputs = m.inputs_for(mod)
    assert_offloaded(mod, ["Conv2D", "MaxPool", "Concatenate", "Add"], left=["abs", "reverse", "negative"])
    assert_outputs(mod, inputs, m.evaluated(mod, inputs), "cortex-m55", tolerance=1)


def by_graph_executor(mod, inputs, path):
    relay.build(mod, "llvm").export_library(path)
    executor = graph_executor.GraphModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))
    executor.run(x=inputs[0])
    return [executor.get_output(index) for index in range(2)]


def by_aot_executor(mod, inputs, path):
    relay.build(mod, "llvm", executor=relay.backend.Executor("aot")).export_library(path)
    executor = tvm.runtime.executor.AotModule(tvm.runtime.load_module(path)["default"](tvm.cpu()))
    executor.run(x=inputs[0])
    return [executor.get_output(index) for index in range(2)]


def by_virtual_machine(mod, inputs, path):
    relay.vm.compile(mod, "llvm").mod.export_library(path)
    return tvm.runtime.vm.VirtualMachine(tvm.runtime.load_module(path), tvm.cpu()).run(*inputs)


@pytest.mark.parametrize("execute", [by_graph_executor, by_aot_executor, by_virtual_machine])
def test_tvms_own_build_runs_our_code(execute, tmp_path):
    mod = mixed()
    inputs = m.inputs_for(mod)
    results = execute(tvm_cmsis_ext.partition_for_cmsisnn(mod), inputs, str(tmp_path / "model.so"))
    assert_outputs(mod, inputs, [each.numpy() for each in results])


def test_float_constants_survive_exactly():
    x, values = m.image((64,), "float32"), np.random.default_rng(0).normal(size=64).astype(np.float32)
    scalar, slope = np.float32(1.00000012), np.float32(0.123456791)
    mod = m.module(x * m.const(values), x * m.const(scalar), relay.nn.leaky_relu(-x, float(slope)))
    ones = np.ones(64, np.float32)
    assert_outputs(mod, [ones], [values, ones * scalar, -ones * slope])


def test_a_clip_after_a_window_of_one_cell_sees_its_result():
    x = m.image(dtype="float32")
    mod = m.module(relay.clip(m.max_pool(x, pool_size=1, strides=1), 0, 1))
    (values,) = m.inputs_for(mod)
    assert_outputs(mod, [values], [values.clip(0, 1)])


def test_a_lone_clip_of_floats_falls_back():
    assert_offloaded(m.module(relay.clip(m.image(dtype="float32"), 0, 6)), [], left=["clip"])


def test_fallback_operators_build_without_warnings_and_match_tvm():
    x = m.image((1, 7, 6, 4), "float32", name="output")  # a name that the C function uses too
    weights, ones = m.const(m.codes((3, 3, 4, 5)) / 100), m.const(np.arange(1, 6))
    y = relay.nn.conv2d(x, weights, padding=1, data_layout="NHWC", kernel_layout="HWIO")
    y = relay.nn.batch_norm(y, ones, ones, ones, ones, axis=3)[0]
    left, right = relay.split(relay.nn.dropout(y), 2, axis=2)
    mod = m.module(
        relay.nn.softmax(relay.abs(left)),
        relay.mean(right, [1]),
        relay.argmax(y, 3),
        relay.greater(left, right),
    )
    inputs, toolchain = m.inputs_for(mod), tvm_cmsis_ext.Toolchain(flags=("-Wall", "-Wextra", "-Werror"))
    run = tvm_cmsis_ext.run(mod, "cortex-m4", inputs, toolchain=toolchain, profile=False)
    for actual, expected in zip(run.outputs, m.evaluated(mod, inputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "alloc" not in run.program.files["model.c"].lower()


@pytest.mark.parametrize(
    "body, cause",
    [
        (lambda x: relay.If(relay.any(relay.greater(x, x)), x, -x), "If cannot be compiled"),
        (relay.argwhere, "fixed, positive length"),
        (relay.sort, "sort"),
    ],
)
def test_what_plain_c_cannot_do_is_refused(body, cause):
    with pytest.raises(ModelError, match=cause):
        tvm_cmsis_ext.inspect(m.module(body(m.image((4,), "float32"))))


SAVED = {
    "model.json": tvm.ir.save_json,
    "function.json": lambda mod: tvm.ir.save_json(mod["main"]),
    "model.relay": lambda mod: mod.astext(),
    "partitioned.relay": lambda mod: tvm_cmsis_ext.partition_for_cmsisnn(mod).astext(),
    "windows.txt": lambda mod: "\ufeff" + mod.astext().replace("\n", "\r\n"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_module_runs_as_the_module_does(name, tmp_path):
    mod = mixed()
    (tmp_path / name).write_bytes(SAVED[name](mod).encode())
    inputs = m.inputs_for(mod)
    assert_outputs(tmp_path / name, inputs, tvm_cmsis_ext.run(mod, "host", inputs).outputs)


def test_text_with_names_from_a_converter_is_read(tmp_path):
    first, second = m.image(name="serving/input:0"), m.image((4,), name="serving_input_0")
    (tmp_path / "model.relay").write_text(m.module(relay.maximum(first, second)).astext())
    assert [each.shape for each in tvm_cmsis_ext.inspect(tmp_path / "model.relay").inputs] == [
        (1, 7, 6, 4),
        (4,),
    ]


def test_a_saved_module_takes_input_shapes(tmp_path):
    (tmp_path / "model.relay").write_text("def @main(%x: Tensor[(?, ?), float32]) { abs(%x) }")
    with pytest.raises(ModelError, match="--input-shape"):
        tvm_cmsis_ext.inspect(tmp_path / "model.relay")
    assert tvm_cmsis_ext.inspect(tmp_path / "model.relay", input_shapes={"x": (2, 3)}).outputs[0].shape == (
        2,
        3,
    )


@pytest.mark.parametrize(
    "text, cause",
    [
        (lambda: str(mixed()), "show_meta_data"),
        (lambda: tvm.ir.save_json(mixed())[:900], "not a valid Relay module"),
        (lambda: '{"name": "settings"}', "not a valid Relay module"),
        (lambda: "def @main(%x: Tensor[(4), int8]) {\n abs(%x }", "line 2"),
        (lambda: "def @main(%x: Tensor[(4), int8], %y: Tensor[(3), int8]) { add(%x, %y) }", "broadcast"),
        (lambda: "def @other(%x: Tensor[(4), int8]) { %x }", "called main"),
    ],
)
def test_a_bad_saved_module_is_named(text, cause, tmp_path):
    (tmp_path / "model.txt").write_text(text())
    with pytest.raises(ModelError, match=cause):
        tvm_cmsis_ext.inspect(tmp_path / "model.txt")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_conversions_that_replace_tvms_match_tflm(dtype):
    net = Network(seed=3, dtype=dtype)
    x = net.input((2, 6, 5, 4))
    outputs = [
        net.softmax(x, beta=0.3),
        net.dense(x, 5, "RELU6", per_channel=True),
        net.dense(x, 3, flatten=True, bias=False),
        net.conv(x, 3, 3, bias="int32", activation="RELU_N1_TO_1"),
        net.depthwise(x, 2, bias=False),
        net.pool("AVERAGE_POOL_2D", x, 3, 2, "SAME", "RELU6"),
        net.transpose_conv(x, 3, activation="RELU"),
        net.move("REVERSE_V2", x, x.sample, [1, 2]),
        net.unary("RELU", x),
        net.unary("RELU6", x),
        net.matmul(x, net.input((6, 3, 4)), adjoint_y=True),
        net.slice(x, [slice(None), slice(None, None, -2), slice(1, 4), slice(None)]),
        net.resize("RESIZE_NEAREST_NEIGHBOR", x, (11, 9), alignCorners=True),
    ]
    assert_matches_tflm(net.build(*outputs))


def test_an_operator_kept_in_float_is_not_taken_for_an_integer_layer():
    net = Network(seed=4)
    reals = net.unary("RELU", net.convert(net.input((1, 50)), "float32"))
    layers = assert_matches_tflm(net.build(net.convert(reals, "int8"))).program.graph.layers
    assert [type(layer) for layer in layers] == [Fallback]


def test_a_quantized_function_is_not_applied_to_the_codes():
    net = Network(seed=5)
    x = net.input((1, 8))
    with pytest.raises(ModelError, match="NEG"):
        net.module(net.operator("NEG", [x], net.tensor(-x.sample, "int8")))


def test_a_quantized_operator_that_no_layer_takes_is_refused():
    net = Network(seed=5)
    with pytest.raises(ModelError, match=r"CONV_2D .*zero point 3"):
        net.module(net.conv(net.input((1, 4, 4, 2)), 2, per_channel=False, weight_zero_point=3))


@pytest.mark.parametrize("name", ["mlperf_kws", "mlperf_ic", "micro_speech", "keras_int16x8"])
def test_shared_models_are_bit_exact_through_relay(shared_model, name):
    model = shared_model(name)
    assert_outputs(model.path, model.inputs, model.outputs)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_fallback_computes_in_the_tensors_own_precision(dtype):
    values, third = np.array([-1 / 3, 2.5, 1e10 + 0.7], dtype), np.array(1 / 3, dtype)
    x = relay.var("x", shape=values.shape, dtype=dtype)
    results = [relay.abs(x), relay.trunc(x), relay.nn.leaky_relu(x, 1 / 3), x * relay.const(third, dtype)]
    expected = [np.abs(values), np.trunc(values), np.maximum(values, values * third), values * third]
    assert_outputs(tvm.IRModule.from_expr(relay.Tuple(results)), [values], expected)
