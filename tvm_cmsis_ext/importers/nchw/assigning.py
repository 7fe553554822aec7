"""Assignment to constant places, as copies: slices of the old values, joined with the new."""

import math

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.importers.nchw.indexing import MOST_SLICES, gather
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.relax.expressions import shape_of
from tvm_cmsis_ext.relax.rewriting import emit, reshape


def assigned(data: Expr, places: np.ndarray, updates: Expr) -> Expr:
    """`data` with the values of `updates` at `places`, which all differ and count along it flattened."""
    shape = shape_of(data)
    if box := _box(places, shape):
        return _in_box(data, box, reshape(updates, list(map(len, box))))
    run = _run_length(places, shape)
    rows = places[::run] // run
    return reshape(_replaced(reshape(data, (-1, run)), rows, reshape(updates, (-1, run)), 0), shape)


def picked(data: Expr, places: np.ndarray) -> Expr:
    """The values at `places`, which count along `data` flattened, in some shape."""
    if box := _box(places, shape_of(data)):
        for axis, indices in enumerate(box):
            data = gather(data, indices, axis)
        return data
    run = _run_length(places, shape_of(data))
    return gather(reshape(data, (-1, run)), places[::run] // run, 0)


def _box(places: np.ndarray, shape: tuple[int, ...]) -> list[np.ndarray]:
    """The indices along each axis, if `places` are all their combinations in order, as a slice's are."""
    coordinates = np.unravel_index(places, shape) if shape else ()
    box = [each[np.sort(np.unique(each, return_index=True)[1])] for each in coordinates]
    if not box or math.prod(map(len, box)) != places.size:
        return []
    return box if np.array_equal(np.ravel_multi_index(np.ix_(*box), shape).ravel(), places) else []


def _run_length(places: np.ndarray, shape: tuple[int, ...]) -> int:
    """The size of the largest block of trailing axes that `places` only ever name whole."""
    for run in strides_of(shape):
        if np.array_equal(places, np.add.outer(places[::run] // run * run, np.arange(run)).ravel()):
            return run
    return 1


def _in_box(data: Expr, box: list[np.ndarray], updates: Expr, axis: int = 0) -> Expr:
    if all(np.array_equal(box[later], range(shape_of(data)[later])) for later in range(axis, len(box))):
        return updates
    inner = _in_box(gather(data, box[axis], axis), box, updates, axis + 1)
    return _replaced(data, box[axis], inner, axis)


def _replaced(data: Expr, indices: np.ndarray, updates: Expr, axis: int) -> Expr:
    """`data` with `updates` at some indices of one axis."""
    length = shape_of(data)[axis]
    origins = np.arange(length)
    origins[indices] = length + np.arange(len(indices))
    stretches = np.split(origins, np.flatnonzero(np.diff(origins >= length)) + 1)
    if len(stretches) > MOST_SLICES:
        return gather(emit(op.concat([data, updates], axis)), origins, axis)
    parts = [
        gather(data, each, axis) if each[0] < length else gather(updates, each - length, axis)
        for each in stretches
    ]
    return parts[0] if len(parts) == 1 else emit(op.concat(parts, axis))
