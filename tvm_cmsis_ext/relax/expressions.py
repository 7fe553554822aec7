"""Plain Python values from Relax expressions."""

from collections.abc import Iterator

import numpy as np
import tvm
from tvm import relax

from tvm_cmsis_ext.errors import Unsupported


def operator_of(expr: relax.Expr | None) -> str:
    """The operator that `expr` calls, such as nn.conv2d; empty for any other expression."""
    if isinstance(expr, relax.Call) and isinstance(operator := expr.op, tvm.ir.Op):
        return operator.name.removeprefix("relax.")
    return ""


def is_constant(expr: relax.Expr) -> bool:
    return isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType)


def values_of(known: relax.Expr) -> np.ndarray:
    """The values of what is known to be a constant."""
    return known.value.numpy()


def array_of(expr: relax.Expr) -> np.ndarray | None:
    """The values of a constant; None for any other expression."""
    return values_of(expr) if is_constant(expr) else None


def constant(values: np.ndarray | np.generic) -> relax.Expr:
    """A constant of the array's own type: left alone, TVM narrows 64-bit types."""
    return relax.const(np.array(values, order="C"), values.dtype.name)


def has_fixed_shape(expr: relax.Expr) -> bool:
    """Whether `expr` is a tensor whose shape is known at compile time."""
    shape = getattr(expr.ty, "shape", None)
    return isinstance(shape, relax.ShapeExpr) and all(isinstance(n, tvm.tirx.IntImm) for n in shape.values)


def shape_of(expr: relax.Expr) -> tuple[int, ...]:
    if not has_fixed_shape(expr):
        raise Unsupported(f"Every value is a tensor of fixed shape. Found {expr.ty}.")
    return tuple(length.value for length in expr.ty.shape.values)


def dtype_of(expr: relax.Expr) -> str:
    return str(expr.ty.dtype)


def integers_of(expr: relax.Expr) -> list[int]:
    """The values of a tuple of integer literals, as strided_slice takes them."""
    if not isinstance(expr, relax.Tuple) or not all(isinstance(n, tvm.tirx.IntImm) for n in expr.fields):
        raise Unsupported("Indices are constants. Found some that are computed at run time.")
    return [field.value for field in expr.fields]


def slices_of(call: relax.Call) -> dict[int, slice]:
    """The slice that a strided_slice takes of each axis that it lists."""
    axes, starts, stops, *steps = map(integers_of, call.args[1:])
    return dict(zip(axes, map(slice, starts, stops, *steps), strict=True))


def bindings_of(function: relax.Function) -> dict[relax.Var, relax.Expr]:
    """The value of each of a function's variables, in order."""
    return {binding.var: binding.value for block in function.body.blocks for binding in block.bindings}


def variables_in(expr: relax.Expr) -> Iterator[relax.Var]:
    """The variables that a binding's value reads, in order."""
    if isinstance(expr, relax.Var):
        yield expr
    elif isinstance(expr, relax.TupleGetItem):
        yield from variables_in(expr.tuple_value)
    elif isinstance(expr, relax.Call | relax.Tuple):
        for operand in expr.args if isinstance(expr, relax.Call) else expr.fields:
            yield from variables_in(operand)


def attribute(function: relax.Function, name: str) -> str:
    """A function's attribute as text; empty if it has none of that name."""
    return str(function.attrs.get(name, "")) if function.attrs else ""
