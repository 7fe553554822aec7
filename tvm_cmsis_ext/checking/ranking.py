"""Has onnxruntime give what we define, where the standard leaves an order or a length open."""

import copy

import onnx

from tvm_cmsis_ext.importers.onnx.model import Editor
from tvm_cmsis_ext.importers.onnx.suppression import PADDING


def with_settled_rankings(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with every TopK sorted, and every NonMaxSuppression padded and counted."""
    if not any(node.op_type in ("TopK", "NonMaxSuppression") for node in model.graph.node):
        return model
    model = copy.deepcopy(model)
    for node in list(model.graph.node):
        if node.op_type == "NonMaxSuppression":
            _pad(model.graph, node)
            del model.graph.value_info[:]
        for attribute in node.attribute if node.op_type == "TopK" else ():
            attribute.i |= attribute.name == "sorted"
    return model


def _pad(graph: onnx.GraphProto, node: onnx.NodeProto) -> None:
    padded, *count = node.output
    node.output[:] = [kept := f"{padded} kept"]
    call = Editor(graph, padded).add
    images, classes, boxes = (call("Gather", call("Shape", node.input[1]), [axis]) for axis in range(3))
    most = call("Where", call("Less", boxes, node.input[2]), boxes, node.input[2])
    slots = call("Mul", call("Mul", images, classes), most)
    padding = call("Expand", [PADDING], call("Concat", slots, [3], axis=0))
    call("Slice", call("Concat", kept, padding, axis=0), [0], slots, output=padded)
    call("Gather", call("Shape", kept), [0], output="".join(count))
