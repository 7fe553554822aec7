"""Running sums, rankings, and the reductions that TVM's converters get wrong."""

from tvm.relax import Expr, TensorType, op

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import dtype_of
from tvm_cmsis_ext.relax.rewriting import emit


def _sum(node: OnnxNode, terms: Expr) -> Expr:
    axes = [node.axis(axis) for axis in node.setting(1, "axes")]
    if not axes and node.get("noop_with_empty_axes"):
        return terms
    return emit(op.sum(terms, axes or None, bool(node.get("keepdims", 1))))


def _squares(node: OnnxNode) -> Expr:
    return _sum(node, op.multiply(node.data, node.data))


def _running_sums(node: OnnxNode) -> list[Expr]:
    return emit_layer(
        layers.CumulativeSum,
        [node.data],
        [node.data.ty],
        axis=node.axis(*node.setting(1, "axis")),
        is_exclusive=bool(node.get("exclusive")),
        is_reversed=bool(node.get("reverse")),
    )


def _top_k(node: OnnxNode) -> list[Expr]:
    axis = node.axis(node.get("axis", -1))
    shape = *node.shape[:axis], *node.setting(1, "k"), *node.shape[axis + 1 :]
    results = [TensorType(shape, dtype) for dtype in (dtype_of(node.data), "int64")]
    return emit_layer(
        layers.TopK, [node.data], results, axis=axis, wants_largest=bool(node.get("largest", 1))
    )


CONVERTERS: dict[str, Converter] = {
    "CumSum": _running_sums,
    "TopK": _top_k,
    "ReduceL1": lambda node: _sum(node, node.as_operator("Abs", node.data)),
    "ReduceL2": lambda node: op.sqrt(_squares(node)),
    "ReduceSumSquare": _squares,
    "ReduceLogSum": lambda node: op.log(_sum(node, node.data)),
}
