"""uint8 inputs with int8 weights, whose products onnxruntime saturates on some hosts."""

# ruff: noqa: E402
import numpy as np
import pytest

pytestmark = pytest.mark.relax
onnx = pytest.importorskip("onnx")

from onnx import helper, numpy_helper
from onnx_models import Net

from tvm_cmsis_ext.checking.exact_products import with_exact_products
from tvm_cmsis_ext.checking.onnx import session_of

DEPTH, OUTPUT_SCALE = 32, 8192.0
SHAPES = {
    "QLinearConv": [(1, DEPTH, 1, 1), (2, DEPTH, 1, 1)],
    "QLinearMatMul": [(1, DEPTH), (DEPTH, 2)],
    "QGemm": [(1, DEPTH), (DEPTH, 2)],
}


def largest_products(operator, place, input_type="uint8"):
    """Every input is 255 steps above its zero point, and every weight 126."""
    net, (input_shape, weight_shape) = Net(), SHAPES[operator]
    limits = np.iinfo(input_type)
    lowest = np.array(limits.min, input_type)
    x, weights = net.input(*input_shape, dtype=input_type), np.full(weight_shape, 127, np.int8)
    point = net.Constant(value=numpy_helper.from_array(np.int8(1))) if place == "node" else np.int8(1)
    bias, domain = ([""], "com.microsoft") if operator == "QGemm" else ([], "")
    operands = x, 1.0, lowest, weights, 1.0, point, *bias, OUTPUT_SCALE, lowest
    y = getattr(net, operator)(*operands, domain=domain)
    if place == "branch":
        result = helper.make_tensor_value_info(y, onnx.TensorProto.UINT8, None)
        branch = helper.make_graph([net.nodes.pop()], "branch", [], [result])
        y = net.If(np.array(True), then_branch=branch, else_branch=branch, name="chosen")
    return net.model(y), {x: np.full(input_shape, limits.max, input_type)}


@pytest.mark.parametrize(
    ("operator", "place"),
    [
        *((operator, "initializer") for operator in SHAPES),
        ("QLinearConv", "node"),
        ("QLinearMatMul", "branch"),
    ],
)
def test_the_largest_products_do_not_saturate(operator, place):
    model, feeds = largest_products(operator, place)
    assert with_exact_products(model) != model  # a host with VNNI is exact either way
    (codes,) = session_of(model).run(None, feeds)
    assert codes.ravel().tolist() == [round(DEPTH * 255 * 126 / OUTPUT_SCALE)] * 2


@pytest.mark.parametrize("operator", SHAPES)
def test_int8_inputs_keep_their_int8_weights(operator):
    model, feeds = largest_products(operator, "initializer", "int8")
    assert with_exact_products(model) == model
    (codes,) = session_of(model).run(None, feeds)
    assert codes.ravel().tolist() == [round(DEPTH * 255 * 126 / OUTPUT_SCALE) - 128] * 2
