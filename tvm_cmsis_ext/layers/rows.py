"""Rows along any one axis of a tensor, and which of them a layer reads."""

import math
from dataclasses import replace
from typing import NamedTuple

from tvm_cmsis_ext.layers.tensor import Tensor


class Axis(NamedTuple):
    tensor: Tensor
    number: int

    @property
    def rows(self) -> range:
        return range(self.tensor.shape[self.number])

    @property
    def outer(self) -> int:
        return math.prod(self.tensor.shape[: self.number])

    @property
    def inner(self) -> int:
        """The values from one row to the next."""
        return math.prod(self.tensor.shape[self.number + 1 :])

    def seen_in(self, view: Tensor) -> "Axis | None":
        """The axis of another shape of these values that runs the same way. Its rows may be of any size."""
        axes = (Axis(view, number) for number, length in enumerate(view.shape) if length > 1)
        return next((axis for axis in axes if axis.outer == self.outer), None)

    def ranges(self, rows: range) -> tuple[range, ...]:
        """The indices, along each axis, of the values in `rows`."""
        return tuple(rows if at == self.number else range(n) for at, n in enumerate(self.tensor.shape))

    def resized(self, count: int, role: str) -> Tensor:
        """Another tensor, of `count` such rows."""
        return self.tensor.another(role, tuple(map(len, self.ranges(range(count)))))

    def holding(self, other: "Axis", rows: range) -> range:
        """The rows that hold `rows` of another view. They also make whole rows of that view."""
        if other.outer != self.outer:
            return self.rows
        if other.inner == self.inner:
            return rows
        unit = math.lcm(self.inner, other.inner)
        start, stop = rows[0] * other.inner // unit, -(-(rows[-1] + 1) * other.inner // unit)
        return range(start * unit // self.inner, stop * unit // self.inner)


class Taps(NamedTuple):
    """Output row i reads the rows `i * stride + tap * dilation - before` of `source`, less those outside."""

    source: Axis
    stride: int = 1
    kernel: int = 1
    dilation: int = 1
    before: int = 0

    @classmethod
    def one_each(cls, tensor: Tensor, axis: int, view: tuple[int, ...] | None = None) -> "list[Taps | None]":
        """The taps of a layer whose every row reads the same row of its one input, seen in `view`."""
        return [cls(Axis(replace(tensor, shape=view or tensor.shape), axis))]

    def spanned(self, rows: range) -> range:
        """The rows from the first tap of `rows` to the last, with padding, in the longest steps that do."""
        step = math.gcd(rows.step * self.stride * (len(rows) > 1), self.dilation * (self.kernel > 1)) or 1
        last = rows[-1] * self.stride + (self.kernel - 1) * self.dilation
        return range(rows[0] * self.stride - self.before, last - self.before + 1, step)

    def read(self, rows: range) -> range:
        spanned, (before, after) = self.spanned(rows), self.padding(rows)
        return spanned[before : len(spanned) - after]

    def padding(self, rows: range) -> tuple[int, int]:
        """How many of the spanned rows lie before the source, and how many after it."""
        spanned, length = self.spanned(rows), len(self.source.rows)
        return sum(row < 0 for row in spanned), sum(row >= length for row in spanned)
