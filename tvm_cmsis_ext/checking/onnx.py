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
from tvm_cmsis_ext.checking.exact_products import with_exact_products
from tvm_cmsis_ext.checking.ranking import with_settled_rankings
from tvm_cmsis_ext.checking.scans import open_scans
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.custom import CustomOperator
from tvm_cmsis_ext.importers.onnx import custom
from tvm_cmsis_ext.importers.onnx.model import inputs_of, read
from tvm_cmsis_ext.importers.onnx.support import needed_nodes
from tvm_cmsis_ext.importers.onnx.suppression import add_counts
from tvm_cmsis_ext.importers.onnx.table import DOMAINS
from tvm_cmsis_ext.importers.onnx.types import described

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
        self._input_labels = [entry.name for entry in inputs_of(model.graph)]
        self._sessions: dict[Hashable, Callable[[Tensors], Tensors]] = {}

    def evaluate(self, inputs: Sequence[np.ndarray], wanted: Sequence[str], replaced: Tensors) -> Tensors:
        key = tuple(wanted), tuple(replaced)
        if key not in self._sessions:
            self._sessions[key] = self._session(wanted, replaced)
        stand_ins = {_stand_in(label): values for label, values in replaced.items()}
        return self._sessions[key](dict(zip(self._input_labels, inputs, strict=True)) | stand_ins)

    def _session(self, wanted: Sequence[str], replaced: Tensors) -> Callable[[Tensors], Tensors]:
        model = copy.deepcopy(self.model)
        graph = model.graph
        graph.input.extend(described(_stand_in(label), x.dtype, x.shape) for label, x in replaced.items())
        for node in graph.node:
            node.input[:] = [_stand_in(name) if name in replaced else name for name in node.input]
        inner = {name for node in graph.node for name in node.output} - set(self.output_labels)
        graph.output.extend(onnx.ValueInfoProto(name=label) for label in wanted if label in inner)
        renamed = open_scans(graph, wanted, {label: (_stand_in(label), x) for label, x in replaced.items()})
        execute = partial(_in_pieces, model) if any(map(_by_reference, graph.node)) else runner_of(model)
        return lambda feeds: {renamed.get(name, name): values for name, values in execute(feeds).items()}


def _by_reference(node: onnx.NodeProto) -> CustomOperator | None:
    """A user's registration, if the check needs it: onnxruntime knows the operators of its own domains."""
    own = custom.registration(node)
    return own if own and (own.reference or node.domain not in DOMAINS) else None


def _in_pieces(model: onnx.ModelProto, feeds: Tensors) -> Tensors:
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
            values |= run_nodes(model, nodes, read)
    return {output.name: values[output.name] for output in model.graph.output}


def run_nodes(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], feeds: Tensors) -> Tensors:
    """All that some of a model's nodes write. What they read is in `feeds`, or else a constant."""
    inputs = [described(name, values.dtype, values.shape) for name, values in feeds.items()]
    outputs = [onnx.ValueInfoProto(name=name) for node in nodes for name in node.output if name]
    constants = [each for each in model.graph.initializer if each.name not in feeds]
    part = helper.make_graph(nodes, "part", inputs, outputs, constants)
    return runner_of(helper.make_model(part, ir_version=model.ir_version, opset_imports=model.opset_import))(
        feeds
    )


def runner_of(model: onnx.ModelProto) -> Callable[[Tensors], Tensors]:
    """The model as a function from its inputs to its outputs, both by name."""
    session, names = session_of(model), [output.name for output in model.graph.output]

    def outputs(feeds: Tensors) -> Tensors:
        with _running():
            results = session.run(names, {name: np.asarray(values) for name, values in feeds.items()})
        return dict(zip(names, map(np.asarray, results), strict=True))

    return outputs


def session_of(model: onnx.ModelProto) -> Any:
    try:
        import onnxruntime
    except ModuleNotFoundError as error:
        raise Error("checking an ONNX model needs onnxruntime: pip install 'tvm-cmsis-ext[onnx]'") from error
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    with _running():
        model = with_exact_products(with_settled_rankings(model))
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


@contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors share no base class
        raise Error(f"onnxruntime cannot run the model: {error}") from error


def _stand_in(label: str) -> str:
    return f"{label} as compiled"
