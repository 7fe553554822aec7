"""Recurrent cells in float, and the loop that takes them along a sequence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm import relax
from tvm.relax import Expr, op

from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.building import emit_labelled
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.loops import Values, emit_loop
from tvm_cmsis_ext.relax.rewriting import Builder

Function = Callable[[Expr], Expr]
# From the input's share of the gates and the states, to the next states. The first is the output.
Cell = Callable[[Expr, Values], Values]


class Pass(NamedTuple):
    """One cell's way along the sequence."""

    cell: Cell
    weights: np.ndarray  # (gates, depth)
    bias: np.ndarray
    states: Values  # each (batch, units)
    is_backward: bool = False


def over_time(
    passes: Sequence[Pass], sequence: Expr, is_time_major: bool, rounding: Rounding, label: str
) -> tuple[Values, Values]:
    """Each pass's outputs, in the layout of `sequence`, and the last states of one pass after another."""
    sequence = sequence if is_time_major else _swapped(sequence)
    results = [_along(each, sequence, rounding, label) for each in passes]
    outputs = [output if is_time_major else _swapped(output) for output, _ in results]
    return outputs, [state for _, states in results for state in states]


def _along(way: Pass, sequence: Expr, rounding: Rounding, label: str) -> tuple[Expr, Values]:
    def step(elements: Values, states: Values) -> tuple[Values, Values]:
        following = way.cell(elements[0], states)
        return following[:1], following

    def in_order(values: Expr) -> Expr:
        return _bound(op.flip(values, 0)) if way.is_backward else values

    steps, batch, _ = shape_of(sequence)
    gates = _dense(in_order(sequence), way.weights, way.bias)
    if steps == 1:
        states = way.cell(_bound(op.reshape(gates, (batch, -1))), way.states)
        return _bound(op.expand_dims(states[0], 0)), states
    (outputs,), states = emit_loop(step, steps, [gates], way.states, rounding, label)
    return in_order(outputs), states


def lstm(
    recurrent: np.ndarray,
    functions: Sequence[Function] = (op.sigmoid, op.tanh, op.tanh),
    peepholes: np.ndarray | None = None,
    cell_clip: float | None = None,
) -> Cell:
    """The gates are input, forget, output and cell. `functions` are for the first three, the last, and the
    cell state. `peepholes` has a row for each of the first three."""
    units, (squash, propose, reveal) = recurrent.shape[1], functions

    def step(share: Expr, states: Values) -> Values:
        hidden, cell = states
        sums = _bound(op.add(share, _dense(hidden, recurrent)))
        sigmoids = _bound(squash(_part(sums, 0, 3 * units))) if peepholes is None else sums

        def gate(index: int, seen: Expr) -> Expr:
            part = _part(sigmoids, index * units, units)
            return (
                part
                if peepholes is None
                else squash(op.add(part, op.multiply(seen, constant(peepholes[index]))))
            )

        added = op.multiply(gate(0, cell), propose(_part(sums, 3 * units, units)))
        cell = op.add(op.multiply(gate(1, cell), cell), added)
        cell = _bound(op.clip(cell, -cell_clip, cell_clip) if cell_clip else cell)
        return _bound(op.multiply(gate(2, cell), reveal(cell))), cell

    return step


def gru(recurrent: np.ndarray, bias: np.ndarray, functions: Sequence[Function], resets_after: bool) -> Cell:
    """The gates are update, reset and candidate. `bias` is the recurrent one."""
    units, (squash, propose) = recurrent.shape[1], functions
    early = 3 * units if resets_after else 2 * units  # the products that do not wait for the reset gate

    def step(share: Expr, states: Values) -> Values:
        (hidden,) = states
        sums = _dense(hidden, recurrent[:early], bias[:early])
        gates = _bound(squash(op.add(_part(share, 0, 2 * units), _part(sums, 0, 2 * units))))
        update, reset = _part(gates, 0, units), _part(gates, units, units)
        if resets_after:
            recalled = op.multiply(reset, _part(sums, 2 * units, units))
        else:
            recalled = _dense(op.multiply(reset, hidden), recurrent[early:], bias[early:])
        candidate = _bound(propose(op.add(_part(share, 2 * units, units), recalled)))
        return [_bound(op.add(candidate, op.multiply(update, op.subtract(hidden, candidate))))]

    return step


def plain(recurrent: np.ndarray, function: Function) -> Cell:
    return lambda share, states: [_bound(function(op.add(share, _dense(states[0], recurrent))))]


def _bound(expr: Expr) -> Expr:
    builder = relax.BlockBuilder.current()
    return emit_labelled(builder, expr, builder.label if isinstance(builder, Builder) else "")


def _dense(values: Expr, weights: np.ndarray, bias: np.ndarray | None = None) -> Expr:
    product = op.matmul(values, constant(weights.T))
    return _bound(product if bias is None else op.add(product, constant(bias)))


def _part(gates: Expr, start: int, size: int) -> Expr:
    return (
        gates if size == shape_of(gates)[1] else _bound(op.strided_slice(gates, [1], [start], [start + size]))
    )


def _swapped(sequence: Expr) -> Expr:
    first, second, depth = shape_of(sequence)
    is_view = 1 in (first, second)
    return _bound(
        op.reshape(sequence, (second, first, depth)) if is_view else op.permute_dims(sequence, [1, 0, 2])
    )
