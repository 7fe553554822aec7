"""Runs an ONNX file in onnxruntime, operator by operator as the file has them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_cmsis_ext.checking import layerwise
from tvm_cmsis_ext.checking.difference import Difference
from tvm_cmsis_ext.checking.layerwise import Tensors
from tvm_cmsis_ext.checking.scans import open_scans
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.custom import CustomOperator
from tvm_cmsis_ext.importers.onnx import custom
from tvm_cmsis_ext.importers.onnx.model import read
from tvm_cmsis_ext.importers.onnx.support import needed_nodes
from tvm_cmsis_ext.importers.onnx.table import DOMAINS


def run(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    model = read(path)
    results = _evaluate(model, inputs, [], {})
    return [results[output.name] for output in model.graph.output]


def compare(
    path: Path, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], tensors: Tensors
) -> list[Difference]:
    model = read(path)
    labels = [output.name for output in model.graph.output]
    return layerwise.compare(partial(_evaluate, model, inputs), labels, outputs, tensors)


def _evaluate(
    original: onnx.ModelProto, inputs: Sequence[np.ndarray], wanted: Sequence[str], replaced: Tensors
) -> Tensors:
    model = onnx.ModelProto()
    model.CopyFrom(original)
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    feeds = dict(
        zip((entry.name for entry in graph.input if entry.name not in constants), inputs, strict=True)
    )
    for label, values in replaced.items():
        feeds[_stand_in(label)] = np.asarray(values)
        code = helper.np_dtype_to_tensor_dtype(values.dtype)
        graph.input.append(helper.make_tensor_value_info(_stand_in(label), code, values.shape))
    for node in graph.node:
        node.input[:] = [_stand_in(name) if name in replaced else name for name in node.input]
    inner = {name for node in graph.node for name in node.output} - {output.name for output in graph.output}
    graph.output.extend(onnx.ValueInfoProto(name=label) for label in wanted if label in inner)
    labels = open_scans(graph, wanted, {label: (_stand_in(label), x) for label, x in replaced.items()})
    outputs = _in_pieces(model, feeds) if any(map(_by_reference, graph.node)) else _execute(model, feeds)
    return dict(zip((labels.get(output.name, output.name) for output in graph.output), outputs, strict=True))


def _by_reference(node: onnx.NodeProto) -> CustomOperator | None:
    """A user's registration, if the check needs it: onnxruntime knows the operators of its own domains."""
    own = custom.registration(node)
    return own if own and (own.reference or node.domain not in DOMAINS) else None


def _in_pieces(model: onnx.ModelProto, feeds: Tensors) -> list[np.ndarray]:
    """Runs what lies between the user's operators in onnxruntime, and those by their references."""
    values = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer} | dict(feeds)
    for own, group in itertools.groupby(needed_nodes(model.graph, values), _by_reference):
        nodes = list(group)
        for node in nodes if own else ():
            given = custom.node_of(node, [values[name] if name else None for name in node.input])
            values.update(zip(node.output, own.expected(given, len(node.output)), strict=True))
        if not own:
            read = {name: values[name] for node in nodes for name in node.input if name in values}
            written = [name for node in nodes for name in node.output if name]
            outputs = [onnx.ValueInfoProto(name=name) for name in written]
            constants = [numpy_helper.from_array(array, name) for name, array in read.items()]
            graph = helper.make_graph(nodes, "piece", [], outputs, constants)
            piece = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
            values.update(zip(written, _execute(piece, {}), strict=True))
    return [values[output.name] for output in model.graph.output]


def _execute(model: onnx.ModelProto, feeds: Tensors) -> list[np.ndarray]:
    session = session_of(model)
    with running():
        return session.run(None, feeds)


def session_of(model: onnx.ModelProto) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise Error("checking an ONNX model needs onnxruntime: pip install 'tvm-cmsis-ext[onnx]'") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.x64quantprecision", "1")  # or AVX2 saturates pairs of products
    with running():
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@contextmanager
def running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base class
        raise Error(f"onnxruntime cannot run the model: {error}") from error


def _stand_in(label: str) -> str:
    return f"{label} as compiled"
