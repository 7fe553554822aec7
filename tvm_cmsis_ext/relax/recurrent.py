"""The composites of loops and of TFLM's integer recurrent operators."""

from collections.abc import Callable, Sequence

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Interval, Layer, Loop, Lstm, Rescale, Svdf, Tensor
from tvm_cmsis_ext.layers.periodic import CountRun, WhenDue
from tvm_cmsis_ext.layers.recurrent import GATE_SUM, Projection
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.ports import Interface, Port, StatePort
from tvm_cmsis_ext.relax.building import build_module
from tvm_cmsis_ext.relax.composites import Composite, composite, emit_composite
from tvm_cmsis_ext.relax.expressions import dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import Builder

Values = Sequence[relax.Expr]
# From one element of each sequence and the carried values, to the same two.
Step = Callable[[Values, Values], tuple[Values, Values]]


def emit_loop(
    step: Step, steps: int, sequences: Values, carried: Values, rounding: Rounding, label: str = ""
) -> tuple[Values, Values]:
    """The sequences that the steps write, along a new first axis, and the last of the carried values."""
    outer = relax.BlockBuilder.current()
    sequences, carried = (list(map(outer.normalize, values)) for values in (sequences, carried))
    elements = [relax.Var("element", _type(shape_of(each)[1:], each)) for each in sequences]
    states = [relax.Var("carried", each.ty) for each in carried]
    results: list[relax.TensorType] = []

    def emit(builder: relax.BlockBuilder) -> Values:
        written, following = (list(map(builder.normalize, values)) for values in step(elements, states))
        for before, after in zip(states, following, strict=True):
            if (shape_of(before), dtype_of(before)) != (shape_of(after), dtype_of(after)):
                raise Unsupported(f"a carried value changes from {shape_of(before)} to {shape_of(after)}")
        results.extend(_type((steps, *shape_of(each)), each) for each in written)
        return [*written, *following]

    inner = Builder()
    inner.label = label
    body = build_module([*elements, *states], emit, builder=inner)
    ports = [Port("")] * len(elements), [Port("")] * len(results)
    interface = Interface(*ports, rounding, [StatePort("", [0])] * len(states))
    body["main"] = body["main"].with_attr(interface.as_attributes())
    kinds = [*results, *(each.ty for each in carried)]
    outputs = emit_composite(loop, [*sequences, *carried], kinds, label=label, body=body, steps=steps)
    return outputs[: len(results)], outputs[len(results) :]


def _type(shape: Sequence[int], like: relax.Expr) -> relax.TensorType:
    return relax.TensorType(shape, dtype_of(like))


@composite
def loop(call: Composite) -> Layer:
    return call.layer(Loop, call.inputs, body=call.body, steps=call.settings["steps"])


@composite
def lstm(call: Composite) -> Layer:
    """The sequence and the two states; then the gates' input weights, recurrent weights and biases."""
    source, hidden, cell, *constants = call.inputs
    bias = np.concatenate([_values(each) for each in constants[8:]])

    def projection(operand: Tensor, weights: Sequence[Tensor], bias: np.ndarray) -> Projection:
        scales = np.repeat([each.scale for each in weights], len(bias) // len(weights))
        rescale = Rescale.for_convolution(operand.scale, scales, GATE_SUM.scale)
        return Projection(np.concatenate([_values(each) for each in weights]), bias, rescale)

    clip = int(min(call.settings["cell_clip"] / cell.scale, cell.limits.high))
    return call.layer(
        Lstm,
        (source, hidden, cell),
        of_input=projection(source, constants[:4], bias),
        of_hidden=projection(hidden, constants[4:8], np.zeros_like(bias)),
        cell_limits=Interval(-clip, clip) if call.settings["cell_clip"] > 0 else cell.limits,
        is_time_major=call.settings["is_time_major"],
    )


@composite
def svdf(call: Composite) -> Layer:
    """The input and the memory; then the feature weights, the time weights and the bias."""
    source, memory, features, weights, bias = call.inputs

    def rescale(operand: Tensor, factor: Tensor, result: Tensor) -> Rescale:
        return Rescale.for_convolution(operand.scale, factor.scale, result.scale)

    zeros = np.zeros(features.shape[0], np.int32)
    return call.layer(
        Svdf,
        (source, memory),
        features=Projection(_values(features), zeros, rescale(source, features, memory)),
        weights=_values(weights),
        bias=_values(bias),
        rescale=rescale(memory, weights, call.outputs[0]),
    )


@composite
def count_run(call: Composite) -> Layer:
    return call.layer(CountRun, call.inputs, period=call.settings["period"])


@composite
def when_due(call: Composite) -> Layer:
    return call.layer(WhenDue, call.inputs)


def _values(constant: Tensor) -> np.ndarray:
    if constant.data is None or constant.zero_point:
        raise Unsupported("The weights of a recurrent layer are constants with zero point 0.")
    return constant.data
