"""Padding, splitting and picking by constant indices: as slices, wherever a few will do."""

import math
from collections.abc import Sequence

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.limits import check_shape
from tvm_cmsis_ext.relax import rewriting
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, shape_of, slices_of
from tvm_cmsis_ext.relax.rewriting import Builder, axes_of, emit, operands, producer, reshape

MOST_SLICES = 16  # beyond this, one gather beats slices and a concatenation


def pad(data: Expr, widths: Sequence[tuple[int, int]], mode: str = "constant", value: float = 0.0) -> Expr:
    """`mode` is one of numpy's. A negative width crops."""
    if len(widths) != len(shape_of(data)):
        raise ModelError(f"padding {list(widths)} does not fit shape {shape_of(data)}")
    added = np.maximum(widths, 0)
    check_shape(Builder.current().label, (added.sum(axis=1) + shape_of(data)).tolist())
    for axis, (before, after) in enumerate(widths):
        kept = np.arange(max(-before, 0), shape_of(data)[axis] - max(-after, 0))
        data = gather(data, kept if mode == "constant" else np.pad(kept, added[axis], mode), axis)  # type: ignore[call-overload]
    if mode != "constant" or not added.any():
        return data
    if not math.prod(shape_of(data)):
        return constant(np.full(added.sum(axis=1) + shape_of(data), value, dtype_of(data)))
    return emit(op.nn.pad(data, added.ravel().tolist(), pad_value=float(value)))


def gather(data: Expr, indices: np.ndarray | range, axis: int) -> Expr:
    """Picks along `axis` by a list of indices; as slices, if a few will do."""
    length, picked = shape_of(data)[axis], np.asarray(indices).tolist()
    if not picked:
        return constant(np.empty((*shape_of(data)[:axis], 0, *shape_of(data)[axis + 1 :]), dtype_of(data)))
    if min(picked) < 0 or max(picked) >= length:
        raise ModelError(f"indices from {min(picked)} to {max(picked)} leave an axis of length {length}")
    runs = _runs(picked)
    if runs == [range(length)]:
        return data
    if inside := _inside(data, np.asarray(picked), axis):
        return gather(*inside, axis)
    if len(runs) > MOST_SLICES:
        return rewriting.take(data, np.array(picked), axis)
    stops = [run.stop if run.stop >= 0 else -length - 1 for run in runs]
    parts = [
        op.strided_slice(data, [axis], [run.start], [stop], [run.step])
        for run, stop in zip(runs, stops, strict=True)
    ]
    return emit(parts[0] if len(parts) == 1 else op.concat(parts, axis))


def _inside(data: Expr, indices: np.ndarray, axis: int) -> tuple[Expr, np.ndarray] | None:
    """The part of a concatenation, or the whole of a slice, that holds `indices`; and where it holds them.

    One assignment after another to the slices of a tensor then copies each value once.
    """
    if (joined := producer(data, "concat")) is not None and axes_of(joined) == (axis,):
        for part in operands(joined):
            if 0 <= indices.min() <= indices.max() < shape_of(part)[axis]:
                return part, indices
            indices = indices - shape_of(part)[axis]
    if (cut := producer(data, "strided_slice")) is not None and list(slices := slices_of(cut)) == [axis]:
        return cut.args[0], np.arange(shape_of(cut.args[0])[axis])[slices[axis]][indices]
    return None


def take(data: Expr, indices: np.ndarray, axis: int) -> Expr:
    """Picks along `axis` by an array of indices, whose axes take the place of that one."""
    shape = shape_of(data)
    return reshape(gather(data, indices.ravel(), axis), (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _runs(indices: list[int]) -> list[range]:
    """Splits a list into stretches of one step."""
    runs = [range(indices[0], indices[0] + 1)]
    for index in indices[1:]:
        last = runs[-1]
        step = index - last[-1]
        if step and (len(last) == 1 or step == last.step):
            runs[-1] = range(last.start, index + (1 if step > 0 else -1), step)
        else:
            runs.append(range(index, index + 1))
    return runs


def split(data: Expr, lengths: Sequence[int], axis: int) -> list[Expr]:
    if sum(lengths) != shape_of(data)[axis]:
        raise ModelError(f"parts of {list(lengths)} do not add up to {shape_of(data)[axis]}")
    stops = np.cumsum(lengths).tolist()
    return [
        gather(data, range(stop - length, stop), axis) for length, stop in zip(lengths, stops, strict=True)
    ]
