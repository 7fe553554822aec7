"""Samples on which importers go wrong, and a sanitized run of a model on them."""

import numpy as np

from tvm_cmsis_ext import api
from tvm_cmsis_ext.targets.toolchain import Toolchain

SHAPE = (2, 4, 3, 6)  # holds every pair of twelve values
MILD = 3  # the first samples, on which a sum does not depend on its order
SAMPLES = 6


def _edges(dtype):
    if dtype.kind == "f":
        most = np.finfo(dtype).max
        return [-np.inf, -most, -100, -2.5, -1, -0.0, 0, 0.5, 1.5, 256, most, np.inf]
    if dtype.kind == "b":
        return [False, True] * 6
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    middle = [-7, -2, -1] if least else [4, most // 2, most // 2 + 1]
    return [least, least + 1, *middle, 0, 1, 2, 3, min(256, most - 2), most - 1, most]


def samples(dtype, second=False):
    """Small values with ties; zeros; one value; each edge, against each of the `second`; both limits."""
    dtype, random = np.dtype(dtype), np.random.default_rng(int(second))
    halves = random.integers(0 if dtype.kind in "ub" else -6, 2 if dtype.kind == "b" else 7, SHAPE)
    edges = np.array(_edges(dtype), dtype)
    pairs = np.tile(edges, 12) if second else edges.repeat(12)
    rows = [halves / 2 if dtype.kind == "f" else halves, 0, 1.25, pairs.reshape(SHAPE), edges[0], edges[-1]]
    return np.stack([np.broadcast_to(np.asarray(row).astype(dtype), SHAPE) for row in rows])


def run_sanitized(path, inputs):
    toolchain = Toolchain(optimization="0", sanitize=True)
    return api.run(path, "host", inputs, toolchain=toolchain).outputs


def difference(ours, theirs, steps=0):
    """Describes the first value that differs by more than float rounding, or `steps` of an integer."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype}{ours.shape} is not {theirs.dtype}{theirs.shape}"
    if ours.dtype.kind == "f":
        with np.errstate(all="ignore"):
            alike = np.isclose(ours, theirs, rtol=1e-5, atol=1e-5, equal_nan=True)
    else:
        alike = np.abs(ours.astype(object) - theirs.astype(object)) <= steps
    if np.all(alike):
        return None
    place = tuple(np.argwhere(~np.asarray(alike, bool))[0].tolist())
    return f"{ours[place]} is not {theirs[place]} at {place}"
