"""Layers that move values from or to places that another tensor gives."""

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer, rule
from tvm_cmsis_ext.layers.window import Reach


class IndexedLayer(Layer):
    """A layer whose last input holds indices."""

    @rule
    def indices_are_integers(self) -> str | None:
        """The indices are int32 or int64."""
        return None if self.inputs[-1].dtype in ("int32", "int64") else self.inputs[-1].dtype


class Gather(IndexedLayer):
    """Picks along one axis, as an embedding does. An index outside the axis stands for its nearer end."""

    axis: int
    wraps: bool = False  # instead, an index counts modulo the axis's length, so that -1 is the last

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return inputs[0].take(inputs[1], self.axis, mode="wrap" if self.wraps else "clip")

    def reach(self, index: int) -> Reach | None:
        row_axis = self.output.row_axis
        if row_axis is None:
            return None
        if row_axis < self.axis:
            return Reach() if index == 0 else None
        return Reach() if index == 1 and self.inputs[1].rows == self.output.rows else None


class UpdateSlice(IndexedLayer):
    """The first input, with the second written over it from a start that is moved until it fits."""

    @property
    def overwrites(self) -> dict[int, int]:
        return {0: 0}

    @rule
    def update_fits(self) -> str | None:
        """The update has the input's type and axes, none of them longer, and each has one start."""
        whole, part, starts = self.inputs
        fits = whole.dtype == part.dtype and starts.shape == (len(whole.shape),) == (len(part.shape),)
        fits = fits and all(short <= long for short, long in zip(part.shape, whole.shape, strict=True))
        return None if fits else ", ".join(f"{each.dtype} {each.shape}" for each in self.inputs)
