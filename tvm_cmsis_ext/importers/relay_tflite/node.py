"""One operator, as the functions that convert it to Relay see it."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import relay

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.importers.tflite import reading
from tvm_cmsis_ext.importers.tflite.model import Model, TensorInfo
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.relay.expressions import constant, describe


@dataclass(frozen=True, eq=False)
class RelayNode(reading.Reading):
    model: Model
    op = relay
    constant = staticmethod(constant)
    cast = staticmethod(relay.cast)

    def sliced(self, expr: relay.Expr, *bounds: list[int]) -> relay.Expr:
        return relay.strided_slice(expr, *bounds[1:], axes=bounds[0])

    def dequantized(self, codes: relay.Expr, quantization: Quantization) -> relay.Expr:
        return relay.qnn.dequantize(codes, *qnn_operands(quantization))

    def quantized(self, reals: relay.Expr) -> relay.Expr:
        """A float operator's result stays as it is."""
        if not self.is_quantized:
            return reals
        return relay.qnn.quantize(reals, *qnn_operands(self.output.quantization), out_dtype=self.output.dtype)

    def reals(self, codes: relay.Expr, position: int = 0) -> relay.Expr:
        """The real values of a rearrangement of an input."""
        return self.dequantized(codes, self.tensor(position).quantization) if self.is_quantized else codes

    def shape_of(self, tensor: TensorInfo) -> reading.Shape:
        return describe(self.expression(tensor)).shape

    def array_of(self, tensor: TensorInfo) -> np.ndarray | None:
        return describe(self.expression(tensor)).data


def reshaped(expr: relay.Expr, shape: reading.Shape, wanted: reading.Shape) -> relay.Expr:
    return expr if shape == wanted else relay.reshape(expr, wanted)


def qnn_operands(quantization: Quantization) -> tuple[relay.Constant, relay.Constant]:
    return relay.const(quantization.scale, "float32"), relay.const(quantization.zero_point, "int32")


def activated(expr: relay.Expr, function: int, output: TensorInfo) -> relay.Expr:
    """TVM rounds a bound in double precision with ties to even; TFLM in float32, away from zero."""
    low, high = reading.activation_bounds(function)
    if low == -math.inf:
        return expr
    if output.is_quantized:
        return relay.clip(expr, *matching.code_bounds(low, high, output.quantization, output.dtype))
    return relay.nn.relu(expr) if high == math.inf else relay.clip(expr, low, high)
