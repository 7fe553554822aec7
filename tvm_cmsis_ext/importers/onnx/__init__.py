"""ONNX models, QDQ and QOperator, through TVM's importer and converters for what it lacks."""

from pathlib import Path

import tvm

from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.nchw.module import finish
from tvm_cmsis_ext.importers.onnx import model
from tvm_cmsis_ext.importers.onnx.importer import Importer


def load(path: Path, input_shapes: InputShapes = None) -> tvm.IRModule:
    proto = model.read(path)
    mod = Importer(model.opset_of(proto)).module(proto.graph, input_shapes)
    return finish(mod, [output.name for output in proto.graph.output], ties_to_even=True)
