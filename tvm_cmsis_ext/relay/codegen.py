"""The code generator that `relay.build` calls for each offloaded function."""

import tvm
from tvm import relay

from tvm_cmsis_ext.relay.lowering import lower_function
from tvm_cmsis_ext.relay.patterns import COMPILER
from tvm_cmsis_ext.targets.hosted import host_object

_HOOK = f"relay.ext.{COMPILER}"
_ENTRY = """\
#include <tvm/runtime/c_runtime_api.h>

TVM_DLL int {symbol}(TVMValue *values, int *types, int count, TVMValue *result, int *type, void *handle) {{
    void *tensors[{count}];
    if (count != {count}) return -1;
    for (int index = 0; index < count; index++) {{
        const DLTensor *tensor = values[index].v_handle;
        tensors[index] = (char *)tensor->data + tensor->byte_offset;
    }}
    return run_region(tensors);
}}
"""


def enabled() -> bool:
    """Whether TVM has the code generator, as it does once this package is imported."""
    return tvm.get_global_func(_HOOK, allow_missing=True) is not None


@tvm.register_func(_HOOK, override=True)
def _compile_region(function: relay.Function) -> tvm.runtime.Module:
    symbol, graph = str(function.attrs["global_symbol"]), lower_function(function)
    entry = _ENTRY.format(symbol=symbol, count=len(graph.inputs) + len(graph.outputs))
    with host_object(graph, symbol, entry, tvm._ffi.libinfo.find_include_path()) as path:
        return tvm.runtime.load_static_library(str(path), [symbol])


@tvm.register_func(f"{_HOOK}.constant_updater", override=True)
def _constants_to_load(function: relay.Function, symbol: str) -> dict[str, tvm.nd.NDArray]:
    """TVM has no constant to load, since all are in the generated code."""
    return {}
