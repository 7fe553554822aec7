"""Makes a QNN layer of each float operator between dequantizes and a quantize, as ONNX's QDQ form has them.

TVM's FakeQuantizationToInteger also rewrites what the patterns take in float, and rounds a mean twice.
"""

import math
from typing import NamedTuple

import numpy as np
from tvm import relay

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.relay.expressions import constant, describe, operator_of
from tvm_cmsis_ext.relay.movement import SELECTIONS
from tvm_cmsis_ext.relay.normal_form.rewriting import Made, attributes_of, rewritten, with_operands

_INT8 = Interval.of_type("int8")
_BINARY = {"add": relay.qnn.add, "subtract": relay.qnn.subtract, "multiply": relay.qnn.mul}


class _Codes(NamedTuple):
    codes: relay.Expr
    quantization: Quantization
    dtype: str

    @classmethod
    def of(cls, call: relay.Expr, made: Made, operator: str = "qnn.dequantize") -> "_Codes | None":
        """What a quantize gives or a dequantize takes, if it is per tensor and of 8 bits."""
        if operator_of(call) != operator:
            return None
        scale, point = (describe(each).data for each in call.args[1:])
        dtype = describe(call if operator == "qnn.quantize" else call.args[0]).dtype
        if scale is None or point is None or scale.size * point.size > 1 or not dtype.endswith("int8"):
            return None
        return cls(made[call.args[0]], Quantization(scale.item(), point.item()), dtype) if scale > 0 else None

    @property
    def ends(self) -> tuple[relay.Expr, relay.Expr]:
        return relay.const(self.quantization.scale), relay.const(self.quantization.zero_point)

    def like(self, target: "_Codes") -> relay.Expr:
        if self[1:] == target[1:]:
            return self.codes
        return relay.qnn.requantize(self.codes, *self.ends, *target.ends, out_dtype=target.dtype)


def with_integer_layers(function: relay.Function) -> relay.Function:
    return rewritten(function, _quantized)


def _quantized(call: relay.Call, made: Made) -> relay.Expr | None:
    if not (target := _Codes.of(call, made, "qnn.quantize")):
        return None
    real = call.args[0]
    if operator_of(real) not in ("nn.relu", "clip"):
        return _layer(real, target, made)
    low, high = (real.attrs.a_min, real.attrs.a_max) if real.op.name == "clip" else (0, math.inf)
    codes = _layer(real.args[0], target, made)
    return (
        None
        if codes is None
        else relay.clip(codes, *matching.code_bounds(low, high, target.quantization, target.dtype))
    )


def _layer(real: relay.Expr, target: _Codes, made: Made) -> relay.Expr | None:
    name = operator_of(real)
    if name is None:
        return None
    if name == "qnn.dequantize":
        return (source := _Codes.of(real, made)) and source.like(target)
    operands = (
        real.args[0].fields if name == "concatenate" and isinstance(real.args[0], relay.Tuple) else real.args
    )
    sources = [source for each in operands if (source := _Codes.of(each, made))]
    if len(sources) < len(operands) or name in ("nn.conv2d", "nn.dense") or not sources:
        return _weighted(real, target, made)
    source = sources[0]
    if name in _BINARY and {each.dtype for each in sources} == {target.dtype}:
        return _BINARY[name](source.codes, sources[1].codes, *source.ends, *sources[1].ends, *target.ends)
    if name in SELECTIONS:
        return source._replace(codes=with_operands(real, [source.codes])).like(target)
    if name == "concatenate":
        return with_operands(real, [relay.Tuple([each.like(target) for each in sources])])
    if name == "nn.global_avg_pool2d" and real.attrs.layout == "NCHW":
        point = source.quantization.zero_point - Interval.of_type(source.dtype).low + _INT8.low
        signed = _Codes(source.codes, Quantization(source.quantization.scale, point), "int8")
        means = relay.mean(relay.cast(source.like(signed), "int32"), (2, 3), keepdims=True)
        return signed._replace(codes=means, dtype="int32").like(target)
    if name == "nn.avg_pool2d" and source[1:] == target[1:] and not real.attrs.count_include_pad:
        return relay.cast(with_operands(real, [relay.cast(source.codes, "int32")]), target.dtype)
    return None


def _weighted(real: relay.Call, target: _Codes, made: Made) -> relay.Expr | None:
    """A convolution or a dense layer, whose weights have the output channel first, and its bias."""
    has_bias = real.op.name == "nn.bias_add" or (real.op.name == "add" and len(describe(real).shape) == 2)
    product = real.args[0] if has_bias else real
    is_image = operator_of(product) == "nn.conv2d" and (
        product.attrs.data_layout,
        product.attrs.kernel_layout,
    ) == ("NCHW", "OIHW")
    if not is_image and not (operator_of(product) == "nn.dense" and len(describe(product).shape) == 2):
        return None
    source = _Codes.of(product.args[0], made)
    weights, bias = _known(product.args[1]), _known(real.args[1]) if has_bias else (np.zeros(1), np.ones(1))
    if not (source and weights and bias) or (real.op.name == "nn.bias_add" and real.attrs.axis != 1):
        return None
    steps, scales = weights[0], weights[1].reshape(len(weights[0]), -1)
    units = np.float32(source.quantization.scale) * scales[:, 0]
    is_int8 = (
        np.array_equal(steps, steps.astype(np.int8))
        and not np.ptp(scales, axis=1).any()
        and (units > 0).all()
    )
    if not is_int8 or bias[0].shape not in ((1,), units.shape):
        return None
    offsets = bias[0] * bias[1].astype(float) / units
    if not np.allclose(offsets, np.rint(offsets), 1e-6, 0) or np.abs(offsets).max() >= 2**30:
        return None
    scale, point = source.ends
    sizes = {"channels": len(steps), "kernel_size": steps.shape[2:]} if is_image else {"units": len(steps)}
    sums = relay.Call(
        relay.op.get(product.op.name.replace("nn", "qnn")),
        [source.codes, constant(steps.astype(np.int8)), point, relay.const(0), scale, constant(scales[:, 0])],
        attributes_of(product, out_dtype="int32", **sizes),
    )
    sums = relay.nn.bias_add(sums, constant(np.rint(offsets).astype(np.int32)))
    return relay.qnn.requantize(
        sums, constant(units), relay.const(0), *target.ends, 1, out_dtype=target.dtype
    )


def _known(real: relay.Expr) -> tuple[np.ndarray, np.ndarray] | None:
    """A quantized constant, perhaps transposed: its codes less their zero points, and the scale of each."""
    if operator_of(real) == "transpose" and (known := _known(real.args[0])):
        axes = real.attrs.axes and tuple(map(int, real.attrs.axes))
        return known[0].transpose(axes), known[1].transpose(axes)
    if operator_of(real) != "qnn.dequantize" or not all(
        isinstance(each, relay.Constant) for each in real.args
    ):
        return None
    codes, scales, points = (each.data.numpy() for each in real.args)
    shape = [-1 if axis == real.attrs.axis % max(codes.ndim, 1) else 1 for axis in range(codes.ndim)]
    return codes.astype(np.int64) - points.reshape(shape), np.broadcast_to(scales.reshape(shape), codes.shape)
