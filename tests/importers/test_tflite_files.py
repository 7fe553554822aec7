"""Files as converters write them, and files that must be refused."""

import flatbuffers
import numpy as np
import pytest
from conftest import installed_ir
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from tvm_cmsis_ext import api, frontend, importers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.testing import (
    Network,
    assert_matches_tflm,
    assert_offloaded,
    assert_outputs,
    load_bytes,
    random_model,
)


def classifier(size=8):
    net = Network()
    features = net.pool("MAX_POOL_2D", net.conv(net.input((1, size, size, 3)), 4, 3, activation="RELU"))
    net.build(net.softmax(net.dense(net.reduce("MEAN", features, (1, 2)), 5)))
    return net


def lowered(net, input_shapes=None):
    return frontend.lower(load_bytes(net.build(), input_shapes))


def operand(net, operator, position):
    return net.graph.tensors[net.graph.operators[operator].inputs[position]]


@pytest.mark.relax
def test_inputs_and_outputs_keep_their_order_labels_and_quantization():
    net = Network()
    unused, second, first = net.input((1, 2)), net.input((1, 3)), net.input((1, 4, 4, 1))
    net.graph.inputs.reverse()
    pooled, dense = net.pool("MAX_POOL_2D", first), net.dense(second, 2)
    net.graph.tensors[pooled.index].name = 'a "pool" */\n名'
    graph = frontend.lower(net.module(dense, pooled, dense))
    assert [tensor.quantization for tensor in graph.inputs] == [
        x.quantization for x in (first, second, unused)
    ]
    assert [tensor.quantization for tensor in graph.outputs] == [
        x.quantization for x in (dense, pooled, dense)
    ]
    assert graph.input_labels == ("tensor2", "tensor1", "tensor0")
    assert [layer.label for layer in graph.layers] == [graph.output_labels[1], graph.output_labels[0]]
    assert graph.output_labels[1] == 'a "pool" */\n名'


@pytest.mark.relax
@pytest.mark.parametrize("name", ["same", "", None, b"\xff\xfe"])
def test_tensor_names_do_not_matter(name):
    net = classifier()
    run = assert_matches_tflm(net.build())
    for tensor in net.graph.tensors:
        tensor.name = name
    assert_outputs(load_bytes(net.build()), run.inputs, run.outputs)


@pytest.mark.relax
def test_a_dynamic_batch_is_one_and_its_shape_chain_folds_away():
    net = Network()
    x = net.conv(net.input((1, 4, 4, 2)), 3)
    net.graph.tensors[0].shapeSignature = [-1, 4, 4, 2]
    shape = net.operator("SHAPE", [x], net.tensor(np.zeros(4), "int32"), outType=2)
    batch = net.move("STRIDED_SLICE", shape, np.zeros(()), [0], [1], [1], shrinkAxisMask=1)
    target = net.operator("PACK", [batch, net.integers(48)], net.tensor(np.zeros(2), "int32"), valuesCount=2)
    y = net.dense(net.operator("RESHAPE", [x, target], net.like(x, x.sample.reshape(1, 48))), 2)
    assert_offloaded(net.module(y), ["Conv2D", "Reshape", "FullyConnected"])
    assert_matches_tflm(net.build(y))
    assert lowered(net, {0: (5, 4, 4, 2)}).outputs[0].shape == (5, 2)


@pytest.mark.relax
def test_other_dynamic_lengths_are_given_and_stale_shapes_inferred():
    net = classifier()
    run = assert_matches_tflm(net.build())
    for tensor in net.graph.tensors:
        if len(tensor.shape) == 4 and not tensor.buffer:
            tensor.shape, tensor.shapeSignature = [1, 1, 1, tensor.shape[3]], [-1, -1, -1, tensor.shape[3]]
    assert_outputs(load_bytes(net.build(), {"tensor0": (1, 8, 8, 3)}), run.inputs, run.outputs)
    for given, message in [
        (None, r"dynamic shape \?x\?x\?x3: fix it with --input-shape"),
        ({0: (1, 8, 8, 4)}, "does not fit"),
        ({0: (1, 0, 8, 3)}, "must be positive"),
        ({"image": (1, 8, 8, 3)}, "no input 'image'"),
    ]:
        with pytest.raises(ModelError, match=message):
            lowered(net, given)


@pytest.mark.relax
def test_float16_weights_become_float32():
    net = Network(0, "float32")
    halves = net.rng.normal(size=(3, 4)).astype(np.float16)
    weights = net.operator("DEQUANTIZE", [net.stored(halves)], net.tensor(halves, "float32"))
    y = net.operator(
        "FULLY_CONNECTED", [net.input((1, 4)), weights, None], net.tensor(np.zeros((1, 3)), "float32")
    )
    x = np.float32([[1, 2, -3, 0.5]])
    assert_outputs(net.module(y), [x], [x @ halves.astype(np.float32).T], tolerance=1e-6)


def test_one_message_lists_every_operator_that_cannot_compile():
    net = Network()
    x = net.input((1, 4))
    for name in ("LSTM", "RNN", "CUSTOM", "UNIQUE", "POW"):
        net.operator(name, [x, x], net.like(x, x.sample))
    net.model.operatorCodes[2].customCode = "MyOperator"
    real, weights = net.input((1, 4), "float32"), net.stored(np.ones((4, 4), np.int8), [0.1])
    y = net.operator("FULLY_CONNECTED", [real, weights], net.like(real, real.sample))
    with pytest.raises(ModelError, match="a custom operator; register its meaning") as refusal:
        net.module(y)
    assert [line.split(";")[0].strip() for line in str(refusal.value).splitlines()[1:]] == [
        "LSTM, RNN: TFLM lacks it too",
        "'MyOperator': a custom operator",
        "UNIQUE: not supported",
        "POW: there is no exact integer kernel",
        "FULLY_CONNECTED: dynamic-range quantization is not supported",
    ]


@pytest.mark.parametrize(
    ("name", "dtype", "options", "message"),
    [
        ("TANH", "int32", {}, "TANH: not supported on int32; docs/operators.md lists"),
        ("ADD", "int32", {"fusedActivationFunction": 1}, "ADD: TFLM ignores a fused activation on int32"),
        ("GATHER", "int8", {"batchDims": 1}, "GATHER: the option batchDims = 1 is not supported"),
        ("FULLY_CONNECTED", "int8", {"weightsFormat": 1}, "the option weightsFormat = SHUFFLED4x16INT8"),
        ("FULLY_CONNECTED", "int8", {"quantSpec": [1]}, "the option number 5 = set"),
        ("UNIQUE", "int8", {}, "UNIQUE: not supported; export the model without it"),
        ("TRANSPOSE", "int8", {}, r"its operands, int8 \(1, 4\), int32 \(1,\), do not fit each other$"),
    ],
)
def test_what_the_table_lacks_is_refused_by_name(name, dtype, options, message):
    net = Network(dtype=dtype)
    x = net.input((1, 4))
    with pytest.raises(ModelError, match=message):
        net.module(net.move(name, x, x.sample, [7], **options))


def test_a_zero_point_of_per_channel_dense_weights_is_refused():
    net = Network()
    with pytest.raises(ModelError, match=r"FULLY_CONNECTED: .* zero point, which TFLM ignores"):
        net.module(net.dense(net.input((1, 8)), 4, per_channel=True, weight_zero_point=9))


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
def test_a_variable_tensor_starts_reset_and_keeps_what_is_written(dtype):
    net = Network(dtype=dtype)
    variable = net.constant(net.rng.uniform(1, 2, (1, 8)))
    net.graph.tensors[variable.index].isVariable = True
    y = net.binary("ADD", net.input((1, 8)), variable)
    assert_matches_tflm(net.build(y))
    net.operator("ADD", [y, y], variable)
    if installed_ir() == "relax":
        assert_matches_tflm(net.build(y))
    else:
        with pytest.raises(ModelError, match=r"ADD: .* compiles with Relax only"):
            net.module(y)


def test_a_constant_of_zeros_may_have_the_scale_zero():
    net = Network()
    x = net.input((1, 3, 3, 4))
    codes = net.rng.integers(-127, 128, (3, 4)) * [[1], [0], [1]]
    outputs = [net.conv(x, 3, codes=codes), net.dense(x, 3, codes=codes * 0, bias=False)]
    outputs.append(net.binary("MUL", x, net.constant(np.zeros(4), Quantization(1, 0))))
    operand(net, 0, 1).quantization.scale[1] = 0
    for position in (1, 2):
        operand(net, position, 1).quantization.scale[:] = 0
    assert_matches_tflm(net.build(*outputs))
    operand(net, 0, 1).quantization.scale[0] = 0
    with pytest.raises(ModelError, match="has the scale 0"):
        lowered(net)


def compress(net, tensor, bits, axis):
    """Gives a tensor random indices, into tables of its own values."""
    stored, builder = net.graph.tensors[tensor], flatbuffers.Builder()
    values = net.model.buffers[stored.buffer].data.view(np.int32 if stored.type == 2 else np.int8)
    indices = net.rng.integers(2**bits - 1, size=values.size, dtype=np.uint8)
    net.model.buffers[stored.buffer].data = np.packbits(np.unpackbits(indices[:, None], axis=1)[:, -bits:])
    stored.quantization.quantizedDimension = axis
    net.stored(net.rng.choice(values, (len(stored.quantization.scale), 2**bits - 1)))
    builder.StartObject(3)
    builder.PrependInt32Slot(0, tensor, 0)
    builder.PrependUint32Slot(1, len(net.model.buffers) - 1, 0)
    builder.PrependUint8Slot(2, bits, 0)
    for field in (0, 1):  # the list of tensors, in the list of graphs
        table = builder.EndObject()
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(table)
        vector = builder.EndVector()
        builder.StartObject(2)
        builder.PrependUOffsetTRelativeSlot(field, vector, 0)
    builder.Finish(builder.EndObject())
    net.stored(np.frombuffer(builder.Output(), np.uint8))
    net.model.metadata = [schema.MetadataT(name="COMPRESSION_METADATA", buffer=len(net.model.buffers) - 1)]


@pytest.mark.parametrize(
    ("layer", "position", "bits", "axis"),
    [("dense", 1, 7, 0), ("conv", 1, 3, 0), ("depthwise", 1, 4, 3), ("conv", 2, 2, 0)],
)
def test_compressed_tensors_are_expanded(layer, position, bits, axis):
    net = Network()
    y = getattr(net, layer)(net.input((1, 3, 3, 5)), 3)
    compress(net, net.graph.operators[0].inputs[position], bits, axis)
    assert_matches_tflm(net.build(y))
    net.model.buffers[operand(net, 0, position).buffer].data[:] = 255
    with pytest.raises(ModelError, match="has an index past its"):
        lowered(net)


def test_mirror_pad_compiles_in_silence(capfd):
    net = Network()
    x, widths = net.input((2, 3)), [(1, 1), (2, 0)]
    api.compile(net.module(net.move("MIRROR_PAD", x, np.pad(x.sample, widths), widths)), "host")
    assert capfd.readouterr().err == ""


def test_a_file_from_vela_is_refused(shared):
    with pytest.raises(ModelError, match="Vela has already compiled"):
        importers.load(shared / "models/refuse/person_detect_vela.tflite")


@pytest.mark.relax
def test_a_quantized_operator_that_breaks_a_rule_is_refused_rather_than_run_in_float():
    net = Network()
    x = net.input((1, 4, 4, 2))
    net.build(net.conv(x, 2, weight_zero_point=3), net.conv(x, 2, quantization=Quantization(1e-20, 0)))
    with pytest.raises(
        ModelError, match=r"exactly:\n.*Weights have zero point 0. Found zero point 3.\n.*2\^30"
    ):
        lowered(net)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("model.tflite", b"", "is empty"),
        ("model.tflite", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        ("model.tflite", b"\n<!DOCTYPE html><html>", "web page"),
        ("model.tflite", b"\x89HDF\r\n\x1a\n", "Keras model"),
        ("model.tflite", bytes(range(200)), "not a TFLite model"),
        ("model.tflite", b"\xff\xff\xff\x7fTFL3", "truncated or corrupt"),
        ("model.keras", b"PK\3\4", "Keras model: convert it to .tflite"),
        ("model.pt", b"PK\3\4", "PyTorch model"),
        ("model.bin", b"12345678", "not a TFLite, ONNX or NNEF model"),
        ("missing.tflite", None, "cannot read .*No such file"),
    ],
)
def test_a_file_that_is_no_model_is_named(tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(ModelError, match=message):
        importers.load(tmp_path / name)


def test_a_tflite_file_loads_under_any_name(tmp_path):
    (tmp_path / "model.bin").write_bytes(classifier().build())
    assert len(api.inspect(tmp_path / "model.bin").outputs) == 1


def options(net):
    return net.graph.operators[0].builtinOptions


@pytest.mark.relax
@pytest.mark.parametrize(
    ("part", "field", "value", "message"),
    [
        (lambda net: operand(net, 0, 0).quantization, "scale", [0.0], "'tensor0' has the scale 0.0"),
        (lambda net: operand(net, 0, 1).quantization, "scale", [1, np.nan, 1, 1], "has the scale nan"),
        (
            lambda net: operand(net, 0, 0).quantization,
            "zeroPoint",
            [200],
            "zero point 200, which does not fit",
        ),
        (lambda net: operand(net, 0, 0), "quantization", None, "needs one scale, but has 0"),
        (options, "strideH", 0, r"stride must be positive, but is \(0, 1\)"),
        (options, "strideW", -2, "stride must be positive"),
        (options, "dilationHFactor", 2**30, "cells in a window or stride, and the limit"),
        (options, "dilationWFactor", 0, "dilation must be positive"),
        (options, "fusedActivationFunction", 4, "the option fusedActivationFunction = TANH is not supported"),
        (lambda net: operand(net, 0, 0), "shape", [1, 8, 8, 5], "do not fit its input"),
        (lambda net: operand(net, 0, 0), "shape", [8, 8, 3], "must have 4 axes"),
        (
            lambda net: operand(net, 0, 0),
            "shape",
            [1, 2**20, 2**20, 3],
            "values in tensor 'tensor0', and the limit",
        ),
        (lambda net: operand(net, 0, 1), "shape", [4, 3, 3, 2], "but holds 108 bytes"),
        (lambda net: operand(net, 1, 0), "shape", [1, 7, 8, 4], r"give int8 of shape \(1, 8, 8, 4\), but"),
        (lambda net: net.graph.operators[0], "inputs", [0], "input 1 is missing"),
        (lambda net: net.graph.operators[0], "inputs", [0, 999, 2], "corrupt"),
        (lambda net: net.graph, "inputs", [], "nothing has written it"),
    ],
)
def test_a_malformed_model_is_refused_with_the_cause(part, field, value, message, capfd):
    net = classifier()
    setattr(part(net), field, value)
    with pytest.raises(ModelError, match=message):
        lowered(net)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_OPERATORS", "5 operators"), ("MAX_FILE_BYTES", "bytes")]
)
def test_limits_refuse_a_model(monkeypatch, limit, message):
    monkeypatch.setattr(limits, limit, 4)
    with pytest.raises(ModelError, match=f"{message}, and the limit is 4"):
        lowered(classifier())


def mutants(model, seed, count):
    """Copies of a file that are cut short, or have a few bytes or words overwritten."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        data = np.frombuffer(model, np.uint8).copy()
        kind, spots = rng.integers(8), rng.integers(1, 4)
        if kind == 0:
            data = data[: rng.integers(1, len(data))]
        elif kind < 4:
            data[rng.integers(len(data), size=spots)] = rng.integers(256, size=spots)
        else:
            words = data[: len(data) // 4 * 4].view(np.int32)
            words[rng.integers(len(words), size=spots)] = rng.choice(
                [0, 1, 2, 3, -1, -2, 2**31 - 1, -(2**31)], spots
            )
        yield data.tobytes()


@pytest.mark.relax
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(8))
def test_a_mutated_file_compiles_or_is_refused_in_a_few_lines(seed, capfd):
    refusals = []
    for mutant in mutants(random_model(seed, steps=3, shape=(1, 4, 4, 2)), seed, 40):
        try:
            api.compile(load_bytes(mutant), "host")
        except ModelError as error:
            refusals.append(str(error))
    assert 0 < max(map(len, refusals)) < 600
    assert capfd.readouterr().err == ""
