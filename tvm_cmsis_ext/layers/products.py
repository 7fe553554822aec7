"""Products beyond the plain weighted layers: transposed convolution and batch matmul."""

import numpy as np

from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.rules import ScaledLayer, beyond
from tvm_cmsis_ext.layers.weighted import FilterLayer, SymmetricLayer
from tvm_cmsis_ext.layers.window import Reach, Window


class TransposedConvolution(FilterLayer):
    """Transposed convolution with OHWI weights.

    Along each axis, input i adds tap k to output i * stride + k * dilation - padding before.
    The output's shape says where it ends.
    """

    window: Window

    @property
    def macs(self) -> int:
        return self.input.size // self.input.channels * self.weights.size

    @rule
    def weights_match_window(self) -> str | None:
        """Input and output are NHWC. Weights have the window's size, and span all channels."""
        source, target, shape = self.input.shape, self.output.shape, self.weights.shape
        fits = len(source) == len(target) == 4 and source[0] == target[0]
        if fits and shape[1:] == (*self.window.kernel, source[3]):
            return None
        return f"input {source}, output {target} and OHWI weights {shape}"


class TransposeConv2D(TransposedConvolution, SymmetricLayer):
    """Transposed convolution with OHWI weights."""


class MatrixProduct(Layer):
    """(..., M, K) times (..., K, N). The leading axes broadcast, and either operand may be a constant."""

    second_is_transposed: bool = False  # stored as (..., N, K)

    @property
    def depth(self) -> int:
        return self.input.channels

    @property
    def macs(self) -> int:
        return self.output.size * self.depth

    def taps(self, axis: int) -> list[Taps | None] | None:
        is_down = axis == len(self.output.shape) - 2
        return [Taps(Axis(self.input, len(self.input.shape) - 2)), None] if is_down else None

    @rule
    def shapes_agree(self) -> str | None:
        """Both operands are stacks of matrices that can be multiplied, and the stacks broadcast."""
        first, second = (tensor.shape for tensor in self.inputs)
        try:
            depth, columns = second[:-3:-1] if self.second_is_transposed else second[-2:]
            expected = (*np.broadcast_shapes(first[:-2], second[:-2]), first[-2], columns)
            fits = depth == self.depth and expected == self.output.shape
        except (ValueError, IndexError):
            fits = False
        return None if fits else f"{first} times {second} to {self.output.shape}"


class BatchMatMul(MatrixProduct, IntegerLayer, ScaledLayer):
    """(..., M, K) times (..., K, N). The leading axes broadcast, and either operand may be a constant."""

    def reach(self, index: int) -> Reach | None:
        """In a stack of products, a row is a matrix or more."""
        operand, axis, rank = self.inputs[index], self.output.row_axis, len(self.output.shape)
        is_stacked = axis is not None and axis < rank - 2 and len(operand.shape) == rank
        return Reach() if is_stacked and operand.row_axis == axis else None

    @property
    def rescale(self) -> Rescale:
        first, second = self.inputs
        return Rescale.for_convolution(first.scale, second.scale, self.output.scale, self.rounding)

    @rule
    def rescale_is_in_range(self) -> str | None:
        """The product of the input scales is below 2^30 times the output's (2^7 for int16)."""
        ratio = self.inputs[0].scale * self.inputs[1].scale / self.output.scale
        return beyond(ratio, 30 if self.input.dtype == "int8" else 7)

    @rule
    def sums_do_not_wrap(self) -> str | None:
        """In ONNX and NNEF, an int8 sum has at most 32,768 products."""
        return None if self.is_tflm or self.input.dtype != "int8" or self.depth <= 2**15 else f"{self.depth}"
