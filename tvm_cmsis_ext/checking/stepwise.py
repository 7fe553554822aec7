"""The reference for a .tflite file that TFLM cannot run whole: each operator, as a model of its own.

LiteRT's reference kernels find the shapes, move values, and stand in for what TFLM lacks. They round some
operators differently, so TFLM does the arithmetic wherever it can.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from tvm_cmsis_ext.checking import tflm, undefined
from tvm_cmsis_ext.checking.difference import CannotRun, Comparison, Difference
from tvm_cmsis_ext.checking.tiles import packed
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.tflite import custom
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, Model, OperatorInfo, read
from tvm_cmsis_ext.importers.tflite.operators import OPERATORS, Quantized, named

_ROUNDING_ON_CODES = {"QUANTIZE", "DEQUANTIZE", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RELU6", "ELU", "RSQRT"}
_ROUNDING = (
    named(Quantized.ON_REALS)
    | named(Quantized.IN_INT8)
    | _ROUNDING_ON_CODES
    | {"UNIDIRECTIONAL_SEQUENCE_LSTM", "SVDF"}
)


def consecutive(path: str | Path, samples: Iterable[Sequence[np.ndarray]]) -> Iterator[Comparison]:
    """As `tflm.consecutive`. A model with state or loops cannot be taken apart, so LiteRT runs it whole."""
    file = model_bytes(Path(path))
    model = read(file)
    has_state = any(tensor.is_variable or tensor.dtype == "resource" for tensor in model.tensors)
    if not has_state and model.table.SubgraphsLength() == 1:
        for inputs in samples:
            tflm.rehearsed(partial(every_tensor, file, inputs))
            values = every_tensor(file, inputs)
            expected = [values[tensor.index] for tensor in model.outputs]
            yield partial(tflm.differences, model, values.__getitem__, expected)
    elif any(map(_rounds, tflm.every_operator(file))):
        raise Error(
            "cannot check this model: TFLM cannot run it, and LiteRT rounds its operators differently"
        )
    else:
        for expected in in_litert(file, samples, "graph"):
            yield partial(_of_outputs, model, expected)


def _of_outputs(
    model: Model, expected: Sequence[np.ndarray], outputs: Sequence[np.ndarray], _: Mapping[str, np.ndarray]
) -> list[Difference]:
    return tflm.differences(model, expected.__getitem__, expected, outputs, {})


def every_tensor(file: bytes, inputs: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    """For one sample, by index."""
    model, stored = read(file), schema.ModelT.InitFromPackedBuf(file, 0)
    constants = {tensor.index: tensor.data for tensor in model.tensors if tensor.data is not None}
    values = constants | {tensor.index: given for tensor, given in zip(model.inputs, inputs, strict=True)}
    for operator, table in zip(model.operators, stored.subgraphs[0].operators, strict=True):
        operands = dict.fromkeys(each.index for each in operator.inputs if each)
        # TFLM needs shapes and axes as constants, and those are the integers that are not codes.
        varying = [
            i for i in operands if i not in constants and values[i].dtype.name not in ("int32", "int64")
        ]
        arguments = [values[index] for index in varying]
        if (own := custom.registration(operator)) and (own.reference or operator.name not in OPERATORS):
            node = custom.node_of(operator, [each and values[each.index] for each in operator.inputs])
            pairs = zip(own.expected(node, len(operator.outputs)), operator.outputs, strict=True)
            results = [result.astype(tensor.dtype) for result, tensor in pairs]
        elif operator.is_custom or (_rounds(operator) and operator.name in named(Quantized.IN_INT8)):
            if not operator.is_custom:  # LiteRT lacks some of these, and they only broadcast
                values[table.outputs[0]] = np.empty(np.broadcast_shapes(*(values[i].shape for i in operands)))
            results = tflm.Interpreter(_alone(stored, table, varying, values)).invoke(arguments)
        else:
            results = in_litert(_alone(stored, table, varying, values), [arguments], operator.name)[0]
            values.update(zip(table.outputs, results, strict=True))
            if varying and _rounds(operator):
                with suppress(CannotRun):
                    results = tflm.Interpreter(_alone(stored, table, varying, values)).invoke(arguments)
        if undefined.is_division(operator):
            results = [undefined.defined_quotients(operator, [values[i] for i in table.inputs], *results)]
        values.update(zip(table.outputs, results, strict=True))
    return values


def _rounds(operator: OperatorInfo) -> bool:
    tensors = (*operator.inputs, *operator.outputs)
    return operator.name in _ROUNDING and any(each and each.dtype in CODE_TYPES for each in tensors)


def _alone(model: Any, operator: Any, inputs: list[int], values: Mapping[int, np.ndarray]) -> bytes:
    """A model of one operator, with the shapes of `values`. Operands other than `inputs` are constants."""
    used = [index for index in dict.fromkeys((*operator.inputs, *operator.outputs)) if index >= 0]
    tensors, buffers = [copy(model.subgraphs[0].tensors[index]) for index in used], [schema.BufferT()]
    for index, tensor in zip(used, tensors, strict=True):
        tensor.buffer, tensor.shapeSignature, tensor.isVariable = 0, None, False
        # Its values are unpacked, and TFLM takes more forms of int8.
        if tensor.type == schema.TensorType.INT4:
            tensor.type = schema.TensorType.INT8
        if index in values:
            tensor.shape = list(values[index].shape)
        if index not in (*inputs, *operator.outputs):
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


def in_litert(file: bytes, samples: Iterable[Sequence[np.ndarray]], operator: str) -> list[list[np.ndarray]]:
    """The outputs, for each sample, of a model of one kind of operator."""
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except ModuleNotFoundError:
        raise Error(
            "TensorFlow Lite Micro cannot run this model alone, so checking it needs LiteRT too: "
            "pip install ai-edge-litert"
        ) from None
    kernels = OpResolverType.BUILTIN_REF
    if operator == "LOCAL_RESPONSE_NORMALIZATION":  # its reference kernel's window is one channel short
        kernels = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    try:
        runtime = Interpreter(model_content=file, experimental_op_resolver_type=kernels)
        runtime.allocate_tensors()
        return [_invoked(runtime, inputs) for inputs in samples]
    except (RuntimeError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        message = f"cannot check this model: LiteRT cannot run its {operator} ({cause})"
        if operator in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"):
            message += "; if an input holds indices, give valid ones with --input"
        raise Error(message) from None


def _invoked(runtime: Any, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    for details, values in zip(runtime.get_input_details(), inputs, strict=True):
        runtime.set_tensor(details["index"], np.asarray(values))
    runtime.invoke()
    return [np.asarray(runtime.get_tensor(details["index"])) for details in runtime.get_output_details()]
