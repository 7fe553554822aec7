"""The largest and smallest values that no layer finds, and their places.

TVM starts each search from the type's finite limit, at index -1, and keeps those if nothing beats them.
"""

import numpy as np
from tvm import te, tirx
from tvm.relax import Call, Expr

from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.relax.expressions import dtype_of, operator_of, shape_of
from tvm_cmsis_ext.relax.rewriting import Builder, axes_of, producer


def searched_from_the_limit(call: Call) -> Expr | None:
    """Spells a minimum, a maximum or the place of one as a search that starts from the true limit."""
    name = operator_of(call)
    if name not in ("max", "min", "argmax", "argmin"):
        return None
    dtype, wants_place, is_max = dtype_of(call.args[0]), name.startswith("arg"), name.endswith("max")
    is_float = "float" in dtype
    if is_max and dtype == "float32" and producer(call.args[0], "dequantize") is None:  # a layer
        return None
    if not is_float and (not wants_place or (is_max and dtype in ("int8", "uint8", "int16"))):
        return None
    worst = ((-np.inf, np.inf) if is_float else Interval.of_type(dtype))[not is_max]
    axes, keeps_axes = axes_of(call), bool(call.attrs.keepdims)

    def better(best: tuple[Expr, Expr], other: tuple[Expr, Expr]) -> tuple[Expr, ...]:
        wins = other[-1] > best[-1] if is_max else other[-1] < best[-1]
        return tuple(tirx.Select(wins, new, old) for new, old in zip(other, best, strict=True))

    def start(*types: str) -> tuple[Expr, ...]:
        return (tirx.const(0, "int64"), tirx.const(worst, dtype))[-len(types) :]

    def search(source: te.Tensor) -> te.Tensor:
        along = {axis: te.reduce_axis((0, source.shape[axis]), "along") for axis in sorted(axes)}

        def found(*place: tirx.Var) -> tuple[Expr, ...]:
            kept = (index for axis, index in enumerate(place) if not keeps_axes or axis not in along)
            value = source(*(along[axis] if axis in along else next(kept) for axis in range(source.ndim)))
            candidate = (along[axes[0]].var.astype("int64"), value) if wants_place else (value,)
            return te.comm_reducer(better, start)(candidate, list(along.values()))

        results = te.compute(shape_of(call), found, name=name)
        first = results[0] if wants_place else results
        return te.compute(shape_of(call), lambda *place: first(*place), name="result")

    return Builder.current().call_te(search, call.args[0], primfunc_name_hint=name)
