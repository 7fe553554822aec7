"""Has TVM compile a group of unmatched operators to plain C."""

from collections.abc import Mapping
from dataclasses import replace

import tvm
import tvm_ffi
from tvm import relax, s_tir, tirx

from tvm_cmsis_ext import fallback
from tvm_cmsis_ext.layers import Fallback, Tensor
from tvm_cmsis_ext.relax.expressions import operator_of
from tvm_cmsis_ext.relax.rewriting import integers, with_operands
from tvm_cmsis_ext.relax.unmatched import Group


def compile_group(
    group: Group,
    inputs: tuple[Tensor, ...],
    output: Tensor,
    functions: Mapping[tvm.ir.GlobalVar, tvm.ir.BaseFunc],
) -> Fallback:
    """`inputs` stand for the group's operands. `functions` holds those that a call_tir may name."""
    try:
        schedule = s_tir.Schedule(_loop_nest(group, functions), error_render_level="none")
        passes = s_tir.transform, tirx.transform, tirx.transform.StmtSimplify
        loops, products = fallback.lowered(schedule, schedule.get_sblock("root"), *passes)
        source = _c_source(loops)
    except (RuntimeError, TypeError, ValueError) as error:
        operator = f"{group.operators[0]} {group.root.name!r}"
        raise fallback.no_plain_c(operator, inputs, group.reason) from error
    layer = fallback.fallback_layer(source, inputs, output, group.operators, group.reason, products)
    return replace(layer, label=group.root.name)


def _loop_nest(group: Group, functions: Mapping[tvm.ir.GlobalVar, tvm.ir.BaseFunc]) -> tirx.PrimFunc:
    """The group as one function of its operands, constants included, and its output.

    Fusion drops the operands that nothing reads, so only a parameter's name tells which one it is.
    """
    called = [call.args[0] for call in group.calls if operator_of(call) == "call_tir"]
    builder = relax.BlockBuilder(tvm.IRModule({name: functions[name] for name in called}))
    names = fallback.parameter_names(len(group.operands))[:-1]
    renamed = {each: relax.Var(name, each.ty) for name, each in zip(names, group.operands, strict=True)}
    with builder.function("group", list(renamed.values()), {"Primitive": True}, private=True):
        with builder.dataflow():
            for variable, value in group.bindings.items():
                renamed[variable] = builder.emit(
                    _as_tvm_has_it(with_operands(value, lambda each: renamed.get(each, each)))
                )
            result = builder.emit_output(renamed[group.root])
        fused = builder.emit_func_output(result)
    arguments = [relax.Var(name, each.ty) for name, each in zip(names, group.operands, strict=True)]
    with builder.function("caller", arguments):  # without one, FuseTIR drops the function
        builder.emit_func_output(fused(*arguments))
    legalized = relax.transform.LegalizeOps()(builder.get())
    operators = {operator_of(binding.value) for binding in legalized["group"].body.blocks[0].bindings}
    if left := operators - {"call_tir", ""}:
        raise ValueError(f"it has no loops for {min(left)} with these attributes")
    return relax.transform.FuseTIR()(legalized)["group"]


def _as_tvm_has_it(call: relax.Expr) -> relax.Expr:
    """TVM has loops for a transposed convolution only in NCHW, with IOHW weights."""
    if (
        operator_of(call) != "nn.conv2d_transpose"
        or not call.attrs.data_layout == call.attrs.out_layout == "NHWC"
    ):
        return call
    attrs, permute = call.attrs, relax.op.permute_dims
    weights = permute(call.args[1], [attrs.kernel_layout.index(axis) for axis in "IOHW"])
    window = map(integers, (attrs.strides, attrs.padding, attrs.output_padding, attrs.dilation))
    images = relax.op.nn.conv2d_transpose(
        permute(call.args[0], [0, 3, 1, 2]), weights, *window, attrs.groups, out_dtype=attrs.out_dtype
    )
    return permute(images, [0, 2, 3, 1])


def _c_source(function: tirx.PrimFunc) -> str:
    buffers = function.params
    names = [*(buffer.name for buffer in buffers[:-1]), "output"]
    pointers = [
        tirx.Var(name, tvm.ir.PointerType(tvm.ir.PrimType(buffer.dtype), "global"))
        for name, buffer in zip(names, buffers, strict=True)
    ]
    views = [tirx.DeclBuffer(buffer, data=pointer) for buffer, pointer in zip(buffers, pointers, strict=True)]
    rewrites = [(kind, _in_exact_c) for kind in (tirx.FloatImm, tirx.Cast, tvm.ir.Call, tirx.Min, tirx.Max)]
    body = tvm_ffi.structural_map(tirx.SeqStmt([*views, function.body]), rewrites)
    module = tvm.IRModule({fallback.FUNCTION: tirx.PrimFunc(pointers, body, attrs=function.attrs)})
    return tvm.get_global_func("target.build.c")(module, function.attrs["target"]).inspect_source()


def _in_exact_c(expr: tvm.ir.Expr) -> tvm.ir.Expr:
    return fallback.in_exact_c(tirx, expr, expr.ty, operator_of(expr))
