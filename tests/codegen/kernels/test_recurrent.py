"""LSTM, SVDF and loops against TFLM, over consecutive runs."""

import numpy as np
import pytest
import tvm
from cmsis_nn_builds import library

from tvm_cmsis_ext import api, partition_for_cmsisnn
from tvm_cmsis_ext.checking import litert
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Loop
from tvm_cmsis_ext.layers.loop import innermost
from tvm_cmsis_ext.testing import Network, assert_matches_tflm, assert_outputs
from tvm_cmsis_ext.testing.recurrent import counted_loop, lstm, svdf

pytestmark = pytest.mark.relax
CPUS = ["host", "cortex-m55", "cortex-m4", "cortex-m0"]


def usual_layers(net):
    x, vectors = net.input((2, 3, 9)), net.input((2, 21))
    return [
        lstm(net, x, 7),
        lstm(net, net.input((3, 2, 9), "int16"), 6, time_major=True, cell_exponent=-12, cell_clip=2),
        lstm(net, net.input((1, 1, 33)), 18),
        svdf(net, vectors, 5, 8),
        svdf(net, vectors, 3, 11, rank=2, memory="int8"),
    ]


@pytest.mark.parametrize("cpu", CPUS)
def test_integer_layers_match_tflm(cpu):
    net = Network(1)
    x, vectors = net.input((1, 4, 1)), net.input((1, 1))
    unusual = [
        lstm(net, x, 3, cell_clip=0, cell_exponent=-15),
        lstm(net, x, 1, cell_exponent=-7),
        svdf(net, vectors, 2, 3, memory="int8", zero_point=40),
        svdf(net, vectors, 1, 1),
        svdf(net, vectors, 2, 151, rank=2),
    ]
    assert_matches_tflm(net.build(*usual_layers(net), *unusual), cpu, count=12)


@pytest.mark.parametrize("core", ["m55", "m4"])
def test_the_library_computes_the_usual_layers(core):
    net = Network(2)
    program = assert_matches_tflm(net.build(*usual_layers(net)), count=12, **library(core)).program
    assert {entry.kernel.name for entry in program.schedule if entry.layer.macs} == {
        "arm_lstm_unidirectional_s8", "arm_lstm_unidirectional_s16", "arm_svdf_s8", "arm_svdf_state_s16_s8"
    }  # fmt: skip


@pytest.mark.parametrize(("dtype", "tolerance"), [("int8", 0), ("float32", 1e-5)])
def test_stacked_lstms_take_their_steps_in_turn(dtype, tolerance):
    """Neither the gates nor the sequences are ever whole."""
    net = Network(3, dtype)
    x = net.input((1, 96, 4))
    last = net.slice(lstm(net, lstm(net, x, 16), 16), np.s_[:, -1:, :])
    program = assert_matches_tflm(net.build(last), tolerance=tolerance, ram="min").program
    assert program.arena_bytes < 96 * 16 * np.dtype(dtype).itemsize


@pytest.mark.parametrize("seed", range(4))
def test_random_chains_match_tflm_in_the_least_ram(seed):
    net = Network(seed, ("int8", "int16")[seed % 2])
    is_time_major, batch = bool(seed // 2), 1 + seed % 3 // 2
    layers = [net.input((13, batch, 5) if is_time_major else (batch, 13, 5))]
    for units in net.rng.integers(1, 12, 4).tolist():
        is_dense = net.rng.random() < 0.3
        layers.append(
            net.dense(layers[-1], units) if is_dense else lstm(net, layers[-1], units, is_time_major)
        )
    assert_matches_tflm(net.build(layers[-1], layers[1 + seed % 3]), ram="min")


def test_tvm_builds_an_lstm_whose_state_is_passed_in_and_out(tmp_path):
    net = Network(6)
    file, x = (
        net.build(lstm(net, net.input((1, 4, 3)), 5)),
        net.rng.integers(-128, 128, (2, 1, 4, 3), np.int8),
    )
    mod = partition_for_cmsisnn(net.module())
    tvm.compile(mod, "llvm").export_library(tmp_path / "model.so")
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(tmp_path / "model.so")), tvm.cpu())["main"]
    states = [tvm.runtime.tensor(state.initial) for state in api.inspect(mod).states]
    for sample, expected in zip(x, interpret(file, [x])[0], strict=True):
        output, *states = main(tvm.runtime.tensor(sample), *states)
        np.testing.assert_array_equal(output.numpy(), expected)


def summing_loop(net, set_row):
    """A recurrent layer as Keras writes it, here backwards: it gathers a step, and sets a row of a list."""
    x, state, rows = net.input((5, 2, 3)), net.constant(np.zeros((2, 4))), net.constant(np.zeros((5, 2, 4)))

    def step(counter, x, state, rows):
        place = net.operator("SUB", [net.integers(4), counter], net.tensor(np.zeros(()), "int32"))
        element = net.operator("GATHER", [x, place], net.like(x, x.sample[0]))
        state = net.unary("TANH", net.binary("ADD", net.dense(element, 4), net.dense(state, 4)))
        return x, state, set_row(rows, net.reshape(state, (1, 2, 4)), place)

    return net.build(*counted_loop(net, 5, [x, state, rows], step)[1:])


@pytest.mark.parametrize("is_joined", [False, True])
def test_a_while_reads_and_writes_sequences(is_joined, tmp_path):
    net = Network(4, "float32")

    def corner(first, rest):
        parts = [first, net.integers(rest), net.integers(rest)]
        return net.operator("PACK", parts, net.tensor(np.zeros(3), "int32"), valuesCount=3)

    def updated(rows, row, place):
        return net.operator(
            "DYNAMIC_UPDATE_SLICE", [rows, row, corner(place, 0)], net.like(rows, rows.sample)
        )

    def joined(rows, row, place):
        after = net.operator("ADD", [place, net.integers(1)], net.tensor(np.zeros(()), "int32"))
        cuts = (net.integers([0] * 3), corner(place, -1)), (corner(after, 0), net.integers([-1] * 3))
        head, tail = (net.operator("SLICE", [rows, *cut], net.like(rows, rows.sample)) for cut in cuts)
        for part in (head, tail):
            net.graph.tensors[part.index].shapeSignature = [-1, 2, 4]
        return net.operator("CONCATENATION", [head, row, tail], net.like(rows, rows.sample), axis=0)

    file, x = summing_loop(net, joined if is_joined else updated), net.rng.normal(size=(5, 2, 3)).astype("f4")
    run = assert_outputs(net.module(), [x], litert.Interpreter(file, "WHILE").invoke([x]), tolerance=1e-5)
    (loop,) = (entry.layer for entry in run.program.schedule if isinstance(entry.layer, Loop))
    assert loop.macs == 5 * 2 * 4 * 4  # the input's products are outside
    (tmp_path / "model.tflite").write_bytes(file)
    check = api.run(tmp_path / "model.tflite", "host", check=True).check
    assert check.passed and ("LiteRT" in check.reference) == is_joined


def test_a_quantized_while_matches_tflm():
    net = Network(5)
    x, gain = net.input((3, 5)), net.input((3, 5))

    def step(_, value, gain):
        mixed = net.binary("MUL", net.dense(value, 5), gain)
        return net.requantize(mixed, "int8", value.quantization), gain

    assert_matches_tflm(net.build(counted_loop(net, 4, [x, gain], step)[0]), "cortex-m4")


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_a_gated_cell_on_codes_is_an_integer_loop(dtype):
    net = Network(6, dtype)
    x, state = net.input((100, 1, 3)), net.input((1, 4))
    rows = net.input((100, 1, 4), quantization=state.quantization)

    def step(counter, x, state, rows):
        element = net.operator("GATHER", [x, counter], net.like(x, x.sample[0]))
        gate = net.unary("LOGISTIC", net.binary("ADD", net.dense(element, 4), net.dense(state, 4)))
        mixed = net.binary("ADD", net.binary("MUL", gate, state), net.unary("TANH", net.dense(state, 4)))
        state = net.requantize(mixed, dtype, state.quantization)
        corner = net.operator(
            "PACK", [counter, *[net.integers(0)] * 2], net.tensor(np.zeros(3), "int32"), valuesCount=3
        )
        operands = [rows, net.reshape(state, (1, 1, 4)), corner]
        return x, state, net.operator("DYNAMIC_UPDATE_SLICE", operands, net.like(rows, rows.sample))

    file = net.build(counted_loop(net, 100, [x, state, rows], step)[2])
    if dtype == "int8":
        run = assert_matches_tflm(file, "host")
    else:  # TFLM cannot gather int16, and LiteRT rounds a few steps of 65,536 differently
        run = api.run(net.module(), "host")
        np.testing.assert_allclose(
            run.outputs[0], litert.Interpreter(file, "WHILE").invoke(run.inputs)[0], atol=16
        )
    layers = list(innermost(run.program.graph.layers))
    assert {tensor.dtype for layer in layers for tensor in (*layer.inputs, layer.output)} == {dtype}
    assert len(layers) < 12


@pytest.mark.parametrize(("stride", "message"), [(1, "depends on the data"), (0, "does not end")])
def test_a_while_without_a_fixed_count_is_refused(stride, message):
    net = Network(dtype="float32")
    (y,) = counted_loop(net, 3, [net.input((2,))], lambda _, x: [net.unary("TANH", x)])
    if stride:
        net.graph.operators[-1].inputs[-1] = net.input((), "int32").index
    else:
        net.model.subgraphs[-1].outputs[-1] = net.model.subgraphs[-1].inputs[-1]
    with pytest.raises(ModelError, match=f"WHILE .*{message}"):
        net.module(y)


def test_a_while_that_assigns_a_variable_is_refused():
    net = Network(dtype="float32")

    def step(_, x):
        net.operator("ASSIGN_VARIABLE", [net.variable("last"), x])
        return [net.unary("TANH", x)]

    with pytest.raises(ModelError, match=r"WHILE .* it uses variables"):
        net.module(*counted_loop(net, 3, [net.input((2,))], step))


@pytest.mark.parametrize("cpu", ["host", "cortex-m4"])
def test_what_follows_a_circular_buffer_changes_only_when_its_period_is_full(cpu):
    net = Network(7)

    def convolved(x, slots, **options):
        window = net.like(x, x.sample.repeat(slots, axis=1))
        net.graph.tensors[window.index].isVariable = True
        return net.conv(net.custom("CIRCULAR_BUFFER", [x], window, **options), 6, (slots, 1), padding="VALID")

    first = convolved(net.input((1, 1, 1, 4)), 5)
    second = convolved(first, 3)
    third = convolved(second, 4, cycles_max=3)
    last = svdf(net, net.reshape(convolved(third, 2, cycles_max=1), (1, 6)), 3, 4)
    assert_matches_tflm(net.build(first, second, last), cpu, count=32)
