"""Channels-first float operators as their layers take them. The transposes around them cancel later."""

from collections.abc import Collection

import numpy as np
from tvm.relax import Call, Expr

from tvm_cmsis_ext.passes.transposed import without_groups
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, is_constant, operator_of, values_of
from tvm_cmsis_ext.relax.normal_form import layouts, tables
from tvm_cmsis_ext.relax.normal_form.images import as_ohwi, transposed_product, window_of
from tvm_cmsis_ext.relax.normal_form.weighted import filters_of
from tvm_cmsis_ext.relax.operands import Constant, Quantized
from tvm_cmsis_ext.relax.rewriting import Rule, channels_last, operands


def on_images(call: Call) -> Expr | None:
    """Moves a float operator's channels last. What has them last already has become an integer layer."""
    name, tensors = operator_of(call), operands(call)
    if dtype_of(call) != "float32" or all(map(is_constant, tensors)):
        return None
    if name not in ("nn.conv2d", "nn.conv2d_transpose"):
        return layouts.turned(call)
    if call.attrs.data_layout == "NHWC" or not (known := Constant.of(tensors[-1])):
        return None
    filters, groups, window = constant(as_ohwi(call, known.array)), int(call.attrs.groups), window_of(call)
    if name == "nn.conv2d_transpose":
        filters = constant(without_groups(values_of(filters), groups))
        return channels_last(tensors[0], lambda x: transposed_product(call, x, filters))
    if Quantized.of(tensors[0]) and (codes := filters_of(call)) and codes.parts == 1:
        filters = qdq.weights(codes.steps.astype(np.int8), codes.scales)  # the sums can be integers
    return channels_last(tensors[0], lambda x: qdq.conv2d(x, filters, window, groups))


def with_real_constants(spared: Collection[Expr]) -> Rule:
    """Makes floats of the quantized constants that are left once the integer layers have been matched."""

    def dequantized(call: Call) -> Expr | None:
        tensors = operands(call)
        if call in spared or dtype_of(call) != "float32" or not all(map(is_constant, tensors)):
            return None
        if operator_of(call) == "dequantize" and (known := Constant.of_dequantize(call)):
            return constant(known.array)
        return tables.evaluate(call)  # an int64 bias is cast and scaled

    return dequantized
