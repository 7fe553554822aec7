"""The pattern table and the partitioner."""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.relax.transform import FusionPattern, PatternCheckContext

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.entry import on_main
from tvm_cmsis_ext.matching.ports import Interface, rounding_of
from tvm_cmsis_ext.relax.expressions import attribute, bindings_of, operator_of
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.normal_form import curves, normalize
from tvm_cmsis_ext.relax.normal_form.floats import with_real_constants
from tvm_cmsis_ext.relax.patterns import FLOAT_PATTERNS, INDEX_PATTERNS, PATTERNS, QUANTIZED_PATTERNS, Pattern
from tvm_cmsis_ext.relax.patterns.vocabulary import COMPILER
from tvm_cmsis_ext.relax.rewriting import rewrite
from tvm_cmsis_ext.relax.unmatched import dequantized_in

LABEL = "label"  # a composite's attribute: the name of the variable that held its result


def pattern_table() -> list[FusionPattern]:
    """The patterns with their checks, as `relax.transform.FuseOpsByPattern` takes them."""
    return [_with_check(pattern, Rounding.RELAX) for pattern in PATTERNS]


@on_main
def partition_for_cmsisnn(
    mod: tvm.IRModule, params: Mapping[str, Any] | None = None, *, convert_layout: bool = False
) -> tvm.IRModule:
    """Makes each supported layer a composite function, and merges neighbours into regions.

    With `convert_layout`, channels-first layers become NHWC ones first.
    From the first call on, `tvm.compile` takes such a module as it is.
    """
    _add_codegen_to_default_pipeline()
    if is_partitioned(mod):
        return mod
    fused = fuse_layers(mod, params, convert_layout)
    return _with_numbered_regions(relax.transform.MergeCompositeFunctions()(fused))


@cache
def _add_codegen_to_default_pipeline() -> None:
    """TVM's lacks RunCodegen, and a module has no way to ask for a pass. Other modules compile as before."""
    tvm_pipeline = relax.pipeline.PIPELINE_MAP["default"]

    def run(mod: tvm.IRModule, context: tvm.transform.PassContext) -> tvm.IRModule:
        return tvm_pipeline()(relax.transform.RunCodegen()(mod) if is_partitioned(mod) else mod)

    relax.pipeline.PIPELINE_MAP["default"] = lambda: tvm.transform.module_pass(run, opt_level=0)


def fuse_layers(
    mod: tvm.IRModule, params: Mapping[str, Any] | None = None, convert_layout: bool = False
) -> tvm.IRModule:
    """The first half of partitioning, which is all that a program for a microcontroller needs."""
    if params:
        names = {parameter.name for parameter in mod["main"].params}
        mod = relax.transform.BindParams("main", {name: params[name] for name in params if name in names})(
            mod
        )
    rounding = rounding_of(mod["main"].attrs)
    mod = _fused(normalize(mod, rounding, convert_layout), QUANTIZED_PATTERNS, rounding)
    mod = rewrite(mod, curves.after_codes) if rounding.only_at_quantizers else mod
    spared = dequantized_in(mod["main"], rounding)
    if rounding.only_at_quantizers:
        values = bindings_of(mod["main"])
        mod = rewrite(mod, with_real_constants({values[variable] for variable in spared}))
    return _fused(mod, FLOAT_PATTERNS + INDEX_PATTERNS, rounding, spared)


def _fused(
    mod: tvm.IRModule, patterns: Sequence[Pattern], rounding: Rounding, spared: Collection[relax.Var] = ()
) -> tvm.IRModule:
    present = set(map(operator_of, bindings_of(mod["main"]).values()))
    table = [_with_check(each, rounding, spared) for each in patterns if present.intersection(each.anchors)]
    fuse = relax.transform.FuseOpsByPattern(table, bind_constants=True, entry_functions=["main"])
    return fuse(mod) if table else mod


def is_partitioned(mod: tvm.IRModule) -> bool:
    return any(_is_region(function) for _, function in mod.functions_items())


def _is_region(function: tvm.ir.BaseFunc) -> bool:
    return attribute(function, "Codegen") == COMPILER


def _with_numbered_regions(mod: tvm.IRModule) -> tvm.IRModule:
    """TVM's own name for a region, which becomes a C symbol, lists every operator in it."""
    callees = (value.op for value in bindings_of(mod["main"]).values() if isinstance(value, relax.Call))
    regions = [
        callee for callee in callees if isinstance(callee, relax.GlobalVar) and _is_region(mod[callee])
    ]
    interface = Interface.from_attributes(mod["main"].attrs)
    inherited = interface.as_attributes() if interface else {}  # tells the code generator how to round
    builder, renamed = relax.BlockBuilder(mod), {}
    for number, region in enumerate(dict.fromkeys(regions)):
        name = f"{COMPILER}_region_{number}"
        renamed[region] = builder.add_func(mod[region].with_attr({**inherited, "global_symbol": name}), name)
    mod = builder.get()
    mod["main"] = tvm_ffi.structural_map(mod["main"], (relax.GlobalVar, lambda old: renamed.get(old, old)))
    for region in renamed:
        del mod[region]
    return mod


def _with_check(pattern: Pattern, rounding: Rounding, spared: Collection[relax.Var] = ()) -> FusionPattern:
    attributes = {}  # TVM asks for them right after a check passes, and without the check's context

    def check(context: PatternCheckContext) -> bool:
        root, bindings = context.value_to_bound_var[context.matched_expr], dict(context.matched_bindings)
        if any(variable in spared for variable in bindings):
            return False
        for inner in bindings.keys() - {root}:
            is_private = isinstance(inner, relax.DataflowVar)
            if not is_private or any(reader not in bindings for reader in context.var_usages[inner]):
                return False
        try:
            pattern.read(Match(root, bindings, rounding))
        except ModelError:
            return False
        attributes[LABEL] = root.name
        return True

    return FusionPattern(pattern.name, pattern.form, {}, check, lambda annotated: attributes)
