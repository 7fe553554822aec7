"""Scan, and Loop with a fixed count, as one loop over their body. A body on codes becomes integer layers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from tvm.relax import Call, Expr

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.cells import flipped
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.loops import Values, emit_loop
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.rewriting import Builder, emit, inverse, producer, transpose

_MOST_STEPS = 2**16
# The body's outputs, from its inputs and from what it reads outside itself.
Body = Callable[[Values, Mapping[str, Expr]], Values]


def scan(operands: Values, attributes: Mapping[str, Any], body: Body, outside: Mapping[str, Expr]) -> Values:
    count, carried = attributes["num_scan_inputs"], len(operands) - attributes["num_scan_inputs"]

    def ways(side: str, tensors: Values) -> list[tuple[Expr, list[int], int]]:
        """Each tensor, the order of its axes that has time first, and whether time runs backwards."""
        axes, directions = (
            attributes.get(f"scan_{side}_{each}", [0] * len(tensors)) for each in ("axes", "directions")
        )
        orders = (list(range(len(shape_of(each)))) for each in tensors)
        orders = ([order.pop(axis), *order] for order, axis in zip(orders, axes, strict=True))
        return list(zip(tensors, orders, directions, strict=True))

    def step(elements: Values, states: Values, seen: Mapping[str, Expr]) -> tuple[Values, Values]:
        results = body([*states, *elements], seen)
        return results[carried:], results[:carried]

    sequences = [
        flipped(transpose(each, order), way) for each, order, way in ways("input", operands[-count:])
    ]
    written, lasts = _emit(step, shape_of(sequences[0])[0], sequences, operands[:carried], outside)
    return [
        *lasts,
        *(transpose(flipped(each, way), inverse(order)) for each, order, way in ways("output", written)),
    ]


def counted(operands: Sequence[Expr | None], body: Body, outside: Mapping[str, Expr]) -> Values:
    count, condition, *carried = operands
    known = None if count is None else Constant.of(count)
    if known is None or not _holds(condition):
        raise ModelError("its count depends on the data; export it with a fixed length, or --fix that input")

    def step(elements: Values, states: Values, seen: Mapping[str, Expr]) -> tuple[Values, Values]:
        goes_on, *results = body([*elements, constant(np.bool_(True)), *states], seen)
        if condition is not None and not _holds(goes_on):
            raise ModelError("it may end early; export it with a fixed length")
        return results[len(states) :], results[: len(states)]

    steps = int(known.values.item())
    written, lasts = _emit(step, steps, [constant(np.arange(min(steps, _MOST_STEPS)))], carried, outside)
    return [*lasts, *written]


def _holds(condition: Expr | None) -> bool:
    return condition is None or bool((known := Constant.of(condition)) and known.values.all())


def _emit(
    step: Callable[..., Any], steps: int, sequences: Values, carried: Values, outside: Mapping[str, Expr]
) -> tuple[Values, Values]:
    """What the body reads from outside is carried unchanged, unless it is a constant."""
    if not 0 < steps <= _MOST_STEPS:
        raise ModelError(f"it has {steps} steps, but must have from 1 to {_MOST_STEPS}")
    constants = {name: _detached(value) for name, value in outside.items() if Constant.of(value)}
    computed = [name for name in outside if name not in constants]

    def with_outside(elements: Values, states: Values) -> tuple[Values, Values]:
        own, held = states[: len(carried)], states[len(carried) :]
        seen = {name: emit(value) for name, value in constants.items()} | dict(
            zip(computed, held, strict=True)
        )
        written, following = step(elements, own, seen)
        return written, [*following, *held]

    first = [*carried, *(outside[name] for name in computed)]
    written, lasts = emit_loop(with_outside, steps, sequences, first, Rounding.ONNX, Builder.current().label)
    return written, lasts[: len(carried)]


def _detached(value: Expr) -> Expr:
    """Quantized weights as one expression, which another function can hold."""
    call = producer(value)
    return value if call is None else Call(call.op, [_detached(call.args[0]), *call.args[1:]], call.attrs)
