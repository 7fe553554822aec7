"""A WHILE with a fixed count, as one loop over its body."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw.indexing import gather
from tvm_cmsis_ext.importers.tflite import counting
from tvm_cmsis_ext.importers.tflite.loop_parts import Gathered, LoopParts
from tvm_cmsis_ext.importers.tflite.model import Model, TensorInfo
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import array_of, constant, shape_of
from tvm_cmsis_ext.relax.loops import Values, emit_loop
from tvm_cmsis_ext.relax.rewriting import reshape, transpose

Convert = Callable[[Model, Values], Values]  # a graph's outputs, from its inputs


def while_loop(node: RelaxNode, model: Model, convert: Convert) -> list[relax.Expr]:
    options = node.operator.options("WhileOptions")
    condition, body = model.called(options.CondSubgraphIndex()), model.called(options.BodySubgraphIndex())
    first = [node.input(position) for position in range(len(node.operator.inputs))]
    if {len(first)} != set(map(len, (condition.inputs, body.inputs, body.outputs, node.operator.outputs))):
        raise ModelError("its subgraphs do not take and give the values that it carries")
    if any(each.name in ("VAR_HANDLE", "CALL_ONCE") for each in (*condition.operators, *body.operators)):
        raise ModelError("it uses variables; read them before the loop, and assign them after it")
    *steps, last = counting.count(condition, body, list(map(array_of, first)))
    if not steps:
        return first
    results = _emitted(body, dict(zip(body.inputs, first, strict=True)), steps, convert)
    return [constant(last[each]) if each in last else results[each] for each in body.inputs]


def _emitted(
    body: Model, first: dict[TensorInfo, relax.Expr], steps: list[counting.Known], convert: Convert
) -> dict[TensorInfo, relax.Expr]:
    """The last value of each input that is no counter."""
    parts = LoopParts(body, list(map(shape_of, first.values())), steps)
    if not parts.changing:
        return first
    reduced = replace(
        body,
        inputs=(*parts.sequences, *parts.carried, *parts.constants),
        outputs=(
            *(item for item, _ in parts.lists.values()),
            *map(parts.following.__getitem__, parts.carried),
        ),
        operators=parts.operators,
    )

    def step(elements: Values, states: Values) -> tuple[Values, Values]:
        outputs = convert(reduced, [*elements, *states, *map(constant, parts.constants.values())])
        return outputs[: len(parts.lists)], outputs[len(parts.lists) :]

    sequences = [
        _in_steps(first[each.source], each) if isinstance(each, Gathered) else constant(each)
        for each in parts.sequences.values()
    ]
    written, finals = emit_loop(
        step, len(steps), sequences, [first[each] for each in parts.carried], Rounding.TFLM
    )
    filled = {
        each: gather(reshape(items, shape_of(first[each])), np.argsort(places), 0)
        for (each, (_, places)), items in zip(parts.lists.items(), written, strict=True)
    }
    return first | dict(zip(parts.carried, finals, strict=True)) | filled


def _in_steps(whole: relax.Expr, gathered: Gathered) -> relax.Expr:
    """All that a GATHER by a counter takes, one step after another."""
    (_, axis, places), shape = gathered, shape_of(whole)
    order = [axis, *(other for other in range(len(shape)) if other != axis)]
    taken = transpose(gather(whole, places.ravel(), axis), order)
    return reshape(taken, (len(places), *shape[:axis], *places.shape[1:], *shape[axis + 1 :]))
