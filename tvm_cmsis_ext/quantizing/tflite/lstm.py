"""TFLite's fused LSTM in integers: int8 weights and activations, and an int16 cell."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Quantization, Tensor
from tvm_cmsis_ext.quantizing.network import INT8, INT16, Operator
from tvm_cmsis_ext.quantizing.tflite.file import Subgraph

_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, _HIDDEN, _CELL = range(1, 5), range(5, 9), range(12, 16), 18, 19
_USUAL_CELL = 16  # its largest size, if the operator does not clip it
_GATE = Quantization(2.0**-12, 0)


def write_lstm(
    graph: Subgraph, operator: Operator, operands: Sequence[Tensor], source: int, result: Tensor, output: int
) -> None:
    """`operands` has the input in int8 and the rest in float. `source` and `output` are indices."""
    inputs = [source, *[-1] * (len(operands) - 1)]

    def store(place: int, dtype: str, scale: float) -> float:
        tensor = replace(operands[place], dtype=dtype, quantization=Quantization(float(np.float32(scale)), 0))
        inputs[place] = graph.constant(tensor, tensor.codes(np.array(tensor.data, float)))
        return tensor.scale

    for weights, recurrent, bias in zip(_INPUT_WEIGHTS, _RECURRENT_WEIGHTS, _BIASES, strict=True):
        store(recurrent, INT8, _scale_of(operands[recurrent]))
        store(bias, "int32", operands[0].scale * store(weights, INT8, _scale_of(operands[weights])))
    largest = max(operator.node.builtinOptions.cellClip, 0) or _USUAL_CELL
    cell = Quantization(2.0 ** (math.ceil(math.log2(largest)) - 15), 0)  # the kernel takes only a power of 2
    for place, dtype, quantization in ((_HIDDEN, INT8, result.quantization), (_CELL, INT16, cell)):
        state = replace(operands[place], dtype=dtype, quantization=quantization)
        inputs[place] = graph.tensor(state, state.name)
    graph.node(operator.kind, inputs, [output], operator.node)
    # LiteRT reads the quantization of the four gates and of the hidden state from tensors that hold nothing.
    inner = [Tensor(f"{result.name} gate {gate}", (0,), INT16, _GATE) for gate in range(4)]
    inner.append(replace(result, name=f"{result.name} hidden", shape=(0,)))
    graph.table.operators[-1].intermediates = list(map(graph.tensor, inner))


def _scale_of(weights: Tensor) -> float:
    assert weights.data is not None
    return float(abs(weights.data).max() or 1) / 127
