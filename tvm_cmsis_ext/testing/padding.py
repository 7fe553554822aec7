"""Padding as TFLite works it out."""

from collections.abc import Sequence
from typing import NamedTuple

from tvm_cmsis_ext.layers import Window


class Padding(NamedTuple):
    """Cells added on each side of an image. `needs_pad` is true when any side is non-zero."""

    top: int
    left: int
    bottom: int
    right: int
    needs_pad: bool


def get_padding(
    data: Sequence[int], kernel: Sequence[int], dilation: Sequence[int], stride: Sequence[int], mode: str
) -> Padding:
    """The padding of mode SAME or VALID; each other argument is (height, width).

    SAME follows TFLite's rule: the odd cell goes to the bottom or right.
    """
    window = Window.of(data, kernel, stride, dilation, mode)
    return Padding(*window.padding, window.needs_pad)
