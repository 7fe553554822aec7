"""Pooling and reductions."""

import math
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, MixingLayer, WindowLayer, rule, typed
from tvm_cmsis_ext.layers.rescale import Rescale, quantize_multiplier
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.rules import CodeLayer, RatioLayer, ScaledLayer, beyond
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach, window_cells


class PoolingWindow(WindowLayer):
    @rule
    def windows_meet_input(self) -> str | None:
        """Every window holds at least one cell of the input."""
        window = self.window
        if all(window_cells(window, axis, self.input.shape[axis + 1]).all() for axis in (0, 1)):
            return None
        return f"padding {tuple(window.padding)} for a window of {window.kernel}"


class Pool(PoolingWindow, IntegerLayer, CodeLayer):
    """Works on codes, and ignores padded cells. Input and output share their quantization, if known."""

    activation: Interval


class MaxPool(Pool):
    """Max pooling."""

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.window.cells(inputs[0], self.input.limits.low).max((4, 5)).clip(*self.activation)


class AveragePool(Pool):
    """Average pooling. TFLM rounds ties away from code 0, and other formats round the real mean."""

    def formula(self, total: Formula, cells: Formula, reciprocal: Formula) -> Formula:
        """The output code for a sum of codes. `reciprocal` is `reciprocal_of(cells)`."""
        origin = 0 if self.is_tflm else self.input.zero_point
        steps = total + cells * -origin if origin else total
        mean = _quotient(steps, cells, reciprocal)
        if not self.is_tflm and self.rounding.ties_to_even and not (cells.is_constant and cells.value % 2):
            is_odd_tie = (cells - abs((steps - mean * cells) * 2) - (mean & 1)) >> 31
            sign = steps >> 31
            mean += (is_odd_tie ^ sign) - sign
        return (mean + origin).known_within(self.input.limits).clamp(self.activation)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        totals, counts = (self.window.cells(x, 0).sum((4, 5)) for x in (inputs[0], np.ones_like(inputs[0])))
        operands = totals, counts, reciprocal_of(counts)
        bounds = (Interval(int(values.min()), int(values.max())) for values in operands)
        return self.formula(*(Formula.operand(*pair) for pair in enumerate(bounds))).evaluate(operands)

    @rule
    def sums_fit(self) -> str | None:
        """A window holds fewer than 2^22 cells (2^14 for int16)."""
        cells = math.prod(map(min, self.window.kernel, self.input.shape[1:3]))
        return None if cells << 8 * self.input.itemsize < 2**30 else f"{cells} cells"


class RescaledAveragePool(AveragePool, MixingLayer, ScaledLayer):
    """Average pooling to another scale or type, where a window's cells vary in number."""

    @property
    def fraction_bits(self) -> int:
        """How many a mean keeps, before it is rescaled."""
        return 30 - 8 * self.input.itemsize - math.prod(self.window.kernel).bit_length()

    def formula(self, total: Formula, cells: Formula, reciprocal: Formula) -> Formula:
        mean = ((total + cells * -self.input.zero_point) << self.fraction_bits).high_multiply(reciprocal)
        rescale = Rescale.of(self.input.scale / self.output.scale / 2**self.fraction_bits)
        return mean.requantize(rescale, self.output.zero_point, self.activation)

    @rule
    def quantization_is_kept(self) -> str | None:
        """The format is ONNX or NNEF, and the output's steps are coarse enough for a mean in 30 bits."""
        if self.is_tflm or self.fraction_bits < 1:
            return f"a window of {self.window.kernel} in {self.rounding.name}"
        return beyond(self.input.scale / self.output.scale, self.fraction_bits - 1)


def reciprocal_of(cells: ArrayLike) -> np.ndarray:
    """A little over 2**31 / cells, so that ties round away from zero. One cell has no ties."""
    return np.minimum(2**31 // np.asarray(cells, np.int64) + 1, INT32.high).astype(np.int32)


def _quotient(total: Formula, cells: Formula, reciprocal: Formula) -> Formula:
    """total / cells, with ties rounded away from zero.

    The reciprocal adds at most |total| / 2**31, and a quotient that is no tie misses one by at least
    1 / (2 * cells). Where that leaves doubt, the remainder corrects the estimate.
    """
    largest = max(map(abs, total.bounds))
    if largest * 2 * cells.bounds.high < 2**31:
        return total.high_multiply(reciprocal)
    sign = total >> 31
    dividend = ((total ^ sign) - sign).known_within(Interval(0, largest)) + (cells >> 1)
    estimate = dividend.high_multiply(reciprocal)
    return ((estimate + ((dividend - estimate * cells) >> 31)) ^ sign) - sign


class Reduction(Layer):
    """Gives one value for all those that differ only along some axes."""

    axes: tuple[int, ...]  # ascending, not negative

    @property
    def count(self) -> int:
        return math.prod(self.input.shape[axis] for axis in self.axes)

    def reach(self, index: int) -> Reach | None:
        keeps_rows = self.input.row_axis not in self.axes and self.input.rows == self.output.rows > 1
        return Reach() if keeps_rows else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        lengths = (1 if at in self.axes else n for at, n in enumerate(self.input.shape))
        own = Axis(self.output, axis)
        kept = own.seen_in(replace(self.output, shape=tuple(lengths)))
        return Taps.one_each(self.input, kept.number) if kept and kept.rows == own.rows else None

    @rule
    def output_has_the_other_axes(self) -> str | None:
        """The axes are the input's, and the output has one value for each place along the others."""
        are_axes = set(self.axes) <= set(range(len(self.input.shape)))
        if are_axes and self.output.size * self.count == self.input.size:
            return None
        return f"axes {self.axes}, input {self.input.shape} and output {self.output.shape}"


class SummingReduction(Reduction, MixingLayer, RatioLayer):
    def formula(self, total: Formula) -> Formula:
        """The output code for a sum of input codes."""
        steps, ratio = total - self.input.zero_point * self.count, self.input.scale / self.output.scale
        steps, rescale = self._scaling(steps, ratio)
        return steps.requantize(rescale, self.output.zero_point, self.output.limits)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        # The kernels' own bounds, since a mean keeps as many fractional bits as these leave room for.
        bounds = Interval(*(end * self.count for end in self.input.limits)).then(INT32)
        return self.formula(Formula.operand(0, bounds)).evaluate([inputs[0].sum(self.axes, np.int64)])

    def _scaling(self, steps: Formula, ratio: float) -> tuple[Formula, Rescale]:
        return steps, self.rescale_by(ratio)

    @rule
    def sums_do_not_wrap(self) -> str | None:
        """In ONNX and NNEF, a sum has at most 2^23 values (2^15 for int16)."""
        return None if self.is_tflm or self.count << 8 * self.input.itemsize <= 2**31 else f"{self.count}"


class Sum(SummingReduction):
    """The sum over `axes`, requantized. The output may keep or drop them."""


class Mean(SummingReduction):
    """The mean over `axes`, requantized. The output may keep or drop them."""

    def _scaling(self, steps: Formula, ratio: float) -> tuple[Formula, Rescale]:
        if self.is_tflm:  # it divides the multiplier, rounding down
            multiplier, shift = quantize_multiplier(ratio)
            spare = min(self.count.bit_length() - 1, 31 + shift)
            return steps, Rescale(np.array([(multiplier << spare) // self.count]), np.array([shift - spare]))
        # With more fractional bits, the first of the two roundings hardly shows.
        spare = Interval(0, 12).clamp(31 - max(map(abs, steps.bounds)).bit_length())
        return steps * 2**spare, self.rescale_by(ratio / self.count / 2**spare)


class ReduceMax(Reduction, IntegerLayer, CodeLayer):
    """The largest code over `axes`. The output may keep or drop them."""

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].max(self.axes)


class ArgMax(Reduction):
    """The index, int32 or int64, of the first largest value along the one of `axes`."""

    types_are_codes_to_indices = typed("int8 uint8 int16 float32", "int32 int64")
