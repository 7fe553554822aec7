"""Turns each stretch between dequantizes and a quantize into integer layers, on NHWC images.

Going forward, a dequantize sinks below whatever can work on its codes, and elementwise functions of it
become a table. Each quantize then climbs back to meet a layer. What it cannot reach stays in float.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from tvm.relax import Call, Expr

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.relax import constants
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, is_constant, operator_of, shape_of
from tvm_cmsis_ext.relax.match import COMPARISONS
from tvm_cmsis_ext.relax.normal_form import averages, curves, layouts, prelu, tables, weighted
from tvm_cmsis_ext.relax.normal_form.mover import Mover
from tvm_cmsis_ext.relax.normal_form.tables import Table, recoded
from tvm_cmsis_ext.relax.operands import Coding, Constant, Quantized, quantization_of
from tvm_cmsis_ext.relax.rewriting import emit_once, first, producer, reapply

# Layers compute on signed codes. These are each type's, for a scale of 1 and a zero point of 0.
_SIGNED = {
    "int8": Coding(1, 0, "int8"),
    "uint8": Coding(1, -128, "int8"),
    "int16": Coding(1, 0, "int16"),
    "uint16": Coding(1, -32768, "int16"),
}


@dataclass(frozen=True)
class Integers(Mover):
    climb: int = 48  # how many more operators a quantize may pass: Python's stack is finite

    def rewritten(self, call: Call) -> Expr | None:
        if operator_of(call) in ("quantize", "dequantize"):
            return self._converted(call)
        if (values := constants.evaluate(call)) is not None:
            return constant(values)
        return first(
            lambda: self.dequantized_later(call, tolerance=1e-6),
            lambda: tables.evaluate(call),
            lambda: self._masked(call),
            lambda: self._selected_as_signed(call),
        )

    def source(self, real: Expr) -> Quantized | None:
        return Quantized.of(real)

    def code(self, real: float, target: Quantization, dtype: str) -> int:
        return int(self._encode(real, Coding(target.scale, target.zero_point, dtype)))

    def bounds(self, call: Call) -> tuple[float, float] | None:
        """A maximum or minimum with one number is a clip too."""
        name = operator_of(call)
        limit = Constant.of(call.args[1]) if name in ("maximum", "minimum") else None
        if limit is None or limit.values.size > 1 or shape_of(call) != shape_of(call.args[0]):
            return super().bounds(call)
        return (limit.values.item(), math.inf) if name == "maximum" else (-math.inf, limit.values.item())

    def clamp(self, codes: Expr, low: int, high: int) -> Expr:
        is_whole_type = (low, high) == Interval.of_type(dtype_of(codes))
        return codes if is_whole_type else super().clamp(codes, min(low, high), high)

    def select(self, call: Call, codes: Sequence[Expr], quantization: Quantization) -> Expr:
        selected = super().select(call, codes, quantization)
        is_on_images = operator_of(call) in ("nn.max_pool2d", "image.resize2d")
        return layouts.turned(producer(selected)) if is_on_images else selected

    def _converted(self, call: Call) -> Expr | None:
        """A quantize or dequantize by way of signed codes."""
        operand, is_quantize = call.args[0], operator_of(call) == "quantize"
        dtype, quantization = dtype_of(call if is_quantize else operand), quantization_of(call)
        if dtype not in _SIGNED or quantization is None or is_constant(operand):
            return None
        unit = _SIGNED[dtype]
        signed = Coding(quantization.scale, quantization.zero_point + unit.zero_point, unit.dtype)
        if is_quantize:
            return recoded(self._codes(operand, signed), dtype)
        return Quantized(recoded(operand, signed.dtype), signed).real

    def _selected_as_signed(self, call: Call) -> Expr | None:
        """A selection that the model itself makes among codes."""
        candidates = self.candidates(call)
        if not candidates or (dtype := dtype_of(call)) not in _SIGNED:
            return None
        codes = [recoded(operand, _SIGNED[dtype].dtype) for operand in candidates]
        return recoded(self.select(call, codes, _SIGNED[dtype]), dtype)

    def _masked(self, call: Call) -> Expr | None:
        """A choice between a quantized tensor and 0, which always has a code."""
        if operator_of(call) != "where":
            return None
        sources, fills = list(map(Quantized.of, call.args[1:])), list(map(Constant.of, call.args[1:]))
        source, fill = sources[0] or sources[1], fills[0] or fills[1]
        if not source or not fill or fill.values.any():
            return None
        zeros = constant(self._encode(fill.array, source.coding))
        codes = [source.codes if each else zeros for each in sources]
        return source.with_codes(self.select(call, codes, source.quantization)).real

    def _codes(self, real: Expr, target: Coding) -> Expr:
        """`real`, quantized."""
        above = replace(self, climb=self.climb - 1)
        attempts = [lambda: above._layers(real, target)] if self.climb else []
        return emit_once((real, target), lambda: first(*attempts, lambda: target.quantize(real)))

    def _layers(self, real: Expr, target: Coding) -> Expr | None:
        if known := Constant.of(real):
            return constant(self._encode(known.array, target))
        if table := Table.of(real):
            return Table(table.source, self._encode(table.values, target)).emit()
        if (source := Quantized.of(real)) and source.coding == target:
            return source.codes
        call = producer(real)
        if call is None:
            return None
        for lower in (partial(prelu.lower, call), partial(curves.after_product, real)):
            if (codes := lower(target)) is not None:
                return codes
        if operator_of(call) == "where" and producer(call.args[0], *COMPARISONS) is not None:
            return None  # one float layer compares and chooses
        if candidates := self.candidates(call):
            return self.select(call, [self._codes(each, target) for each in candidates], target)
        if averaged := averages.lower(call, target):
            return self._codes(averaged.real, target)
        if operator_of(call) in ("sigmoid", "tanh") and Quantized.of(call.args[0]):
            return target.quantize(reapply(call, []))  # in int16 a layer, which each quantize needs to itself
        attempts = [lambda: _of_two_quantized(call, target), lambda: weighted.lower(real, target)]
        if operator_of(call) == "matmul":  # constant weights make it a dense layer
            attempts.reverse()
        return first(*attempts, lambda: self._scaled(real, target))

    def _scaled(self, real: Expr, target: Coding) -> Expr | None:
        """A positive factor only changes the scale with which the tensor before it is quantized."""
        core, gain, offset = weighted.affine(real)
        if core.same_as(real) or gain.size > 1 or offset.any() or not 0 < gain.item() < np.inf:
            return None
        return self._codes(core, replace(target, scale=float(np.float32(target.scale / gain.item()))))

    def _encode(self, real: ArrayLike, target: Coding) -> np.ndarray:
        with np.errstate(over="ignore"):
            return target.codes(np.asarray(real, np.float32), target.dtype, self.rounding.ties_to_even)


def _of_two_quantized(call: Call, target: Coding) -> Expr | None:
    if operator_of(call) not in ("add", "subtract", "multiply", "matmul"):
        return None
    left, right = (Quantized.or_constant(operand, target.dtype) for operand in call.args)
    return target.quantize(reapply(call, [left.real, right.real])) if left and right else None
