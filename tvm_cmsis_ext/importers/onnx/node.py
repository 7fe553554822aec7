"""One ONNX operator, as a converter sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm.relax import Expr

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.types import held_as
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of
from tvm_cmsis_ext.relax.operands import Constant

_CALLED_OPSET = 18


class FileTypes(dict[Expr, np.dtype]):
    """The type that the file gives a value, which may be narrower than the one that holds it."""

    def __missing__(self, value: Expr) -> np.dtype:
        return np.dtype(dtype_of(value))

    def noted(self, value: Expr, dtype: np.dtype) -> Expr:
        if dtype.name != dtype_of(value):
            self[value] = dtype
        return value

    def constant(self, values: np.ndarray) -> Expr:
        return self.noted(constant(values.astype(held_as(values.dtype))), values.dtype)


@dataclass(frozen=True, eq=False)
class OnnxNode:
    operator: str
    inputs: Sequence[Expr | None]
    attributes: Mapping[str, Any]
    opset: int
    output_count: int
    domain: str
    importer: Any  # which converts other nodes, and knows the `FileTypes`

    def in_tvm(self, **changes: Any) -> Any:
        """What TVM's own converter makes of it, with these fields changed."""
        return self.importer.convert_in_tvm(replace(self, **changes))

    @property
    def file_types(self) -> FileTypes:
        return self.importer.file_types

    def optional(self, position: int) -> Expr | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def operand(self, position: int) -> Expr:
        if (operand := self.optional(position)) is None:
            raise ModelError(f"operand {position} is missing")
        return operand

    @property
    def data(self) -> Expr:
        return self.operand(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.data)

    def get(self, name: str, default: Any = None) -> Any:
        value = self.attributes.get(name, default)
        return value.decode() if isinstance(value, bytes) else value

    def array(self, position: int) -> np.ndarray | None:
        """An operand that must be known at compile time; None if it is absent."""
        if (operand := self.optional(position)) is None:
            return None
        if (known := Constant.of(operand)) is None:
            raise ModelError(f"operand {position} must be a constant, but is computed at run time")
        return known.array

    def setting(self, position: int, name: str) -> list[Any]:
        """A list that later opsets moved from attribute `name` to an operand; empty if it is absent."""
        values = self.attributes.get(name, self.array(position))
        return [] if values is None else np.ravel(values).tolist()

    def number(self, value: float) -> Expr:
        """A constant of the data's type."""
        return constant(np.asarray(value, dtype_of(self.data)))

    def axis(self, axis: int) -> int:
        """An axis of the data, counted from the front."""
        if not -len(self.shape) <= axis < len(self.shape):
            raise ModelError(f"there is no axis {axis} in shape {self.shape}")
        return axis % len(self.shape)

    def as_operator(self, operator: str, *inputs: Expr | None) -> Expr:
        """Converts another operator with the same attributes."""
        return self.importer.convert(
            replace(self, operator=operator, inputs=inputs, domain="", output_count=1)
        )[0]

    def call(self, operator: str, *inputs: Expr | None, **attributes: Any) -> Expr:
        """Converts another operator, in its form at opset 18. Of constants it makes a constant."""
        return replace(self, attributes=attributes, opset=_CALLED_OPSET).as_operator(operator, *inputs)


Converter = Callable[[OnnxNode], Expr | list[Expr]]
