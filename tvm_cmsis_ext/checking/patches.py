"""Changes to a .tflite file that let TFLM run it with defined results. Its tensors keep their numbers."""

from copy import copy
from itertools import compress
from typing import Any

import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from tvm_cmsis_ext.importers.tflite.model import packed

_PARTLY_WRITING = (b"SignalEnergy", b"SignalFramer", b"SignalStacker")


def patched(file: bytes) -> bytes:
    model = schema.ModelT.InitFromPackedBuf(file, 0)
    is_tile = [code.deprecatedBuiltinCode == schema.BuiltinOperator.TILE for code in model.operatorCodes]
    writes_partly = [code.customCode in _PARTLY_WRITING for code in model.operatorCodes]
    for code in compress(model.operatorCodes, is_tile):
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.GATHER
    for graph in model.subgraphs:
        operators, graph.operators = graph.operators or (), []
        for operator in operators:
            graph.operators += (
                _gathers(model, graph.tensors, operator) if is_tile[operator.opcodeIndex] else [operator]
            )
            if writes_partly[operator.opcodeIndex]:  # a variable starts as zeros, and nothing overwrites it
                graph.tensors[operator.outputs[0]].isVariable = True
    return packed(model) if any(is_tile + writes_partly) else file


def _gathers(model: Any, tensors: list[Any], tile: Any) -> list[Any]:
    """A GATHER along each axis stands for a TILE, which TFLM lacks and which Keras's UpSampling2D becomes."""

    def added(tensor: Any) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    source, gathers = tile.inputs[0], []
    for axis, length in enumerate(tensors[tile.outputs[0]].shape):
        positions = np.arange(length, dtype="<i4") % tensors[source].shape[axis]
        model.buffers.append(schema.BufferT(data=positions.view(np.uint8)))
        indices = schema.TensorT(shape=[length], type=schema.TensorType.INT32, buffer=len(model.buffers) - 1)
        wider = copy(tensors[source])
        wider.name, wider.buffer = None, 0
        wider.shape = [*wider.shape[:axis], length, *wider.shape[axis + 1 :]]
        gather = copy(tile)
        gather.inputs, gather.outputs = [source, added(indices)], [added(wider)]
        gather.builtinOptionsType = schema.BuiltinOptions.GatherOptions
        gather.builtinOptions = schema.GatherOptionsT(axis=axis)
        gathers.append(gather)
        source = gather.outputs[0]
    gathers[-1].outputs = tile.outputs
    return gathers
