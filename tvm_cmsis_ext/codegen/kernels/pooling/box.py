"""A box of cells reduced to one pixel: the shape of every pooling loop."""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers.formula import Formula


@dataclass(frozen=True)
class Box:
    """Sums, or takes the maximum of, `height` by `width` cells for each channel of a row of pixels.

    A height or width of None is given at run time. The formula's first operand is that total, and
    the others are the values named in `scalars`. Steps count values.
    """

    stem: str
    dtype: str
    is_sum: bool
    channels: int
    height: int | None
    width: int | None
    most_cells: int
    row_step: int
    column_step: int
    pixel_step: int
    formula: Formula
    scalars: tuple[str, ...] = ()
    resumes: bool = False  # the output holds totals so far, and stays in their type

    @property
    def itemsize(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def output_dtype(self) -> str:
        return "int32" if self.resumes and self.is_sum else self.dtype

    @property
    def variables(self) -> list[str]:
        """What a call needs besides its output, input and number of pixels."""
        sizes = {"height": self.height, "width": self.width}
        return [*self.scalars, *(name for name, size in sizes.items() if size is None)]
