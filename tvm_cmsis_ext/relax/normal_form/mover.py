"""Moves quantizes and dequantizes across selections.

A selection is an operator whose every output is one of its inputs, or a fixed value. So it commutes with
quantization.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax import constants
from tvm_cmsis_ext.relax.expressions import dtype_of, operator_of
from tvm_cmsis_ext.relax.match import CLIPS, clip_bounds
from tvm_cmsis_ext.relax.operands import Quantized
from tvm_cmsis_ext.relax.rewriting import emit, integers, operands, reapply

_OF_THE_FIRST = {
    *constants.MOVES,
    *CLIPS,
    *("flip", "broadcast_to", "take", "gather_elements", "max", "min", "nn.max_pool2d"),
}


@dataclass(frozen=True)
class Mover(ABC):
    """A subclass decides where the conversions move; this class knows how."""

    rounding: Rounding

    @abstractmethod
    def source(self, real: Expr) -> Quantized | None:
        """The codes behind `real`, if their dequantize may move."""

    @abstractmethod
    def code(self, real: float, target: Quantization, dtype: str) -> int:
        """A fixed value, quantized."""

    def bounds(self, call: Call) -> tuple[float, float] | None:
        """The bounds of a selection that is a clip."""
        return clip_bounds(call) if operator_of(call) in CLIPS else None

    def candidates(self, call: Call) -> list[Expr]:
        """The operands that a selection picks from; none if `call` is not one."""
        name = operator_of(call)
        is_nearest = name == "image.resize2d" and call.attrs.method == "nearest_neighbor"
        is_pad = name == "nn.pad" and call.attrs.pad_mode == "constant"
        if name in _OF_THE_FIRST or is_nearest or is_pad or self.bounds(call):
            return [call.args[0]]
        if name in ("concat", "maximum", "minimum"):
            return operands(call)
        return list(call.args[1:]) if name == "where" else []

    def select(self, call: Call, codes: Sequence[Expr], quantization: Quantization) -> Expr:
        """The selection among `codes`, one for each candidate."""
        name, dtype = operator_of(call), dtype_of(codes[0])
        if bounds := self.bounds(call):
            return self.clamp(codes[0], *(self.code(bound, quantization, dtype) for bound in bounds))
        if name == "nn.pad":
            value = self.code(call.attrs.pad_value, quantization, dtype)
            return emit(op.nn.pad(codes[0], integers(call.attrs.pad_width), pad_value=value))
        return reapply(call, [call.args[0], *codes] if name == "where" else codes)

    def clamp(self, codes: Expr, low: int, high: int) -> Expr:
        return emit(op.clip(codes, low, high))

    def dequantized_later(self, call: Call, tolerance: float = 0) -> Expr | None:
        """A selection or a search among tensors of one quantization, made among their codes.

        Its fixed values must have codes, within a relative `tolerance`.
        """
        if operator_of(call) in ("argmax", "argmin") and (searched := self.source(call.args[0])):
            return reapply(call, [searched.codes])
        candidates = self.candidates(call)
        sources = [source for source in map(self.source, candidates) if source]
        if len(sources) < len(candidates) or len({source.quantization for source in sources}) != 1:
            return None
        codes, quantization = [source.codes for source in sources], sources[0].quantization
        fixed = [float(call.attrs.pad_value)] if operator_of(call) == "nn.pad" else self.bounds(call) or ()
        for value in filter(math.isfinite, fixed):
            steps = self.code(value, quantization, dtype_of(codes[0])) - quantization.zero_point
            if not np.isclose(steps * quantization.scale, value, rtol=tolerance, atol=0):
                return None
        return Quantized(self.select(call, codes, quantization), quantization).real
