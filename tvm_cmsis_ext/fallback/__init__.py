"""The half of the fallback that Relay and Relax share: a loop schedule for TVM, and its C as a layer."""

from tvm_cmsis_ext.fallback.extremes import as_selection
from tvm_cmsis_ext.fallback.schedule import count_products, schedule_for_small_memory
from tvm_cmsis_ext.fallback.source import FUNCTION, fallback_layer, float_marker, parameter_names

__all__ = [
    "FUNCTION",
    "as_selection",
    "count_products",
    "fallback_layer",
    "float_marker",
    "parameter_names",
    "schedule_for_small_memory",
]
