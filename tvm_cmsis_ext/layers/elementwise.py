"""Layers of two operands. They broadcast as numpy does, and either may be a constant."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import IntegerLayer
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach


@dataclass(frozen=True, eq=False, kw_only=True)
class BinaryLayer(IntegerLayer):
    activation: Interval

    def reach(self, index: int) -> Reach | None:
        operand, output = self.inputs[index], self.output
        aligned = (1,) * (len(output.shape) - len(operand.shape)) + operand.shape
        has_rows = output.row_axis is not None and aligned[output.row_axis] == output.rows
        return Reach() if has_rows else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Add(BinaryLayer):
    """Addition."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Subtract(BinaryLayer):
    """The first operand less the second."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Multiply(BinaryLayer):
    """Multiplication."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Minimum(BinaryLayer):
    """The smaller code."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Maximum(BinaryLayer):
    """The larger code."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PRelu(BinaryLayer):
    """The first operand, times the second where it is negative."""
