"""Builds a .tflite file from tensors and operators."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.tflite.reading import code_of, names_of

_LAST_OLD_CODE = 127  # the largest that the schema's first field for an operator's code can hold
_COUNTER = Tensor("counter", (), "int32")


def stored(model: Any, values: np.ndarray) -> int:
    """Adds a buffer to the model, and returns its index."""
    model.buffers.append(schema.BufferT(data=np.frombuffer(values.tobytes(), np.uint8)))
    return len(model.buffers) - 1


def node_with(options: str, **fields: Any) -> Any:
    kind, table = getattr(schema.BuiltinOptions, options), getattr(schema, f"{options}T")(**fields)
    return schema.OperatorT(builtinOptionsType=kind, builtinOptions=table)


class File:
    def __init__(self, original: Any, keeps_subgraphs: bool) -> None:
        """`original` gives the metadata and signatures. Its other subgraphs may be kept, in their places."""
        self.original, self.model, main = original, copy.copy(original), original.subgraphs[0]
        self.variables = {
            name for name, each in zip(names_of(main), main.tensors, strict=True) if each.isVariable
        }
        self.codes: dict[tuple[int, bytes | None], int] = {}
        self._others = list(map(copy.copy, original.subgraphs[1:])) if keeps_subgraphs else []
        # Other metadata, such as an offline plan of the arena, describes the float model.
        self.model.metadata = [each for each in original.metadata or () if each.name == b"TFLITE_METADATA"]
        kept = {each.buffer for graph in self._others for each in graph.tensors} | {
            each.buffer for each in self.model.metadata
        }
        self.model.buffers = [
            each if index in kept else schema.BufferT() for index, each in enumerate(original.buffers)
        ]
        self.model.subgraphs, self.model.operatorCodes, self.model.signatureDefs = [], [], []
        for graph in self._others:
            graph.operators = list(map(copy.copy, graph.operators or ()))
            for node in graph.operators:
                node.opcodeIndex = self.code(original.operatorCodes[node.opcodeIndex])

    def subgraph(self) -> "Subgraph":
        graph = Subgraph(self, len(self.model.subgraphs))
        self.model.subgraphs += [graph.table, *(() if graph.number else self._others)]
        return graph

    def code(self, code: Any) -> int:
        """Each kind of operator is listed once, as tools that read the list expect."""
        if (key := (code_of(code), code.customCode)) not in self.codes:
            self.codes[key] = len(self.codes)
            self.model.operatorCodes.append(code)
        return self.codes[key]

    def sign(self, ports: Mapping[str, int]) -> None:
        """Keeps the main graph's signatures. `ports` has the index of each input and output that is left."""
        names = names_of(self.original.subgraphs[0])
        for signature in copy.deepcopy(
            [each for each in self.original.signatureDefs or () if not each.subgraphIndex]
        ):
            signature.inputs = [each for each in signature.inputs if names[each.tensorIndex] in ports]
            for entry in (*signature.inputs, *signature.outputs):
                entry.tensorIndex = ports[names[entry.tensorIndex]]
            self.model.signatureDefs.append(signature)


class Subgraph:
    def __init__(self, file: File, number: int) -> None:
        self.file, self.number = file, number
        self.table: Any = schema.SubGraphT(tensors=[], operators=[])  # its stubs let every list be None
        self.indices: dict[Tensor, int] = {}  # of each form that a tensor has been given

    def tensor(self, tensor: Tensor, name: str = "") -> int:
        entry = schema.TensorT(name=(name or tensor.name).encode(), shape=list(tensor.shape))
        entry.type, entry.isVariable = (
            getattr(schema.TensorType, tensor.dtype.upper()),
            name in self.file.variables,
        )
        if tensor.quantization:
            entry.quantization = schema.QuantizationParametersT(
                scale=[tensor.scale], zeroPoint=[tensor.zero_point]
            )
        self.indices[tensor] = len(self.table.tensors)
        self.table.tensors.append(entry)
        return self.indices[tensor]

    def constant(
        self, tensor: Tensor, data: np.ndarray, scales: np.ndarray | None = None, axis: int = 0
    ) -> int:
        entry = self.table.tensors[index := self.tensor(tensor)]
        entry.buffer = stored(self.file.model, data)
        if scales is not None:
            zeros = np.zeros(len(scales), np.int64)
            entry.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=zeros, quantizedDimension=axis
            )
        return index

    def zeros(self, like: Tensor) -> int:
        return self.constant(
            replace(like, name=f"{like.name} at first"), np.full(like.shape, like.zero_point, like.dtype)
        )

    def integer(self, value: int) -> int:
        return self.constant(replace(_COUNTER, name=f"number {value}"), np.array([value], np.int32))

    def node(self, kind: str, inputs: Sequence[int], outputs: Sequence[int], like: Any = None) -> int:
        """Adds an operator, and returns its first output, if it has one."""
        node = copy.copy(like) if like else schema.OperatorT()
        node.inputs, node.outputs, node.intermediates = list(inputs), list(outputs), None
        if kind == "CUSTOM":
            code = self.file.original.operatorCodes[like.opcodeIndex]
        else:
            number = getattr(schema.BuiltinOperator, kind)
            code = schema.OperatorCodeT(builtinCode=number, deprecatedBuiltinCode=min(number, _LAST_OLD_CODE))
            listed = (each.version for each in self.file.original.operatorCodes if code_of(each) == number)
            code.version = max(listed, default=1)
        node.opcodeIndex = self.file.code(code)
        self.table.operators.append(node)
        return next(iter(outputs), -1)


class While:
    """A loop of so many steps, in the form that TFLM runs. It carries a counter before its other values."""

    def __init__(self, outer: Subgraph, steps: int, carried: Sequence[Tensor]) -> None:
        self.outer, self.condition = outer, outer.file.subgraph()
        self.carried = [
            replace(each, name=f"{each.name} carried {place}", data=None)
            for place, each in enumerate(carried)
        ]
        test = self.condition
        test.table.inputs = [test.tensor(each) for each in (_COUNTER, *self.carried)]
        goes_on = test.tensor(Tensor("goes on", (), "bool"))
        test.table.outputs = [test.node("LESS", [test.table.inputs[0], test.integer(steps)], [goes_on])]

    def enter(self, body: Subgraph, states: Sequence[Tensor], sequences: int) -> tuple[list[int], list[int]]:
        """Gives the body its inputs. Returns the sequences that it reads, and those that it fills."""
        self.body, self.counter = body, body.tensor(_COUNTER)
        first, others = list(map(body.tensor, states)), list(map(body.tensor, self.carried[len(states) :]))
        body.table.inputs = [self.counter, *first, *others]
        return others[:sequences], others[sequences:]

    def gather(self, sequence: int, element: int) -> None:
        self.body.node("GATHER", [sequence, self.counter], [element], node_with("GatherOptions"))

    def fill(self, rows: int, row: int) -> int:
        body, like = self.body, self.carried[self.body.table.inputs.index(rows) - 1]
        corner = body.tensor(Tensor(f"{like.name} corner", (len(like.shape),), "int32"))
        places = [self.counter, *[body.integer(0)] * (len(like.shape) - 1)]
        body.node("PACK", places, [corner], node_with("PackOptions", valuesCount=len(places)))
        return body.node(
            "DYNAMIC_UPDATE_SLICE",
            [rows, row, corner],
            [body.tensor(replace(like, name=f"{like.name} filled"))],
        )

    def leave(self, following: Sequence[int], firsts: Sequence[int], lasts: Sequence[int | None]) -> None:
        """`following` are the body's results. The others lie outside it, and None is a last value unread."""
        body, outer, counted = self.body, self.outer, replace(_COUNTER, name=f"counted {self.body.number}")
        count = body.node(
            "ADD", [self.counter, body.integer(1)], [body.tensor(counted)], node_with("AddOptions")
        )
        body.table.outputs = [count, *following]
        results = [
            outer.tensor(like) if last is None else last
            for last, like in zip(lasts, self.carried, strict=True)
        ]
        node = node_with(
            "WhileOptions", condSubgraphIndex=self.condition.number, bodySubgraphIndex=body.number
        )
        outer.node("WHILE", [outer.integer(0), *firsts], [outer.tensor(counted), *results], node)
