"""Compiles quantized neural networks for Arm Cortex-M, as a plugin for Apache TVM."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tvm_cmsis_ext.errors import Error

if TYPE_CHECKING:
    from tvm_cmsis_ext.api import compile, fit, front, inspect, run
    from tvm_cmsis_ext.frontend import partition_for_cmsisnn
    from tvm_cmsis_ext.importers.custom import custom_operator
    from tvm_cmsis_ext.quantizing import quantize
    from tvm_cmsis_ext.targets.toolchain import Toolchain

__all__ = [
    "Error",
    "Toolchain",
    "compile",
    "custom_operator",
    "fit",
    "front",
    "inspect",
    "partition_for_cmsisnn",
    "quantize",
    "run",
]

# Each is imported when it is first used, since TVM takes seconds to load.
_HOMES = {
    "Toolchain": "targets.toolchain",
    "compile": "api",
    "custom_operator": "importers.custom",
    "fit": "api",
    "front": "api",
    "inspect": "api",
    "partition_for_cmsisnn": "frontend",
    "quantize": "quantizing",
    "run": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
