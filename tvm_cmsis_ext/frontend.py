"""The way into TVM: sends a module to the Relay or the Relax half of the plugin."""

from collections.abc import Mapping
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.installed import has_relay, import_tvm
from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.matching.entry import entry_of, with_entry

if TYPE_CHECKING:
    from tvm import IRModule


def partition_for_cmsisnn(
    mod: "IRModule", params: Mapping[str, Any] | None = None, **options: Any
) -> "IRModule":
    """Returns a copy of a Relay or Relax module in which every supported layer is offloaded.

    `params` binds parameters of its entry, by name, to constants. With `convert_layout=True`, channels-first
    layers become NHWC ones first.
    """
    return _half_for(mod).partition_for_cmsisnn(mod, params, **options)


def lower(mod: "IRModule", params: Mapping[str, Any] | None = None, convert_layout: bool = False) -> Graph:
    """The layers of a module, which is partitioned first unless it already is."""
    return _half_for(mod).lower(with_entry(mod, "main"), params, convert_layout)


def _half_for(mod: "IRModule") -> ModuleType:
    if not isinstance(mod, import_tvm().IRModule):
        raise ModelError(f"expected a tvm.IRModule, but got a {type(mod).__name__}")
    entry = entry_of(mod)
    if not has_relay():
        return import_module("tvm_cmsis_ext.relax")
    if not isinstance(mod[entry], import_module("tvm.relay").Function):
        raise ModelError("this TVM compiles Relay modules only: for Relax, install apache-tvm 0.27")
    return import_module("tvm_cmsis_ext.relay")
