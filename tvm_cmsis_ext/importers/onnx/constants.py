"""Works out, with ONNX's reference evaluator, the operators that constants and fixed shapes decide."""

import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference
from tvm.relax import Expr

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS
from tvm_cmsis_ext.importers.onnx.node import OnnxNode
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, values_of
from tvm_cmsis_ext.relax.operands import Constant

OF_SHAPES = ("Shape", "Size", "EyeLike")  # they never read their operand's values
_NEVER_FIXED = (
    "Bernoulli",
    "Multinomial",
    "Random",
    "Dropout",
    "If",
    "Loop",
    "Scan",
    "Sequence",
    "SplitTo",
    "Optional",
)
# The evaluator's results differ from onnxruntime's, so these are left to their converters.
_MISJUDGED = ("Attention", "BatchNormalization", "GRU", "LSTM", "MaxPool", "RNN", "RoiAlign")
_ONCE_ON_MATRICES = ("Softmax", "LogSoftmax", "Hardmax")  # until opset 13


def can_evaluate(operator: str, domain: str) -> bool:
    """Whether constant operands make an operator's results constant tensors."""
    is_standard = domain in STANDARD_DOMAINS and isinstance(operator, str) and onnx.defs.has(operator)
    return is_standard and not operator.startswith(_NEVER_FIXED)


def evaluated(node: OnnxNode, keeps_weights: bool = True) -> list[Expr] | None:
    """An operator's results, if its operands decide them at compile time.

    With `keeps_weights`, quantized weights stay codes. Lists never do: onnxruntime quantizes sizes too.
    """
    if node.operator == "Shape":
        return [constant(np.array(node.shape[node.get("start") : node.get("end")], np.int64))]
    if node.operator == "Size":
        return [constant(np.int64(math.prod(node.shape)))]
    if node.operator == "EyeLike":
        node = replace(node, inputs=[constant(np.zeros(node.shape, dtype_of(node.data)))])
    if node.operator == "Constant" and "value" in node.attributes:
        return [node.file_types.constant(numpy_helper.to_array(node.get("value")))]
    if not can_evaluate(node.operator, node.domain) or node.operator in _MISJUDGED:
        return None
    names = ["" if operand is None else f"input{position}" for position, operand in enumerate(node.inputs)]
    arrays = {}
    for name, operand in zip(names, node.inputs, strict=True):
        if name:
            known = Constant.of(operand)
            if known is None or (keeps_weights and known.scales is not None and known.stored.ndim > 1):
                return None
            arrays[name] = known.array.astype(node.file_types[operand])
    if node.operator in _ONCE_ON_MATRICES and node.opset < 13:
        matrix = node.call("Flatten", node.data, axis=node.get("axis", 1))
        return [constant(values_of(node.call(node.operator, matrix)).reshape(node.shape))]
    outputs = [f"output{position}" for position in range(node.output_count)]
    try:
        proto = helper.make_node(node.operator, names, outputs, **node.attributes)
        return list(map(node.file_types.constant, _evaluate(proto, arrays, node.opset)))
    except ModelError:
        raise
    except Exception:  # the evaluator lacks this form, or the converter will say what is wrong with it
        return None


def _evaluate(proto: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    tensors = {name: numpy_helper.from_array(values) for name, values in arrays.items()}
    types = {name: helper.make_tensor_type_proto(each.data_type, each.dims) for name, each in tensors.items()}
    schema = onnx.defs.get_schema(proto.op_type, opset)
    shapes = {}
    for name, result in shape_inference.infer_node_outputs(schema, proto, types, tensors).items():
        axes = result.tensor_type.shape.dim
        limits.check_shape(proto.op_type, [axis.dim_value for axis in axes])
        if axes and all(axis.HasField("dim_value") for axis in axes):
            shapes[name] = [axis.dim_value for axis in axes]
    inputs = [helper.make_value_info(*entry) for entry in types.items()]
    outputs = [onnx.ValueInfoProto(name=name) for name in proto.output]
    graph = helper.make_graph([proto], "constants", inputs, outputs)  # a bare node gets the newest opset
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, arrays)
    # Before opset 13, it counts the axes of a Squeeze or Unsqueeze wrongly.
    return [
        np.reshape(x, shapes.get(name, np.shape(x))) for name, x in zip(proto.output, results, strict=True)
    ]
