"""Moves what the pattern table matches into functions for the `cmsis-nn` compiler."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relay
from tvm.relay import transform
from tvm.relay.build_module import bind_params_by_name

from tvm_cmsis_ext.matching.entry import on_main
from tvm_cmsis_ext.relay.expressions import operator_of
from tvm_cmsis_ext.relay.normal_form import normalize
from tvm_cmsis_ext.relay.patterns import COMPILER, COMPOSITES, Entry


@on_main
def partition_for_cmsisnn(
    mod: tvm.IRModule,
    params: Mapping[str, Any] | None = None,
    mod_name: str = "default",
    *,
    convert_layout: bool = False,
    **opts: Any,
) -> tvm.IRModule:
    """Returns a partitioned copy of `mod`, with `params` bound as constants.

    `mod_name` goes into the functions' symbols. As in TVM 0.18, `opts` such as `mcpu` are accepted and
    have no effect: the partition is the same for every CPU. With `convert_layout`, quantized NCHW layers
    become NHWC ones first.
    """
    merged = merge_composites(mod, params, convert_layout)
    if _is_partitioned(merged):
        return merged
    regions = transform.MergeCompilerRegions()(transform.AnnotateTarget(COMPILER)(merged))
    return transform.InferType()(transform.PartitionGraph(mod_name=mod_name)(regions))


def merge_composites(
    mod: tvm.IRModule, params: Mapping[str, Any] | None = None, convert_layout: bool = False
) -> tvm.IRModule:
    """The first half of partitioning, which is all that a program for a microcontroller needs."""
    mod = mod.clone()
    if params:
        mod["main"] = bind_params_by_name(mod["main"], params)
    mod = transform.InferType()(transform.ToGraphNormalForm()(mod))
    if not _is_partitioned(mod):
        mod = transform.FoldConstant()(mod)  # so that reshaped or transposed weights count as constants
        mod = normalize(transform.InferType()(mod)) if convert_layout else mod
        mod = transform.MergeComposite(_possible_patterns(mod))(mod)
    return mod


def _possible_patterns(mod: tvm.IRModule) -> list[Entry]:
    """TVM types the whole module again for each pattern, so it is given none that cannot match."""
    present: set[str | None] = set()
    for function in _functions(mod):
        relay.analysis.post_order_visit(function, lambda node: present.add(operator_of(node)))
    return [composite.entry() for composite in COMPOSITES if composite.chain.required <= present]


def _functions(mod: tvm.IRModule) -> list[relay.Function]:
    return [function for function in mod.functions.values() if isinstance(function, relay.Function)]


def _is_partitioned(mod: tvm.IRModule) -> bool:
    return any(function.attrs.get("Compiler") == COMPILER for function in _functions(mod) if function.attrs)
