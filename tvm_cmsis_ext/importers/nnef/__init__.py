"""NNEF models, from a folder or an archive, on Khronos's parser."""

from pathlib import Path

import tvm

from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.nchw.module import with_interface
from tvm_cmsis_ext.importers.nnef import importer, model
from tvm_cmsis_ext.layers.rounding import Rounding


def load(path: Path, input_shapes: InputShapes = None) -> tvm.IRModule:
    network = model.read(path, input_shapes)
    return with_interface(importer.convert(network), network.outputs, Rounding.NNEF)
