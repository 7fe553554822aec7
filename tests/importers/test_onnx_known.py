"""What is known at compile time: branches, empty tensors, and any operator on constants."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from onnx import TensorProto, helper
from onnx_models import Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.errors import ModelError


def branch(net, build):
    """The nodes and initializers that `build` adds, as a graph that reads the rest from outside."""
    nodes, initializers = len(net.nodes), len(net.initializers)
    result = helper.make_tensor_value_info(build(), TensorProto.FLOAT, None)
    graph = helper.make_graph(net.nodes[nodes:], "branch", [], [result], net.initializers[initializers:])
    # Placeholders that nothing reads keep the later names apart.
    net.nodes[nodes:] = [
        helper.make_node("Constant", [], [f"{x.output[0]}_"], value_int=0) for x in graph.node
    ]
    net.initializers[initializers:] = [
        onnx.numpy_helper.from_array(np.int8(0), f"{x.name}_") for x in graph.initializer
    ]
    return graph


def choose(net, condition, then, otherwise):
    return net.If(condition, then_branch=branch(net, then), else_branch=branch(net, otherwise))


def checked_layers(net, folder, *outputs):
    run = api.run(net.save(folder / "model.onnx", *outputs), "host", check=True)
    assert run.check.passed
    return [type(layer).__name__ for layer in run.program.graph.layers]


@pytest.mark.parametrize("opset", [9, 12, 13])
def test_a_view_by_the_batch_size(tmp_path, opset):
    net = Net(opset)
    x = net.input("batch", 2, 3)
    size = net.Gather(net.Shape(x), 0)
    batch = net.Unsqueeze(size, [0]) if opset >= 13 else net.Unsqueeze(size, axes=[0])
    y = net.dense(net.Reshape(x, net.Concat(batch, [-1], axis=0)), 6, 4)
    assert checked_layers(net, tmp_path, y) == ["FloatFullyConnected"]


def test_old_unsqueeze_counts_its_axes_in_the_result(tmp_path):
    net = Net(11)
    x, terms = net.input(3, 2, 3), net.Unsqueeze(net.weights(2, 3), axes=[1, 0])
    checked_layers(net, tmp_path, net.Add(net.Unsqueeze(x, axes=[-1, 0]), net.Unsqueeze(terms, axes=[4])))


@pytest.mark.parametrize("batch", [1, 2])
def test_only_the_branch_that_is_taken_is_compiled(tmp_path, batch):
    net = Net(16)
    x = net.input(batch, 4)
    outside, is_single = net.Neg(x), net.Equal(net.Gather(net.Shape(x), 0), 1)

    def nested():
        never = lambda: net.Cast(net.NonZero(x), to=TensorProto.FLOAT)  # noqa: E731
        return choose(net, net.Not(is_single), lambda: net.Mul(outside, net.weights(4)), never)

    y = choose(net, is_single, lambda: net.dense(x, 4, 3), nested)
    assert checked_layers(net, tmp_path, y) == ["FloatFullyConnected" if batch == 1 else "FloatElementwise"]


def test_a_condition_on_the_data_is_refused(tmp_path):
    net = Net(16)
    x = net.input(1)
    y = choose(net, net.Greater(x, 0.0), lambda: net.Neg(x), lambda: net.Abs(x))
    with pytest.raises(ModelError, match="If: its condition is not known"):
        api.inspect(net.save(tmp_path / "model.onnx", y))


def test_operators_that_the_table_lacks_work_on_constants(tmp_path):
    net = Net(21)
    x, codes = net.input(4, 4), np.arange(16, dtype=np.int8).reshape(4, 4)
    places = net.Reshape(net.NonZero([0, 1, 1, 0, 1, 0, 1]), [-1])
    cubic = net.Resize(net.weights(2, 2), "", [2.0, 2.0], mode="cubic")
    blocked = net.DequantizeLinear(codes, net.weights(4, 2), axis=1, block_size=2)
    backwards = net.ReverseSequence(net.DequantizeLinear(codes, 0.5), [1, 2, 3, 4])
    terms = net.Det(net.weights(3, 3)), net.Cast(places, to=TensorProto.FLOAT), cubic, blocked, backwards
    assert set(checked_layers(net, tmp_path, net.Sum(x, *terms))) == {"FloatElementwise"}


def test_empty_parts_vanish(tmp_path):
    net = Net(15)
    x = net.input(2, 3)
    nothing, rest = net.Split(net.Neg(x), [0, 2], outputs=2)
    shape = net.Concat(net.Shape(x, start=2), [-1], axis=0)
    joined = net.Concat(net.Relu(nothing), rest, net.Slice(x, [1], [1]), x, axis=0)
    checked_layers(net, tmp_path, net.Reshape(joined, shape))


def test_a_check_allows_for_float16_arithmetic(tmp_path):
    net = Net(21)
    checked_layers(
        net, tmp_path, net.Mul(*(net.Cast(net.input(9), to=TensorProto.FLOAT16) for _ in range(2)))
    )


def test_float16_inside_a_model(tmp_path):
    net = Net(21)
    x, codes = net.input(7), net.input(4, dtype="int8")
    halves = net.Cast(net.Cast(x, to=TensorProto.FLOAT16), to=TensorProto.FLOAT)
    path = net.save(tmp_path / "model.onnx", halves, net.DequantizeLinear(codes, np.float16(0.1)))
    inputs = [np.float32([0.1, -1234.567, 3e-6, 2e-8, 65519, -65520, np.inf]), np.int8([-128, 0, 3, 77])]
    rounded, real = api.run(path, "host", inputs).outputs
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(rounded, inputs[0].astype(np.float16))
    np.testing.assert_array_equal(real, inputs[1] * np.float32(np.float16(0.1)))
