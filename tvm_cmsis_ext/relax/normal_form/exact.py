"""The rewrites that change no value, and so serve every module.

Constants are folded, but never dequantized. Operators that only move values are made to move codes.
"""

import itertools
from functools import partial

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.relax import constants, qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, is_constant, operator_of, shape_of
from tvm_cmsis_ext.relax.match import CLIPS
from tvm_cmsis_ext.relax.normal_form.mover import Mover
from tvm_cmsis_ext.relax.operands import Quantized
from tvm_cmsis_ext.relax.rewriting import emit, first, producer

# A dequantize stays before these: TFLM computes them in the output's quantization.
_IN_OUTPUT_CODES = (*CLIPS, "minimum", "maximum", "concat", "where")


class Exact(Mover):
    def rewritten(self, call: Call) -> Expr | None:
        name = operator_of(call)
        if (values := constants.evaluate(call)) is not None:
            return constant(values)
        if name == "quantize":
            return self._quantized(call)
        if name == "nn.prelu":
            return self._prelu(call)
        if name in _IN_OUTPUT_CODES:
            return None
        return first(
            lambda: _moved_constant(call), lambda: self.dequantized_later(call), lambda: _as_slice(call)
        )

    def source(self, real: Expr) -> Quantized | None:
        call = producer(real, "dequantize")
        if call is None or (quantization := _quantization(call)) is None:
            return None
        return Quantized(call.args[0], quantization)

    def code(self, real: float, target: Quantization, dtype: str) -> int:
        return matching.code_bounds(real, real, target, dtype).low

    def clamp(self, codes: Expr, low: int, high: int) -> Expr:
        """Clamps codes. If the bounds cross, `low` wins, as in TVM's clip."""
        return super().clamp(codes, low, max(low, high))

    def _emit(self, call: Call) -> Expr:
        """Emits a new call in the normal form."""
        return emit(first(lambda: self.rewritten(call), lambda: call))

    def _quantized(self, call: Call) -> Expr | None:
        """Moves a quantize up through a selection of dequantized values, and drops one that undoes one."""
        target, real = _quantization(call), producer(call.args[0])
        if target is None or real is None:
            return None
        if source := self.source(call.args[0]):
            is_undone = source.quantization == target and dtype_of(source.codes) == str(call.attrs.out_dtype)
            return source.codes if is_undone else None
        name = operator_of(real)
        parts = self.candidates(real) if name in ("clip", "minimum", "maximum", "concat") else []
        computed = [part for part in parts if name != "concat" or not is_constant(part)]
        if not parts or any(producer(part, "dequantize") is None for part in computed):
            return None
        codes = [self._emit(Call(call.op, [part, *call.args[1:]], call.attrs)) for part in parts]
        return self.select(real, codes, target)

    def _prelu(self, call: Call) -> Expr | None:
        if any(producer(operand, "dequantize") is None for operand in call.args):
            return None
        source, slopes = call.args
        rank = len(shape_of(source))
        shape = (*shape_of(slopes), *[1] * (rank - 1 - call.attrs.axis % rank))
        return qdq.prelu(source, self._emit(op.reshape(slopes, shape)))


def _as_slice(call: Call) -> Expr | None:
    """A gather of evenly spaced indices is a slice."""
    if operator_of(call) != "take":
        return None
    source, indices, axis = call.args[0], array_of(call.args[1]), call.attrs.axis
    if indices is None or axis is None or not indices.size or producer(source, "dequantize") is not None:
        return None
    shape, taken = shape_of(source), indices.ravel().tolist()
    steps = {after - before for before, after in itertools.pairwise(taken)} or {1}
    if len(steps) > 1 or min(steps) < 1 or taken[0] < 0 or taken[-1] >= shape[axis]:
        return None
    part = op.strided_slice(source, [axis], [taken[0]], [taken[-1] + 1], list(steps))
    axis %= len(shape)
    return op.reshape(part, (*shape[:axis], *indices.shape, *shape[axis + 1 :]))


def _moved_constant(call: Call) -> Expr | None:
    """Moves a quantized constant, and follows its channels to the axis where they end up."""
    dequantize = producer(call.args[0], "dequantize") if operator_of(call) in constants.MOVES else None
    if dequantize is None:
        return None
    codes, scales, points = map(array_of, dequantize.args)
    if codes is None or scales is None or points is None:
        return None
    move = partial(constants.MOVES[operator_of(call)], call)
    if scales.size == points.size == 1:
        return qdq.weights(move(codes), scales, points)
    scales, points = np.broadcast_arrays(scales, points)
    numbers = constants.along(np.arange(scales.size), dequantize.attrs.axis, codes.ndim)
    channels = move(np.broadcast_to(numbers, codes.shape))
    axes = [axis for axis in range(channels.ndim) if np.ptp(channels, axis).any()]
    if len(axes) != 1:
        return None
    order = np.moveaxis(channels, axes[0], 0).reshape(channels.shape[axes[0]], -1)[:, 0]
    return qdq.weights(move(codes), scales[order], points[order], axes[0])


def _quantization(call: Call) -> Quantization | None:
    """The quantization of a conversion between float32 and integers, if it is per tensor and valid."""
    try:
        quantization = matching.quantization(*map(array_of, call.args[1:]))
    except Unsupported:
        return None
    is_plain = "int" in str(call.attrs.out_dtype) or str(call.attrs.out_dtype) == "float32"
    return quantization if is_plain and 0 < quantization.scale < np.inf else None
