"""Pooling and reductions."""

import math
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, WindowLayer, rule
from tvm_cmsis_ext.layers.rescale import Rescale, quantize_multiplier
from tvm_cmsis_ext.layers.rules import CodeLayer, ScaledLayer, beyond
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach, Window


@dataclass(frozen=True, eq=False, kw_only=True)
class Pool(WindowLayer, CodeLayer):
    """Works on codes, and ignores padded cells. Input and output share their quantization, if known."""

    activation: Interval

    @rule
    def windows_meet_input(self) -> str | None:
        """Every window holds at least one cell of the input."""
        window = self.window
        if all(window_cells(window, axis, self.input.shape[axis + 1]).all() for axis in (0, 1)):
            return None
        return f"padding {tuple(window.padding)} for a window of {window.kernel}"


def window_cells(window: Window, axis: int, length: int) -> np.ndarray:
    """Along one axis, how many cells of each window lie inside the input."""
    starts = (
        np.arange(window.output_size((length, length))[axis]) * window.stride[axis] - window.padding[axis]
    )
    cells = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
    return ((cells >= 0) & (cells < length)).sum(axis=1)


@dataclass(frozen=True, eq=False, kw_only=True)
class MaxPool(Pool):
    """Max pooling."""


@dataclass(frozen=True, eq=False, kw_only=True)
class AveragePool(Pool):
    """Average pooling; ties round away from zero."""

    @rule
    def sums_fit(self) -> str | None:
        """A window holds fewer than 2^22 cells (2^14 for int16)."""
        cells = math.prod(map(min, self.window.kernel, self.input.shape[1:3]))
        return None if cells << 8 * self.input.itemsize < 2**30 else f"{cells} cells"


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Layer):
    """Gives one value for all those that differ only along some axes."""

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def count(self) -> int:
        return math.prod(self.input.shape[axis] for axis in self.reduced_axes)

    def reach(self, index: int) -> Reach | None:
        keeps_rows = self.input.row_axis not in self.reduced_axes and self.input.rows == self.output.rows > 1
        return Reach() if keeps_rows else None

    @rule
    def output_has_the_other_axes(self) -> str | None:
        """The axes are the input's, and the output has one value for each place along the others."""
        axes = self.reduced_axes
        if (
            set(axes) <= set(range(len(self.input.shape)))
            and self.output.size * self.count == self.input.size
        ):
            return None
        return f"axes {axes}, input {self.input.shape} and output {self.output.shape}"


@dataclass(frozen=True, eq=False, kw_only=True)
class AxesReduction(Reduction, IntegerLayer):
    axes: tuple[int, ...]  # ascending, not negative

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return self.axes


@dataclass(frozen=True, eq=False, kw_only=True)
class Mean(AxesReduction, ScaledLayer):
    """The mean over `axes`, requantized. The output may keep or drop them."""

    def formula(self, total: Formula) -> Formula:
        """The output code for a sum of input codes. TFLM divides the multiplier, rounding down."""
        multiplier, shift = quantize_multiplier(self.input.scale / self.output.scale)
        spare = min(self.count.bit_length() - 1, 31 + shift)
        rescale = Rescale(np.array([(multiplier << spare) // self.count]), np.array([shift - spare]))
        steps = total - self.input.zero_point * self.count
        return steps.requantize(rescale, self.output.zero_point, self.output.limits)

    @rule
    def scale_ratio_is_in_range(self) -> str | None:
        """The input's scale is below 2^30 times the output's."""
        return beyond(self.input.scale / self.output.scale, 30)


@dataclass(frozen=True, eq=False, kw_only=True)
class ReduceMax(AxesReduction, CodeLayer):
    """The largest code over `axes`. The output may keep or drop them."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ArgMax(Reduction):
    """The index, int32 or int64, of the first largest code along `axis`."""

    axis: int

    @property
    def reduced_axes(self) -> tuple[int, ...]:
        return (self.axis,)

    @rule
    def types_are_codes_to_indices(self) -> str | None:
        """The input is int8, uint8 or int16, and the output int32 or int64."""
        fits = self.input.dtype in ("int8", "uint8", "int16") and self.output.dtype in ("int32", "int64")
        return None if fits else f"{self.input.dtype} to {self.output.dtype}"
