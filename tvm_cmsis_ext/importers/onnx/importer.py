"""TVM's ONNX importer with fixed shapes, labelled tensors, and our converters in front of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import tvm
from onnx import numpy_helper
from tvm import relax
from tvm.relax import Expr
from tvm.relax.frontend.onnx import onnx_frontend

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import input_shapes
from tvm_cmsis_ext.importers.nchw.module import checked, converted, converting
from tvm_cmsis_ext.importers.onnx import (
    attention,
    casts,
    custom,
    elementwise,
    fourier,
    indexed,
    loops,
    movement,
    normalizations,
    products,
    quantized,
    recurrent,
    reductions,
    support,
    suppression,
    table,
    windows,
)
from tvm_cmsis_ext.importers.onnx.constants import evaluated
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS, attributes_of, label_of
from tvm_cmsis_ext.importers.onnx.node import FileTypes, OnnxNode
from tvm_cmsis_ext.importers.onnx.types import Type
from tvm_cmsis_ext.relax.expressions import dtype_of
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import Builder, build, emit

CONVERTERS = {
    operator: converter
    for module in (
        attention,
        casts,
        elementwise,
        fourier,
        indexed,
        movement,
        normalizations,
        products,
        quantized,
        recurrent,
        reductions,
        suppression,
        windows,
    )
    for operator, converter in module.CONVERTERS.items()
}


class Importer(onnx_frontend.ONNXGraphImporter):
    _nodes: dict[str, Expr]  # the value of each name

    def __init__(self, opset: int) -> None:
        super().__init__({}, {}, sanitize=False)
        self.opset = opset
        self.file_types = FileTypes()
        self._padded = suppression.PaddedValues()

    def module(self, graph: onnx.GraphProto, shapes: input_shapes.InputShapes) -> tvm.IRModule:
        self._parse_graph_initializers(graph)
        inputs = [entry for entry in graph.input if entry.name not in self._nodes]
        declared = [(entry.name, _declared_shape(entry)) for entry in inputs]
        for entry, shape in zip(inputs, input_shapes.resolve(declared, shapes), strict=True):
            with converting("input", entry.name):
                dtype = repr(Type(entry.type.tensor_type.elem_type))
                if dtype not in table.ALL:
                    raise ModelError(f"its type is {dtype}, but only {', '.join(table.ALL)} are supported")
                self._nodes[entry.name] = self._new_var(entry.name, shape, dtype)

        def body(builder: Builder) -> list[Expr]:
            self.bb = builder
            results = self._results_of(graph)
            for output, result in zip(graph.output, results, strict=True):
                self._padded.check_output(output.name, result)
            return results

        return build([self._nodes[entry.name] for entry in inputs], body)

    def _parse_graph_initializers(self, graph: onnx.GraphProto) -> None:
        for tensor in graph.initializer:
            with converting("initializer", tensor.name):
                self._nodes[tensor.name] = self.file_types.constant(numpy_helper.to_array(tensor))

    def _results_of(self, graph: onnx.GraphProto) -> list[Expr]:
        """Converts the model's graph, a branch of an If, or the body of a loop."""
        needed = support.needed_nodes(graph, self._nodes)
        known = {name for name, value in self._nodes.items() if Constant.of(value)}
        for proto, refusal in zip(needed, support.advice_on(needed, graph, self.opset, known), strict=True):
            self.bb.label, attributes = label_of(proto), attributes_of(proto)
            operands = [self._nodes[name] if name else None for name in proto.input]
            with converting(proto.op_type, self.bb.label):
                if registration := custom.registration(proto):
                    results = checked(
                        registration.converted(custom.node_of(proto, operands), len(proto.output))
                    )
                elif proto.op_type == "If" and proto.domain in STANDARD_DOMAINS:
                    results = self._results_of_branch(operands[0], attributes, len(proto.output))
                elif support.is_loop(proto, self.opset):
                    results = self._results_of_loop(proto, operands, attributes)
                else:
                    results = self._results_of_node(proto, operands, attributes, refusal)
                self._padded.follow(proto, operands, results)
            self._nodes.update(zip(proto.output, results, strict=False))
        return [self._nodes[output.name] for output in graph.output]

    def _results_of_branch(self, condition: Expr, attributes: Mapping[str, Any], count: int) -> list[Expr]:
        if (known := Constant.of(condition)) is None:
            raise ModelError(support.UNKNOWN_CONDITION)
        branch = attributes["then_branch" if known.values.item() else "else_branch"]
        if len(branch.output) != count:
            raise ModelError(f"it has {count} results, and its branch {len(branch.output)}")
        self._parse_graph_initializers(branch)
        return self._results_of(branch)

    def _results_of_loop(
        self, proto: onnx.NodeProto, operands: list[Any], attributes: Mapping[str, Any]
    ) -> list[Expr]:
        outer = self.bb, self._nodes

        def body(inputs: Sequence[Expr], seen: Mapping[str, Expr]) -> list[Expr]:
            graph = attributes["body"]
            self.bb, self._nodes = Builder.current(), dict(seen)
            self._nodes.update(zip((entry.name for entry in graph.input), inputs, strict=True))
            self._parse_graph_initializers(graph)
            results = self._results_of(graph)
            self.bb, self._nodes = outer
            return results

        outside = {name: self._nodes[name] for name in support.read_outside(proto)}
        if proto.op_type == "Scan":
            return checked(list(loops.scan(operands, attributes, body, outside)))
        return checked(list(loops.counted(operands, body, outside)))

    def _results_of_node(
        self, proto: onnx.NodeProto, operands: list[Any], attributes: Mapping[str, Any], refusal: str | None
    ) -> list[Expr]:
        """An operator that the table refuses can still be worked out from constants."""
        node = OnnxNode(
            proto.op_type, operands, attributes, self.opset, len(proto.output), proto.domain, self
        )
        if refusal is None:
            return self.convert(node)
        if constants := evaluated(node, keeps_weights=False):
            return constants
        raise ModelError(refusal)

    def convert(self, node: OnnxNode) -> list[Expr]:
        return converted(self._convert, node)

    def _convert(self, node: OnnxNode) -> Expr | list[Expr]:
        if node.operator not in quantized.CONVERTERS and (constants := evaluated(node)):
            return constants
        _check_operands(node)
        for in_other_types in (elementwise.wrapping, casts.in_another_type):
            if (result := in_other_types(node)) is not None:
                return result
        return CONVERTERS.get(node.operator, self.convert_in_tvm)(node)

    def convert_in_tvm(self, node: OnnxNode) -> Expr | list[Expr]:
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


def _check_operands(node: OnnxNode) -> None:
    signature = table.DOMAINS[node.domain].get(node.operator) or table.STANDARD[node.operator]
    for position, operand in enumerate(node.inputs):
        allowed = signature.types if position == signature.typed else table.ALL
        if operand is not None and dtype_of(operand) not in allowed:
            given = node.file_types[operand]
            raise ModelError(f"operand {position} is {given}, but it takes {', '.join(allowed)}")
    for position in signature.constants:
        node.array(position)


def _declared_shape(entry: onnx.ValueInfoProto) -> list[int | None]:
    if not entry.type.tensor_type.HasField("shape"):
        raise ModelError(
            f"input {entry.name!r} is not a tensor of known rank: export the model with its shape"
        )
    return [axis.dim_value if axis.dim_value > 0 else None for axis in entry.type.tensor_type.shape.dim]
