"""One operator, as the functions that convert it see it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tflite
from tvm import relax

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, OperatorInfo, TensorInfo
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import array_of, shape_of

_ACTIVATIONS = {
    tflite.ActivationFunctionType.NONE: (-math.inf, math.inf),
    tflite.ActivationFunctionType.RELU: (0, math.inf),
    tflite.ActivationFunctionType.RELU6: (0, 6),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


@dataclass(frozen=True, eq=False)
class Node:
    operator: OperatorInfo
    expression: Callable[[TensorInfo], relax.Expr]  # a tensor's variable or constant

    @property
    def output(self) -> TensorInfo:
        return self.operator.outputs[0]

    @property
    def is_quantized(self) -> bool:
        return self.output.dtype in CODE_TYPES

    def has_input(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def tensor(self, position: int) -> TensorInfo:
        tensor = self.operator.inputs[position] if self.has_input(position) else None
        if tensor is None:
            raise ModelError(f"its input {position} is missing")
        return tensor

    def input(self, position: int = 0) -> relax.Expr:
        return self.expression(self.tensor(position))

    def shape(self, position: int = 0, rank: int | None = None) -> tuple[int, ...]:
        shape = shape_of(self.input(position))
        if rank not in (None, len(shape)):
            raise ModelError(f"its input {position} must have {rank} axes, but has the shape {shape}")
        return shape

    def array(self, position: int) -> np.ndarray:
        values = array_of(self.input(position))
        if values is None:
            raise ModelError(f"its input {position} must be a constant, but is computed at run time")
        return values

    def integers(self, position: int) -> list[int]:
        return [int(value) for value in self.array(position).flat]

    def real(self, position: int = 0) -> relax.Expr:
        return real_values(self.tensor(position), self.input(position))

    def weights(self, position: int, axes: Sequence[int], channel_axis: int) -> relax.Expr:
        """An input's real values, transposed. As in TFLM, its scales run along the output channels."""
        tensor, values = self.tensor(position), array_of(self.input(position))
        if values is None or tensor.dtype not in CODE_TYPES:
            return relax.op.permute_dims(self.real(position), list(axes))
        values = values.transpose(axes)
        if tensor.scales.size not in (1, values.shape[channel_axis]):
            raise ModelError(
                f"it has {values.shape[channel_axis]} filters, but {tensor.scales.size} weight scales"
            )
        return qdq.weights(values, tensor.scales, tensor.zero_points, channel_axis)


def real_values(tensor: TensorInfo, expr: relax.Expr) -> relax.Expr:
    if tensor.dtype not in CODE_TYPES:
        return expr
    if tensor.scales.size > 1 and (values := array_of(expr)) is not None:
        return qdq.weights(values, tensor.scales, tensor.zero_points, tensor.channel_axis)
    return qdq.dequantize(expr, tensor.quantization)


def activation_bounds(function: int) -> tuple[float, float]:
    if function not in _ACTIVATIONS:
        raise ModelError("a fused activation must be RELU, RELU6 or RELU_N1_TO_1")
    return _ACTIVATIONS[function]


def window_of(
    options: tflite.Pool2DOptions,
    size: Sequence[int],
    kernel: Sequence[int],
    dilation: Sequence[int] = (1, 1),
) -> Window:
    """The window of a convolution's or a pool's options over a (height, width) input."""
    modes = {tflite.Padding.SAME: "SAME", tflite.Padding.VALID: "VALID"}
    padding = modes.get(options.Padding(), str(options.Padding()))
    window = Window.of(size, kernel, (options.StrideH(), options.StrideW()), dilation, padding)
    if min(window.output_size(size)) < 1:
        raise ModelError(f"its window of {window.extent} does not fit its input of {tuple(size)}")
    return window
