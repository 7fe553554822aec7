"""Products of codes that no quantizer follows. `passes.floats` gives them their bias and activation."""

from typing import Any

import numpy as np
from tvm.relax.dpl import is_const

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.layers.unquantized import Conv2DToFloat, FullyConnectedToFloat, ToFloatLayer
from tvm_cmsis_ext.matching import Requirement
from tvm_cmsis_ext.relax.expressions import shape_of, values_of
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.operands import Constant
from tvm_cmsis_ext.relax.patterns.vocabulary import call, pattern, real

_weights = call("dequantize", is_const(), is_const(), is_const())


@pattern("nn.conv2d", call("nn.conv2d", real(), _weights))
def qnn_conv2d_to_float(match: Match) -> Layer:
    """nn.conv2d(dequantize(x), dequantize(weights)), in an ONNX or NNEF model"""
    (source, weights), attrs = match.calls[0].args, match.calls[0].attrs
    _, window = matching.filters_and_window(
        shape_of(source), values_of(match.value_of(weights).args[0]), attrs
    )
    Requirement.KERNEL_LAYOUT.check(attrs.kernel_layout == "OHWI", attrs.kernel_layout)
    return _layer(match, Conv2DToFloat, channel_axis=0, window=window)


@pattern("matmul", call("matmul", real(), _weights))
def qnn_fully_connected_to_float(match: Match) -> Layer:
    """As qnn_conv2d_to_float, with matmul and weights of shape (depth, outputs)."""
    shape = shape_of(match.calls[0].args[1])
    Requirement.MATRIX_WEIGHTS.check(len(shape) == 2, shape)
    return _layer(match, FullyConnectedToFloat, channel_axis=1)


def _layer(match: Match, kind: type[ToFloatLayer], channel_axis: int, **fields: Any) -> Layer:
    source, weights = match.calls[0].args
    known = Constant.of_dequantize(match.value_of(weights))
    assert known and known.scales is not None
    if not match.rounding.only_at_quantizers or match.operand(source).data is not None:
        raise Unsupported("The result of a quantized product has a quantizer of its own. Found none.")
    steps, scales = (np.moveaxis(each, channel_axis, 0) for each in (known.stored, known.scales))
    scales = scales.reshape(len(scales), -1)
    Requirement.WEIGHT_SCALES.check(not np.ptp(scales, axis=1).any(), "scales along another axis")
    codes = np.ascontiguousarray(steps, np.int8 if -128 <= steps.min() <= steps.max() < 128 else np.int64)
    gains = scales[:, 0] * match.operand(source).scale
    return match.layer(kind, source, weights=codes, gains=gains, bias=np.zeros(len(gains)), **fields)
