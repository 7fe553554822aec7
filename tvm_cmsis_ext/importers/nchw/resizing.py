"""Resizing, given where each output falls on the input: as one of TFLite's layers wherever that agrees."""

from collections.abc import Mapping

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.importers.nchw.indexing import gather
from tvm_cmsis_ext.importers.nchw.sliding import as_image, as_sequence
from tvm_cmsis_ext.layers import Quantization, ResizeNearest, Tensor
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import dtype_of, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, floats

# Each of TFLite's coordinate modes, and how Relax must round to find its nearest neighbour.
_ROUNDING = {"asymmetric": "floor", "half_pixel": "round_prefer_ceil", "align_corners": "round_prefer_ceil"}


def coordinates(mode: str, length: int, size: int, scale: float | None = None) -> np.ndarray:
    """The input coordinate of each of `size` outputs, in one of ONNX's coordinate transformation modes."""
    outputs, factor = np.arange(size, dtype=np.float32), np.float32(scale or size / length)
    centred = (outputs + 0.5) / factor - 0.5
    return {
        "asymmetric": outputs / factor,
        "half_pixel": centred,
        "pytorch_half_pixel": centred * (size > 1),
        "half_pixel_symmetric": centred + (length - size / factor) / 2,
        "tf_half_pixel_for_nn": (outputs + 0.5) / factor,
        "align_corners": outputs * (length - 1) / max(size - 1, 1),
    }[mode]


def resize(data: Expr, places: Mapping[int, np.ndarray], linear: bool) -> Expr:
    """`places` holds the input coordinates along each axis that changes: whole numbers unless `linear`."""
    shape, dtype = shape_of(data), dtype_of(data)
    if linear and "int" in dtype:
        whole = Quantization(1, 0)
        return emit(qdq.quantize(resize(emit(qdq.dequantize(data, whole)), places, linear), whole, dtype))
    every = [np.clip(places.get(axis, np.arange(length)), 0, length - 1) for axis, length in enumerate(shape)]
    changed = [axis for axis, length in enumerate(shape) if not np.array_equal(every[axis], range(length))]
    if len(shape) == 3 and changed == [2]:
        return as_sequence(resize(as_image(data), {3: every[2]}, linear))
    is_exact = linear or np.can_cast(dtype, np.float32)  # TVM resizes through float32
    if is_exact and len(shape) == 4 and changed and changed[0] >= 2:
        size = len(every[2]), len(every[3])
        for mode, rounding in _ROUNDING.items():
            offered = _tflite_places(mode, shape[2:], size, linear)
            if all(np.allclose(*pair, rtol=0, atol=1e-4) for pair in zip(offered, every[2:], strict=True)):
                method = "linear" if linear else "nearest_neighbor"
                return emit(op.image.resize2d(data, size, None, "NCHW", method, mode, rounding))
    for axis in changed:
        data = _interpolate(data, every[axis], axis)
    return data


def _tflite_places(
    mode: str, lengths: tuple[int, ...], size: tuple[int, int], linear: bool
) -> list[np.ndarray]:
    if linear:
        pairs = zip(lengths, size, strict=True)
        return [np.clip(coordinates(mode, length, count), 0, length - 1) for length, count in pairs]
    layer = ResizeNearest(
        inputs=(Tensor("", (1, *lengths, 1), "int8"),),
        output=Tensor("", (1, *size, 1), "int8"),
        align_corners=mode == "align_corners",
        half_pixel_centers=mode == "half_pixel",
    )
    return [layer.sources(1), layer.sources(2)]


def _interpolate(data: Expr, places: np.ndarray, axis: int) -> Expr:
    below = gather(data, np.floor(places).astype(int), axis)
    fractions = (places % 1).reshape(-1, *[1] * (len(shape_of(data)) - axis - 1))
    if not fractions.any():
        return below
    above = gather(data, np.ceil(places).astype(int), axis)
    return emit(op.add(below, op.multiply(op.subtract(above, below), floats(fractions))))
