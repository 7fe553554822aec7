"""The rules that reach the normal form, in order."""

import tvm
from tvm import relax

from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.normal_form import (
    curves,
    edges,
    extremes,
    floats,
    normalizations,
    softmaxes,
    transposes,
)
from tvm_cmsis_ext.relax.normal_form.exact import Exact
from tvm_cmsis_ext.relax.normal_form.integers import Integers
from tvm_cmsis_ext.relax.normal_form.layouts import with_channels_last
from tvm_cmsis_ext.relax.rewriting import Rule, rewrite


def normalize(mod: tvm.IRModule, rounding: Rounding, convert_layout: bool = False) -> tvm.IRModule:
    if not all(isinstance(block, relax.DataflowBlock) for block in mod["main"].body.blocks):
        mod = relax.transform.ConvertToDataflow(min_size=1)(mod)
    if convert_layout and rounding is Rounding.RELAX:  # our own importers' rules see to theirs
        mod = with_channels_last(mod)
    mod = rewrite(mod, *_rules(rounding))
    return rewrite(mod, edges.set_apart_in(mod["main"]))


def _rules(rounding: Rounding) -> list[Rule]:
    rules: list[Rule] = []
    if rounding.only_at_quantizers:
        rules += [softmaxes.as_layer, Integers(rounding).rewritten, normalizations.as_layer]
        rules += [normalizations.in_steps, floats.on_images, transposes.sunk, transposes.as_reshape]
        rules += [extremes.searched_from_the_limit, curves.after_table]
    return [*rules, Exact(rounding).rewritten, edges.with_own_dequantizes]
