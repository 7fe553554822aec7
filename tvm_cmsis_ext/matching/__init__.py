"""The half of reading a match that Relay and Relax share: plain arrays and attributes to checked layers.

Wherever an array is expected, None stands for an operand that is not a constant. Attributes may be TVM's
own integers. Whatever cannot be computed exactly raises `Unsupported`, with the rule and the value.
"""

from tvm_cmsis_ext.matching.operands import Weights, clip_codes, code_bounds, quantization
from tvm_cmsis_ext.matching.pooling import pool_window
from tvm_cmsis_ext.matching.requirements import Requirement, require_nhwc
from tvm_cmsis_ext.matching.resizing import RESIZE_MODES, resize_options
from tvm_cmsis_ext.matching.weighted import (
    convolution,
    filters_and_window,
    transposed_convolution,
    weighted_layer,
)
