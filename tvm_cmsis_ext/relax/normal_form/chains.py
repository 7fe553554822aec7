"""Reads a stretch of elementwise operators as one function of one tensor."""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
from tvm.relax import Call, Expr

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.relax.expressions import dtype_of, operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form.tables import FUNCTIONS, Table
from tvm_cmsis_ext.relax.normal_form.weighted import affine
from tvm_cmsis_ext.relax.operands import Constant, Quantized
from tvm_cmsis_ext.relax.rewriting import operands, producer

_MOST_OPERATORS = 32


@dataclass(frozen=True, eq=False)
class Chain:
    """gains * function(argument) + offsets, where `argument` is affine in the one tensor that all reads."""

    argument: Expr
    steps: tuple[tuple[Expr, Call], ...]  # of the function, in order, each with its variable
    gains: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, real: Expr) -> "Chain | None":
        core, gains, offsets = affine(real)
        nodes: dict[Hashable, tuple[Expr, Call | None]] = {}  # operands first

        def visit(expr: Expr) -> None:
            if _identity(expr) not in nodes and len(nodes) < _MOST_OPERATORS:
                call = _elementwise(expr)
                for operand in _tensors(call):
                    visit(operand)
                nodes[_identity(expr)] = expr, call

        visit(core)
        (source, _), *others = order = list(nodes.values())
        if len(nodes) >= _MOST_OPERATORS or any(call is None for _, call in others):
            return None
        if shape_of(source) != shape_of(real) or not np.isfinite(gains + offsets).all():
            return None
        for place in reversed(range(len(order))):
            steps = tuple((expr, call) for expr, call in order[place + 1 :] if call is not None)
            read = {_identity(operand) for _, call in steps for operand in _tensors(call)}
            is_affine = _identity(affine(order[place][0])[0]) == _identity(source)
            if is_affine and read.isdisjoint(list(nodes)[:place]):
                return cls(order[place][0], steps, gains, offsets)
        return None

    @property
    def constants(self) -> list[np.ndarray]:
        """Each broadcasts against the argument."""
        known = (Constant.of(operand) for _, call in self.steps for operand in operands(call))
        return [self.gains, self.offsets, *(each.values for each in known if each)]

    def function(self, reals: np.ndarray) -> np.ndarray:
        """The steps' result. Their constants may differ along one axis, which is the last of `reals`."""
        values = {_identity(self.argument): reals}
        for variable, call in self.steps:
            arguments = (
                known.values.ravel() if (known := Constant.of(operand)) else values[_identity(operand)]
                for operand in operands(call)
            )
            values[variable] = reals = np.asarray(FUNCTIONS[operator_of(call)](call, *arguments), np.float64)
        return reals


def tabulated(real: Expr) -> tuple[Quantized, np.ndarray] | None:
    """If `real` is a lookup of floats by int8 codes: those codes, counted from the lowest, and the floats."""
    table = Table.of(real) if producer(real, "take") is not None and dtype_of(real) == "float32" else None
    if table is None or dtype_of(table.source) != "int8":
        return None
    return Quantized(table.source, Quantization(1, -128)), table.values


def _identity(expr: Expr) -> Hashable:
    """Each reader may have a dequantize of its own."""
    return (source.codes, source.quantization) if (source := Quantized.of(expr)) else expr


def _elementwise(expr: Expr) -> Call | None:
    call = producer(expr, *FUNCTIONS.keys() - {"astype"})
    return call if call is not None and dtype_of(call) in ("float32", "bool") and _tensors(call) else None


def _tensors(call: Call | None) -> list[Expr]:
    """The operands that are not constants."""
    return [] if call is None else [operand for operand in operands(call) if not Constant.of(operand)]
