"""TVM's ONNX importer with fixed shapes, labelled tensors, and our converters in front of its own."""

import onnx
import tvm
from onnx import helper, numpy_helper
from tvm import relax
from tvm.relax import Expr
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import input_shapes
from tvm_cmsis_ext.importers.nchw.builder import Builder, build, emit
from tvm_cmsis_ext.importers.nchw.module import checked, converting
from tvm_cmsis_ext.importers.onnx import plain, quantized, support, windows
from tvm_cmsis_ext.importers.onnx.folding import as_constant, folded
from tvm_cmsis_ext.importers.onnx.model import attributes_of, label_of
from tvm_cmsis_ext.importers.onnx.node import Node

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
                self._nodes[tensor.name] = as_constant(numpy_helper.to_array(tensor))

    def _construct_nodes(self, graph: onnx.GraphProto) -> None:
        for proto in support.needed_nodes(graph, self._nodes):
            self.bb.label, attributes = label_of(proto), attributes_of(proto)
            with converting(proto.op_type, self.bb.label):
                operands = [self._nodes[name] if name else None for name in proto.input]
                node = Node(proto.op_type, operands, attributes, self.opset, len(proto.output), self._convert)
                self._nodes.update(zip(proto.output, self._convert(node), strict=False))

    def _convert(self, node: Node) -> list[Expr]:
        if node.operator not in quantized.CONVERTERS and (constants := folded(node)):
            return constants
        return checked(CONVERTERS.get(node.operator, self._convert_in_tvm)(node))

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


def _declared_shape(entry: onnx.ValueInfoProto) -> list[int | None]:
    if not entry.type.tensor_type.HasField("shape"):
        raise ModelError(
            f"input {entry.name!r} is not a tensor of known rank: export the model with its shape"
        )
    return [axis.dim_value if axis.dim_value > 0 else None for axis in entry.type.tensor_type.shape.dim]
