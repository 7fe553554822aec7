"""The half of the fallback that Relay and Relax share: a loop schedule for TVM, and its C as a layer."""

from tvm_cmsis_ext.fallback.schedule import schedule_for_small_memory
from tvm_cmsis_ext.fallback.source import FUNCTION, fallback_layer, float_marker, parameter_names

__all__ = ["FUNCTION", "fallback_layer", "float_marker", "parameter_names", "schedule_for_small_memory"]
