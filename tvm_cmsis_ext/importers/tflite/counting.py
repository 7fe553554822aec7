"""Runs a WHILE's counters at compile time: all that depends on nothing but them and constants."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo

MOST_STEPS = 1 << 16
MOST_COUNTED = 1 << 19  # operators, over all the steps
LARGEST_COUNTER = 16  # values: an index or a shape. Larger tensors are computed at run time
Known = dict[TensorInfo, np.ndarray]


def _without_options(function: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    return lambda operator, *operands: function(*operands)


def _reshaped(operator: OperatorInfo, *operands: np.ndarray) -> np.ndarray:
    return operands[0].reshape(operator.outputs[0].shape)


_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add, "SUB": np.subtract, "MUL": np.multiply, "FLOOR_DIV": np.floor_divide, "FLOOR_MOD": np.mod,
    "MINIMUM": np.minimum, "MAXIMUM": np.maximum, "NEG": np.negative, "CAST": np.asarray,
    "LESS": np.less, "LESS_EQUAL": np.less_equal, "GREATER": np.greater, "GREATER_EQUAL": np.greater_equal,
    "EQUAL": np.equal, "NOT_EQUAL": np.not_equal,
    "LOGICAL_AND": np.logical_and, "LOGICAL_OR": np.logical_or, "LOGICAL_NOT": np.logical_not,
}  # fmt: skip
_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    **{name: _without_options(function) for name, function in _FUNCTIONS.items()},
    "RESHAPE": _reshaped,
    "EXPAND_DIMS": _reshaped,
    "SQUEEZE": _reshaped,
    "PACK": lambda operator, *parts: np.stack(parts, operator.options("PackOptions").Axis()),
    "CONCATENATION": lambda operator, *parts: np.concatenate(
        parts, operator.options("ConcatenationOptions").Axis()
    ),
    "FILL": _without_options(lambda shape, value: np.broadcast_to(value, shape)),
}


def count(condition: Model, body: Model, first: Sequence[np.ndarray | None]) -> list[Known]:
    """What is known in the body at each step, and of its inputs after the last.

    `first` has the value with which each carried tensor starts, where that is a constant.
    """
    counters = {index: value for index, value in enumerate(first) if value is not None}
    while True:
        known = _evaluated(body, _counting(body, counters), counters)
        lasting = {index: value for index, value in counters.items() if body.outputs[index] in known}
        if len(lasting) == len(counters):
            break
        counters = lasting
    in_condition, in_body = _counting(condition, counters), _counting(body, counters)
    steps: list[Known] = []
    most_steps = min(MOST_STEPS, MOST_COUNTED // max(len(in_condition) + len(in_body) + len(counters), 1))
    while len(steps) <= most_steps:
        goes_on = _evaluated(condition, in_condition, counters).get(condition.outputs[0])
        if goes_on is None:
            raise ModelError(
                "its number of steps depends on the data; fix the count, or loop in your own code"
            )
        if not goes_on.all():
            return [*steps, {body.inputs[index]: value for index, value in counters.items()}]
        steps.append(_evaluated(body, in_body, counters))
        counters = {index: steps[-1][body.outputs[index]] for index in counters}
    raise ModelError(f"it does not end within {most_steps:,} steps")


def _counting(graph: Model, counters: Mapping[int, np.ndarray]) -> list[OperatorInfo]:
    """The operators on a few plain integers that read only what is known."""
    known, found = {graph.inputs[index] for index in counters}, []
    for operator in graph.operators:
        is_plain = all(
            each.dtype in ("int32", "int64", "bool") and math.prod(each.shape) <= LARGEST_COUNTER
            for each in operator.tensors
        )
        is_known = all(each in known or _is_stored(each, graph) for each in operator.inputs if each)
        is_fused = "fusedActivationFunction" in operator.chosen_options
        if operator.name in _OPERATORS and is_plain and is_known and not is_fused:
            found.append(operator)
            known.update(operator.outputs)
    return found


def _evaluated(graph: Model, operators: Sequence[OperatorInfo], counters: Mapping[int, np.ndarray]) -> Known:
    known = {graph.inputs[index]: value for index, value in counters.items()}
    for operator in operators:
        (output,), operands = (
            operator.outputs,
            (known.get(each, each.data) for each in operator.inputs if each),
        )
        with np.errstate(all="ignore"):
            values = np.asarray(_OPERATORS[operator.name](operator, *operands))
        if values.size > LARGEST_COUNTER:
            raise ModelError(f"its counter {output.label!r} outgrows its shape {output.shape}")
        known[output] = values.astype(output.dtype)
    return known


def _is_stored(tensor: TensorInfo, graph: Model) -> bool:
    return tensor.data is not None and not tensor.is_variable and tensor not in graph.inputs
