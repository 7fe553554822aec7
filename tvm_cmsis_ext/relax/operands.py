"""What is known at compile time about a float operand: its values, or the codes behind it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.relax import constants, qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, is_constant, operator_of, values_of
from tvm_cmsis_ext.relax.rewriting import emit, producer


@dataclass(frozen=True, eq=False)
class Constant:
    stored: np.ndarray  # if it was quantized, its codes less their zero points; or else its values
    scales: np.ndarray | None = None  # if it was quantized, that of each value

    @classmethod
    def of(cls, expr: Expr) -> "Constant | None":
        """Sees through a dequantize, and through any reshapes and transposes after it."""
        moves = []
        while (call := producer(expr, *constants.MOVES)) is not None:
            moves.append(call)
            expr = call.args[0]
        if (call := producer(expr, "dequantize")) is not None:
            known = cls.of_dequantize(call)
        else:
            known = cls(values_of(expr)) if is_constant(expr) else None
        for move in reversed(moves):
            known = known and known.moved(partial(constants.MOVES[operator_of(move)], move))
        return known

    @classmethod
    def of_dequantize(cls, call: Call) -> "Constant | None":
        if not all(map(is_constant, call.args)):
            return None
        codes, *parameters = map(values_of, call.args)
        scales, points = (constants.along(values, call.attrs.axis, codes.ndim) for values in parameters)
        return cls(
            np.asarray(codes.astype(np.int64) - points),
            np.broadcast_to(scales.astype(np.float64), codes.shape),
        )

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> "Constant":
        return Constant(move(self.stored), None if self.scales is None else move(self.scales))

    @property
    def values(self) -> np.ndarray:
        """The exact values, so float64 if they were quantized."""
        return self.stored if self.scales is None else np.asarray(self.stored * self.scales)

    @property
    def array(self) -> np.ndarray:
        """The values in the operand's own type."""
        with np.errstate(over="ignore"):
            return self.stored if self.scales is None else self.values.astype(np.float32)


@dataclass(frozen=True)
class Coding(Quantization):
    """A quantization, with the type of its codes."""

    dtype: str = "int8"

    @property
    def limits(self) -> Interval:
        return Interval.of_type(self.dtype)

    def quantize(self, real: Expr) -> Expr:
        if self.dtype == "int32":  # which quantize refuses; only a curve's input has it, with a scale of 1
            return op.astype(op.round(real), self.dtype)
        return qdq.quantize(real, self, self.dtype)


@dataclass(frozen=True, eq=False)
class Quantized:
    """Codes with one scale and zero point."""

    codes: Expr
    quantization: Quantization

    @classmethod
    def of(cls, real: Expr) -> "Quantized | None":
        """The int8 or int16 codes behind `real`, if they are computed at run time."""
        call = producer(real, "dequantize")
        if call is None or is_constant(call.args[0]) or dtype_of(call.args[0]) not in ("int8", "int16"):
            return None
        quantization = quantization_of(call)
        return cls(call.args[0], quantization) if quantization else None

    @classmethod
    def or_constant(cls, real: Expr, dtype: str = "int8") -> "Quantized | None":
        """The codes behind `real`, be they computed or a constant of one scale that fits `dtype`."""
        known = Constant.of(real)
        if known is None:
            return cls.of(real)
        if known.scales is None or np.ptp(known.scales):
            return None
        steps = known.stored
        point = fitting_zero_point(steps, dtype)
        if point is None:
            return None
        return cls(constant((steps + point).astype(dtype)), Quantization(float(known.scales.flat[0]), point))

    @property
    def coding(self) -> Coding:
        return Coding(self.quantization.scale, self.quantization.zero_point, dtype_of(self.codes))

    @property
    def real(self) -> Expr:
        return emit(qdq.dequantize(self.codes, self.quantization))

    def with_codes(self, codes: Expr) -> "Quantized":
        return Quantized(codes, self.quantization)


def quantization_of(call: Call) -> Quantization | None:
    """The quantization of a quantize or dequantize, if it is per tensor."""
    scale, point = map(array_of, call.args[1:])
    if scale is None or point is None or scale.size > 1 or point.size > 1:
        return None
    return Quantization(scale.item(), point.item())


def fitting_zero_point(steps: np.ndarray, dtype: str = "int8") -> int | None:
    """The zero point nearest to 0 that makes whole `steps` codes of `dtype`, if there is one."""
    low, high = Interval.of_type(dtype)
    least, most = max(low - steps.min(), low), min(high - steps.max(), high)
    return int(np.clip(0, least, most)) if least <= most else None
