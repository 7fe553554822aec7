"""Resource variables, which VAR_HANDLE names and READ_VARIABLE and ASSIGN_VARIABLE use."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.memory import Cell, Memory
from tvm_cmsis_ext.relax.rewriting import reshape

Key = tuple[bytes, bytes]  # a container, and a name


class Variables:
    """A variable that the main graph assigns is state. Any other is the constant that CALL_ONCE gave it."""

    def __init__(self, model: Model) -> None:
        self.memory, self.keys = Memory(), _handles(model)
        assignments = (each.inputs for each in reversed(model.operators) if each.name == "ASSIGN_VARIABLE")
        self.first_assigned = {self.keys.get(inputs[0]): inputs[-1] for inputs in assignments}
        self.initial: dict[Key, np.ndarray] = {}
        self.cells: dict[Key, Cell] = {}
        self.is_starting = False  # the operators are those of a CALL_ONCE

    @contextmanager
    def starting(self, graph: Model) -> Iterator[None]:
        self.keys |= _handles(graph)
        was_starting, self.is_starting = self.is_starting, True
        yield
        self.is_starting = was_starting

    def read(self, node: RelaxNode) -> relax.Expr:
        return _shaped(
            self._cell(node, node.output, node.output.shape).value, node.output.shape, node.output.dtype
        )

    def assign(self, node: RelaxNode) -> list[relax.Expr]:
        value = node.input(1)
        if not self.is_starting:
            cell = self._cell(node, node.tensor(1), shape_of(value))
            cell.value = _shaped(value, shape_of(cell.value), dtype_of(cell.value))
        elif (key := self._key(node)) in self.cells:
            raise ModelError("CALL_ONCE sets a variable that the model has already used")
        else:
            self.initial[key] = node.array(1)
        return []

    def _key(self, node: RelaxNode) -> Key:
        if node.tensor(0) not in self.keys:
            raise ModelError("its variable does not come from a VAR_HANDLE")
        return self.keys[node.tensor(0)]

    def _cell(self, node: RelaxNode, like: TensorInfo, shape: tuple[int, ...]) -> Cell:
        key = self._key(node)
        if key in self.cells:
            return self.cells[key]
        # TFLM fills a new variable's bytes with the zero point of the first tensor that is assigned to it.
        fill = (self.first_assigned.get(key) or like).zero_points[:1].sum()
        blank = np.full(math.prod(shape) * np.dtype(like.dtype).itemsize, fill)
        initial = self.initial.get(key, blank.astype(np.uint8).view(like.dtype).reshape(shape))
        if self.is_starting or key not in self.first_assigned:
            return Cell(constant(initial))
        self.cells[key] = self.memory.cell(key[1].decode(errors="replace"), initial)
        return self.cells[key]


def _handles(graph: Model) -> dict[TensorInfo | None, Key]:
    return {each.outputs[0]: _name(each) for each in graph.operators if each.name == "VAR_HANDLE"}


def _name(handle: OperatorInfo) -> Key:
    options = handle.options("VarHandleOptions")
    return options.Container() or b"", options.SharedName() or b""


def _shaped(value: relax.Expr, shape: tuple[int, ...], dtype: str) -> relax.Expr:
    if (dtype_of(value), math.prod(shape_of(value))) != (dtype, math.prod(shape)):
        raise ModelError(f"its variable is both {dtype} {shape} and {dtype_of(value)} {shape_of(value)}")
    if (values := array_of(value)) is not None:
        return constant(values.reshape(shape))
    return reshape(value, shape)
