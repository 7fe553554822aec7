"""The geometry of a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tvm_cmsis_ext.errors import ModelError

Pair = tuple[int, int]


class Sides(NamedTuple):
    top: int = 0
    left: int = 0
    bottom: int = 0
    right: int = 0


class Reach(NamedTuple):
    """Along one axis, output i reads `extent` inputs from `i * stride - before`, less those outside."""

    stride: int = 1
    extent: int = 1
    before: int = 0

    def needed(self, outputs: range, length: int) -> range:
        """The part of an axis of `length` inputs that `outputs` read."""
        start = outputs.start * self.stride - self.before
        stop = (outputs.stop - 1) * self.stride - self.before + self.extent
        return range(min(max(start, 0), length), min(max(stop, 0), length))


def same_padding(length: int, extent: int, stride: int) -> Pair:
    """TFLite's SAME rule for one axis: the odd cell goes after."""
    total = max((-(-length // stride) - 1) * stride + extent - length, 0)
    return total // 2, total - total // 2


@dataclass(frozen=True)
class Window:
    """Kernel, stride and dilation as (height, width), and padding on four sides."""

    kernel: Pair = (1, 1)
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    padding: Sides = Sides()  # noqa: RUF009

    def __post_init__(self) -> None:
        for name in ("kernel", "stride", "dilation"):
            if min(getattr(self, name)) < 1:
                raise ModelError(f"a window's {name} must be positive, but is {getattr(self, name)}")
        if min(self.padding) < 0:
            raise ModelError(f"a window's padding must not be negative, but is {tuple(self.padding)}")

    @classmethod
    def of(
        cls, size: Sequence[int], kernel: Any, stride: Any = None, dilation: Any = None, padding: Any = None
    ) -> "Window":
        """Resolves a window over a (height, width) input from the forms that frameworks use.

        Kernel, stride and dilation are absent, one value, or one for each axis. Padding is absent,
        SAME, VALID, one value, (vertical, horizontal), (top, left, bottom, right), or a
        (before, after) pair for each axis.
        """
        plain = cls(_pair("kernel", kernel), _pair("stride", stride), _pair("dilation", dilation))
        return plain.padded(plain._sides(size, padding))

    def _sides(self, size: Sequence[int], padding: Any) -> Sides:
        if isinstance(padding, str):
            if padding.upper() not in ("SAME", "VALID"):
                raise ModelError(f"a padding mode must be SAME or VALID, but is {padding!r}")
            lengths = map(int, size)
            same = padding.upper() == "SAME"
            padding = list(map(same_padding, lengths, self.extent, self.stride)) if same else 0
        values = _integers(padding)
        if values.shape == (2, 2):
            values = values.T
        if values.size not in (0, 1, 2, 4):
            raise ModelError(f"a window's padding must have 1, 2 or 4 values, but is {values.tolist()}")
        return Sides(*np.resize(values, 4).tolist())

    def padded(self, more: Sides) -> "Window":
        total = Sides(*(mine + extra for mine, extra in zip(self.padding, more, strict=True)))
        return Window(self.kernel, self.stride, self.dilation, total)

    def transposed(self) -> "Window":
        top, left, bottom, right = self.padding
        sides = Sides(left, top, right, bottom)
        return Window(self.kernel[::-1], self.stride[::-1], self.dilation[::-1], sides)

    @property
    def extent(self) -> Pair:
        """The height and width that the dilated kernel spans."""
        return self.reach(0).extent, self.reach(1).extent

    @property
    def needs_pad(self) -> bool:
        return any(self.padding)

    def reach(self, axis: int) -> Reach:
        extent = (self.kernel[axis] - 1) * self.dilation[axis] + 1
        return Reach(self.stride[axis], extent, self.padding[axis])

    def output_size(self, size: Sequence[int]) -> Pair:
        height, width = (
            (size[axis] + self.padding[axis] + self.padding[axis + 2] - self.extent[axis])
            // self.stride[axis]
            + 1
            for axis in (0, 1)
        )
        return height, width

    def cells(self, images: np.ndarray, fill: float) -> np.ndarray:
        """What each output pixel sees of NHWC images, as (N, H, W, C, kernel height, kernel width)."""
        top, left, bottom, right = self.padding
        padded = np.pad(images, [(0, 0), (top, bottom), (left, right), (0, 0)], constant_values=fill)
        (down, across), (rows, columns) = self.stride, self.dilation
        return sliding_window_view(padded, self.extent, (1, 2))[:, ::down, ::across, :, ::rows, ::columns]


def window_cells(window: Window, axis: int, length: int) -> np.ndarray:
    """Along one axis, how many cells of each window lie inside the input."""
    starts = (
        np.arange(window.output_size((length, length))[axis]) * window.stride[axis] - window.padding[axis]
    )
    cells = starts[:, None] + np.arange(window.kernel[axis]) * window.dilation[axis]
    return ((cells >= 0) & (cells < length)).sum(axis=1)


def _integers(values: Any) -> np.ndarray:
    """Plain integers from nested sequences of anything that `int` takes, TVM's `IntImm` included."""

    def plain(item: Any) -> Any:
        return [plain(part) for part in item] if hasattr(item, "__len__") else int(item)

    return np.array([] if values is None else plain(values), dtype=np.int64)


def _pair(name: str, values: Any) -> Pair:
    numbers = _integers(values).ravel().tolist() or [1]
    if len(numbers) > 2:
        raise ModelError(f"a window's {name} must have 1 or 2 values, but is {numbers}")
    return numbers[0], numbers[-1]
