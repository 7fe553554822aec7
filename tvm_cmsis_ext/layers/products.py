"""Products beyond the plain weighted layers: transposed convolution and batch matmul."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import IntegerLayer
from tvm_cmsis_ext.layers.weighted import WeightedLayer
from tvm_cmsis_ext.layers.window import Window


@dataclass(frozen=True, eq=False, kw_only=True)
class TransposeConv2D(WeightedLayer):
    """Transposed convolution with OHWI weights.

    Along each axis, input i adds tap k to output i * stride + k * dilation - padding before.
    The output's shape says where it ends.
    """

    window: Window


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchMatMul(IntegerLayer):
    """(..., M, K) times (..., K, N). The leading axes broadcast, and either operand may be a constant."""
