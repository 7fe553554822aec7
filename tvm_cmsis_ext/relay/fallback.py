"""Fuses operators that no pattern matched, and has TVM compile them to plain C."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import relay, tir
from tvm.relay.backend.te_compiler import lower_to_primfunc
from tvm.relay.op import OpPattern

from tvm_cmsis_ext import fallback
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers import Fallback, Tensor
from tvm_cmsis_ext.relay.expressions import constant, describe, diagnosed, operator_of, sorted_nodes, typed

MAX_CALLS = 12  # keeps TVM's expressions shallow

_CONVERSIONS = ("qnn.dequantize", "qnn.quantize", "qnn.requantize", "cast", "copy")
_CONVOLUTIONS = ("nn.conv2d", "qnn.conv2d")  # TVM has loops for only a few of their kernel layouts


@dataclass(frozen=True, eq=False)
class Unmatched:
    """Calls that become one fallback layer."""

    expr: relay.Expr
    operands: Mapping[relay.Var, Tensor]  # its free variables
    reasons: tuple[tuple[str, str], ...]  # each call's operator, and why it is not offloaded

    @classmethod
    def of(cls, call: relay.Call, arguments: Sequence[Any], reason: str) -> "Unmatched":
        """The group that ends in `call`, whose arguments are tensors, tuples of them or groups to take in."""
        operands: dict[relay.Var, Tensor] = {}
        reasons: list[tuple[str, str]] = []

        def expression(value: Any) -> relay.Expr:
            if isinstance(value, tuple):
                return relay.Tuple([expression(field) for field in value])
            if isinstance(value, Unmatched):
                operands.update(value.operands)
                reasons.extend(value.reasons)
                return value.expr
            if value.data is not None:
                return constant(value.data)
            variable = relay.var(value.name, shape=value.shape, dtype=value.dtype)
            operands[variable] = value
            return variable

        expr = relay.Call(call.op, [expression(value) for value in arguments], call.attrs)
        return cls(expr, operands, (*reasons, (call.op.name, reason)))

    @property
    def operators(self) -> tuple[str, ...]:
        """The main operator first."""
        return tuple(dict.fromkeys(sorted((name for name, _ in self.reasons), key=_CONVERSIONS.__contains__)))

    def field(self, index: int) -> "Unmatched":
        return replace(self, expr=relay.TupleGetItem(self.expr, index))

    def fuses_into(self, reader: relay.Expr) -> bool:
        """Whether its one reader can compute it on the way, which saves a tensor."""
        if not operator_of(reader) or not isinstance(reader.checked_type, relay.TensorType):
            return False
        kind = reader.op.get_attr("TOpPattern")
        is_cheap = reader.op.name in _CONVERSIONS or (kind is not None and int(kind) <= OpPattern.BROADCAST)
        return (is_cheap and len(self.reasons) < MAX_CALLS) or self.operators == ("qnn.dequantize",)

    def compile(self, output: Tensor, names: Iterator[str]) -> Fallback:
        """The group's layer of plain C. `names` gives new names, for the constants."""
        main, operands = self.operators[0], {tensor.name: tensor for tensor in self.operands.values()}
        reason = dict(self.reasons)[main]
        try:
            with diagnosed(main):
                function = _basic_operators(typed(_WideSums().visit(self.expr)))
                function, constants = _with_constants_as_parameters(function, names)
                schedule = tir.Schedule(_loop_nest(function), error_render_level="none")
                passes = tir.transform, tir.transform, tir.transform.Simplify
                loops, products = fallback.lowered(schedule, schedule.get_block("root"), *passes)
                source = _c_source(loops, len(function.params))
        except ModelError as error:
            raise fallback.no_plain_c(main, operands.values(), reason) from error
        inputs = tuple({**operands, **constants}[parameter.name_hint] for parameter in function.params)
        return fallback.fallback_layer(source, inputs, output, self.operators, reason, products)


class _WideSums(relay.ExprMutator):
    """Subtracts the zero points of a product with int64 sums first. TVM would, from the sums, in int32."""

    def visit_call(self, call: relay.Call) -> relay.Expr:
        call = super().visit_call(call)
        name = operator_of(call)
        if name not in ("qnn.dense", "qnn.conv2d") or call.attrs.out_dtype != "int64":
            return call
        data, weights, data_zero, weight_zero = call.args[:4]
        layout = "OI" if name == "qnn.dense" else str(call.attrs.kernel_layout)
        weight_zero = relay.reshape(weight_zero, [-1 if axis == "O" else 1 for axis in layout])
        factors = relay.cast(data, "int32") - data_zero, relay.cast(weights, "int32") - weight_zero
        return relay.Call(tvm.ir.Op.get(name.removeprefix("q")), factors, call.attrs)


def _basic_operators(function: relay.Function) -> relay.Function:
    """Spells out the operators that have no loops of their own, such as qnn.conv2d and batch_norm."""
    convolutions = (node for node in sorted_nodes(function.body)[0] if operator_of(node) in _CONVOLUTIONS)
    usual_layouts = {call.op.name: _usual_layouts(call.attrs) for call in convolutions}
    steps = [
        *([relay.transform.ConvertLayout(usual_layouts)] if usual_layouts else []),
        relay.qnn.transform.CanonicalizeOps(),
        relay.transform.SimplifyInference(),
        relay.transform.FoldConstant(),
    ]
    mod = tvm.IRModule.from_expr(function)
    with _generic_target():
        for step in steps:
            mod = step(relay.transform.InferType()(mod))
    return mod["main"]


def _usual_layouts(attrs: Any) -> list[str]:
    """The default would take a convolution of one channel for a depthwise one."""
    is_plain = attrs.data_layout == "NHWC" and int(attrs.groups) == 1
    return [attrs.data_layout, "HWIO" if is_plain else "default"]


def _with_constants_as_parameters(
    function: relay.Function, names: Iterator[str]
) -> tuple[relay.Function, dict[str, Tensor]]:
    """Makes a parameter of each constant tensor. A scalar stays, to be inlined."""
    constants: dict[str, Tensor] = {}

    class Lifter(relay.ExprMutator):
        def visit_constant(self, node: relay.Constant) -> relay.Expr:
            if not node.data.shape:
                return node
            tensor = describe(node, next(names))
            constants[tensor.name] = tensor
            return relay.var(tensor.name, shape=tensor.shape, dtype=tensor.dtype)

    body = Lifter().visit(function.body)
    return typed(body if isinstance(body, relay.Call) else relay.copy(body)), constants


def _loop_nest(function: relay.Function) -> tir.PrimFunc:
    with _generic_target() as target:
        nest = lower_to_primfunc(function.with_attr("Primitive", 1), target)
    if nest is None:
        raise ValueError("it has no plain loops")
    return nest


@contextmanager
def _generic_target() -> Iterator[tvm.target.Target]:
    """A target without keys, for which TVM picks an operator's plainest loops and not those tuned for x86."""
    log = logging.getLogger("strategy")  # it would warn that they are not tuned
    was_disabled, log.disabled = log.disabled, True
    try:
        with tvm.target.Target("ext_dev") as target:
            yield target
    finally:
        log.disabled = was_disabled


def _c_source(function: tir.PrimFunc, inputs: int) -> str:
    buffers = [function.buffer_map[parameter] for parameter in function.params]
    names = fallback.parameter_names(inputs)
    pointers = [
        tir.Var(name, buffer.data.type_annotation) for name, buffer in zip(names, buffers, strict=True)
    ]
    renamed = {buffer.data: pointer for buffer, pointer in zip(buffers, pointers, strict=True)}
    body = tir.stmt_functor.substitute(function.body, renamed)
    rewritten_kinds = ["FloatImm", "tir.Cast", "tir.Call", "tir.Min", "tir.Max"]
    body = tir.stmt_functor.ir_transform(body, None, _in_exact_c, rewritten_kinds)
    mod = tvm.IRModule({fallback.FUNCTION: tir.PrimFunc(pointers, body, attrs=function.attrs)})
    return tvm.get_global_func("target.build.c")(mod, function.attrs["target"]).get_source()


def _in_exact_c(expr: tir.PrimExpr) -> tir.PrimExpr:
    return fallback.in_exact_c(tir, expr, expr.dtype, expr.op.name if isinstance(expr, tir.Call) else "")
