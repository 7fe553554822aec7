"""ONNX models, QDQ and QOperator, through TVM's importer and converters for what it lacks."""

from pathlib import Path

import tvm

from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.nchw.module import with_interface
from tvm_cmsis_ext.importers.onnx import model
from tvm_cmsis_ext.importers.onnx.importer import Importer
from tvm_cmsis_ext.layers.rounding import Rounding


def load(path: Path, input_shapes: InputShapes = None) -> tvm.IRModule:
    proto = model.read(path)
    mod = Importer(model.opset_of(proto)).module(proto.graph, input_shapes)
    return with_interface(mod, [output.name for output in proto.graph.output], Rounding.ONNX)
