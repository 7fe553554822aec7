"""The way into TVM: sends a module to the Relay or the Relax half of the plugin."""

import sys
from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from types import ModuleType
from typing import TYPE_CHECKING, Any

from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.layers import Graph

if TYPE_CHECKING:
    from tvm import IRModule

TVM_DISTRIBUTIONS = ("apache-tvm", "xtc-tvm-python-bindings")


def partition_for_cmsisnn(
    mod: "IRModule", params: Mapping[str, Any] | None = None, **options: Any
) -> "IRModule":
    """Returns a copy of a Relay or Relax module in which every supported layer is offloaded.

    `params` binds parameters of `main`, by name, to constants.
    """
    return _half_for(mod).partition_for_cmsisnn(mod, params, **options)


def lower(mod: "IRModule", params: Mapping[str, Any] | None = None) -> Graph:
    """The layers of a module, which is partitioned first unless it already is."""
    return _half_for(mod).lower(mod, params)


def import_tvm() -> ModuleType:
    """Imports TVM, unless two builds of it overwrite each other: that import would abort the process."""
    if "tvm" not in sys.modules and all(any(metadata.distributions(name=name)) for name in TVM_DISTRIBUTIONS):
        both = " ".join(TVM_DISTRIBUTIONS)
        raise Error(
            f"{' and '.join(TVM_DISTRIBUTIONS)} both install the package `tvm`, and cannot share an "
            f"environment: run `pip uninstall {both}`, then install only the first (for Relax) "
            "or only the second (for Relay)."
        )
    return import_module("tvm")


def has_relay() -> bool:
    """Whether the installed TVM is one with Relay. Its older Relax is then of no use to us."""
    import_tvm()
    return find_spec("tvm.relay") is not None


def has_main(mod: "IRModule") -> bool:
    return any(name.name_hint == "main" for name in mod.get_global_vars())


def _half_for(mod: "IRModule") -> ModuleType:
    if not isinstance(mod, import_tvm().IRModule):
        raise ModelError(f"expected a tvm.IRModule, but got a {type(mod).__name__}")
    if not has_main(mod):
        raise ModelError("the module has no function called main")
    if not has_relay():
        return import_module("tvm_cmsis_ext.relax")
    if not isinstance(mod["main"], import_module("tvm.relay").Function):
        raise ModelError("this TVM compiles Relay modules only: for Relax, install apache-tvm 0.27")
    return import_module("tvm_cmsis_ext.relay")
