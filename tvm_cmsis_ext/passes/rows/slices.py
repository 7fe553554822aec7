"""Joins slices that follow each other."""

from dataclasses import replace

from tvm_cmsis_ext.layers import Layer, Slice
from tvm_cmsis_ext.passes.rewriting import each_pair


@each_pair
def merge_slices(first: Layer, second: Layer) -> Layer | None:
    """A slice of a slice that nothing else reads becomes one copy."""
    if not (
        isinstance(first, Slice) and isinstance(second, Slice) and first.output.shape == second.input.shape
    ):
        return None
    source = replace(first.input, quantization=second.input.quantization)
    return replace(second, inputs=(source,), ranges=tuple(map(_within, first.ranges, second.ranges)))


def _within(outer: range, inner: range) -> range:
    start, step = outer[inner[0]], outer.step * inner.step
    return range(start, start + len(inner) * step, step)
