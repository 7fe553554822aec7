"""What a model remembers from one run to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.layer import Layer, rule
from tvm_cmsis_ext.layers.rules import CodeLayer
from tvm_cmsis_ext.layers.tensor import Tensor


@dataclass(frozen=True, eq=False)
class State:
    """Layers read `tensor` as they read an input. It holds `initial`, and then the run before's `next`."""

    tensor: Tensor
    next: Tensor  # any tensor of as many bytes
    initial: np.ndarray  # of the tensor's shape and type
    label: str = ""  # untrusted text


class Tie(NamedTuple):
    """An output that is to be the next run's input, each by name or position. It then becomes a `State`."""

    output: str | int
    input: str | int
    initial: Sequence[float] = ()  # real values, flattened; one for all; or none for zeros


class Duplicate(Layer):
    """The same bytes, in a buffer of their own."""


class Remembering(Layer):
    """Input 1 is its memory, and the second output is the next memory."""

    @property
    def overwrites(self) -> dict[int, int]:
        return {1: 1}


class History(CodeLayer):
    """The latest rows: those of input 0 move up, the oldest drop out, and those of input 1 follow.

    When input 0 is a state and the output is its next value, the rows move in place.
    """

    @property
    def overwrites(self) -> dict[int, int]:
        return {0: 0}

    @rule
    def rows_are_alike(self) -> str | None:
        """The output has the shape of the old rows, and the new ones differ only in their number."""
        old, new = (tensor.shape for tensor in self.inputs)
        axes = [axis for axis, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]]
        is_outermost = len(axes) == 1 and math.prod(old[: axes[0]]) == 1 and new[axes[0]] < old[axes[0]]
        return None if is_outermost and len(old) == len(new) and old == self.output.shape else f"{old}, {new}"


class Ring(Layer):
    """A history whose rows stay where they are: the new ones replace the oldest.

    The inputs are the rows, the place of the oldest, and the new rows. The outputs are the next values of
    the first two, and then a tensor for each of `reads`.
    """

    length: int  # in rows
    reads: tuple[range, ...]  # of the rows as a `History` would have them, the oldest first

    @property
    def overwrites(self) -> dict[int, int]:
        return {0: 0, 1: 1}
