"""Runs a model once in onnxruntime, to see what shape inference may give up on."""

from collections.abc import Sequence

import numpy as np
import onnx

from tvm_cmsis_ext.checking.onnx import run_nodes
from tvm_cmsis_ext.importers.onnx.model import inputs_of
from tvm_cmsis_ext.importers.onnx.types import dtype_for
from tvm_cmsis_ext.quantizing.format import harmless


def one_run(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, np.ndarray]:
    """Harmless inputs of the model, and all that those of its nodes then write."""
    types = {each.name: each.type.tensor_type for each in inputs_of(model.graph)}
    values = {
        name: harmless([axis.dim_value for axis in kind.shape.dim], dtype_for(kind.elem_type))
        for name, kind in types.items()
    }
    return {**values, **run_nodes(model, nodes, values)}
