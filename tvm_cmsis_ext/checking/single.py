"""One operator of a .tflite file, as a model of its own."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from tvm_cmsis_ext.importers.tflite.model import packed


def alone(
    model: Any, number: int, operator: Any, inputs: list[int], values: Mapping[int, np.ndarray]
) -> bytes:
    """An operator of subgraph `number`, with the shapes of `values`. Only `inputs` are given at each run."""
    used = [index for index in dict.fromkeys((*operator.inputs, *operator.outputs)) if index >= 0]
    tensors, buffers = [copy(model.subgraphs[number].tensors[index]) for index in used], [schema.BufferT()]
    for index, tensor in zip(used, tensors, strict=True):
        tensor.buffer, tensor.shapeSignature = 0, None
        tensor.isVariable = tensor.isVariable and index not in inputs
        # Its values are unpacked, and TFLM takes more forms of int8.
        if tensor.type == schema.TensorType.INT4:
            tensor.type = schema.TensorType.INT8
        if index in values:
            tensor.shape = list(values[index].shape)
        elif tensor.shape is not None:  # an output, whose stored shape may be stale
            tensor.shapeSignature = [-1] * len(tensor.shape)
        if index not in (*inputs, *operator.outputs) and not tensor.isVariable:
            tensor.buffer = len(buffers)
            buffers.append(schema.BufferT(data=np.frombuffer(values[index].tobytes(), np.uint8)))

    def renumbered(indices: Sequence[int]) -> list[int]:
        return [used.index(index) if index >= 0 else -1 for index in indices]

    step, code = copy(operator), model.operatorCodes[operator.opcodeIndex]
    step.opcodeIndex, step.inputs, step.outputs = 0, renumbered(step.inputs), renumbered(step.outputs)
    graph = schema.SubGraphT(
        tensors=tensors, inputs=renumbered(inputs), outputs=step.outputs, operators=[step]
    )
    return packed(schema.ModelT(version=3, operatorCodes=[code], subgraphs=[graph], buffers=buffers))
