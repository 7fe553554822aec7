"""Lets TFLM run a model with TILE, which it lacks and which Keras's UpSampling2D becomes."""

from copy import copy
from itertools import compress
from typing import Any

import flatbuffers
import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema


def without_tiles(file: bytes) -> bytes:
    """The model with a GATHER along each axis in place of each TILE. Its tensors keep their numbers."""
    model = schema.ModelT.InitFromPackedBuf(file, 0)
    is_tile = [code.deprecatedBuiltinCode == schema.BuiltinOperator.TILE for code in model.operatorCodes]
    if not any(is_tile):
        return file
    gather = schema.BuiltinOperator.GATHER
    for code in compress(model.operatorCodes, is_tile):
        code.builtinCode = code.deprecatedBuiltinCode = gather
    graph, operators = model.subgraphs[0], []
    for operator in graph.operators:
        operators += _gathers(model, operator) if is_tile[operator.opcodeIndex] else [operator]
    graph.operators = operators
    return packed(model)


def packed(model: Any) -> bytes:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _gathers(model: Any, tile: Any) -> list[Any]:
    tensors = model.subgraphs[0].tensors

    def added(tensor: Any) -> int:
        tensors.append(tensor)
        return len(tensors) - 1

    source, gathers = tile.inputs[0], []
    for axis, length in enumerate(tensors[tile.outputs[0]].shape):
        positions = np.arange(length, dtype="<i4") % tensors[source].shape[axis]
        model.buffers.append(schema.BufferT(data=positions.view(np.uint8)))
        indices = schema.TensorT(shape=[length], type=schema.TensorType.INT32, buffer=len(model.buffers) - 1)
        wider = copy(tensors[source])
        wider.name, wider.buffer, wider.shape = (
            None,
            0,
            [*wider.shape[:axis], length, *wider.shape[axis + 1 :]],
        )
        gather = copy(tile)
        gather.inputs, gather.outputs = [source, added(indices)], [added(wider)]
        gather.builtinOptionsType = schema.BuiltinOptions.GatherOptions
        gather.builtinOptions = schema.GatherOptionsT(axis=axis)
        gathers.append(gather)
        source = gather.outputs[0]
    gathers[-1].outputs = tile.outputs
    return gathers
