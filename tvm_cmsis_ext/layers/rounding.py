"""Whose arithmetic a module and its layers follow, where the formats differ."""

from enum import Enum

import numpy as np
from numpy.typing import ArrayLike


class Rounding(str, Enum):
    TFLM = "tflm"  # bit for bit: a quantized operator that no layer computes is an error
    ONNX = "onnx"
    NNEF = "nnef"
    RELAX = "relax"  # of a module that no importer of ours made; it may be from TVM's own TFLite importer

    @property
    def ties_to_even(self) -> bool:
        """How a float is quantized. The others round ties away from zero."""
        return self in (Rounding.ONNX, Rounding.RELAX)

    @property
    def only_at_quantizers(self) -> bool:
        """Whether all between two quantizers is float: a layer then rounds once, and may take in the next."""
        return self in (Rounding.ONNX, Rounding.NNEF)


def round_half_away(values: ArrayLike) -> np.ndarray:
    reals = np.asarray(values, np.float64)
    return np.trunc(reals + np.copysign(0.5, reals)).astype(np.int64)
