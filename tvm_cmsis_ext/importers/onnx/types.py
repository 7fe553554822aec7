"""ONNX's element types: their names, and the wider types that hold those which C lacks."""

from collections.abc import Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto, ValueInfoProto, helper

from tvm_cmsis_ext.layers import Interval

# Integers of less than a byte. Each is held in a whole one.
NARROW_LIMITS = {
    "int4": Interval(-8, 7),
    "uint4": Interval(0, 15),
    "int2": Interval(-2, 1),
    "uint2": Interval(0, 3),
}


class _Named(IntEnum):
    def __repr__(self) -> str:
        return {"FLOAT": "float32", "DOUBLE": "float64"}.get(self.name, self.name.lower())


Type: Any = _Named("Type", TensorProto.DataType.items())  # type: ignore[call-arg, arg-type]


def dtype_for(code: int) -> np.dtype:
    return helper.tensor_dtype_to_np_dtype(code)


def described(name: str, dtype: DTypeLike, shape: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def held_as(dtype: np.dtype) -> str:
    """The type in which a program holds values of `dtype`."""
    if dtype.name in NARROW_LIMITS:
        return f"{dtype.name[:-1]}8"
    return "float32" if "float" in dtype.name and dtype.itemsize < 4 else dtype.name
