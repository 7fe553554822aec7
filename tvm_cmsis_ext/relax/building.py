"""How an importer writes its module."""

from collections.abc import Callable, Sequence

import tvm
from tvm import relax

from tvm_cmsis_ext.matching.ports import Interface


def build_module(
    parameters: Sequence[relax.Var],
    emit: Callable[[relax.BlockBuilder], Sequence[relax.Expr]],
    interface: Interface | None = None,
    builder: relax.BlockBuilder | None = None,
) -> tvm.IRModule:
    """A module whose `main` is one dataflow block. `emit` fills the block, and returns the outputs."""
    builder, failure = builder or relax.BlockBuilder(), None
    with builder.function("main", list(parameters), attrs=interface and interface.as_attributes()):
        with builder.dataflow():
            try:
                outputs = emit(builder)
            except Exception as error:  # TVM prints a warning unless its blocks are closed first
                outputs, failure = [], error
            result = builder.emit_output(outputs[0] if len(outputs) == 1 else relax.Tuple(outputs))
        builder.emit_func_output(result)
    if failure:
        raise failure
    return builder.get()


def emit_labelled(builder: relax.BlockBuilder, expr: relax.Expr, label: str) -> relax.Var:
    """Binds `expr` to a variable called exactly `label`, which becomes the label of its layer."""
    expr = builder.normalize(expr)
    variable = relax.DataflowVar(label, expr.ty)
    builder.emit_normalized(relax.VarBinding(variable, expr))
    return variable
