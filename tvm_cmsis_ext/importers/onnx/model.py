"""Reads an ONNX file, and checks what can be checked without converting it."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import external_data_helper, helper, inliner, numpy_helper

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.nchw.module import converting
from tvm_cmsis_ext.importers.onnx.masks import drop_infinite_quantizers

STANDARD_DOMAINS = ("", "ai.onnx")
OLDEST_OPSET = 7  # before it, operators did not broadcast as numpy does
_NOT_COUNTED = ("Constant", "QuantizeLinear", "DequantizeLinear")  # other formats hold these in tensors


def read(path: Path) -> onnx.ModelProto:
    """The model, with its external data loaded and its functions inlined."""
    try:
        model = onnx.load(path, "protobuf", load_external_data=False)
    except DecodeError as error:
        raise ModelError(f"{path} is not an ONNX model, or is truncated or corrupt") from error
    graph = model.graph
    if not graph.node or not graph.output or not model.opset_import:
        raise ModelError(f"{path} is truncated or corrupt: it lacks operators, outputs or an opset")
    if (opset := opset_of(model)) < OLDEST_OPSET:
        raise ModelError(f"{path} has opset {opset}: export it with opset {OLDEST_OPSET} or later")
    for tensor in graph.initializer:
        limits.check_shape(tensor.name, tensor.dims)
    try:
        _load_external_data(model, path.parent)
        model = inliner.inline_local_functions(model) if model.functions else model
    except (OSError, ValueError, RuntimeError, TypeError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read all of {path}: {error}") from error
    operators = [node for node in model.graph.node if node.op_type not in _NOT_COUNTED]
    limits.check_count("operators", len(operators), limits.MAX_OPERATORS)
    limits.check_count("tensors", len(model.graph.node) + len(graph.initializer), limits.MAX_TENSORS)
    drop_infinite_quantizers(model.graph)
    return model


def opset_of(model: onnx.ModelProto) -> int:
    return next((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), 0)


def inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    """The inputs that a caller gives. Old files list their initializers as inputs too."""
    constants = {tensor.name for tensor in graph.initializer}
    return [entry for entry in graph.input if entry.name not in constants]


def graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """A graph, and all its branches and bodies."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_in(attribute.g)


def rename_reads(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Has each node that reads a key, in any branch or body too, read its value."""
    for each in graphs_in(graph):
        for node in each.node:
            node.input[:] = [names.get(name, name) for name in node.input]


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    """A node's attributes by name. Lists become tuples, which TVM's converters want."""
    with converting(node.op_type, label_of(node)):
        values = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def label_of(node: onnx.NodeProto) -> str:
    return ", ".join(map(str, filter(None, node.output)))


def _load_external_data(model: onnx.ModelProto, folder: Path) -> None:
    outside = filter(external_data_helper.uses_external_data, model.graph.initializer)
    files = sorted({folder / external_data_helper.ExternalDataInfo(tensor).location for tensor in outside})
    if missing := next((file for file in files if not file.is_file()), None):
        raise FileNotFoundError(f"its weights are in {missing}, which is missing; copy that file too")
    limits.check_count("bytes", sum(file.stat().st_size for file in files), limits.MAX_FILE_BYTES)
    onnx.load_external_data_for_model(model, str(folder))


class Editor:
    """Adds nodes and constants to a graph, under names that start with `scope`."""

    def __init__(self, graph: onnx.GraphProto, scope: str) -> None:
        self.graph, self.scope, self.count = graph, scope, 0

    def name(self, kind: str) -> str:
        self.count += 1
        return f"{self.scope}/{kind}_{self.count}"

    def add(self, kind: str, *operands: Any, output: str = "", **attributes: Any) -> str:
        """An operand is a name, or the values of a constant."""
        inputs = [operand if isinstance(operand, str) else self.constant(operand) for operand in operands]
        self.graph.node.append(helper.make_node(kind, inputs, [output or self.name(kind)], **attributes))
        return self.graph.node[-1].output[0]

    def constant(self, values: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), self.name("constant")))
        return self.graph.initializer[-1].name
