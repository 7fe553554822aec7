"""LSTM, GRU and RNN, as a loop over one cell for each direction."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import cells
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.operands import Constant, Quantized
from tvm_cmsis_ext.relax.rewriting import Builder, emit, floats, reshape, transpose

_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
USUAL_FUNCTIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"], "RNN": ["Tanh"]}
# Each with the defaults of the alpha and the beta that it takes.
_FUNCTIONS: dict[str, tuple[Callable[..., Expr], tuple[float, ...]]] = {
    "sigmoid": (op.sigmoid, ()),
    "tanh": (op.tanh, ()),
    "relu": (op.nn.relu, ()),
    "leakyrelu": (lambda alpha, x: op.nn.leakyrelu(x, alpha), (0.01,)),
    "hardsigmoid": (lambda a, b, x: op.clip(op.add(op.multiply(x, floats(a)), floats(b)), 0, 1), (0.2, 0.5)),
}


class Stored(NamedTuple):
    """One direction's constants, as the file orders them."""

    weights: np.ndarray
    recurrent: np.ndarray
    biases: np.ndarray  # the input's, and the recurrent ones
    peepholes: np.ndarray
    resets_after: bool


def cell_of(
    operator: str, stored: Stored, functions: Sequence[cells.Function], on: cells.Arithmetic
) -> tuple[cells.Cell, np.ndarray, np.ndarray]:
    """The cell, and the weights and bias that give the input's share of its gates."""
    weights, recurrent, biases, peepholes, resets_after = stored
    if operator == "GRU":
        return cells.gru(recurrent, biases[1], functions, resets_after, on), weights, biases[0]
    if operator == "RNN":
        return cells.plain(recurrent, functions[0], on), weights, biases.sum(axis=0)
    order = np.arange(len(weights)).reshape(4, -1)[[0, 2, 1, 3]]  # the file's is input, output, forget, cell
    cell = cells.lstm(
        recurrent[order.ravel()], functions, peepholes[order[:3]] if peepholes.any() else None, on=on
    )
    return cell, weights[order.ravel()], biases.sum(axis=0)[order.ravel()]


def _recurrent(node: OnnxNode) -> list[Expr]:
    is_time_major, direction = not node.get("layout", 0), node.get("direction", "forward")
    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    if len(node.shape) != 3:
        raise ModelError(f"its input must have 3 axes, but has the shape {node.shape}")
    steps, batch = node.shape[:2] if is_time_major else node.shape[1::-1]
    if (lengths := node.array(4)) is not None and (lengths != steps).any():
        raise ModelError("its sequences end early; export it without sequence_lens")
    ways, units = len(backwards), shape_of(node.operand(2))[-1]
    gates = _GATES[node.operator] * units
    weights, recurrent = _reals(node, 1, (ways, gates, node.shape[2])), _reals(node, 2, (ways, gates, units))
    biases, functions = _reals(node, 3, (ways, 2 * gates)).reshape(ways, 2, gates), _functions(node, ways)
    passes = []
    for way, is_backward in enumerate(backwards):
        chosen = [next(functions) for _ in USUAL_FUNCTIONS[node.operator]]
        states = [
            _first_state(node, position, way, (ways, batch, units), is_time_major)
            for position in ((5, 6) if node.operator == "LSTM" else (5,))
        ]
        peepholes = _reals(node, 7, (ways, 3 * units))[way]
        stored = Stored(
            weights[way], recurrent[way], biases[way], peepholes, node.get("linear_before_reset", 0)
        )
        passes.append(cells.Pass(*cell_of(node.operator, stored, chosen, cells.RELAX), states, is_backward))
    data = node.data
    if Quantized.of(data):  # as in `qdq.to_float`, so that the product with the weights is a float layer
        data = emit(op.astype(data, "float32"))
    outputs, lasts = cells.over_time(passes, data, is_time_major, Rounding.ONNX, Builder.current().label)

    def stacked(parts: list[Expr], axis: int) -> Expr:
        parts = [reshape(part, (*shape_of(part)[:axis], 1, *shape_of(part)[axis:])) for part in parts]
        return parts[0] if ways == 1 else emit(op.concat(parts, axis))

    kinds = len(lasts) // ways
    finals = [stacked(list(lasts[kind::kinds]), 0 if is_time_major else 1) for kind in range(kinds)]
    return [stacked(list(outputs), 1 if is_time_major else 2), *finals]


def _reals(node: OnnxNode, position: int, shape: tuple[int, ...]) -> np.ndarray:
    """A constant operand of that shape, or zeros if it is absent."""
    if (values := node.array(position)) is None:
        return np.zeros(shape, np.float32)
    if values.shape != shape:
        raise ModelError(f"operand {position} has the shape {values.shape}, not {shape}")
    return values


def _first_state(
    node: OnnxNode, position: int, way: int, shape: tuple[int, ...], is_time_major: bool
) -> Expr:
    if (given := node.optional(position)) is None:
        return constant(np.zeros(shape[1:], np.float32))
    axes = [0, 1, 2] if is_time_major else [1, 0, 2]
    if shape_of(given) != tuple(shape[axis] for axis in axes):
        raise ModelError(f"its initial state has the shape {shape_of(given)}")
    if (known := Constant.of(given)) is not None:
        return constant(known.array.transpose(axes)[way])
    both = transpose(given, axes)
    return reshape(both if shape[0] == 1 else emit(op.strided_slice(both, [0], [way], [way + 1])), shape[1:])


def _functions(node: OnnxNode, ways: int) -> Iterator[cells.Function]:
    """The activation functions of one direction, then of the other."""
    usual, bound = USUAL_FUNCTIONS[node.operator], node.get("clip")
    names = [name.decode("latin-1") for name in node.get("activations", ())] or usual * ways
    if len(names) < len(usual) * ways:
        raise ModelError(f"it lists {len(names)} activations, not {len(usual) * ways}")
    settings = iter(node.get("activation_alpha", ())), iter(node.get("activation_beta", ()))
    for index, name in enumerate(names):
        if name.lower() not in _FUNCTIONS:
            raise ModelError(f"its activation {name!r} is not supported")
        function, defaults = _FUNCTIONS[name.lower()]
        function = partial(function, *map(next, settings, defaults))
        is_of_a_gate = index % len(usual) < 2
        yield partial(_clipped, function, bound) if bound and is_of_a_gate else function


def _clipped(function: cells.Function, bound: float, values: Expr) -> Expr:
    return function(op.clip(values, -bound, bound))


CONVERTERS: dict[str, Converter] = dict.fromkeys(_GATES, _recurrent)
