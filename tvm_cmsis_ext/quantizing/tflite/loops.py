"""Reads a WHILE that runs a cell along sequences, as Keras's recurrent layers do, as a loop with a body."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite import counting
from tvm_cmsis_ext.importers.tflite.loop_parts import Gathered, LoopParts
from tvm_cmsis_ext.importers.tflite.model import Model
from tvm_cmsis_ext.quantizing.network import Network, Operator, Recurrence, Role, constant
from tvm_cmsis_ext.quantizing.tflite.file import stored
from tvm_cmsis_ext.quantizing.tflite.reading import network_of
from tvm_cmsis_ext.quantizing.ties import as_body


def with_bodies(network: Network, model: Any, checked: Model) -> Network:
    """`model` and `checked` are the same file, as the schema's objects and as the importer reads it."""
    loops = (each for each in network.operators if each.kind == "WHILE")
    return network.with_operators({each: [_as_loop(each, network, model, checked) or each] for each in loops})


def _as_loop(operator: Operator, network: Network, model: Any, checked: Model) -> Operator | None:
    options = operator.node.builtinOptions
    condition, body = checked.called(options.condSubgraphIndex), checked.called(options.bodySubgraphIndex)
    try:
        *steps, _ = counting.count(condition, body, list(map(network.constant, operator.inputs)))
        parts = (
            LoopParts(body, [network.tensors[name].shape for name in operator.inputs], steps)
            if steps
            else None
        )
    except ModelError:  # compiling it will say why
        return None
    firsts, lasts = (
        dict(zip(body.inputs, side, strict=True)) for side in (operator.inputs, operator.outputs)
    )
    if parts is None or not _is_plain(parts):
        return None
    # A float that never changes is part of the cell, if it is known.
    fixed = {each: network.constant(firsts[each]) for each in parts.carried if not parts.changes(each)}
    states = [each for each in parts.carried if fixed.get(each) is None]
    ends = [*states, *(parts.following[each] for each in states)]
    unread = (name for each, name in lasts.items() if each not in (*states, *parts.lists))
    if (
        not states
        or len(set(ends)) < len(ends)
        or any(network.readers[name] or name in network.outputs for name in unread)
    ):
        return None

    alone, graph = copy.copy(model), copy.copy(model.subgraphs[body.number])
    alone.subgraphs, alone.signatureDefs, alone.buffers = [graph], None, list(model.buffers)
    graph.tensors = list(map(copy.copy, graph.tensors))
    for each, values in (parts.constants | fixed).items():
        if values is not None:
            graph.tensors[each.index].buffer = stored(alone, values)
    graph.operators = [
        node for node, each in zip(graph.operators, body.operators, strict=True) if each in parts.operators
    ]
    graph.inputs = [each.index for each in (*states, *parts.sequences)]
    graph.outputs = [
        each.index for each in (*ends[len(states) :], *(item for item, _ in parts.lists.values()))
    ]
    gathered = [each.source for each in parts.sequences.values() if isinstance(each, Gathered)]
    shapes = [*(parts.shapes[each] for each in states), *(parts.shapes[each][1:] for each in gathered)]
    cell = _with_rows(network_of(alone, shapes), [parts.shapes[each] for each in parts.lists])
    return replace(
        operator,
        inputs=tuple(firsts[each] for each in (*states, *gathered)),
        outputs=tuple(lasts[each] for each in (*states, *parts.lists)),
        loop=Recurrence(as_body(cell, len(states)), len(steps)),
    )


def _is_plain(parts: LoopParts) -> bool:
    """Whether step n takes row n of whole sequences and fills row n of each list, and calls nothing."""
    order = np.arange(len(parts.steps))
    return (
        all(
            isinstance(each, Gathered)
            and np.array_equal(each.places, order)
            and not each.axis
            and parts.shapes[each.source][0] == len(order)
            for each in parts.sequences.values()
        )
        and all(np.array_equal(places, order) for _, places in parts.lists.values())
        and not any(each.name in ("IF", "WHILE") for each in parts.operators)
    )


def _with_rows(cell: Network, lists: list[tuple[int, ...]]) -> Network:
    """Reshapes a cell's last outputs to rows of the lists that they fill, whose shapes are given."""
    carried = len(cell.outputs) - len(lists)
    operators, tensors, rows = list(cell.operators), dict(cell.tensors), list[str]()
    for item, shape in zip(cell.outputs[carried:], lists, strict=True):
        rows.append(row := f"{item} as row {len(rows)}")
        tensors[row] = replace(tensors[item], name=row, shape=(1, *shape[1:]))
        tensors[f"{row} shape"] = constant(f"{row} shape", np.array(tensors[row].shape, np.int32))
        operators.append(Operator("RESHAPE", (item, f"{row} shape"), (row,), schema.OperatorT(), Role.VIEW))
    return replace(
        cell, operators=tuple(operators), tensors=tensors, outputs=(*cell.outputs[:carried], *rows)
    )
