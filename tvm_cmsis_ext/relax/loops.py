"""Writes a loop in Relax, as a composite that holds the module of its body."""

from collections.abc import Callable, Sequence

from tvm import relax

from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Loop
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.ports import Interface, Port, StatePort
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import Builder, build

Values = Sequence[relax.Expr]
# From one element of each sequence and the carried values, to the same two.
Step = Callable[[Values, Values], tuple[Values, Values]]


def emit_loop(
    step: Step, steps: int, sequences: Values, carried: Values, rounding: Rounding, label: str = ""
) -> tuple[Values, Values]:
    """Gives the sequences that the loop writes, along a new first axis, and its last carried values."""
    outer = relax.BlockBuilder.current()
    sequences, carried = (list(map(outer.normalize, values)) for values in (sequences, carried))
    elements = [
        relax.Var("element", relax.TensorType(shape_of(each)[1:], dtype_of(each))) for each in sequences
    ]
    states = [relax.Var("carried", each.ty) for each in carried]
    results: list[relax.TensorType] = []

    def outputs_of_step(builder: Builder) -> Values:
        written, following = (list(map(builder.normalize, values)) for values in step(elements, states))
        for before, after in zip(states, following, strict=True):
            if (shape_of(before), dtype_of(before)) != (shape_of(after), dtype_of(after)):
                raise Unsupported(f"a carried value changes from {shape_of(before)} to {shape_of(after)}")
        results.extend(relax.TensorType((steps, *shape_of(each)), dtype_of(each)) for each in written)
        return [*written, *following]

    body = build([*elements, *states], outputs_of_step, label)
    ports = [Port("")] * len(elements), [Port("")] * len(results)
    Interface(*ports, rounding, [StatePort("", [0])] * len(states)).attached_to(body)
    kinds = [*results, *(each.ty for each in carried)]
    outputs = emit_layer(
        Loop, [*sequences, *carried], kinds, label=label, rounding=rounding, body=body, steps=steps
    )
    return outputs[: len(results)], outputs[len(results) :]
