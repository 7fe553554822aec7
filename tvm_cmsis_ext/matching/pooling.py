"""Max and average pools, from TVM's attributes."""

from typing import Any

from tvm_cmsis_ext.layers import AveragePool, Interval, Pool, Tensor, Window
from tvm_cmsis_ext.matching.requirements import Requirement


def pool(
    kind: type[Pool], source: Tensor, output: Tensor, attrs: Any, activation: Interval | None = None
) -> Pool:
    """`attrs` are those of a 2-D pool, which Relay and Relax name alike."""
    for layout in (attrs.layout, attrs.out_layout or attrs.layout):
        Requirement.DATA_LAYOUT.check(layout == "NHWC", layout)
    window = Window.of(source.shape[1:3], attrs.pool_size, attrs.strides, attrs.dilation, attrs.padding)
    size = window.output_size(source.shape[1:3])
    if int(attrs.ceil_mode):
        Requirement.CEIL_MODE.check(output.shape[1:3] == size, f"{output.shape[1:3]} in place of {size}")
    if kind is AveragePool and int(attrs.count_include_pad):
        found = f"count_include_pad with padding {tuple(window.padding)}"
        Requirement.COUNT_INCLUDE_PAD.check(not window.needs_pad, found)
    return kind(
        inputs=(source,), output=output, window=window, activation=activation or output.limits
    ).checked()
