"""NNEF's linear quantization operations, in one form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import nnef
import numpy as np

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.nchw.module import check_scales, converting
from tvm_cmsis_ext.layers import Interval
from tvm_cmsis_ext.layers.rounding import round_half_away

OPERATIONS = ("zero_point_linear_quantize", "min_max_linear_quantize", "linear_quantize")


@dataclass(frozen=True, eq=False)
class Encoding:
    """real = scale * (code - zero_point), with parameters of the tensor's rank that broadcast against it."""

    scales: np.ndarray
    zero_points: np.ndarray  # a range from min to max may put them between two codes
    codes: Interval
    dtype: str

    @classmethod
    def of(
        cls,
        operation: str,
        arguments: Mapping[str, Any],
        shape: Sequence[int],
        channel_axis: int = 0,
        is_constant: bool = False,
    ) -> "Encoding":
        """A constant may have a scale of 0: quantizers give that to one that is all zeros."""
        if operation not in OPERATIONS:
            raise ModelError(f"{operation} is not supported: quantize with zero_point_linear_quantize")
        bits, signed = arguments["bits"], arguments.get("signed", False)
        if not 2 <= bits <= 32:
            raise ModelError(f"codes have 2 to 32 bits, but these have {bits}")
        half = 2 ** (bits - 1)
        codes = Interval(arguments["symmetric"] - half, half - 1) if signed else Interval(0, 2 * half - 1)
        dtype = f"{'' if signed else 'u'}int{next(width for width in (8, 16, 32) if width >= bits)}"
        if operation == "zero_point_linear_quantize":
            scales, points = (
                _aligned(arguments[name], shape, channel_axis) for name in ("scale", "zero_point")
            )
            scales = scales.astype(np.float32)
        else:
            low, high = (_aligned(arguments[name], shape, channel_axis) for name in ("min", "max"))
            scales = ((high - low) / (codes.high - codes.low)).astype(np.float32)
            is_constant = is_constant and not np.any(np.where(scales, 0, low))
            points = codes.low - low / _nonzero(scales)
            points = np.where(np.abs(points - np.rint(points)) < 1e-3, np.rint(points), points)
        check_scales(_nonzero(scales) if is_constant else scales)
        scales, points = np.broadcast_arrays(scales, points)
        return cls(scales, points, codes, dtype)

    @property
    def varying_axes(self) -> list[int]:
        both = np.stack([self.scales, self.zero_points], axis=-1)
        return [axis for axis in range(self.scales.ndim) if np.ptp(both, axis).any()]

    def encode(self, real: np.ndarray) -> np.ndarray:
        whole = np.rint(self.zero_points)
        steps = real / _nonzero(self.scales) + (self.zero_points - whole)
        return np.clip(round_half_away(steps) + whole, *self.codes).astype(self.dtype)

    def without_zero_scales(self, codes: np.ndarray) -> tuple[np.ndarray, "Encoding"]:
        """Other codes and scales for the same values."""
        codes = np.where(self.scales == 0, self.zero_points, codes).astype(codes.dtype)
        return codes, replace(self, scales=_nonzero(self.scales))

    def decode(self, codes: np.ndarray) -> np.ndarray:
        return ((codes - self.zero_points) * self.scales).astype(np.float32)


def _nonzero(scales: np.ndarray) -> np.ndarray:
    return np.where(scales == 0, np.float32(1), scales)


def encodings_of(graph: nnef.Graph) -> dict[str, Encoding]:
    """What graph.quant says, read as nnef_tools means it."""
    makers = {
        result: op for op in graph.operations for result in op.outputs.values() if isinstance(result, str)
    }
    deconvolutions = [op.inputs for op in graph.operations if op.name == "deconv"]
    filters = {inputs["filter"] for inputs in deconvolutions}
    # nnef_tools takes a deconvolution's input for its bias, and gives it 32 bits, before its activation too.
    mistaken = {inputs["input"] for inputs in deconvolutions}
    mistaken |= {makers[name].inputs.get("x") for name in mistaken if name in makers}
    constants = {name for name, op in makers.items() if op.name in ("variable", "constant")}
    encodings = {}
    for name, tensor in graph.tensors.items():
        if not (arguments := dict(tensor.quantization or {})):
            continue
        with converting("the quantization of", name):
            if name in mistaken and arguments.get("bits") == 32 and np.any(arguments.get("zero_point")):
                arguments["bits"] = 8
            encoding = Encoding.of(
                arguments["op-name"], arguments, tensor.shape, int(name in filters), name in constants
            )
        is_stored = name in (*graph.inputs, *graph.outputs) or (name in makers and not makers[name].inputs)
        if is_stored or "32" not in encoding.dtype:  # a 32-bit sum between operations needs no rounding
            encodings[name] = encoding
    return encodings


def _aligned(values: Any, shape: Sequence[int], channel_axis: int) -> np.ndarray:
    """NNEF aligns leading axes. But nnef_tools gives a flat list to whichever axis has the channels."""
    array, lengths = np.asarray(values, np.float64), list(shape)
    if array.size == 1:
        return array.reshape([1] * len(lengths))
    if array.ndim == 1 and array.size in lengths:
        is_usual = lengths[channel_axis:][:1] == [array.size]
        array = array.reshape(*[1] * (channel_axis if is_usual else lengths.index(array.size)), -1)
    if array.ndim > len(lengths) or any(n not in (1, m) for n, m in zip(array.shape, lengths, strict=False)):
        raise ModelError(f"quantization parameters of shape {array.shape} do not fit shape {tuple(shape)}")
    return array.reshape(*array.shape, *[1] * (len(lengths) - array.ndim))
