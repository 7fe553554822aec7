"""The conversions that replace TVM's own. Each says what TVM's gets wrong."""

from collections.abc import Callable

import numpy as np
from tvm import relay

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.relay_tflite import weighted
from tvm_cmsis_ext.importers.relay_tflite.node import RelayNode, qnn_operands, reshaped
from tvm_cmsis_ext.importers.tflite import formulas
from tvm_cmsis_ext.relay.expressions import constant


def prelu(node: RelayNode) -> relay.Expr:
    """TVM ignores the scales, and repeats the slopes for every value."""
    shape, slopes = node.shape(), node.array(1)
    varying = next((slopes.ndim - axis for axis, length in enumerate(slopes.shape) if length > 1), 1)
    slopes = np.broadcast_to(slopes.reshape(slopes.shape[-varying:]), shape[-varying:]).ravel()
    flat = (*shape[:-varying], slopes.size)
    values = node.reals(reshaped(node.input(), shape, flat))
    return reshaped(
        node.quantized(relay.nn.prelu(values, node.reals(constant(slopes), 1), len(flat) - 1)), flat, shape
    )


def relu(node: RelayNode) -> relay.Expr:
    """TVM's clip and requantize would be read as a clamp and a QUANTIZE, which rounds otherwise."""
    return node.quantized(relay.nn.relu(node.real()))


def hard_swish(node: RelayNode) -> relay.Expr:
    """TVM spells it out in float."""
    if node.is_quantized:
        ends = (*qnn_operands(node.tensor(0).quantization), *qnn_operands(node.output.quantization))
        return relay.qnn.op.hardswish(node.input(), *ends)
    return node.input() * relay.clip(node.input() + relay.const(3.0), 0, 6) / relay.const(6.0)


def quantize(node: RelayNode) -> relay.Expr:
    """Operators that the model keeps in float must not be matched as integer layers: the copy prevents it."""
    if node.tensor(0).dtype != "float32":
        ends = (*qnn_operands(node.tensor(0).quantization), *qnn_operands(node.output.quantization))
        return relay.qnn.requantize(node.input(), *ends, out_dtype=node.output.dtype)
    return node.quantized(node.input() if node.tensor(0) in node.model.inputs else relay.copy(node.input()))


def dequantize(node: RelayNode) -> relay.Expr:
    """TVM takes per-channel scales to run along the last axis."""
    source = node.tensor(0)
    if source.dtype == "float16":
        return relay.cast(node.input(), "float32")
    scales, zero_points = source.scales.squeeze(), source.zero_points.squeeze().astype(np.int32)
    axis = source.channel_axis if scales.ndim else -1
    return relay.qnn.dequantize(node.input(), relay.const(scales), relay.const(zero_points), axis)


def reduce_extreme(node: RelayNode) -> relay.Expr:
    """TVM widens the codes, which no layer takes."""
    if node.is_quantized and node.tensor(0).quantization != node.output.quantization:
        raise ModelError("its input and output must be quantized alike")
    return formulas.reduced(node, node.input())


def space_to_batch(node: RelayNode) -> relay.Expr:
    """TVM pads with the code 0."""
    zero = node.output.quantization.zero_point if node.is_quantized else 0
    return relay.nn.space_to_batch_nd(node.input(), node.integers(1), node.array(2).tolist(), zero)


def gelu(node: RelayNode) -> relay.Expr:
    """TVM ignores the approximate option."""
    value, number = node.input(), node.scalar
    if node.operator.options("GeluOptions").Approximate():
        gate = relay.tanh((value + value * value * value * number(0.044715)) * number(np.sqrt(2 / np.pi)))
    else:
        gate = relay.erf(value * number(np.sqrt(0.5)))
    return value * number(0.5) * (gate + number(1))


def round_to_even(node: RelayNode) -> relay.Expr:
    """TVM rounds ties away from zero."""
    value, half = node.input(), node.scalar(0.5)
    is_tie = relay.equal(relay.abs(value - relay.trunc(value)), half)
    return relay.where(is_tie, relay.round(value * half) * node.scalar(2), relay.round(value))


OVERRIDES: dict[str, Callable[[RelayNode], relay.Expr | list[relay.Expr]]] = {
    **formulas.FORMULAS,
    "CONV_2D": weighted.convolution,
    "DEPTHWISE_CONV_2D": weighted.convolution,
    "TRANSPOSE_CONV": weighted.transposed_convolution,
    "FULLY_CONNECTED": weighted.fully_connected,
    "BATCH_MATMUL": weighted.batch_matmul,
    "PRELU": prelu,
    "SOFTMAX": lambda node: node.quantized(formulas.softmax(node)),
    "RELU": relu,
    "HARD_SWISH": hard_swish,
    "QUANTIZE": quantize,
    "DEQUANTIZE": dequantize,
    "REDUCE_MAX": reduce_extreme,
    "REDUCE_MIN": reduce_extreme,
    "SPACE_TO_BATCH_ND": space_to_batch,
    "GELU": gelu,
    "ROUND": round_to_even,
}
