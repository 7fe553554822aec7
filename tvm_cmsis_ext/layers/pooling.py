"""Pooling and reductions."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, WindowLayer
from tvm_cmsis_ext.layers.tensor import Interval


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(WindowLayer):
    """Works on codes, and ignores padded cells. Input and output share their quantization, if known."""

    activation: Interval


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Pool):
    """Max pooling."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragePool(Pool):
    """Average pooling; ties round away from zero."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(IntegerLayer):
    """The mean over `axes`, requantized. The output may keep or drop them."""

    axes: tuple[int, ...]  # ascending, not negative


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceMax(IntegerLayer):
    """The largest code over `axes`. The output may keep or drop them."""

    axes: tuple[int, ...]  # ascending, not negative


@dataclass(frozen=True, eq=False, kw_only=True)
class ArgMax(Layer):
    """The index, int32 or int64, of the first largest code along `axis`."""

    axis: int
