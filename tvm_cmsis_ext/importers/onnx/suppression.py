"""NonMaxSuppression. The standard's result has as many rows as boxes are kept; ours has as many as could be,
and the model gains an output that counts those that are real."""

import numpy as np
import onnx
from tvm.relax import Expr, TensorType

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.importers.onnx.support import needed_nodes
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import is_constant, shape_of, values_of

PADDING = -1  # a valid index, of the last box
_MIXING = (
    "Softmax",
    "LogSoftmax",
    "CumSum",
    "TopK",
    "NonMaxSuppression",
)  # their results can keep the length


def add_counts(graph: onnx.GraphProto) -> None:
    """Gives each suppression a second result, which is an output of the model."""
    if not any(node.op_type == "NonMaxSuppression" for node in graph.node):
        return
    given = {each.name for each in (*graph.input, *graph.initializer)}
    for node in needed_nodes(graph, given):
        if node.op_type == "NonMaxSuppression":
            node.output.append(graph.output.add(name=f"{node.output[0]}_count").name)


def _suppress(node: OnnxNode) -> list[Expr]:
    if node.output_count != 2:
        raise ModelError("it lies in a branch or a loop, so its count cannot be an output of the model")
    images, classes, boxes = shape_of(node.operand(1))
    (most,), (overlap,) = node.setting(2, "max_output") or [0], node.setting(3, "iou_threshold") or [0]
    if most < 1:
        raise ModelError("it keeps no boxes: export it with max_output_boxes_per_class")
    threshold = np.array(node.setting(4, "score_threshold"), np.float32)  # a score must exceed it
    shape = images * classes * min(most, boxes), 3
    limits.check_shape(node.operator, shape)
    return emit_layer(
        layers.Suppress,
        [node.data, node.operand(1)],
        [TensorType(shape, "int64"), TensorType((1,), "int64")],
        most_of_a_class=min(most, boxes),
        least_score=np.nextafter(threshold[0], np.float32(np.inf)) if threshold.size else -np.inf,
        most_overlap=overlap,
        padding=PADDING,
        is_centred=bool(node.get("center_point_box")),
    )


class PaddedValues:
    """Follows what is computed from a suppression's rows, and refuses what the padding would change."""

    def __init__(self) -> None:
        self._rows: dict[Expr, int] = {}  # the length of the padded axis; for a constant, that it came from

    def follow(self, proto: onnx.NodeProto, operands: list[Expr | None], results: list[Expr]) -> None:
        sources = [each for each in operands if each is not None and each in self._rows]
        for source in sources:
            for result in results:
                if is_constant(result):
                    self._rows[result] = self._rows[source]
                elif not is_constant(source):
                    self._rows[result] = self._rows_left(proto, operands, source, result)
        if proto.op_type == "NonMaxSuppression":
            self._rows[results[0]] = shape_of(results[0])[0]

    def check_output(self, label: str, value: Expr) -> None:
        if value in self._rows and is_constant(value) and self._rows[value] not in shape_of(value):
            raise ModelError(
                f"output {label!r} comes from the shape of a NonMaxSuppression's result, which is padded: "
                "remove it, and read the count that is added to the outputs"
            )

    def _rows_left(
        self, proto: onnx.NodeProto, operands: list[Expr | None], source: Expr, result: Expr
    ) -> int:
        rows = self._rows[source]
        if rows in shape_of(result) and proto.op_type not in _MIXING:
            return rows
        if proto.op_type == "Slice":
            starts, ends = (values_of(each) for each in operands[1:3])
            if not starts.any() and ends.min() > 0:  # the first few
                return shape_of(result)[shape_of(source).index(rows)]
        raise ModelError(
            "it combines the rows of a NonMaxSuppression's result, some of which are only padding; "
            "cut the model before it, and finish in your own code"
        )


CONVERTERS: dict[str, Converter] = {"NonMaxSuppression": _suppress}
