"""Hand-written Relax modules: what is offloaded, why anything is not, and that results are TVM's own."""

import numpy as np
import pytest
from conftest import installed_ir

if installed_ir() != "relax":
    pytest.skip("needs the Relax environment", allow_module_level=True)

import tflite
import tvm
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend.tflite import from_tflite

from tvm_cmsis_ext import frontend, partition_for_cmsisnn
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Fallback, Quantization, Window
from tvm_cmsis_ext.relax import pattern_table, qdq
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import build
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_offloaded, assert_outputs

SOURCE, TARGET = Quantization(2**-5, -3), Quantization(2**-4, 5)
IMAGE = (1, 6, 5, 4)
SCALES = np.float32([1, 2, 3, 4]) / 1024
BIAS = np.int32([700, -900, 0, 3000])


def random_codes(*shape):
    return np.random.default_rng(0).integers(-127, 128, shape, np.int8)


def module(body, *types):
    """`body` takes the parameters (by default one int8 image), and returns an output or a list of them."""
    parameters = [
        relax.Var(f"x{n}", relax.TensorType(*each)) for n, each in enumerate(types or [(IMAGE, "int8")])
    ]

    def emit(builder):
        outputs = body(*parameters)
        return outputs if isinstance(outputs, list) else [outputs]

    return build(parameters, emit)


def real(x):
    return qdq.dequantize(x, SOURCE)


def codes(y):
    return qdq.quantize(y, TARGET)


def conv(x, weights=None, bias=None, **attributes):
    weights = qdq.weights(random_codes(4, 3, 3, 4), SCALES) if weights is None else weights
    sums = op.nn.conv2d(x, weights, **{"data_layout": "NHWC", "kernel_layout": "OHWI", **attributes})
    return op.add(sums, qdq.bias(BIAS, SOURCE.scale, SCALES) if bias is None else bias)


def run_in_tvm(mod, inputs):
    results = relax.VirtualMachine(tvm.compile(mod, target="llvm"), tvm.cpu())["main"](
        *map(tvm.runtime.tensor, inputs)
    )
    return [result.numpy() for result in ([results] if hasattr(results, "numpy") else results)]


def seeded_inputs(mod):
    arrays = [random_codes(*shape_of(x)) for x in mod["main"].params]
    return [
        a if dtype_of(x) == "int8" else np.float32(a / 37)
        for a, x in zip(arrays, mod["main"].params, strict=True)
    ]


def assert_matches_tvm(mod, tolerance, cpu="host"):
    inputs = seeded_inputs(mod)
    assert_outputs(mod, inputs, run_in_tvm(mod, inputs), cpu, tolerance)


def fake_quantized(values):
    symmetric = Quantization(2**-6, 0)
    return qdq.dequantize(qdq.quantize(constant(values), symmetric), symmetric)


def shared_dequantize(x):
    value = relax.BlockBuilder.current().emit(real(x))
    return [codes(conv(value)), codes(op.multiply(value, value)), value]


def sums_that_are_also_an_output(x):
    quantized = relax.BlockBuilder.current().emit(codes(conv(real(x))))
    return [quantized, op.clip(quantized, 0, 40)]


OFFLOADED = {
    "four-sided padding": (lambda x: codes(conv(real(x), padding=(1, 2, 0, 3))), ["Conv2D"]),
    "clips of reals and codes": (lambda x: op.clip(codes(op.nn.relu6(conv(real(x)))), -128, 60), ["Conv2D"]),
    "HWIO": (
        lambda x: codes(
            conv(real(x), qdq.weights(random_codes(2, 3, 4, 4), SCALES, axis=3), kernel_layout="HWIO")
        ),
        ["Conv2D"],
    ),
    "weights reshaped after their dequantize": (
        lambda x: codes(
            conv(
                real(x),
                op.reshape(qdq.weights(random_codes(1, 3, 3, 4), SCALES, axis=3), (3, 3, 4, 1)),
                kernel_layout="HWOI",
                groups=4,
            )
        ),
        ["Conv2D"],
    ),
    "weights quantized in the module": (
        lambda x: codes(
            conv(real(x), fake_quantized(np.float32(random_codes(4, 1, 1, 4) / 99)), constant(np.float32(0)))
        ),
        ["Conv2D"],
    ),
    "a float bias of whole steps": (
        lambda x: codes(conv(real(x), bias=constant(np.float32(BIAS * SCALES * SOURCE.scale)))),
        ["Conv2D"],
    ),
    "a bias of twice the scale": (
        lambda x: codes(conv(real(x), bias=qdq.bias(BIAS, 2**-4, SCALES))),
        ["Conv2D"],
    ),
    "a pad of reals": (
        lambda x: codes(conv(op.nn.pad(real(x), [0, 0, 1, 2, 3, 0, 0, 0]))),
        ["Pad", "Conv2D"],
    ),
    "linear": (
        lambda x: codes(op.linear(op.reshape(real(x), (6, 20)), qdq.weights(random_codes(4, 20), SCALES))),
        ["Reshape", "FullyConnected"],
    ),
    "a shared dequantize": (shared_dequantize, ["Dequantize", "Conv2D", "Multiply"]),
    "an inner value that is an output": (sums_that_are_also_an_output, ["Conv2D", "Clamp"]),
    "a max pool of reals": (
        lambda x: codes(op.nn.max_pool2d(real(x), (2, 2), (2, 2), layout="NHWC")),
        ["MaxPool", "Requantize"],
    ),
    "a concatenation of reals": (
        lambda x: codes(op.concat([real(x), qdq.dequantize(x, TARGET)], -1)),
        ["Requantize", "Concatenate"],
    ),
    "a split": (lambda x: codes(op.split(real(x), [1, 4], 1)[1]), ["Slice", "Requantize"]),
    "relu6 alone": (lambda x: codes(op.nn.relu6(real(x))), ["Requantize", "Clamp"]),
    "prelu": (
        lambda x: codes(op.nn.prelu(real(x), qdq.weights(random_codes(4), 1 / 200), axis=3)),
        ["PRelu"],
    ),
    "the larger of two reals": (
        lambda x: codes(op.maximum(real(x), qdq.dequantize(x, TARGET))),
        ["Requantize", "Maximum"],
    ),
    "a table": (lambda x: qdq.lookup(x, random_codes(256), -128), ["Lookup"]),
}


@pytest.mark.parametrize(("body", "layers"), OFFLOADED.values(), ids=OFFLOADED)
def test_offloaded(body, layers):
    assert_offloaded(partition_for_cmsisnn(module(body)), layers)


def test_offloaded_layers_round_within_one_step_of_tvm():
    def every_case(x):
        results = [body(x) for body, _ in OFFLOADED.values()]
        return [each for result in results for each in (result if isinstance(result, list) else [result])]

    assert_matches_tvm(module(every_case), tolerance=1)


def pooled(x, target=SOURCE, **attributes):
    return qdq.quantize(op.nn.avg_pool2d(real(x), (2, 2), **{"layout": "NHWC", **attributes}), target)


REFUSED = {
    "Images are NHWC. Found NCHW.": lambda x: codes(
        op.nn.conv2d(real(x), qdq.weights(random_codes(2, 6, 1, 1), 0.001))
    ),
    "Found weights that are computed at run time": lambda x: codes(
        op.nn.conv2d(real(x), real(x), data_layout="NHWC", kernel_layout="OHWI")
    ),
    "Found a bias that is computed at run time": lambda x: codes(
        conv(real(x), bias=op.exp(real(x)), padding=1)
    ),
    "Found a bias between two steps": lambda x: codes(conv(real(x), bias=constant(np.float32([0.1] * 4)))),
    "Found scales along axis 3": lambda x: codes(
        conv(real(x), qdq.weights(random_codes(4, 3, 3, 4), SCALES, axis=3))
    ),
    "Weights have zero point 0. Found zero point 2": lambda x: codes(
        conv(real(x), qdq.weights(random_codes(4, 3, 3, 4), SCALES, 2))
    ),
    "Found 4 scales": lambda x: codes(op.tanh(op.dequantize(x, constant(SCALES), relax.const(0)))),
    "Found int8, int16": lambda x: qdq.quantize(conv(real(x)), Quantization(2**-8, 0), "int16"),
    "Found count_include_pad": lambda x: pooled(x, padding=(1, 1), count_include_pad=True),
    "Softmax is over the last axis. Found axis 1": lambda x: codes(op.nn.softmax(real(x), 1)),
    "Found reflect padding": lambda x: op.nn.pad(x, [0, 0, 1, 1, 0, 0, 0, 0], "reflect"),
    "Found cubic": lambda x: codes(op.image.resize2d(real(x), (7, 7), layout="NHWC", method="cubic")),
    "No integer layer computes exp": lambda x: codes(op.exp(real(x))),
}


@pytest.mark.parametrize(("reason", "body"), REFUSED.items(), ids=REFUSED)
def test_a_refused_match_stays_in_tvm_with_its_reason(reason, body):
    layers = frontend.lower(partition_for_cmsisnn(module(body))).layers
    assert all(isinstance(layer, Fallback) for layer in layers)
    assert reason in layers[-1].reason


def test_refused_matches_compute_what_tvm_does():
    assert_matches_tvm(module(lambda x: [body(x) for body in REFUSED.values()]), tolerance=1)


def test_partitioning_binds_parameters_and_leaves_its_argument_alone():
    def body(x, weights):
        return codes(conv(real(x), op.dequantize(weights, constant(SCALES), relax.const(0), axis=0)))

    mod = module(body, (IMAGE, "int8"), ((4, 3, 3, 4), "int8"))
    before = mod.script()
    partitioned = partition_for_cmsisnn(mod, {"x1": random_codes(4, 3, 3, 4)})
    assert mod.script() == before
    assert partitioned["cmsis_nn_region_0"].attrs["Codegen"] == "cmsis_nn"
    assert '"Composite": "cmsis_nn.qnn_conv2d"' in partitioned.script()
    assert_offloaded(partition_for_cmsisnn(partitioned), ["Conv2D"])
    assert_offloaded(mod, [], left=["nn.conv2d"])


def test_the_pattern_table_serves_tvms_own_pass():
    mod = module(
        lambda x: codes(qdq.conv2d(real(x), qdq.weights(random_codes(4, 1, 1, 4), SCALES), Window()))
    )
    assert "cmsis_nn.qnn_conv2d" in relax.transform.FuseOpsByPattern(pattern_table())(mod).script()


def test_a_module_without_dataflow_blocks_is_matched_and_its_ports_described():
    x, builder = relax.Var("image", relax.TensorType((6, 20), "int8")), relax.BlockBuilder()
    with builder.function("main", [x]):
        builder.emit_func_output(op.flatten(codes(conv(real(op.reshape(x, IMAGE))))))
    assert_offloaded(builder.get(), ["Reshape", "Conv2D", "Reshape"])
    graph = frontend.lower(builder.get())
    assert (graph.input_labels, graph.inputs[0].quantization) == (("image",), SOURCE)
    assert graph.outputs[0].quantization == TARGET


def test_the_output_of_tvms_own_importer_is_matched_exactly():
    net = Network()
    x = net.conv(net.input((1, 8, 8, 3)), 4, 3, activation="RELU6")
    x = net.binary("ADD", x, net.depthwise(x), "RELU")
    x = net.pool("AVERAGE_POOL_2D", net.pool("MAX_POOL_2D", net.unary("HARD_SWISH", x)), 4)
    model = net.build(net.softmax(net.dense(x, 5)))
    run = assert_matches_tflm(model)
    assert_outputs(from_tflite(tflite.Model.GetRootAs(model)), run.inputs, run.outputs)


def test_a_dynamic_shape_stays_in_tvm_and_cannot_be_lowered():
    mod = module(lambda x: codes(op.tanh(real(x))), ((tvm.tirx.Var("n", "int64"), 4), "int8"))
    assert "Composite" not in partition_for_cmsisnn(mod).script()
    with pytest.raises(ModelError, match="fixed shape"):
        frontend.lower(mod)


def mixed(image):
    features = codes(op.nn.relu(conv(real(qdq.quantize(image, SOURCE)))))
    features = relax.BlockBuilder.current().emit(features)
    waves = qdq.quantize(op.sin(qdq.dequantize(features, TARGET)), SOURCE)
    return [qdq.dequantize(codes(op.add(real(waves), qdq.dequantize(features, TARGET))), TARGET), features]


def test_a_mixed_module_runs_alike_on_corstone_300_and_through_tvm():
    mod = module(mixed, (IMAGE, "float32"))
    partitioned, inputs = partition_for_cmsisnn(mod), seeded_inputs(mod)
    assert_offloaded(partitioned, ["Quantize", "Conv2D", "Add", "Dequantize"], left=["sin"])
    hosted = run_in_tvm(partitioned, inputs)
    assert_outputs(partitioned, inputs, hosted, "cortex-m55")
    assert_outputs(partitioned, inputs, run_in_tvm(relax.transform.RunCodegen()(partitioned), inputs))
    assert_matches_tvm(mod, tolerance=1)


def test_a_library_from_tvm_can_be_saved_and_loaded_and_rounds_as_tflm(tmp_path):
    net = Network()
    features = net.conv(net.convert(net.input(IMAGE, "float32"), "int8"), 3, 3)
    y = net.resize("RESIZE_BILINEAR", features, (13, 11), halfPixelCenters=True)
    run = assert_matches_tflm(net.build(y), count=1)
    tvm.compile(partition_for_cmsisnn(net.module(y)), target="llvm").export_library(
        str(tmp_path / "model.so")
    )
    machine = relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())
    np.testing.assert_array_equal(
        machine["main"](tvm.runtime.tensor(run.inputs[0][0])).numpy(), run.outputs[0][0]
    )


@pytest.mark.parametrize("number", [1 / 3, 1 + 2**-23, 1e-38, 16777215.0, -0.1, np.inf])
def test_the_fallback_keeps_float_constants_exactly(number):
    mod = module(
        lambda x: [op.nn.leakyrelu(x, number), op.multiply(x, relax.const(number))], ((1,), "float32")
    )
    assert_outputs(mod, [np.float32([-1])], [np.float32([-number])] * 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_fallback_computes_in_the_tensors_own_precision(dtype):
    values, third = np.array([-1 / 3, 2.5, 1e10 + 0.7], dtype), np.array(1 / 3, dtype)
    mod = module(lambda x: [op.abs(x), op.trunc(x), op.nn.leakyrelu(x, 1 / 3)], (values.shape, dtype))
    assert_outputs(mod, [values], [np.abs(values), np.trunc(values), np.maximum(values, values * third)])


def test_the_fallback_keeps_large_temporaries_in_the_arena():
    def body(x):
        normalized = relax.BlockBuilder.current().emit_te(tvm.topi.nn.lrn, x, 3, 1)
        return [
            op.nn.softmax(normalized),
            op.nn.layer_norm(x, constant(SCALES), constant(SCALES), -1),
            op.greater(x, relax.const(0.0)),
        ]

    mod = module(body, ((1, 16, 16, 4), "float32"))
    layers = [layer for layer in frontend.lower(mod).layers if isinstance(layer, Fallback)]
    assert max(layer.stack_bytes for layer in layers) <= 64 < max(layer.scratch_bytes for layer in layers)
    assert_matches_tvm(mod, 1e-6, "cortex-m4")


def test_the_fallback_takes_one_result_of_an_operator_with_several():
    def body(x):
        return op.nn.batch_norm(
            x, *(constant(SCALES * n) for n in (900, 20, 30, 400)), axis=3, training=False
        )[0]

    assert_matches_tvm(module(body, (IMAGE, "float32")), 1e-5)
