"""Brings a float model into the form that quantizes best, without changing what it computes."""

import copy
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
import onnxruntime
from onnx import shape_inference, version_converter

from tvm_cmsis_ext.checking.onnx import run_nodes
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.input_shapes import InputShapes, resolve
from tvm_cmsis_ext.importers.onnx.model import inputs_of, opset_of
from tvm_cmsis_ext.importers.onnx.types import dtype_for
from tvm_cmsis_ext.quantizing.format import harmless

# The first with 16-bit and 4-bit quantizers. It also lets onnxruntime fuse a spelled-out GELU or layer norm.
OPSET = 21
_UNWANTED = ["MatMulAddFusion"]  # it loses the layer's name


def fix_shapes(model: onnx.ModelProto, input_shapes: InputShapes) -> None:
    graph, inputs = model.graph, copy.deepcopy(inputs_of(model.graph))
    declared = [(e.name, [axis.dim_value or None for axis in e.type.tensor_type.shape.dim]) for e in inputs]
    for entry, shape in zip(inputs, resolve(declared, input_shapes), strict=True):
        for axis, length in zip(entry.type.tensor_type.shape.dim, shape, strict=True):
            axis.dim_value = length
    del graph.input[:], graph.value_info[:]  # an initializer that is also an input would not be folded
    graph.input.extend(inputs)
    for entry in graph.output:
        entry.type.tensor_type.ClearField("shape")


def simplified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with constants folded, and batch normalization fused."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 4
    with TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "model.onnx"))
        try:
            model = shape_inference.infer_shapes(model, data_prop=True)
            if opset_of(model) < OPSET:
                model = version_converter.convert_version(model, OPSET)
                model.ir_version = max(model.ir_version, onnx.IR_VERSION_2024_3_25)
            onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=_UNWANTED
            )
        except Exception as error:  # their errors share no base class
            raise ModelError(f"onnxruntime cannot prepare the model: {error}") from error
        model = onnx.load(options.optimized_model_filepath)
    domains = {"", *(node.domain for node in model.graph.node)}
    for unused in [entry for entry in model.opset_import if entry.domain not in domains]:
        model.opset_import.remove(unused)
    return model


def one_run(model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto]) -> dict[str, np.ndarray]:
    """Harmless inputs of the model, and all that those of its nodes then write."""
    types = {each.name: each.type.tensor_type for each in inputs_of(model.graph)}
    values = {
        name: harmless([axis.dim_value for axis in kind.shape.dim], dtype_for(kind.elem_type))
        for name, kind in types.items()
    }
    return {**values, **run_nodes(model, nodes, values)}
