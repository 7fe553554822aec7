"""Every pool and reduction as a window over images."""

import itertools
import math
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes import Cells
from tvm_cmsis_ext.codegen.kernels.loops import Count
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.layers.pooling import PoolingWindow, Reduction, window_cells


@dataclass(frozen=True)
class PoolGeometry:
    height: int
    width: int
    channels: int
    window: Window
    row_is: str  # what one of the layer's rows is here: an image "row", an "image", or the "whole"

    @classmethod
    def of(cls, layer: PoolingWindow | Reduction) -> "PoolGeometry":
        """The axes of a reduction are neighbours."""
        shape, has_rows = layer.input.shape, layer.reach(0) is not None
        if isinstance(layer, PoolingWindow):
            row_is = "whole" if not has_rows else "image" if shape[0] > 1 else "row"
            return cls(shape[1], shape[2], shape[3], layer.window, row_is)
        last = max((axis for axis in layer.axes if shape[axis] > 1), default=len(shape) - 2)
        channels = math.prod(shape[last + 1 :])
        height = layer.input.rows if has_rows else 1
        window = Window((1, layer.count), (1, layer.count))
        return cls(
            height, layer.input.size // height // channels, channels, window, "row" if has_rows else "whole"
        )

    @property
    def heights(self) -> np.ndarray:
        """For each output row, how many rows of its window lie inside the image."""
        return window_cells(self.window, 0, self.height)

    @property
    def widths(self) -> np.ndarray:
        return window_cells(self.window, 1, self.width)

    @property
    def most_cells(self) -> int:
        return int(self.heights.max() * self.widths.max())

    @property
    def is_global(self) -> bool:
        """Whether there is one window, and it holds every cell."""
        is_single = self.row_is != "image" and len(self.heights) == len(self.widths) == 1
        return is_single and self.most_cells == self.height * self.width

    def can_accumulate(self, rows: int) -> bool:
        """Whether the input's `rows` can be taken a few at a time."""
        return self.is_global and rows > 1 and self.most_cells % rows == 0

    def cells(self, height: Count, width: Count) -> tuple[Cells, ...]:
        """The axes of a window of that size. Rows that follow one another become one."""
        down, across = (
            self.window.dilation[0] * self.width * self.channels,
            self.window.dilation[1] * self.channels,
        )
        if not height.variable and down == width.factor * across:
            height, width = Count(1), width * height.factor
        return tuple(axis for axis in (Cells(height, down), Cells(width, across)) if axis.length != Count(1))

    def spans(self) -> list[tuple[int, int, int]]:
        """Splits an output row into runs of like windows: their first column, their number, their width."""
        stride, dilation, left = self.window.stride[1], self.window.dilation[1], self.window.padding.left
        starts = np.arange(len(self.widths)) * stride - left
        skipped = -(np.minimum(starts, 0) // dilation) * dilation
        spans, pixel = [], 0
        for (skip, width), run in itertools.groupby(zip(skipped.tolist(), self.widths.tolist(), strict=True)):
            spans.append((int(starts[pixel]) + skip, len(list(run)), width))
            pixel += spans[-1][1]
        return spans
