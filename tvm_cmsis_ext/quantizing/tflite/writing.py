"""Writes a plan as a TFLite model. Each operator works in one type, and other tensors are converted."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.tools import flatbuffer_utils

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.network import FLOAT, INT16, MOVES, PRECISIONS, Operator, constant, widest
from tvm_cmsis_ext.quantizing.plan import Plan, codes_of
from tvm_cmsis_ext.quantizing.tflite.operators import COPYING, OPERATORS, Entry
from tvm_cmsis_ext.quantizing.tflite.reading import names_of, precisions_of

_LAST_OLD_CODE = 127  # the largest that the schema's first field for an operator's code can hold


def _works_in(operator: Operator, precision: str) -> str:
    forms = (*precisions_of(operator), FLOAT)
    return next(each for each in PRECISIONS[PRECISIONS.index(precision) :] if each in forms)


class Writer:
    """`original` gives the subgraphs, the metadata and the signatures."""

    def __init__(self, plan: Plan, original: Any) -> None:
        self.plan, self.network = plan, plan.network
        self.model = model = copy.copy(original)
        main = original.subgraphs[0]
        self.variables = {
            name for name, each in zip(names_of(main), main.tensors, strict=True) if each.isVariable
        }
        self.graph = graph = schema.SubGraphT()
        graph.name, graph.tensors, graph.operators = main.name, [], []
        model.subgraphs, model.operatorCodes = [graph, *original.subgraphs[1:]], list(original.operatorCodes)
        kept = {each.buffer for other in original.subgraphs[1:] for each in other.tensors}
        # Other metadata, such as an offline plan of the arena, describes the float model.
        model.metadata = [each for each in original.metadata or () if each.name == b"TFLITE_METADATA"]
        kept |= {each.buffer for each in model.metadata}
        model.buffers = [
            each if index in kept else schema.BufferT() for index, each in enumerate(original.buffers)
        ]
        self.indices: dict[Tensor, int] = {}  # of each form that a tensor has been given
        self.written: dict[str, Tensor] = {}  # the form from which the others are converted

        graph.inputs = [self._result(plan.port(name)) for name in self.network.inputs]
        for name in self.network.inputs:
            self._settle(name)
        for operator in self.network.operators:
            self._operator(operator)
        graph.outputs = [self.operand(plan.port(name)) for name in self.network.outputs]
        model.signatureDefs = [self._signature(each, names_of(main)) for each in original.signatureDefs or ()]

    def file(self) -> bytes:
        self._drop_unused_codes()
        return bytes(flatbuffer_utils.convert_object_to_bytearray(self.model))

    def operand(self, tensor: Tensor) -> int:
        """The index of a tensor in this form, to which it is converted if need be."""
        if tensor in self.indices:
            return self.indices[tensor]
        if tensor.data is not None:
            return self._tensor(tensor, codes_of(tensor, tensor.data))
        if (source := self.written.get(tensor.name)) is None:
            return self._tensor(tensor)  # a variable
        self._node(
            "DEQUANTIZE" if tensor.dtype == FLOAT else "QUANTIZE",
            [self.indices[source]],
            [self._tensor(tensor)],
        )
        return self.indices[tensor]

    def _operator(self, operator: Operator) -> None:
        plan = self.plan
        data = operator.inputs[:1] if operator.filter or operator.role in MOVES else operator.inputs
        floats = [name for name in (*data, *operator.outputs) if self.network.is_float(name)]
        precision = _works_in(operator, widest(map(plan.precision, floats)))
        operands = [
            name and plan.tensor(name, precision if name in floats else FLOAT) for name in operator.inputs
        ]
        results = [plan.tensor(name, precision) for name in operator.outputs]
        if operator.kind in COPYING:
            operands = [_like(each, results[0]) for each in operands]
        elif operator.role in MOVES:
            results = [_like(each, operands[0]) for each in results]
        if operator.filter and precision != FLOAT:
            inputs = [
                self.operand(operands[0]),
                *self._weights(operator, operands[0]),
                *map(self.operand, operands[3:]),
            ]
        else:
            inputs = [self.operand(each) if each else -1 for each in operands]
        order = OPERATORS.get(operator.kind, Entry()).order
        inputs = [inputs[order.index(place)] for place in range(len(order))] or inputs
        self._node(operator.kind, inputs, [self._result(each) for each in results], operator.node)
        for name in operator.outputs:
            self._settle(name)

    def _result(self, tensor: Tensor) -> int:
        self.written[tensor.name] = tensor
        return self._tensor(tensor)

    def _settle(self, name: str) -> None:
        """Gives a tensor the precision that the plan has for it, if anything reads it."""
        if self.network.readers[name] or name in self.network.outputs:
            self.operand(planned := self.plan.tensor(name))
            self.written[name] = planned

    def _weights(self, operator: Operator, source: Tensor) -> list[int]:
        assert operator.filter
        name, weights = operator.inputs[1], self.plan.weights[operator.inputs[1]]
        stored = Tensor(name, weights.codes.shape, weights.dtype)
        if stored not in self.indices:
            codes = _packed(weights.codes) if weights.dtype == "int4" else weights.codes
            self._tensor(stored, codes, weights.scales, operator.filter.scale_axis or 0)
        codes, scales = self.plan.bias(operator, source, "int64" if source.dtype == INT16 else "int32")
        return [self.indices[stored], self._tensor(constant(operator.inputs[2], codes), codes, scales)]

    def _tensor(
        self, tensor: Tensor, data: np.ndarray | None = None, scales: np.ndarray | None = None, axis: int = 0
    ) -> int:
        entry, name = schema.TensorT(), tensor.name
        is_port = name in self.network.inputs or name in self.network.outputs
        is_own = data is not None or tensor == (self.plan.port(name) if is_port else self.plan.tensor(name))
        entry.name = (name if is_own else f"{name} {tensor.dtype}").encode()
        entry.shape, entry.type = list(tensor.shape), getattr(schema.TensorType, tensor.dtype.upper())
        entry.isVariable = name in self.variables
        if tensor.quantization or scales is not None:
            entry.quantization = limits = schema.QuantizationParametersT()
            limits.scale = np.float32([tensor.scale]) if scales is None else scales
            limits.zeroPoint, limits.quantizedDimension = (
                np.full(len(limits.scale), tensor.zero_point, np.int64),
                axis,
            )
        if data is not None:
            entry.buffer = len(self.model.buffers)
            self.model.buffers.append(buffer := schema.BufferT())
            buffer.data = np.frombuffer(data.tobytes(), np.uint8)
        self.indices[tensor] = len(self.graph.tensors)
        self.graph.tensors.append(entry)
        return self.indices[tensor]

    def _node(self, kind: str, inputs: Sequence[int], outputs: Sequence[int], like: Any = None) -> None:
        node = copy.copy(like) if like else schema.OperatorT()
        node.inputs, node.outputs, node.intermediates = list(inputs), list(outputs), None
        if kind != "CUSTOM":
            code = schema.OperatorCodeT()
            code.builtinCode = getattr(schema.BuiltinOperator, kind)
            code.deprecatedBuiltinCode = min(code.builtinCode, _LAST_OLD_CODE)
            node.opcodeIndex = len(self.model.operatorCodes)
            self.model.operatorCodes.append(code)
        self.graph.operators.append(node)

    def _drop_unused_codes(self) -> None:
        """Lists each kind of operator once, as tools that read the list expect."""
        codes, places = self.model.operatorCodes, dict[tuple[int, bytes], int]()
        self.model.operatorCodes, self.model.subgraphs = [], list(map(copy.copy, self.model.subgraphs))
        for graph in self.model.subgraphs:
            graph.operators = list(map(copy.copy, graph.operators or ()))
            for node in graph.operators:
                code = codes[node.opcodeIndex]
                key = max(code.builtinCode, code.deprecatedBuiltinCode), code.customCode
                node.opcodeIndex = places.setdefault(key, len(places))
                self.model.operatorCodes += [code] * (len(places) > len(self.model.operatorCodes))

    def _signature(self, original: Any, names: Sequence[str]) -> Any:
        signature = copy.deepcopy(original)
        if not signature.subgraphIndex:  # a fixed input is one no longer
            signature.inputs = [
                each for each in signature.inputs if names[each.tensorIndex] in self.network.inputs
            ]
        for entry in (*signature.inputs, *signature.outputs) if not signature.subgraphIndex else ():
            entry.tensorIndex = self.indices[self.plan.port(names[entry.tensorIndex])]
        return signature


def _packed(codes: np.ndarray) -> np.ndarray:
    """Two to a byte, the first in the low half."""
    nibbles = np.pad(codes.ravel() & 15, (0, codes.size % 2)).astype(np.uint8)
    return nibbles[::2] | nibbles[1::2] << 4


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return replace(tensor, dtype=other.dtype, quantization=other.quantization)
