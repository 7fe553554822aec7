"""float32 arithmetic on single values, written once for C and assembly: what `Formula` is to integers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Union

import numpy as np

from tvm_cmsis_ext.layers.nodes import in_order

Term = Union["Real", float]
_OPERATIONS: dict[str, Callable[..., Any]] = {  # any other is numpy's of the same name
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "clamp": np.clip,
    "if_greater": lambda x, y, then, otherwise: np.where(x > y, then, otherwise),
    "if_at_least": lambda x, y, then, otherwise: np.where(x >= y, then, otherwise),
}


class Bounds(NamedTuple):
    """The limits of a clamp. Either may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    def then(self, later: "Bounds") -> "Bounds":
        """The one clamp that equals this one followed by `later`."""
        return Bounds(*(min(max(end, later.low), later.high) for end in self))


@dataclass(frozen=True, eq=False)
class Real:
    """A graph of operations, each rounded to float32.

    Beside those of the methods there are `sqrt`, `exp`, `log`, `tanh`, `sigmoid` and `erf`: see `apply`.
    """

    operation: str
    arguments: tuple["Real", ...] = ()
    value: float = 0  # of a constant; the position of an operand

    @staticmethod
    @cache
    def operand(position: int) -> "Real":
        return Real("operand", value=position)

    @staticmethod
    def of(term: Term) -> "Real":
        with np.errstate(over="ignore"):
            return term if isinstance(term, Real) else Real("constant", value=float(np.float32(term)))

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def apply(self, operation: str, *others: Term) -> "Real":
        return Real(operation, (self, *map(Real.of, others)))

    def __add__(self, term: Term) -> "Real":
        return self.apply("add", term)

    def __sub__(self, term: Term) -> "Real":
        return self.apply("subtract", term)

    def __mul__(self, term: Term) -> "Real":
        return self.apply("multiply", term)

    def __truediv__(self, term: Term) -> "Real":
        return self.apply("divide", term)

    def __neg__(self) -> "Real":
        return self.apply("negative")

    def __abs__(self) -> "Real":
        return self.apply("abs")

    def if_greater(self, other: Term, then: Term, otherwise: Term) -> "Real":
        return self.apply("if_greater", other, then, otherwise)

    def if_at_least(self, other: Term, then: Term, otherwise: Term) -> "Real":
        return self.apply("if_at_least", other, then, otherwise)

    def maximum(self, other: Term) -> "Real":
        """A NaN in `self` stays."""
        return Real.of(other).if_greater(self, other, self)

    def minimum(self, other: Term) -> "Real":
        return self.if_greater(other, other, self)

    def clamp(self, bounds: Bounds) -> "Real":
        return self if bounds == Bounds() else self.apply("clamp", *bounds)

    def nodes(self) -> list["Real"]:
        return in_order(self)

    def evaluate(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        values: dict[Real, np.ndarray] = {}
        for node in self.nodes():
            if node.arguments:
                operation = _OPERATIONS.get(node.operation) or getattr(np, node.operation)
                value = operation(*(values[argument] for argument in node.arguments))
            else:
                value = node.value if node.is_constant else operands[int(node.value)]
            values[node] = np.asarray(value, np.float32)
        return values[self]

    def rewritten(self, change: Callable[["Real"], "Real"]) -> "Real":
        """Passes each node to `change`, once its arguments have been."""
        new: dict[Real, Real] = {}
        for node in self.nodes():
            arguments = tuple(new[argument] for argument in node.arguments)
            new[node] = change(Real(node.operation, arguments) if arguments else node)
        return new[self]

    def of_operands(self, operands: Sequence["Real"]) -> "Real":
        return self.rewritten(lambda node: operands[int(node.value)] if node.operation == "operand" else node)
