"""Layers that move values without changing them, and resizing."""

import math
from dataclasses import replace
from itertools import accumulate

import numpy as np

from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, rule
from tvm_cmsis_ext.layers.rounding import round_half_away
from tvm_cmsis_ext.layers.rows import Axis, Taps
from tvm_cmsis_ext.layers.rules import CodeLayer
from tvm_cmsis_ext.layers.tensor import Tensor
from tvm_cmsis_ext.layers.window import Reach

Shape = tuple[int, ...]


class Reshape(Layer):
    """The same bytes under another shape."""


class Movement(CodeLayer):
    """Any range of its output rows can be made from the whole input, if not from a few of its rows."""

    def reach(self, index: int) -> Reach | None:
        axis, source = self.output.row_axis, self.inputs[index]
        if axis is None:
            return None
        along_rows = self._reach_along(axis) if source.row_axis == axis else None
        return along_rows or Reach(stride=0, extent=source.rows)

    def _reach_along(self, axis: int) -> Reach | None:
        (taps,) = self.taps(axis) or [None]
        return Reach(taps.stride, before=taps.before) if taps and taps.source.number == axis else None

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> Layer:
        piece = replace(self, inputs=inputs, output=output)
        return Reshape(inputs=inputs, output=output) if piece.moves_nothing() else piece

    def moves_nothing(self) -> bool:
        return self.input.size == self.output.size

    def _expected_shape(self) -> Shape | None:
        """The output shape that the input and the attributes give; None if they disagree."""
        raise NotImplementedError

    @rule
    def output_shape_follows(self) -> str | None:
        """The attributes suit the input's shape, and give the output's."""
        shapes = ", ".join(str(tensor.shape) for tensor in self.inputs)
        return None if self._expected_shape() == self.output.shape else f"{shapes} to {self.output.shape}"


class Pad(Movement):
    """Surrounds the input with `value`: a code, or a float32."""

    widths: tuple[tuple[int, int], ...]  # (before, after) for each axis
    value: float

    def taps(self, axis: int) -> list[Taps | None] | None:
        return [self._taps(axis)]

    def _taps(self, axis: int) -> Taps:
        return Taps(Axis(self.input, axis), before=self.widths[axis][0])

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> Layer:
        if not inputs:
            filled = output.another("fill", data=np.full(output.shape, self.value, output.dtype))
            return Reshape(inputs=(filled,), output=output)
        widths = (*self.widths[:axis], self._taps(axis).padding(rows), *self.widths[axis + 1 :])
        return Movement.piece(replace(self, widths=widths), axis, rows, inputs, output)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.pad(inputs[0], self.widths, constant_values=self.value)

    def _expected_shape(self) -> Shape | None:
        if len(self.widths) != len(self.input.shape) or np.min(self.widths, initial=0) < 0:
            return None
        return tuple(length + sum(pair) for length, pair in zip(self.input.shape, self.widths, strict=True))

    @rule
    def value_is_a_code(self) -> str | None:
        """The value is zero, a float32, or a code of the tensor's type, which has at most 32 bits."""
        is_narrow = np.issubdtype(self.output.dtype, np.integer) and self.output.itemsize <= 4
        is_code = is_narrow and self.output.limits.clamp(int(self.value)) == self.value
        fits = not self.value or is_code or self.output.dtype == "float32"
        return None if fits else f"{self.value} for {self.output.dtype}"


class Concatenate(Movement):
    """Joins the inputs along `axis`."""

    axis: int

    def _reach_along(self, axis: int) -> Reach | None:
        return Reach() if axis != self.axis else None

    def taps(self, axis: int) -> list[Taps | None] | None:
        starts = accumulate((part.shape[axis] * (axis == self.axis) for part in self.inputs), initial=0)
        return [Taps(Axis(part, axis), before=at) for part, at in zip(self.inputs, starts, strict=False)]

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.concatenate(inputs, self.axis)

    def _expected_shape(self) -> Shape | None:
        shapes, axis = [tensor.shape for tensor in self.inputs], self.axis
        if len({(shape[:axis], shape[axis + 1 :]) for shape in shapes}) > 1 or not 0 <= axis < len(shapes[0]):
            return None
        return (*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :])


class Slice(Movement):
    """Takes the listed indices of each axis. A split is one slice for each part."""

    ranges: tuple[range, ...]  # inside the input; a step may be negative

    def taps(self, axis: int) -> list[Taps | None] | None:
        rows = self.ranges[axis]
        return [Taps(Axis(self.input, axis), stride=rows.step, before=-rows.start)] if rows.step > 0 else None

    def piece(self, axis: int, rows: range, inputs: tuple[Tensor, ...], output: Tensor) -> Layer:
        ranges = (*self.ranges[:axis], range(len(rows)), *self.ranges[axis + 1 :])
        return Movement.piece(replace(self, ranges=ranges), axis, rows, inputs, output)

    def moves_nothing(self) -> bool:
        return super().moves_nothing() and all(taken.step > 0 for taken in self.ranges)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0][np.ix_(*self.ranges)]

    def _expected_shape(self) -> Shape | None:
        pairs = zip(self.ranges, self.input.shape, strict=False)
        inside = all(taken and {taken[0], taken[-1]} <= set(range(length)) for taken, length in pairs)
        return tuple(map(len, self.ranges)) if inside and len(self.ranges) == len(self.input.shape) else None


class Transpose(Movement):
    """Output axis i is input axis `axes[i]`."""

    axes: tuple[int, ...]

    def taps(self, axis: int) -> list[Taps | None] | None:
        return Taps.one_each(self.input, self.axes[axis])

    def moves_nothing(self) -> bool:
        order = [axis for axis in self.axes if self.input.shape[axis] > 1]
        return order == sorted(order)

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].transpose(self.axes)

    def _expected_shape(self) -> Shape | None:
        is_permutation = sorted(self.axes) == list(range(len(self.input.shape)))
        return tuple(self.input.shape[axis] for axis in self.axes) if is_permutation else None


class Tile(Movement):
    """Repeats the input along each axis until it has the output's shape, which is of the same rank."""

    def _reach_along(self, axis: int) -> Reach | None:
        return Reach() if self.input.shape[axis] == self.output.shape[axis] else None

    def _expected_shape(self) -> Shape | None:
        source, target = self.input.shape, self.output.shape
        return target if len(source) == len(target) and not np.mod(target, source).any() else None


class Interleave(Movement):
    """Weaves NHWC images together: pixel (y, x) of input (i, j) lands at (y, x) * stride + (i, j).

    The inputs are in row-major order. Pixels that land outside the output are dropped.
    """

    stride: tuple[int, int]

    def _expected_shape(self) -> Shape | None:
        return self.output.shape if len(self.inputs) == math.prod(self.stride) else None


class Spread(Movement):
    """Moves channels to pixels, in NHWC images.

    Output pixel (y, x) is the values from `row_offsets[y] + column_offsets[x]` on, of the same input image.
    """

    row_offsets: np.ndarray
    column_offsets: np.ndarray

    def _expected_shape(self) -> Shape | None:
        return self.input.shape[0], len(self.row_offsets), len(self.column_offsets), self.output.channels


class Resize(Movement):
    """Resizes NHWC images to the output's height and width, with TFLite's two options."""

    align_corners: bool = False
    half_pixel_centers: bool = False

    def _reach_along(self, axis: int) -> Reach | None:
        return Reach() if axis == 0 else None

    def _expected_shape(self) -> Shape | None:
        source, target = self.input.shape, self.output.shape
        return (source[0], *target[1:3], source[3]) if len(source) == len(target) == 4 else None

    def _ratio(self, axis: int) -> tuple[int, int]:
        """The input and output lengths that are laid over each other."""
        corners = self.align_corners and self.output.shape[axis] > 1
        return self.input.shape[axis] - corners, self.output.shape[axis] - corners

    def _centres(self, axis: int) -> np.ndarray:
        """Where each output index lies in the input, found in float32 as TFLM finds it."""
        source, target = map(np.float32, self._ratio(axis))
        half = np.float32(self.half_pixel_centers / 2)
        return (np.arange(self.output.shape[axis], dtype=np.float32) + half) * (source / target)


class ResizeNearest(Resize):
    """Nearest-neighbour resizing."""

    def sources(self, axis: int) -> np.ndarray:
        """The input index of each output index."""
        places = self._centres(axis)
        nearest = round_half_away(places) if self.align_corners else places.astype(np.int64)
        return np.minimum(nearest, self.input.shape[axis] - 1)


class ResizeBilinear(Resize, IntegerLayer):
    """Bilinear resizing."""

    exact_places: bool = False  # as ONNX and NNEF define them; TFLM rounds the step, and so drifts

    def sources(self, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output index: the input indices on either side, and the second's weight in 1024ths."""
        source, target = self._ratio(axis)
        indices, half = np.arange(self.output.shape[axis]), self.half_pixel_centers / 2
        if self.exact_places:
            places = round_half_away(1024 * ((indices + half) * source / target - half))
        else:
            step = (1024 * source + target // 2) // target
            places = indices * step + self.half_pixel_centers * (step // 2 - 512)
        places = np.clip(places, 0, 1024 * (self.input.shape[axis] - 1))
        return places >> 10, (places + 1023) >> 10, places & 1023

    @rule
    def one_option_at_most(self) -> str | None:
        """`align_corners` and `half_pixel_centers` are not both set."""
        return "both" if self.align_corners and self.half_pixel_centers else None
