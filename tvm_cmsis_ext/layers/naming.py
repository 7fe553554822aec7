"""Finds the input or output that an option names, and reads the value that it gives an input."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tvm_cmsis_ext.errors import Error

Key = str | int  # a name, or a position
Fixes = Mapping[Any, Any]  # from an input's key to a number or an array


def position_of(key: Key, labels: Sequence[str], kind: str) -> int:
    """A name wins over the position that its digits spell."""
    if labels.count(key) == 1:
        return labels.index(key)
    if str(key).isdecimal() and int(key) < len(labels):
        return int(key)
    raise Error(f"the model has no single {kind} {key!r}: name one of {list(labels)}, or give its position")


def fixed_values(value: Any, dtype: str, shape: Sequence[int] | None, label: str) -> np.ndarray:
    """A fixed input's values in its own type, so codes for a quantized one. One number stands for all."""
    given = np.asarray(value)
    with np.errstate(all="ignore"):
        values = given.astype(dtype) if given.dtype.kind in "biuf" else None
    if values is None or (values.dtype.kind != "f" and not np.array_equal(values, given)):
        raise Error(f"--fix: input {label!r} is {dtype}, which cannot hold {given.tolist()!r:.60}")
    if shape is None:
        return values
    if values.size != 1 and [n for n in values.shape if n > 1] not in (
        [n for n in shape if n > 1],
        [np.prod(shape)],
    ):
        raise Error(f"--fix: input {label!r} has shape {tuple(shape)}, but its value has {values.shape}")
    return np.resize(values, shape)
