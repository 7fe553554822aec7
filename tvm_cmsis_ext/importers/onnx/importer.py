"""TVM's ONNX importer with fixed shapes, labelled tensors, and our converters in front of its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import tvm
from onnx import helper, numpy_helper, shape_inference
from tvm import relax
from tvm.relax import Expr
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import input_shapes, limits
from tvm_cmsis_ext.importers.nchw.builder import Builder, build, emit, integers
from tvm_cmsis_ext.importers.nchw.module import checked, converting
from tvm_cmsis_ext.importers.onnx import plain, quantized, support, windows
from tvm_cmsis_ext.importers.onnx.node import Node
from tvm_cmsis_ext.relax.expressions import array_of, constant, is_constant, shape_of

CONVERTERS = plain.CONVERTERS | windows.CONVERTERS | quantized.CONVERTERS


class Importer(onnx_frontend.ONNXGraphImporter):
    def __init__(self, opset: int) -> None:
        super().__init__({}, {}, sanitize=False)
        self.opset = opset

    def module(self, graph: onnx.GraphProto, shapes: input_shapes.InputShapes) -> tvm.IRModule:
        support.check(graph, known={*CONVERTERS, *onnx_frontend._get_convert_map()})
        self._parse_graph_initializers(graph)
        inputs = [entry for entry in graph.input if entry.name not in self._nodes]
        declared = [(entry.name, _declared_shape(entry)) for entry in inputs]
        for entry, shape in zip(inputs, input_shapes.resolve(declared, shapes), strict=True):
            with converting("input", entry.name):
                dtype = helper.tensor_dtype_to_np_dtype(entry.type.tensor_type.elem_type).name
                self._nodes[entry.name] = self._new_var(entry.name, shape, dtype)

        def body(builder: Builder) -> list[Expr]:
            self.bb = builder
            self._construct_nodes(graph)
            return [self._nodes[output.name] for output in graph.output]

        return build([self._nodes[entry.name] for entry in inputs], body)

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            with converting("initializer", tensor.name):
                self._nodes[tensor.name] = _constant(numpy_helper.to_array(tensor))

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for proto in support.needed_nodes(graph, self._nodes):
            label = next(iter(proto.output), "")
            with converting(proto.op_type, label):
                self.bb.label = label
                operands = [self._nodes[name] if name else None for name in proto.input]
                results = self._folded(proto, operands) or self._convert(self._node(proto, operands))
            self._nodes.update(zip(proto.output, results, strict=False))

    def _node(self, proto: onnx.NodeProto, operands: Sequence[Expr | None]) -> Node:
        return Node(proto.op_type, operands, _attributes(proto), self.opset, len(proto.output), self._convert)

    def _convert(self, node: Node) -> list[Expr]:
        results = CONVERTERS.get(node.operator, self._convert_in_tvm)(node)
        return [
            checked(emit(part), self.bb.label)
            for part in (results if isinstance(results, list) else [results])
        ]

    def _convert_in_tvm(self, node: Node) -> Expr | list[Expr]:
        attributes = {
            **node.attributes,
            "tvm_custom": {"name": self.bb.label, "num_outputs": node.output_count},
        }
        result = self._convert_operator(
            node.operator, onnx_frontend.onnx_input(node.inputs), attributes, node.opset
        )
        if isinstance(result, relax.Tuple):
            return list(result.fields)[: node.output_count]
        if isinstance(result.ty, relax.TupleType):
            whole = emit(result)
            return [relax.TupleGetItem(whole, index) for index in range(node.output_count)]
        return result

    def _folded(self, proto: onnx.NodeProto, operands: Sequence[Expr | None]) -> list[Expr] | None:
        """The results, if constants and shapes decide them. Quantized constants stay as they are."""
        settings = _attributes(proto)
        if proto.op_type == "Shape":
            lengths = shape_of(operands[0])[settings.get("start") : settings.get("end")]
            return [constant(np.array(lengths, np.int64))]
        if proto.op_type == "Constant" and "value" in settings:
            return [_constant(numpy_helper.to_array(settings["value"]))]
        given = {name: operand for name, operand in zip(proto.input, operands, strict=True) if name}
        if proto.op_type in quantized.CONVERTERS or not all(map(is_constant, given.values())):
            return None
        arrays = {name: array_of(operand) for name, operand in given.items()}
        return [_constant(np.asarray(values)) for values in _evaluate(proto, arrays, self.opset)]


def _attributes(proto: onnx.NodeProto) -> dict[str, Any]:
    """TVM's converters want tuples, not lists."""
    values = {entry.name: helper.get_attribute_value(entry) for entry in proto.attribute}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _declared_shape(entry: onnx.ValueInfoProto) -> list[int | None]:
    if not entry.type.tensor_type.HasField("shape"):
        raise ModelError(
            f"input {entry.name!r} is not a tensor of known rank: export the model with its shape"
        )
    return [axis.dim_value if axis.dim_value > 0 else None for axis in entry.type.tensor_type.shape.dim]


def _constant(values: np.ndarray) -> Expr:
    """Codes of 4 bits get a byte each."""
    return constant(values.astype({"int4": "int8", "uint4": "uint8"}.get(values.dtype.name, values.dtype)))


def _evaluate(proto: onnx.NodeProto, arrays: dict[str, np.ndarray], opset: int) -> list[np.ndarray]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and most models never need it

    tensors = {name: numpy_helper.from_array(values) for name, values in arrays.items()}
    types = {
        name: helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for name, tensor in tensors.items()
    }
    schema = onnx.defs.get_schema(proto.op_type, opset, proto.domain)
    for name, result in shape_inference.infer_node_outputs(schema, proto, types, tensors).items():
        limits.check_shape(name, integers(axis.dim_value for axis in result.tensor_type.shape.dim))
    return ReferenceEvaluator(proto, opsets={"": opset}).run(None, arrays)
