"""From a partitioned Relax module to a graph of layers."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Union

import tvm
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Graph, Layer, Tensor
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.ports import Interface, flattened, rounding_of, with_known_quantization
from tvm_cmsis_ext.relax.composites import holds_layer, layer_in
from tvm_cmsis_ext.relax.expressions import attribute, bindings_of, has_fixed_shape, is_constant
from tvm_cmsis_ext.relax.fallback import compile_group
from tvm_cmsis_ext.relax.match import Match, tensor_of
from tvm_cmsis_ext.relax.partition import LABEL, fuse_layers, is_partitioned
from tvm_cmsis_ext.relax.patterns import PATTERNS
from tvm_cmsis_ext.relax.unmatched import Group, groups_of

Value = Union[Tensor, relax.Function, tuple["Value", ...]]  # noqa: UP007

_READERS = {pattern.name: pattern.read for pattern in PATTERNS}


def lower(mod: tvm.IRModule, params: Mapping[str, Any] | None = None, convert_layout: bool = False) -> Graph:
    """Partitions `mod`, unless that has been done. What no pattern matched becomes `Fallback` layers."""
    mod = mod if is_partitioned(mod) else fuse_layers(mod, params, convert_layout)
    main = mod["main"]
    graph = lower_function(main, mod)
    if interface := Interface.from_attributes(main.attrs):
        return interface.applied_to(graph)
    return with_known_quantization(replace(graph, input_labels=tuple(each.name for each in main.params)))


def lower_function(function: relax.Function, mod: tvm.IRModule | None = None) -> Graph:
    """The graph of `main`, or of one offloaded region."""
    lowering = _Lowering(mod, rounding_of(function.attrs))
    inputs = tuple(map(lowering.new_tensor, function.params))
    outputs = flattened(lowering.inline(function, inputs))
    if lowering.inexact:
        listed = "".join(f"\n  {line}" for line in lowering.inexact)
        raise ModelError(f"these quantized operators cannot be compiled exactly:{listed}")
    return Graph(inputs, outputs, tuple(lowering.layers))


class _Lowering:
    def __init__(self, mod: tvm.IRModule | None, rounding: Rounding) -> None:
        self.functions = dict(mod.functions_items()) if mod else {}
        self.rounding = rounding
        self.layers: list[Layer] = []
        self.inexact: list[str] = []
        self._names = (f"t{number}" for number in itertools.count())

    def new_tensor(self, expr: relax.Expr) -> Tensor:
        if not has_fixed_shape(expr):
            raise ModelError(f"{expr.name!r} is a {expr.ty}: every value must be a tensor of fixed shape")
        return tensor_of(expr, next(self._names))

    def inline(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        values: dict[relax.Var, Value] = dict(zip(function.params, arguments, strict=True))
        groups = groups_of(function, self.rounding)
        for variable, expr in bindings_of(function).items():
            if variable in groups:
                if groups[variable].root.same_as(variable):
                    values[variable] = self._fall_back(groups[variable], values)
            elif isinstance(expr, relax.Call):
                arguments = [self._value(argument, values) for argument in expr.args]
                values[variable] = self._call(self._value(expr.op, values), arguments)
            else:
                values[variable] = self._value(expr, values)
        return self._value(function.body.body, values)

    def _value(self, expr: relax.Expr, values: Mapping[relax.Var, Value]) -> Any:
        if isinstance(expr, relax.Var):
            return values[expr]
        if is_constant(expr):
            return self.new_tensor(expr)
        if isinstance(expr, relax.Tuple):
            return tuple(self._value(field, values) for field in expr.fields)
        if isinstance(expr, relax.TupleGetItem):
            return self._value(expr.tuple_value, values)[expr.index]
        function = self.functions.get(expr, expr)
        if not isinstance(function, relax.Function):
            raise ModelError(
                f"Relax's {type(function).__name__} cannot be compiled: only plain data flow can"
            )
        return function

    def _call(self, function: relax.Function, arguments: Sequence[Value]) -> Value:
        if holds_layer(function):
            return self._composite(function, dict(zip(function.params, arguments, strict=True)))
        read = _READERS.get(attribute(function, "Composite"))
        if read is None:
            return self.inline(function, arguments)
        root, bindings = function.body.body, bindings_of(function)
        values = {**dict(zip(function.params, arguments, strict=True)), root: self.new_tensor(root)}
        layer = read(Match(root, bindings, self.rounding, lambda expr: self._value(expr, values)))
        self.layers.append(replace(layer, label=attribute(function, LABEL)))
        return values[root]

    def _composite(self, function: relax.Function, values: Mapping[relax.Var, Value]) -> Value:
        inputs = [self._value(each, values) for each in bindings_of(function)[function.body.body].args[1:]]
        outputs = tuple(self.new_tensor(relax.Var("result", kind)) for kind in function.ret_ty.fields)
        self.layers.append(layer_in(function, inputs, outputs, lower))
        return outputs

    def _fall_back(self, group: Group, values: Mapping[relax.Var, Value]) -> Tensor:
        output = self.new_tensor(group.root)
        if self.rounding is Rounding.TFLM and group.is_quantized:
            self.inexact.append(f"{group.operators[0]} {group.root.name!r}: {group.reason}")
        else:
            inputs = tuple(self._value(operand, values) for operand in group.operands)
            self.layers.append(compile_group(group, inputs, output, self.functions))
        return output
