"""From a partitioned Relay module to a graph of layers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Union

import tvm
from tvm import relay

from tvm_cmsis_ext.errors import ModelError, Unsupported
from tvm_cmsis_ext.layers import Graph, Layer, Tensor
from tvm_cmsis_ext.matching.ports import Interface, flattened, with_known_quantization
from tvm_cmsis_ext.relay.chains import Match
from tvm_cmsis_ext.relay.expressions import (
    describe,
    describe_all,
    describe_type,
    diagnosed,
    operands_of,
    operator_of,
    sorted_nodes,
)
from tvm_cmsis_ext.relay.fallback import Unmatched
from tvm_cmsis_ext.relay.partition import merge_composites
from tvm_cmsis_ext.relay.patterns import COMPOSITES, CONNECTORS, refusals

# What an expression stands for. An `Unmatched` waits to be fused into the one call that reads it.
Value = Union[Tensor, Unmatched, tuple["Value", ...], None]  # noqa: UP007


def lower(mod: tvm.IRModule, params: Mapping[str, Any] | None = None, convert_layout: bool = False) -> Graph:
    """Partitions `mod`, unless that has been done. What no pattern matched becomes `Fallback` layers."""
    with diagnosed("the module is not valid Relay"):
        mod = merge_composites(mod, params, convert_layout)
    return lower_function(mod["main"], mod)


def lower_function(function: relay.Function, mod: tvm.IRModule | None = None) -> Graph:
    """A typed function as a graph. Tuples among its parameters and results are flattened."""
    lowering = _Lowering(mod)
    arguments = [lowering.parameter(each.checked_type, each.name_hint) for each in function.params]
    outputs = flattened(lowering.inline(function, arguments))
    labels = [
        each.name_hint
        for each, value in zip(function.params, arguments, strict=True)
        for _ in flattened(value)
    ]
    graph = Graph(flattened(tuple(arguments)), outputs, tuple(lowering.layers), input_labels=tuple(labels))
    interface = Interface.from_attributes(function.attrs)
    return interface.applied_to(graph) if interface else with_known_quantization(graph)


class _Lowering:
    def __init__(self, mod: tvm.IRModule | None) -> None:
        self.mod = mod
        self.layers: list[Layer] = []
        self._names = (f"t{number}" for number in itertools.count())

    def parameter(self, kind: relay.Type, label: str) -> Value:
        if isinstance(kind, relay.TupleType):
            return tuple(self.parameter(field, label) for field in kind.fields)
        return self._new_tensor(kind, f"the input {label!r}")

    def inline(self, function: relay.Function, arguments: Sequence[Value]) -> Value:
        values: dict[relay.Expr, Value] = dict(zip(function.params, arguments, strict=True))
        nodes, readers = sorted_nodes(function.body)
        reasons = refusals(nodes)
        for node in nodes:
            operands = [values[operand] for operand in operands_of(node)]
            if isinstance(node, relay.Constant):
                values[node] = describe(node, next(self._names))
            elif isinstance(node, relay.Tuple):
                values[node] = tuple(operands)
            elif isinstance(node, relay.TupleGetItem):
                values[node] = operands[0][node.index]  # type: ignore[index]
            elif operator_of(node):
                values[node] = self._unmatched(node, operands, readers[node], reasons[node])
            elif isinstance(node, relay.Call):
                values[node] = self._call(node, operands)
            elif node not in values:
                raise ModelError(
                    f"Relay's {type(node).__name__} cannot be compiled: the model must be plain data flow"
                )
        return values[function.body]

    def _call(self, call: relay.Call, operands: list[Value]) -> Value:
        function = self.mod[call.op] if self.mod and isinstance(call.op, relay.GlobalVar) else call.op
        if not isinstance(function, relay.Function):
            raise ModelError("a call of a closure cannot be compiled: the model must be plain data flow")
        name = function.attrs.get("Composite") if function.attrs else None
        for composite in COMPOSITES:
            if composite.name == name and (calls := composite.chain.calls(function.body)):
                match = self._match(calls, dict(zip(function.params, operands, strict=True)))
                return self._add(composite.read(match), function.body)
        return self.inline(function, operands)

    def _unmatched(
        self, call: relay.Call, operands: list[Value], readers: list[relay.Expr], reason: str
    ) -> Value:
        group = Unmatched.of(call, operands, reason or "A result inside its pattern is also read elsewhere.")
        if isinstance(call.checked_type, relay.TupleType):
            picks = [reader.index for reader in readers if isinstance(reader, relay.TupleGetItem)]
            wanted = picks if picks and len(picks) == len(readers) else range(len(call.checked_type.fields))
            return tuple(
                self._fall_back(group.field(index), kind, call) if index in wanted else None
                for index, kind in enumerate(call.checked_type.fields)
            )
        if len(readers) == 1 and group.fuses_into(readers[0]):
            return group
        if len(group.reasons) == 1 and call.op.name in CONNECTORS:
            try:
                match = self._match([call], dict(zip(call.args, operands, strict=True)))
                return self._add(CONNECTORS[call.op.name](match), call)
            except Unsupported as refusal:
                group = Unmatched.of(call, operands, str(refusal))
        return self._fall_back(group, call.checked_type, call)

    def _match(self, calls: list[relay.Call], bound: Mapping[relay.Expr, Value]) -> Match:
        def tensors(expr: relay.Expr) -> Sequence[Tensor]:
            if isinstance(expr, relay.Tuple):
                return [tensor for field in expr.fields for tensor in tensors(field)]
            return flattened(bound[expr]) if expr in bound else describe_all(expr)

        return Match(calls, self._new_tensor(calls[-1].checked_type, calls[-1].op.name), tensors)

    def _fall_back(self, group: Unmatched, kind: relay.Type, call: relay.Call) -> Tensor:
        output = self._new_tensor(kind, f"the result of {call.op.name}")
        return self._add(group.compile(output, self._names), call)

    def _add(self, layer: Layer, origin: relay.Expr) -> Tensor:
        label = str(origin.span.source_name.name) if origin.span and origin.span.source_name else ""
        self.layers.append(replace(layer, label=label))
        return replace(layer.output, quantization=None)  # in Relay each reader brings its own

    def _new_tensor(self, kind: relay.Type, role: str) -> Tensor:
        if not isinstance(kind, relay.TensorType):
            raise ModelError(f"{role} is not a tensor")
        tensor = describe_type(kind, next(self._names))
        if min(tensor.shape, default=1) < 1:
            shape = ", ".join("?" if length < 0 else str(length) for length in tensor.shape)
            raise ModelError(f"{role} has shape [{shape}]: every axis needs a fixed, positive length")
        return tensor
