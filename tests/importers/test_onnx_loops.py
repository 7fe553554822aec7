"""ONNX's Scan and Loop, in float and on codes, against onnxruntime."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from onnx_models import Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking import onnx as reference
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Loop, Multiply
from tvm_cmsis_ext.layers.loop import innermost

UNITS = 8


class Body(Net):
    """Its names differ from those of the graph around it."""

    def __init__(self):
        super().__init__(21)
        self.nodes += [onnx.helper.make_node("Constant", [], [f"unread{n}"], value_int=0) for n in range(40)]
        self.initializers += [onnx.numpy_helper.from_array(np.zeros(1), f"spare{n}") for n in range(40)]

    def graph(self, *outputs):
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        return onnx.helper.make_graph(self.nodes[40:], "body", self.inputs, results, self.initializers[40:])


def real(net, codes, scale, dtype):
    return net.DequantizeLinear(codes, scale / np.iinfo(dtype).max, np.zeros((), dtype))


def codes_of(net, values, scale, dtype):
    return net.QuantizeLinear(values, scale / np.iinfo(dtype).max, np.zeros((), dtype))


def weights(net, *shape):
    codes = net.random.integers(-127, 128, shape).astype(np.int8)
    return net.DequantizeLinear(
        codes, net.random.uniform(2e-3, 5e-3, shape[1]), np.zeros(shape[1], np.int8), axis=1
    )


def quantized_lstm(steps, dtype):
    """Gates for all steps at once, then a Scan that carries codes. Its weights lie outside it."""
    net, cell = Net(21), Body()

    def rounded(values, scale):
        return real(cell, codes_of(cell, values, scale, dtype), scale, dtype)

    source = real(net, net.input(steps, 1, 5, dtype=dtype), 2, dtype)
    shares = codes_of(net, net.MatMul(source, weights(net, 5, 4 * UNITS)), 4, dtype)
    hidden, memory = (
        real(cell, cell.input(1, UNITS, dtype=dtype, name=name), scale, dtype)
        for name, scale in (("h", 1), ("c", 4))
    )
    share = real(cell, cell.input(1, 4 * UNITS, dtype=dtype, name="share"), 4, dtype)
    sums = rounded(cell.Add(share, rounded(cell.MatMul(hidden, weights(net, UNITS, 4 * UNITS)), 4)), 6)
    *gates, proposal = cell.Split(sums, axis=1, num_outputs=4, outputs=4)
    enter, keep, leave = (rounded(cell.Sigmoid(gate), 1) for gate in gates)
    added = rounded(cell.Mul(enter, rounded(cell.Tanh(proposal), 1)), 1)
    memory = codes_of(cell, cell.Add(rounded(cell.Mul(keep, memory), 4), added), 4, dtype)
    hidden = codes_of(cell, cell.Mul(leave, rounded(cell.Tanh(real(cell, memory, 4, dtype)), 1)), 1, dtype)
    zeros = np.zeros((1, UNITS), dtype)
    body = cell.graph(hidden, memory, cell.Identity(hidden))
    return net, net.Scan(zeros, zeros, shares, body=body, num_scan_inputs=1, outputs=3)[2]


def against_onnxruntime(net, outputs, path):
    run = api.run(net.save(path, *outputs), "host")
    return run, reference.run(path, run.inputs)


@pytest.mark.parametrize(("dtype", "cpu"), [("int8", "cortex-m4"), ("int16", "host")])
def test_a_quantized_cell_is_an_integer_loop_of_any_length(dtype, cpu, tmp_path):
    net, output = quantized_lstm(300, dtype)
    run = api.run(net.save(tmp_path / "model.onnx", output), cpu, samples=2, check=True, profile=False)
    layers = run.program.graph.layers
    assert [layer.steps for layer in layers if isinstance(layer, Loop)] == [300]
    assert {tensor.dtype for layer in innermost(layers) for tensor in (*layer.inputs, layer.output)} == {
        dtype
    }
    assert run.check.passed and run.outputs[0].std() > np.iinfo(dtype).max / 10


def test_a_check_finds_a_layer_in_a_loop_that_is_a_few_steps_off(tmp_path, monkeypatch):
    formula = Multiply.formula
    monkeypatch.setattr(Multiply, "formula", lambda *operands: formula(*operands) + 3)
    net, output = quantized_lstm(20, "int16")
    check = api.run(net.save(tmp_path / "model.onnx", output), "host", samples=1, check=True).check
    assert not check.passed and check.first_difference.error <= 4


def test_a_scan_takes_any_axes_and_directions_and_reads_tensors_outside_it(tmp_path):
    net, body = Net(21), Body()
    first, left, right, gain = net.input(2, 3), net.input(2, 5, 3), net.input(2, 3, 5), net.input(2, 3)
    total, one, other = (body.input(2, 3, name=name) for name in ("total", "one", "other"))
    following = body.Add(body.Mul(total, gain), body.Sub(one, other))
    ways = {
        "scan_input_axes": [1, -1],
        "scan_input_directions": [0, 1],
        "scan_output_axes": [2, 0],
        "scan_output_directions": [1, 0],
    }
    graph = body.graph(following, body.Relu(following), body.Neg(one))
    outputs = net.Scan(first, left, right, body=graph, num_scan_inputs=2, outputs=3, **ways)
    run, expected = against_onnxruntime(net, outputs, tmp_path / "model.onnx")
    for found, wanted in zip(run.outputs, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def summing_loop(count, ends_early=False):
    net, body = Net(21), Body()
    rows = net.input(6, 4)
    step, goes_on = body.input(dtype="int64", name="step"), body.input(dtype="bool", name="goes on")
    total = body.Add(body.input(4, name="total"), body.Gather(rows, step))
    goes_on = body.Less(body.ReduceMax(total, keepdims=0), 1.0) if ends_early else body.Identity(goes_on)
    graph = body.graph(goes_on, total, body.Abs(total))
    return net, net.Loop(count or net.input(dtype="int64"), True, np.zeros(4), body=graph, outputs=2)


def test_a_loop_runs_its_fixed_count(tmp_path):
    run, expected = against_onnxruntime(*summing_loop(5), tmp_path / "model.onnx")
    for found, wanted in zip(run.outputs, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [((None,), "count depends on the data"), ((5, True), "may end early"), ((2**40,), "from 1 to 65536")],
)
def test_any_other_loop_is_refused(arguments, message, tmp_path):
    net, outputs = summing_loop(*arguments)
    with pytest.raises(ModelError, match=message):
        api.inspect(net.save(tmp_path / "model.onnx", *outputs))
