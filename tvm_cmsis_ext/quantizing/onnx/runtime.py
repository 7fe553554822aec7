"""Runs a model once in onnxruntime, to see what shape inference may give up on."""

from collections.abc import Sequence

import numpy as np
import onnx
from onnx import helper

from tvm_cmsis_ext.checking.onnx import running, session_of
from tvm_cmsis_ext.quantizing.format import harmless


def one_run(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], names: Sequence[str]
) -> dict[str, np.ndarray]:
    """Harmless inputs of the model, and what those of its nodes then give the named tensors."""
    graph, constants = model.graph, {each.name for each in model.graph.initializer}
    types = {each.name: each.type.tensor_type for each in graph.input if each.name not in constants}
    values = {
        name: harmless(
            [axis.dim_value for axis in kind.shape.dim], helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for name, kind in types.items()
    }
    outputs = [onnx.ValueInfoProto(name=name) for name in names]
    part = helper.make_graph(nodes, "part", graph.input, outputs, graph.initializer)
    session = session_of(
        helper.make_model(part, ir_version=model.ir_version, opset_imports=model.opset_import)
    )
    with running():
        return values | dict(zip(names, map(np.asarray, session.run(names, values)), strict=True))
