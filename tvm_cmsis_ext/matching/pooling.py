"""Max and average pools, from TVM's attributes."""

from collections.abc import Sequence
from typing import Any

from tvm_cmsis_ext.layers import Sides, Window
from tvm_cmsis_ext.matching.requirements import Requirement, require_nhwc


def pool_window(source: Sequence[int], output: Sequence[int], attrs: Any, is_average: bool) -> Window:
    """`attrs` are those of a 2-D pool, which Relay and Relax name alike."""
    require_nhwc(attrs.layout, attrs.out_layout)
    window = Window.of(source[1:3], attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)
    if int(attrs.ceil_mode):
        window = _with_partial_windows(window, source[1:3], output[1:3])
    if is_average and int(attrs.count_include_pad):
        found = f"count_include_pad with padding {tuple(window.padding)}"
        Requirement.COUNT_INCLUDE_PAD.check(not window.needs_pad, found)
    return window


def _with_partial_windows(window: Window, size: Sequence[int], output_size: Sequence[int]) -> Window:
    """Pads the bottom and right so that the extra outputs of ceil_mode follow from the window."""
    extra = []
    for axis in (0, 1):
        stride, extent, before = window.reach(axis)
        start = (output_size[axis] - 1) * stride - before
        Requirement.CEIL_MODE.check(start < size[axis], f"one at {start} on an axis of {size[axis]}")
        extra.append(max(start + extent - size[axis] - window.padding[axis + 2], 0))
    return window.padded(Sides(0, 0, *extra))
