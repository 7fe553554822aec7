"""Limits, well above any model that fits a microcontroller, that make a wild file fail at once."""

import math
from collections.abc import Sequence

from tvm_cmsis_ext.errors import ModelError

MAX_FILE_BYTES = 512 * 2**20
MAX_TENSOR_VALUES = 2**27
MAX_RANK = 8
MAX_WINDOW = 2**15  # cells along one axis, of a dilated kernel or a stride
MAX_OPERATORS = 10_000
MAX_TENSORS = 10 * MAX_OPERATORS


def check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise ModelError(f"the model has {count:,} {what}, and the limit is {limit:,}")


def check_shape(label: str, shape: Sequence[int]) -> None:
    check_count(f"axes in tensor {label!r}", len(shape), MAX_RANK)
    if min(shape, default=0) < 0:
        raise ModelError(f"tensor {label!r} has a negative length in its shape {tuple(shape)}")
    check_count(f"values in tensor {label!r}", math.prod(shape), MAX_TENSOR_VALUES)
