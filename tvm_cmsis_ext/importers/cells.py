"""Recurrent cells in float, and the loop that takes them along a sequence."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.loops import Values, emit_loop
from tvm_cmsis_ext.relax.rewriting import emit, reshape, transpose

Function = Callable[[Expr], Expr]
# From the input's share of the gates and the states, to the next states. The first is the output.
Cell = Callable[[Expr, Values], Values]


class Arithmetic(NamedTuple):
    """What a cell is spelled in: Relax to compile it, or a format's own operators to quantize it."""

    add: Callable[[Expr, Expr], Expr]
    subtract: Callable[[Expr, Expr], Expr]
    multiply: Callable[[Expr, Expr], Expr]
    dense: Callable[[Expr, np.ndarray, np.ndarray | None], Expr]  # of values, weights and a bias
    part: Callable[[Expr, int, int], Expr]  # of gates, from a start and of a size
    constant: Callable[[np.ndarray], Expr]
    bound: Function  # for a value that is read more than once


def _dense(values: Expr, weights: np.ndarray, bias: np.ndarray | None = None) -> Expr:
    product = op.matmul(values, constant(weights.T))
    return emit(product if bias is None else op.add(product, constant(bias)))


def _part(gates: Expr, start: int, size: int) -> Expr:
    return (
        gates if size == shape_of(gates)[1] else emit(op.strided_slice(gates, [1], [start], [start + size]))
    )


RELAX = Arithmetic(op.add, op.subtract, op.multiply, _dense, _part, constant, emit)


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

    steps, batch, _ = shape_of(sequence)
    gates = _dense(flipped(sequence, way.is_backward), way.weights, way.bias)
    if steps == 1:
        states = way.cell(emit(op.reshape(gates, (batch, -1))), way.states)
        return emit(op.expand_dims(states[0], 0)), states
    (outputs,), states = emit_loop(step, steps, [gates], way.states, rounding, label)
    return flipped(outputs, way.is_backward), states


def lstm(
    recurrent: np.ndarray,
    functions: Sequence[Function] = (op.sigmoid, op.tanh, op.tanh),
    peepholes: np.ndarray | None = None,
    cell_clip: float | None = None,
    on: Arithmetic = RELAX,
) -> Cell:
    """The gates are input, forget, output and cell. `functions` are for the first three, the last, and the
    cell state. `peepholes` has a row for each of the first three."""
    units, (squash, propose, reveal) = recurrent.shape[1], functions

    def step(share: Expr, states: Values) -> Values:
        hidden, cell = states
        sums = on.bound(on.add(share, on.dense(hidden, recurrent, None)))
        sigmoids = on.bound(squash(on.part(sums, 0, 3 * units))) if peepholes is None else sums

        def gate(index: int, seen: Expr) -> Expr:
            part = on.part(sigmoids, index * units, units)
            if peepholes is None:
                return part
            return squash(on.add(part, on.multiply(seen, on.constant(peepholes[index]))))

        added = on.multiply(gate(0, cell), propose(on.part(sums, 3 * units, units)))
        cell = on.add(on.multiply(gate(1, cell), cell), added)
        cell = on.bound(op.clip(cell, -cell_clip, cell_clip) if cell_clip else cell)
        return on.bound(on.multiply(gate(2, cell), reveal(cell))), cell

    return step


def gru(
    recurrent: np.ndarray, bias: np.ndarray, functions: Sequence[Function], resets_after: bool, on: Arithmetic
) -> Cell:
    """The gates are update, reset and candidate. `bias` is the recurrent one."""
    units, (squash, propose) = recurrent.shape[1], functions
    early = 3 * units if resets_after else 2 * units  # the products that do not wait for the reset gate

    def step(share: Expr, states: Values) -> Values:
        (hidden,) = states
        sums = on.dense(hidden, recurrent[:early], bias[:early])
        gates = on.bound(squash(on.add(on.part(share, 0, 2 * units), on.part(sums, 0, 2 * units))))
        update, reset = on.part(gates, 0, units), on.part(gates, units, units)
        if resets_after:
            recalled = on.multiply(reset, on.part(sums, 2 * units, units))
        else:
            recalled = on.dense(on.multiply(reset, hidden), recurrent[early:], bias[early:])
        candidate = on.bound(propose(on.add(on.part(share, 2 * units, units), recalled)))
        return [on.bound(on.add(candidate, on.multiply(update, on.subtract(hidden, candidate))))]

    return step


def plain(recurrent: np.ndarray, function: Function, on: Arithmetic) -> Cell:
    return lambda share, states: [on.bound(function(on.add(share, on.dense(states[0], recurrent, None))))]


def flipped(sequence: Expr, is_backward: int) -> Expr:
    return emit(op.flip(sequence, 0)) if is_backward else sequence


def _swapped(sequence: Expr) -> Expr:
    first, second, depth = shape_of(sequence)
    return (
        reshape(sequence, (second, first, depth)) if 1 in (first, second) else transpose(sequence, [1, 0, 2])
    )
