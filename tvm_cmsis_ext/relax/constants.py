"""Constant folding: evaluates operators on constants with numpy.

TVM's FoldConstant compiles each operator with LLVM first, and turns quantized weights into floats.
"""

from collections.abc import Callable

import numpy as np
from tvm import relax

from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.relax.expressions import array_of, operator_of, slices_of

Lookup = Callable[[relax.Var], relax.Expr | None]


def evaluate(expr: relax.Expr, lookup: Lookup = lambda variable: None) -> np.ndarray | None:
    """The values of an expression of constants; None if it has any other operand or an unknown operator."""
    if isinstance(expr, relax.Var):
        value = lookup(expr)
        return None if value is None else evaluate(value, lookup)
    name = operator_of(expr)
    if name not in _OPERATORS:
        return array_of(expr)
    if isinstance(expr.args[0], relax.Tuple):
        tensors = expr.args[0].fields
    else:
        tensors = [expr.args[0]] if name in MOVES else expr.args
    arrays = []
    for tensor in tensors:
        if (array := evaluate(tensor, lookup)) is None:
            return None
        arrays.append(array)
    with np.errstate(all="ignore"):
        values = _OPERATORS[name](expr, *arrays)
    return None if values is None else np.asarray(values)


def along(values: np.ndarray, axis: int, rank: int) -> np.ndarray:
    """Shapes a list of values so that it broadcasts along `axis` of a tensor."""
    return values.reshape(-1, *[1] * (rank - 1 - axis % rank)) if rank else values.reshape(())


def _axes(values: object) -> tuple[int, ...] | None:
    return None if values is None else tuple(map(int, values))  # type: ignore[call-overload]


def _slice(call: relax.Call, values: np.ndarray) -> np.ndarray:
    index = [slice(None)] * values.ndim
    for axis, part in slices_of(call).items():
        index[axis] = part
    return values[tuple(index)]


def _cast(call: relax.Call, values: np.ndarray) -> np.ndarray | None:
    is_wide_bias = values.dtype == np.int64 and str(call.attrs.dtype) == "float32"  # would lose its low bits
    return None if is_wide_bias else values.astype(str(call.attrs.dtype))


def _quantize(
    call: relax.Call, real: np.ndarray, scales: np.ndarray, points: np.ndarray
) -> np.ndarray | None:
    dtype = str(call.attrs.out_dtype)
    if "int" not in dtype or not np.all(scales > 0):
        return None
    scales, points = (along(values, call.attrs.axis, real.ndim) for values in (scales, points))
    return np.clip(np.rint(real / scales) + points, *Interval.of_type(dtype)).astype(dtype)


RESHAPES = ("reshape", "flatten", "squeeze", "expand_dims")
# Operators of one tensor, whose every output value is one of its values.
MOVES: dict[str, Callable[..., np.ndarray]] = {
    "reshape": lambda call, x: x.reshape([int(length) for length in call.args[1].values]),
    "flatten": lambda call, x: x.ravel(),
    "squeeze": lambda call, x: x.squeeze(_axes(call.attrs.axis)),
    "expand_dims": lambda call, x: np.expand_dims(x, tuple(map(int, call.attrs.axis))),
    "permute_dims": lambda call, x: x.transpose(_axes(call.attrs.axes)),
    "strided_slice": _slice,
    "tile": lambda call, x: np.tile(x, tuple(map(int, call.attrs.repeats))),
}

_NAMED_AS_IN_NUMPY = "add subtract multiply floor_divide minimum maximum"
_OPERATORS: dict[str, Callable[..., np.ndarray | None]] = {
    **MOVES,
    **dict.fromkeys(_NAMED_AS_IN_NUMPY.split(), lambda call, x, y: getattr(np, operator_of(call))(x, y)),
    "floor_mod": lambda call, x, y: x % y,
    "prod": lambda call, x: x.prod(_axes(call.attrs.axis), x.dtype, keepdims=bool(call.attrs.keepdims)),
    "concat": lambda call, *parts: np.concatenate(parts, call.attrs.axis),
    "take": lambda call, x, indices: x.take(indices, call.attrs.axis),
    "astype": _cast,
    "quantize": _quantize,
}
