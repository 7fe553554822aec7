"""ONNX models, QDQ and QOperator, through TVM's importer and converters for what it lacks."""

from pathlib import Path

import tvm

from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.nchw.module import with_interface
from tvm_cmsis_ext.importers.onnx import model, suppression, ties
from tvm_cmsis_ext.importers.onnx.importer import Importer
from tvm_cmsis_ext.layers.naming import Fixes
from tvm_cmsis_ext.layers.rounding import Rounding


def load(path: Path, input_shapes: InputShapes = None, fix: Fixes | None = None) -> tvm.IRModule:
    proto = model.read(path)
    ties.fix_inputs(proto, fix or {})
    suppression.add_counts(proto.graph)
    mod = Importer(model.opset_of(proto)).module(proto.graph, input_shapes)
    labels = [output.name for output in proto.graph.output]
    return with_interface(mod, labels, Rounding.ONNX, ties.declared_ties(proto))
