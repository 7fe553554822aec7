"""Rebuilding a Relay function, one node at a time."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm
from tvm import relay

from tvm_cmsis_ext.relay.expressions import operands_of, operator_of, sorted_nodes

Made = Mapping[relay.Expr, relay.Expr]  # what has become of each earlier node


def rewritten(
    function: relay.Function, rule: Callable[[relay.Call, Made], relay.Expr | None]
) -> relay.Function:
    """The rule sees each operator of a typed function, in order, and may return what takes its place."""
    made: dict[relay.Expr, relay.Expr] = {}
    for node in sorted_nodes(function.body)[0]:
        new = rule(node, made) if operator_of(node) else None
        made[node] = with_operands(node, [made[each] for each in operands_of(node)]) if new is None else new
    return relay.Function(function.params, made[function.body], attrs=function.attrs)


def with_operands(node: relay.Expr, operands: Sequence[relay.Expr], **changes: Any) -> relay.Expr:
    """The same node of other operands; a call also with these `changes` to its attributes."""
    if isinstance(node, relay.Tuple):
        return relay.Tuple(operands)
    if isinstance(node, relay.TupleGetItem):
        return relay.TupleGetItem(operands[0], node.index)
    if not isinstance(node, relay.Call):
        return node
    return relay.Call(node.op, operands, attributes_of(node, **changes), span=node.span)


def attributes_of(call: relay.Call, **changes: Any) -> tvm.ir.Attrs:
    if not changes:
        return call.attrs
    fields = {str(key): call.attrs[key] for key in call.attrs.keys()}  # noqa: SIM118  it is no dictionary
    return tvm.ir.make_node(call.op.attrs_type_key, **fields | changes)
