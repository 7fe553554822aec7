"""One operator, as the functions that convert it to Relax see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, TensorInfo
from tvm_cmsis_ext.importers.tflite.reading import Reading, Shape
from tvm_cmsis_ext.relax import expressions, qdq
from tvm_cmsis_ext.relax.memory import Cell, Memory


@dataclass(frozen=True, eq=False)
class RelaxNode(Reading):
    memory: Memory  # for state that the operator keeps to itself
    cell: Callable[[TensorInfo], Cell]  # of a variable tensor that it changes
    op = relax.op
    float_layer_types = ("float32",)
    constant = staticmethod(expressions.constant)
    cast = staticmethod(relax.op.astype)
    sliced = staticmethod(relax.op.strided_slice)
    dequantized = staticmethod(qdq.dequantize)

    def quantized(self, reals: relax.Expr) -> relax.Expr:
        return qdq.quantize(reals, self.output.quantization, self.output.dtype)

    def shape_of(self, tensor: TensorInfo) -> Shape:
        return expressions.shape_of(self.expression(tensor))

    def array_of(self, tensor: TensorInfo) -> np.ndarray | None:
        return expressions.array_of(self.expression(tensor))

    def real(self, position: int = 0) -> relax.Expr:
        return real_values(self.tensor(position), self.input(position))

    def weights(self, axes: Sequence[int], channel_axis: int) -> relax.Expr:
        """The real values of input 1, transposed. As in TFLM, its scales run along the output channels."""
        tensor = self.tensor(1)
        values = self.array_of(tensor)
        if values is None or tensor.dtype not in CODE_TYPES:
            return relax.op.permute_dims(self.real(1), list(axes))
        filters = values.shape[axes[channel_axis]]
        if tensor.scales.size not in (1, filters):
            raise ModelError(f"it has {filters} filters, but {tensor.scales.size} weight scales")
        return qdq.weights(values.transpose(axes), tensor.scales, tensor.zero_points, channel_axis)


def real_values(tensor: TensorInfo, expr: relax.Expr) -> relax.Expr:
    if tensor.dtype not in CODE_TYPES:
        return expr
    if tensor.scales.size > 1 and (values := expressions.array_of(expr)) is not None:
        return qdq.weights(values, tensor.scales, tensor.zero_points, tensor.channel_axis)
    return qdq.dequantize(expr, tensor.quantization)
