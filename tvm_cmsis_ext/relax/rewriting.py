"""Building and rewriting a Relax function, one labelled call at a time."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import tvm
from tvm import relax
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.relax.expressions import (
    constant,
    has_fixed_shape,
    is_constant,
    operator_of,
    shape_of,
)

Rule = Callable[[Call], Expr | None]


class Builder(relax.BlockBuilder):
    def __init__(self, mod: tvm.IRModule | None = None, label: str = "") -> None:
        super().__init__(mod)
        self.label = label  # the model's tensor that is being computed: it names every new variable
        self.shared: dict[Hashable, Expr] = {}

    def bind(self, expr: Expr, label: str) -> relax.Var:
        """Binds `expr` to a variable called exactly `label`, which becomes the label of its layer."""
        expr = self.normalize(expr)
        variable = relax.DataflowVar(label, expr.ty)
        self.emit_normalized(relax.VarBinding(variable, expr))
        return variable


def build(
    params: Sequence[relax.Var], body: Callable[[Builder], Sequence[Expr]], label: str = ""
) -> tvm.IRModule:
    """A module whose `main` is one dataflow block. `body` fills the block, and returns the outputs."""
    builder, failure = Builder(label=label), None
    with builder.function("main", list(params)):
        with builder.dataflow():
            try:
                outputs = body(builder)
            except Exception as error:  # TVM prints a warning unless its blocks are closed first
                outputs, failure = [], error
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    if failure:
        raise failure
    return builder.get()


def outputs_of(main: relax.Function) -> list[Expr]:
    result = main.body.blocks[0].bindings[-1].value
    return list(result.fields) if isinstance(result, relax.Tuple) else [result]


def rewrite(mod: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """Passes over main with each rule in turn, and drops what nothing reads.

    A rule sees each operator of fixed shape in a dataflow block, in order, with its new operands. It may
    return what takes the operator's place.
    """
    for rule in (*rules, None):
        mod = _rebuilt(mod, rule)
    return mod


def _rebuilt(mod: tvm.IRModule, rule: Rule | None) -> tvm.IRModule:
    main, others = mod["main"], mod.clone()
    del others["main"]
    builder, attributes = Builder(others), dict(main.attrs or {})
    is_private = attributes.pop("global_symbol", None) is None
    with builder.function("main", list(main.params), attributes, main.is_pure, is_private):
        for block in main.body.blocks:
            is_dataflow = isinstance(block, relax.DataflowBlock)
            builder.shared.clear()
            with builder.dataflow() if is_dataflow else nullcontext():
                for binding in _live_bindings(block):
                    if rule and is_dataflow and isinstance(binding, relax.VarBinding):
                        binding = _rewritten(builder, binding, rule)
                    builder.emit_normalized(binding)
        builder.emit_func_output(main.body.body)
    return builder.get()


def _live_bindings(block: relax.BindingBlock) -> list[relax.Binding]:
    """TVM's DeadCodeElimination takes quadratic time."""
    live: set[relax.Var] = set()
    kept = []
    for binding in reversed(block.bindings):
        is_private = isinstance(binding, relax.VarBinding) and isinstance(binding.var, relax.DataflowVar)
        if not is_private or binding.var in live:
            kept.append(binding)
            live.update(relax.analysis.free_vars(binding.value))
    return kept[::-1]


def _rewritten(builder: Builder, binding: relax.VarBinding, rule: Rule) -> relax.VarBinding:
    """A replaced operator's variable becomes an alias, which its readers see through."""
    value, builder.label = binding.value, binding.var.name
    if isinstance(value, relax.TupleGetItem):
        value = builder.normalize(_item(value))
    if operator_of(value) or isinstance(value, relax.Tuple | relax.Var):
        value = builder.normalize(with_operands(value, _resolved))
    if operator_of(value) and has_fixed_shape(value) and (new := rule(value)) is not None:
        value = emit(new)
    return binding if value.same_as(binding.value) else relax.VarBinding(binding.var, value)


def _value_of(expr: Expr | None) -> Expr | None:
    """What a variable of the current dataflow block is bound to."""
    return Builder.current().lookup_binding(expr) if isinstance(expr, relax.DataflowVar) else None


def _resolved(operand: Expr) -> Expr:
    """An operand without aliases, and with constants and tuples spelled out in place."""
    value = _value_of(operand)
    return value if isinstance(value, relax.Var | relax.Tuple) or is_constant(value) else operand


def _item(item: relax.TupleGetItem) -> Expr:
    """A tuple's field itself, and a part of a split as a slice."""
    whole = _resolved(item.tuple_value)
    if isinstance(whole, relax.Tuple):
        return whole.fields[item.index]
    split = producer(whole, "split")
    if split is None or not has_fixed_shape(split.args[0]):
        return item
    lengths = [int(part.shape[split.attrs.axis]) for part in whole.ty.fields]
    start, stop = sum(lengths[: item.index]), sum(lengths[: item.index + 1])
    return op.strided_slice(split.args[0], [split.attrs.axis], [start], [stop])


def emit(expr: Expr) -> Expr:
    """Binds a call, and the calls nested in it, to variables. Anything else is returned as it is."""
    if not isinstance(expr, Call | relax.TupleGetItem):
        return expr
    builder = Builder.current()
    return builder.bind(with_operands(expr, emit), builder.label)


def emit_once(key: Hashable, make: Callable[[], Expr]) -> Expr:
    """Shares one result among all who ask for the same `key`."""
    shared = Builder.current().shared
    if key not in shared:
        shared[key] = emit(make())
    return shared[key]


def with_operands(expr: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """`expr` itself, if `change` changes none."""

    def changed(item: Expr) -> Expr:
        return with_operands(item, change) if isinstance(item, relax.Tuple) else change(item)

    if isinstance(expr, relax.TupleGetItem):
        return relax.TupleGetItem(change(expr.tuple_value), expr.index)
    if not isinstance(expr, Call | relax.Tuple):
        return change(expr)
    old = expr.args if isinstance(expr, Call) else expr.fields
    new = list(map(changed, old))
    if all(after.same_as(before) for after, before in zip(new, old, strict=True)):
        return expr
    return Call(expr.op, new, expr.attrs, expr.ty_args) if isinstance(expr, Call) else relax.Tuple(new)


def producer(expr: Expr | None, *operators: str) -> Call | None:
    """The call that computes `expr`, if there is one and, given `operators`, it is to one of them."""
    value = _value_of(expr)
    name = operator_of(value)
    return value if name and (not operators or name in operators) else None


def behind(expr: Expr | None, *operators: str) -> Expr | None:
    """The first operand of `producer(expr, *operators)`."""
    call = producer(expr, *operators)
    return None if call is None else call.args[0]


def first(*attempts: Callable[[], Expr | None]) -> Expr | None:
    """The first result that is not None: TVM's expressions refuse `or`."""
    return next((result for attempt in attempts if (result := attempt()) is not None), None)


def operands(call: Call) -> list[Expr]:
    """The tensors that a call reads, those in a tuple included."""

    def leaves(args: Sequence[Expr]) -> Iterator[Expr]:
        for arg in args:
            yield from leaves(arg.fields) if isinstance(arg, relax.Tuple) else [arg]

    return [arg for arg in leaves(call.args) if _is_tensor(arg)]


def reapply(call: Call, tensors: Sequence[Expr]) -> Expr:
    """The same operator and attributes, with `tensors` in place of its first operands."""
    others = iter(tensors)
    copy = Call(call.op, call.args, call.attrs, call.ty_args)  # TVM's matcher tells bindings by their values
    return emit(with_operands(copy, lambda arg: next(others, arg) if _is_tensor(arg) else arg))


def _is_tensor(expr: Expr) -> bool:
    return isinstance(expr.ty, relax.TensorType)


def integers(values: Any) -> tuple[int, ...]:
    return tuple(map(int, values))


def floats(values: Any) -> Expr:
    return constant(np.asarray(values, np.float32))


def reshape(data: Expr, shape: Sequence[int]) -> Expr:
    return data if shape_of(data) == tuple(shape) else emit(op.reshape(data, integers(shape)))


def transpose(data: Expr, axes: Sequence[int]) -> Expr:
    return data if list(axes) == sorted(axes) else emit(op.permute_dims(data, list(integers(axes))))


def take(data: Expr, indices: np.ndarray, axis: int) -> Expr:
    """A gather by constant indices, in the mode that a layer takes."""
    return emit(op.take(data, constant(np.asarray(indices, np.int32)), axis, "clip"))


def matrix_transpose(matrices: Expr) -> Expr:
    *batch, rows, columns = range(len(shape_of(matrices)))
    return transpose(matrices, [*batch, columns, rows])


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return integers(np.argsort(axes))


def axes_of(call: Call) -> tuple[int, ...]:
    """The axes of a transpose, or those that a call works along, counted from the front."""
    rank = len(shape_of(operands(call)[0]))
    is_transpose = operator_of(call) == "permute_dims"
    axes = call.attrs.axes if is_transpose else call.attrs.axis
    if axes is None:
        axes = range(rank)[:: -1 if is_transpose else 1]
    return tuple(int(axis) % rank for axis in (axes if hasattr(axes, "__len__") else [axes]))


def channels_last(data: Expr, compute: Callable[[Expr], Expr], axis: int = 1) -> Expr:
    """Applies `compute` with `axis` moved to the end, and moves it back."""
    order = [other for other in range(len(shape_of(data))) if other != axis] + [axis]
    return transpose(emit(compute(transpose(data, order))), inverse(order))
