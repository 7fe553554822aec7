"""Slices, in Relax and Relay alike. TVM's drop values under a negative stride, and take no size of -1."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.reading import Reading

Expr = Any  # of either IR


def strided_slice(node: Reading) -> Expr:
    options = node.operator.options("StridedSliceOptions")
    index: list[object] = []
    for position, (start, stop, step) in enumerate(zip(*map(node.integers, (1, 2, 3)), strict=True)):
        bit = 1 << position
        first = None if options.BeginMask() & bit else start
        last = None if options.EndMask() & bit else stop
        if options.Offset() and last is not None:  # from where the slice really starts
            last += slice(first, None, step).indices(_sliced_length(node, options, position))[0]
        if options.EllipsisMask() & bit:
            index.append(...)
        elif options.NewAxisMask() & bit:
            index.append(None)
        else:
            index.append(first or 0 if options.ShrinkAxisMask() & bit else slice(first, last, step))
    return _indexed(node, index)


def _sliced_length(node: Reading, options: Any, position: int) -> int:
    """The length of the axis that one position of a STRIDED_SLICE's operands cuts."""
    cuts = [at for at in range(node.array(1).size) if not options.NewAxisMask() >> at & 1]
    if position not in cuts:
        return 1
    is_past_ellipsis = options.EllipsisMask() & ((1 << position) - 1)
    return node.shape()[cuts.index(position) - (len(cuts) if is_past_ellipsis else 0)]


def plain_slice(node: Reading) -> Expr:
    spans = zip(node.integers(1), node.integers(2), node.shape(), strict=True)
    bounds = [(start, length if size == -1 else start + size, length) for start, size, length in spans]
    if not all(0 <= start <= stop <= length for start, stop, length in bounds):
        raise ModelError(f"it reaches outside its input of shape {node.shape()}")
    return _indexed(node, [slice(start, stop) for start, stop, _ in bounds])


def reverse(node: Reading) -> Expr:
    index = [slice(None)] * len(node.shape())
    for axis in node.integers(1):
        index[axis] = slice(None, None, -1)
    return _indexed(node, index)


def unpack(node: Reading) -> list[Expr]:
    axis = range(len(node.shape()))[node.operator.options("UnpackOptions").Axis()]
    return [_indexed(node, [*[slice(None)] * axis, part]) for part in range(node.shape()[axis])]


def split(node: Reading) -> list[Expr]:
    parts = len(node.operator.outputs)
    source, (axis,) = (1, node.integers(0)) if node.operator.name == "SPLIT" else (0, node.integers(2))
    length = node.shape(source)[axis]
    sizes = [length // parts] * parts if node.operator.name == "SPLIT" else node.integers(1)
    sizes = [length - sum(sizes) - 1 if size == -1 else size for size in sizes]
    if sum(sizes) != length or min(sizes) < 0:
        raise ModelError(f"its parts of {sizes} do not make up an axis of {length}")
    axis, bounds = axis % len(node.shape(source)), itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [node.sliced(node.input(source), [axis], [start], [stop], [1]) for start, stop in bounds]


def _indexed(node: Reading, index: Sequence[Any]) -> Expr:
    """The input, indexed as numpy would."""
    shape, result = node.shape(), node.outline()[tuple(index)].shape
    cuts = [part for part in index if part is not None]
    if ... in cuts:
        at = cuts.index(...)
        cuts[at : at + 1] = [slice(None)] * (len(shape) - len(cuts) + 1)
    kept = [range(length)[cut] for length, cut in zip(shape, cuts, strict=False)]
    kept = [range(part, part + 1) if isinstance(part, int) else part for part in kept]
    starts, steps = [part.start for part in kept], [part.step for part in kept]
    stops = [part.stop if part.stop >= 0 else -1 - max(shape) for part in kept]
    sliced = node.sliced(node.input(), list(range(len(kept))), starts, stops, steps)
    return sliced if len(result) == len(shape) and None not in index else node.op.reshape(sliced, result)


CONVERSIONS: dict[str, Callable[[Reading], Expr]] = {
    "STRIDED_SLICE": strided_slice,
    "SLICE": plain_slice,
    "REVERSE_V2": reverse,
    "UNPACK": unpack,
    "SPLIT": split,
    "SPLIT_V": split,
}
