"""Runs an ONNX file in onnxruntime, operator by operator as the file has them."""

import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_cmsis_ext.checking import layerwise
from tvm_cmsis_ext.checking.difference import FLOAT_TOLERANCE, Comparison, Samples, Tensors
from tvm_cmsis_ext.checking.ranking import with_settled_rankings
from tvm_cmsis_ext.checking.scans import open_scans
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.custom import CustomOperator
from tvm_cmsis_ext.importers.onnx import custom
from tvm_cmsis_ext.importers.onnx.model import read
from tvm_cmsis_ext.importers.onnx.support import needed_nodes
from tvm_cmsis_ext.importers.onnx.suppression import add_counts
from tvm_cmsis_ext.importers.onnx.table import DOMAINS

_HALF_TOLERANCE = 2e-3  # of a tensor's largest magnitude: we compute in float32 what the file has in float16


def run(path: Path, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    runtime = _Runtime(read(path))
    results = runtime.evaluate(inputs, [], {})
    return [results[label] for label in runtime.output_labels]


def comparisons(path: Path, samples: Samples) -> Iterator[Comparison]:
    runtime = _Runtime(read(path))
    share = _HALF_TOLERANCE if _has_halves(runtime.model.graph) else FLOAT_TOLERANCE
    for inputs in samples:
        yield partial(
            layerwise.compare, partial(runtime.evaluate, inputs), runtime.output_labels, share=share
        )


def _has_halves(graph: onnx.GraphProto) -> bool:
    attributes = [each for node in graph.node for each in node.attribute]
    tensors = *graph.initializer, *(each.t for each in attributes)
    named = (each.i for each in attributes if each.name in ("to", "output_dtype"))
    return onnx.TensorProto.FLOAT16 in (*named, *(tensor.data_type for tensor in tensors))


class _Runtime:
    """Keeps a session for each choice of tensors to show and to replace."""

    def __init__(self, model: onnx.ModelProto) -> None:
        add_counts(model.graph)
        self.model, self.output_labels = model, [output.name for output in model.graph.output]
        constants = {tensor.name for tensor in model.graph.initializer}
        self._input_labels = [entry.name for entry in model.graph.input if entry.name not in constants]
        self._sessions: dict[Hashable, Callable[[Tensors], Tensors]] = {}

    def evaluate(self, inputs: Sequence[np.ndarray], wanted: Sequence[str], replaced: Tensors) -> Tensors:
        key = tuple(wanted), tuple(replaced)
        if key not in self._sessions:
            self._sessions[key] = self._session(wanted, replaced)
        stand_ins = {_stand_in(label): np.asarray(values) for label, values in replaced.items()}
        return self._sessions[key](dict(zip(self._input_labels, inputs, strict=True)) | stand_ins)

    def _session(self, wanted: Sequence[str], replaced: Tensors) -> Callable[[Tensors], Tensors]:
        model = copy.deepcopy(self.model)
        graph = model.graph
        for label, values in replaced.items():
            code = helper.np_dtype_to_tensor_dtype(values.dtype)
            graph.input.append(helper.make_tensor_value_info(_stand_in(label), code, values.shape))
        for node in graph.node:
            node.input[:] = [_stand_in(name) if name in replaced else name for name in node.input]
        inner = {name for node in graph.node for name in node.output} - set(self.output_labels)
        graph.output.extend(onnx.ValueInfoProto(name=label) for label in wanted if label in inner)
        renamed = open_scans(graph, wanted, {label: (_stand_in(label), x) for label, x in replaced.items()})
        labels = [renamed.get(output.name, output.name) for output in graph.output]
        has_own = any(map(_by_reference, graph.node))
        execute = partial(_in_pieces, model) if has_own else partial(_execute, session_of(model))
        return lambda feeds: dict(zip(labels, execute(feeds), strict=True))


def _by_reference(node: onnx.NodeProto) -> CustomOperator | None:
    """A user's registration, if the check needs it: onnxruntime knows the operators of its own domains."""
    own = custom.registration(node)
    return own if own and (own.reference or node.domain not in DOMAINS) else None


def _in_pieces(model: onnx.ModelProto, feeds: Tensors) -> list[np.ndarray]:
    """Runs what lies between the user's operators in onnxruntime, and those by their references."""
    values = {each.name: numpy_helper.to_array(each) for each in model.graph.initializer} | dict(feeds)
    for own, group in itertools.groupby(needed_nodes(model.graph, values), _by_reference):
        nodes = list(group)
        if own:
            for node in nodes:
                given = custom.node_of(node, [values[name] if name else None for name in node.input])
                values.update(zip(node.output, own.expected(given, len(node.output)), strict=True))
        else:
            read = {name: values[name] for node in nodes for name in node.input if name in values}
            written = [name for node in nodes for name in node.output if name]
            outputs = [onnx.ValueInfoProto(name=name) for name in written]
            constants = [numpy_helper.from_array(array, name) for name, array in read.items()]
            graph = helper.make_graph(nodes, "piece", [], outputs, constants)
            piece = helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
            values.update(zip(written, _execute(session_of(piece), {}), strict=True))
    return [values[output.name] for output in model.graph.output]


def _execute(session: Any, feeds: Tensors) -> list[np.ndarray]:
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
        return onnxruntime.InferenceSession(
            with_settled_rankings(model).SerializeToString(), options, ["CPUExecutionProvider"]
        )


@contextmanager
def running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base class
        raise Error(f"onnxruntime cannot run the model: {error}") from error


def _stand_in(label: str) -> str:
    return f"{label} as compiled"
