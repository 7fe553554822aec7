"""The half of the fallback that Relay and Relax share: a loop schedule for TVM, and its C as a layer."""

from tvm_cmsis_ext.fallback.exact_c import in_exact_c
from tvm_cmsis_ext.fallback.schedule import lowered
from tvm_cmsis_ext.fallback.source import FUNCTION, fallback_layer, no_plain_c, parameter_names
