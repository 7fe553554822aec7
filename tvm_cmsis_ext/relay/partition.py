"""Moves what the pattern table matches into functions for the `cmsis-nn` compiler."""

from collections.abc import Mapping
from typing import Any

import tvm
from tvm import relay
from tvm.relay import transform
from tvm.relay.build_module import bind_params_by_name

from tvm_cmsis_ext.relay.patterns import COMPILER, pattern_table


def partition_for_cmsisnn(
    mod: tvm.IRModule, params: Mapping[str, Any] | None = None, mod_name: str = "default", **opts: Any
) -> tvm.IRModule:
    """Returns a partitioned copy of `mod`, with `params` bound as constants.

    `mod_name` goes into the functions' symbols. As in TVM 0.18, `opts` such as `mcpu` are accepted and
    have no effect: the partition is the same for every CPU.
    """
    mod = tvm.IRModule(dict(mod.functions.items()), dict(mod.type_definitions.items()), mod.attrs)
    if params:
        mod["main"] = bind_params_by_name(mod["main"], params)
    steps = [
        transform.ToGraphNormalForm(),
        transform.InferType(),
        transform.FoldConstant(),  # so that weights which are reshaped or transposed count as constants
        transform.MergeComposite(pattern_table()),
        transform.AnnotateTarget(COMPILER),
        transform.MergeCompilerRegions(),
        transform.PartitionGraph(mod_name=mod_name),
        transform.InferType(),
    ]
    for step in steps:  # a Sequential would skip some at a low opt_level
        mod = step(mod)
    return mod


def is_partitioned(mod: tvm.IRModule) -> bool:
    functions = (function for function in mod.functions.values() if isinstance(function, relay.Function))
    return any(function.attrs.get("Compiler") == COMPILER for function in functions if function.attrs)
