"""Division, roots, logic, long sums, gathers and detection against TFLM, on every input where that can be."""

from functools import cache

import numpy as np
import pytest
from kernel_calls import InUnevenSteps
from tflite_cases import detector

from tvm_cmsis_ext import api, frontend, passes
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.codegen import kernels, program
from tvm_cmsis_ext.codegen.kernels.elementwise import shortcuts
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.layers import Dequantize, Fallback, Quantization
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.targets.accesses import execute_watched
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_outputs, load_bytes

pytestmark = pytest.mark.relax
CODES = np.arange(-128, 128, dtype=np.int8)
WARNINGS = ("-Wall", "-Wextra", "-Werror")


def quantization(scale, zero_point=0):
    return Quantization(float(np.float32(scale)), zero_point)


def apply(net, name, inputs, shape, dtype, scale=None, zero_point=0, **options):
    output = net.tensor(np.zeros(shape), dtype, scale and quantization(scale, zero_point))
    return net.operator(name, inputs, output, **options)


def quotients(net, scales, zero_points):
    """Every dividend over every divisor but zero."""
    x = net.input((256, 1), "int8", quantization(scales[0], zero_points[0]))
    y = net.input((255,), "int8", quantization(scales[1], zero_points[1]))
    output = apply(net, "DIV", [x, y], (256, 255), "int8", scales[2], zero_points[2])
    return output, [CODES[None, :, None], CODES[None, zero_points[1] != CODES]]


def run_everywhere(graph, inputs, expected, cpu):
    """QEMU watches each access, and the host has its sanitizers."""
    generated = program.generate(graph, Cpu.parse(cpu))
    if cpu == "host":
        execution = execute(generated, inputs, Toolchain(optimization="1", sanitize=True, flags=WARNINGS))
    else:
        execution = execute_watched(generated, inputs, Toolchain(flags=WARNINGS))
        assert execution.stack_bytes <= generated.stack_bytes
    for tensor, actual, wanted in zip(graph.outputs, execution.outputs, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted, err_msg=f"{tensor.dtype} {tensor.shape}")


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "host"])
@pytest.mark.parametrize("has_shortcut", [True, False])
def test_every_quotient_and_inverse_root(cpu, has_shortcut, monkeypatch):
    if not has_shortcut:
        monkeypatch.setattr(shortcuts, "_by_factors", lambda *_: None)
    net, outputs, inputs = Network(), [], []
    for case in (((2**-4, 2**-7, 2**-5), (0, 0, 0)), ((0.033, 0.0086, 0.02), (127, -128, 28))):
        output, feeds = quotients(net, *case)
        outputs, inputs = [*outputs, output], [*inputs, *feeds]
    x = net.input((2**15,), "int16", quantization(7e-5))
    outputs.append(apply(net, "RSQRT", [x], x.shape, "int16", 1e-4 if has_shortcut else 0.004))
    inputs.append(np.arange(2**15, dtype=np.int16)[None])
    model = net.build(*outputs)
    assert_outputs(load_bytes(model), inputs, interpret(model, inputs), cpu)


def test_a_quotient_that_tflm_leaves_undefined_is_the_true_one(tmp_path):
    net = Network()
    x, y = (net.input((6,), "int8", quantization(2**-5)) for _ in range(2))
    (tmp_path / "model.tflite").write_bytes(net.build(apply(net, "DIV", [x, y], (6,), "int8", 0.25, 3)))
    inputs = [np.int8([[1, -2, 0, 5, -5, 0]]), np.int8([[127, 127, 127, 0, 0, 0]])]
    run = api.run(tmp_path / "model.tflite", "host", inputs, check=True)
    assert run.outputs[0].tolist() == [[3, 3, 3, 127, -128, 3]] and run.check.passed


def mixed(net):
    for shape, scale in (((70, 3), 0.03), ((2, 3, 37), 0.2), ((1, 1), 0.1), ((9000,), 0.1), ((9, 10), 1e-3)):
        x = net.input(shape, "int8", quantization(scale, 7))
        yield apply(net, "LOG_SOFTMAX", [x], shape, "int8", 1 / 16, 127)
    x, y, row = (net.input(shape) for shape in ((5, 7, 9), (5, 7, 9), (9,)))
    for name in ("LESS", "EQUAL", "GREATER_EQUAL"):
        yield (truths := apply(net, name, [x, row], x.shape, "bool"))
    yield net.operator("SELECT_V2", [truths, x, row], net.like(x, x.sample))
    wide = net.input(x.shape, "int16")
    positive = net.operator(
        "MAXIMUM", [wide, net.stored(np.int16(0), [wide.quantization.scale])], net.like(wide, x.sample)
    )
    yield apply(net, "RSQRT", [positive], x.shape, "int16", 1e-4)
    yield net.operator("SELECT_V2", [truths, net.stored(np.int16(-7), [1]), wide], net.like(wide, x.sample))
    terms = [y, *(net.input(y.shape, "int8", y.quantization) for _ in range(8))]
    yield from (apply(net, "ADD_N", terms[:count], y.shape, "int8", 0.06, 1) for count in (3, 9))
    for axis in range(3):
        yield apply(net, "CUMSUM", [x, net.integers(axis)], x.shape, "int8", 0.1, -3, reverse=axis == 1)
        picks = np.array([[4, 0, 0], [1, 4, 2]])
        yield net.move("GATHER", x, x.sample.take(picks, axis), picks, axis=axis)
    for shape in ((1, 7, 9), (2, 3, 4), (5, 1, 1)):
        part = net.input(shape, "int8", x.quantization)
        yield net.operator("DYNAMIC_UPDATE_SLICE", [x, part, net.input((3,), "int32")], net.like(x, x.sample))
    encodings, scores = net.input((1, 40, 4), "int8", quantization(0.004)), net.input((1, 40, 20))
    reals = [net.convert(each, "float32") for each in (encodings, scores)]
    yield from detector(net, *reals, most=30)
    yield from detector(net, *reals, use_regular_nms=True)
    yield from detector(net, reals[0], net.convert(net.input((1, 40, 2), "int16"), "float32"))


@cache
def mixed_case():
    net = Network(seed=5)
    model = net.build(*mixed(net))
    graph = passes.optimize(frontend.lower(load_bytes(model)))
    inputs = samples.seeded(graph, 3, 0).arrays
    return graph, inputs, interpret(model, inputs)


def test_each_is_a_layer_and_a_detector_reads_codes():
    assert not [layer for layer in mixed_case()[0].layers if isinstance(layer, Fallback | Dequantize)]


@pytest.mark.parametrize("cpu", ["cortex-m55", "cortex-m4", "cortex-m0"])
def test_matches_tflm(cpu):
    run_everywhere(*mixed_case(), cpu)


def test_any_range_of_rows(monkeypatch):
    def stepping(layer, *options):
        kernel = kernels.kernels_for(layer, *options)[-1]
        return [InUnevenSteps(kernel) if any(map(layer.reach, range(len(layer.inputs)))) else kernel]

    monkeypatch.setattr(program, "kernels_for", stepping)
    run_everywhere(*mixed_case(), "host")


def test_an_index_outside_an_embedding_stands_for_its_nearer_end():
    net, table = Network(), np.arange(60, dtype=np.int8).reshape(3, 20)
    operands = [net.input((4,), "int32"), net.stored(table, [0.1])]
    module = net.module(apply(net, "EMBEDDING_LOOKUP", operands, (4, 20), "int8", 0.1))
    assert_outputs(module, [np.int32([[-(2**31), 1, 3, 2**31 - 1]])], [table[None, [0, 1, 2, 2]]])


def test_a_cache_is_updated_where_it_lies():
    net = Network()
    row, handle = net.input((4, 1, 8)), net.variable("cache")
    old = net.operator("READ_VARIABLE", [handle], net.like(row, np.zeros((4, 64, 8))))
    new = net.operator(
        "DYNAMIC_UPDATE_SLICE", [old, row, net.input((3,), "int32")], net.like(row, old.sample)
    )
    net.operator("ASSIGN_VARIABLE", [handle, new])
    model = net.build(net.operator("REDUCE_MAX", [new, net.integers([1])], net.like(row, row.sample[:, 0])))
    assert assert_matches_tflm(model, count=5).program.arena_bytes < 1.5 * old.sample.size


def test_masks_and_zero_divisors_stay_finite_as_in_tflm():
    net = Network(dtype="float32")
    x, y = net.input((2, 3)), net.input((2, 3))
    mask = net.stored(np.float32([[0, 0, -np.inf], [-np.inf] * 3]))
    masked = net.operator("ADD", [x, mask], net.like(x, x.sample))
    ratio = net.operator("DIV", [x, y], net.like(x, x.sample))
    model = net.build(net.softmax(masked), net.binary("MUL", ratio, y), ratio)
    inputs = [np.float32([[[1, -2, 3], [0, 5, 6]]]), np.float32([[[0, 0, 1], [0, 2, 3]]])]
    assert_outputs(load_bytes(model), inputs, interpret(model, inputs), tolerance=1e-6)


def test_weights_from_tflms_own_compressor_become_a_layer():
    from tflite_micro.tensorflow.lite.micro.compression import compress, spec

    net = Network()
    x, weights = net.input((1, 16)), net.stored(net.rng.integers(-2, 2, (4, 16), np.int8), [0.1])
    plain = net.build(apply(net, "FULLY_CONNECTED", [x, weights, None], (1, 4), "int8", 0.05))
    method = spec.LookUpTableCompression(index_bitwidth=2, mode=spec.PerTensor())
    model = bytes(compress(plain, [spec.Tensor(0, weights.index, [method])]))
    assert b"TFLM_DECODE" in model and assert_matches_tflm(model).program.graph.layers[0].macs == 64


def test_a_branch_on_the_data_is_refused():
    net = Network()
    x = net.input((4,))
    y = net.operator("IF", [net.input((1,), "bool"), x], net.like(x, x.sample))
    with pytest.raises(ModelError, match="its condition depends on the data"):
        net.module(y)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_classes_per_detection": 2}, "TFLM writes past its outputs"),
        ({"num_classes": 9}, "Found 9 classes"),
        ({"y_scale": 0.0}, "Counts and scales are positive"),
        ({"nms_iou_threshold": None}, "lacks the option nms_iou_threshold"),
    ],
)
def test_a_detector_in_doubt_is_refused(options, cause):
    net = Network(dtype="float32")
    outputs = detector(net, net.input((1, 8, 4)), net.input((1, 8, 3)), **options)
    with pytest.raises(Error, match=cause):
        frontend.lower(net.module(*outputs))


def test_a_check_survives_tflm_aborting(tmp_path):
    net = Network()
    x = net.input((1, 4))
    y = net.operator("ADD", [x, net.stored(np.zeros(4, np.int8), [0.0])], net.like(x, x.sample))
    (tmp_path / "model.tflite").write_bytes(net.build(y))
    with pytest.raises(Error, match=r"cannot check this model: .* crashes on it \(Aborted\)"):
        api.run(tmp_path / "model.tflite", "host", check=True)
