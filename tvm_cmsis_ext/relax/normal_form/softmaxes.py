"""Makes one layer of a softmax between quantizers, with any constant factor and mask before it."""

from dataclasses import replace

import numpy as np
from tvm.relax import Call, Expr

from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers import RescaledSoftmax
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import dtype_of, is_constant, operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form.tables import BYTE_TYPES
from tvm_cmsis_ext.relax.normal_form.weighted import affine
from tvm_cmsis_ext.relax.operands import Constant, quantization_of
from tvm_cmsis_ext.relax.rewriting import axes_of, channels_last, emit, producer

_UNDERFLOW = 104  # exp(-x) is 0 in float32


def as_layer(call: Call) -> Expr | None:
    softmax = producer(call.args[0], "nn.softmax") if operator_of(call) == "quantize" else None
    if softmax is None:
        return None
    scores, gain, added = _unmasked(softmax.args[0])
    dequantize, shape, axis = producer(scores, "dequantize"), shape_of(call), axes_of(softmax)[0]
    if dequantize is None or is_constant(dequantize.args[0]) or gain.size > 1 or not gain.item() > 0:
        return None
    types, given = (
        (dtype_of(dequantize.args[0]), dtype_of(call)),
        list(map(quantization_of, (dequantize, call))),
    )
    if not set(types) <= set(BYTE_TYPES) or not all(given):
        return None
    source, target = (
        replace(each, zero_point=each.zero_point - 128 * (dtype == "uint8"))
        for each, dtype in zip(filter(None, given), types, strict=True)
    )
    quantizations = replace(source, scale=source.scale * gain.item()), target
    added = np.moveaxis(np.broadcast_to(added, shape), axis, -1)
    is_hidden = added < -_UNDERFLOW - 255 * quantizations[0].scale
    spans = _spans(is_hidden) if is_hidden.any() else None
    if added[~is_hidden].any() or (is_hidden.any() and spans is None):
        return None
    codes = dequantize.args[0] if types[0] == "int8" else emit(qdq.quantize(scores, source))
    try:
        shares = channels_last(
            codes, lambda x: emit_layer(RescaledSoftmax, [x], [x.ty], quantizations, spans=spans)[0], axis
        )
    except Unsupported:
        return None
    return (
        shares
        if types[1] == "int8"
        else Call(call.op, [qdq.dequantize(shares, target), *call.args[1:]], call.attrs)
    )


def _unmasked(real: Expr) -> tuple[Expr, np.ndarray, np.ndarray]:
    """(core, gains, offsets) of `real`, where a choice of minus infinity or the like is an offset."""
    core, gains, offsets = affine(real)
    choice = producer(core, "where")
    condition = None if choice is None else Constant.of(choice.args[0])
    for place in (1, 2):
        fill = choice is not None and condition and Constant.of(choice.args[place])
        if choice is not None and condition and fill and shape_of(choice.args[3 - place]) == shape_of(real):
            core, earlier_gains, earlier = _unmasked(choice.args[3 - place])
            # Any other constant is no term: NaN is neither hidden nor zero.
            hiding = np.where(fill.values < -1e4, fill.values, np.nan)
            terms = np.where(condition.values == (place == 1), hiding, earlier)
            return core, gains * earlier_gains, gains * terms + offsets
    return core, gains, offsets


def _spans(is_hidden: np.ndarray) -> np.ndarray | None:
    """The start and length of the values that each vector shows; None unless they are one run."""
    while is_hidden.ndim > 1 and (is_hidden == is_hidden[0]).all():
        is_hidden = is_hidden[0]
    is_visible = ~is_hidden.reshape(-1, is_hidden.shape[-1])
    firsts, counts = is_visible.argmax(axis=1), is_visible.sum(axis=1)
    stops = is_visible.shape[1] - is_visible[:, ::-1].argmax(axis=1)
    return np.stack([firsts, counts], axis=1) if (stops - firsts == counts).all() else None
