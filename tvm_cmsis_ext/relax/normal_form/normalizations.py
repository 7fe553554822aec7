"""Makes one layer of a normalization between quantized tensors, on the view of its input that is stored."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.errors import Unsupported
from tvm_cmsis_ext.layers.normalization import Normalize
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.constants import RESHAPES
from tvm_cmsis_ext.relax.expressions import dtype_of, operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form.scores import Scores
from tvm_cmsis_ext.relax.normal_form.weighted import affine
from tvm_cmsis_ext.relax.operands import quantization_of
from tvm_cmsis_ext.relax.rewriting import axes_of, behind, emit, floats, inverse, producer, reshape, transpose

_MOST_EQUAL_GAINS = 256  # more are not worth their flash


@dataclass(frozen=True, eq=False)
class _View:
    """The input's codes in some shape and order: `codes`, transposed by `order`."""

    codes: Expr
    places: np.ndarray  # of each code, in the tensor that the model normalizes
    way_back: tuple[Call, ...] = ()  # the reshapes and transposes that lead there
    order: tuple[int, ...] = ()

    def earlier(self) -> "_View | None":
        call = producer(self.codes, "permute_dims", *RESHAPES)
        if call is None:
            return None
        if operator_of(call) in RESHAPES:
            places = self.places.reshape(shape_of(call.args[0]))
        else:
            places = self.places.transpose(inverse(axes_of(call)))
        return _View(call.args[0], places, (call, *self.way_back))

    def with_last(self, axes: tuple[int, ...]) -> "_View":
        order = (*(axis for axis in range(self.places.ndim) if axis not in axes), *axes)
        return replace(self, places=self.places.transpose(order), order=order)

    def restored(self, result: Expr) -> Expr:
        result = transpose(result, inverse(self.order))
        for call in self.way_back:
            is_reshape = operator_of(call) in RESHAPES
            result = reshape(result, shape_of(call)) if is_reshape else transpose(result, axes_of(call))
        return result


def as_layer(call: Call) -> Expr | None:
    target = quantization_of(call) if operator_of(call) == "quantize" else None
    found = _scores_behind(call.args[0]) if target and dtype_of(call) == "int8" else None
    if target is None or found is None or dtype_of(found.source.codes) != "int8":
        return None
    shape, quantizations = shape_of(found.source.codes), (found.source.quantization, target)
    kept = [1 if axis in found.axes else length for axis, length in enumerate(shape)]
    groups = np.arange(math.prod(kept)).reshape(kept)
    facts = np.stack([np.broadcast_to(each, shape).ravel() for each in (groups, found.gains, found.offsets)])
    for view, channels in _layouts(found):
        if fields := _fields(found, facts[:, view.places], channels):
            codes = transpose(view.codes, view.order)
            try:
                (result,) = emit_layer(Normalize, [codes], [codes.ty], quantizations, **fields)
            except Unsupported:
                return None
            return reshape(view.restored(result), shape_of(call))
    return None


def in_steps(call: Call) -> Expr | None:
    """Spells a float32 normalization that is no integer layer with the operators of float layers."""
    name = operator_of(call)
    if name not in ("variance", "nn.layer_norm", "nn.rms_norm") or dtype_of(call) != "float32":
        return None
    data, attrs = call.args[0], call.attrs
    axes = list(axes_of(call) if name == "variance" else map(int, attrs.axes))
    if name != "nn.rms_norm":
        data = emit(op.subtract(data, op.mean(data, axes, keepdims=True)))
    if name == "variance":
        return op.mean(op.multiply(data, data), axes, bool(attrs.keepdims))
    variance = op.mean(op.multiply(data, data), axes, keepdims=True)
    factor = op.divide(floats(1), op.sqrt(op.add(variance, floats(attrs.epsilon))))
    scaled = op.multiply(op.multiply(data, factor), call.args[1])
    return op.add(scaled, call.args[2]) if name == "nn.layer_norm" else scaled


def _scores_behind(real: Expr) -> Scores | None:
    """The standard scores that `real` is made of, with any constant factors, terms and reshapes between."""
    core, gains, offsets = affine(real)
    earlier = behind(core, *RESHAPES)
    scores = Scores.of(core) if earlier is None else _scores_behind(earlier)
    if scores is None or math.prod(shape := shape_of(scores.source.codes)) != math.prod(shape_of(real)):
        return None
    gains, offsets = (np.broadcast_to(each, shape_of(real)).reshape(shape) for each in (gains, offsets))
    return replace(scores, gains=scores.gains * gains, offsets=scores.offsets * gains + offsets)


def _layouts(scores: Scores) -> Iterator[tuple[_View, int]]:
    """Views, each with a number of channels. The best need few gains and, next, no transpose."""
    shape = shape_of(scores.source.codes)
    views = [given := _View(scores.source.codes, np.arange(math.prod(shape)).reshape(shape))]
    while earlier := views[0].earlier():
        views.insert(0, earlier)
    views += [given.with_last(scores.axes), *(view.with_last((1,)) for view in views if view.places.ndim > 2)]
    for axes in range(1, 1 + max(view.places.ndim for view in views)):
        yield from ((view, math.prod(view.places.shape[-axes:])) for view in views)


def _fields(scores: Scores, facts: np.ndarray, channels: int) -> dict[str, Any] | None:
    """The fields of a `Normalize` with so many channels; None if some code's group, gain or offset differs
    from what such a layer would give it. `facts` has those three for each code."""
    members, parameters = facts[0].reshape(-1, channels), facts[1:].reshape(2, -1, channels)
    groups, size = len(np.unique(members[0])), int(np.sum(members == members[0, 0]))
    positions = size * groups // channels
    if channels % groups or not positions or len(members) % positions or np.ptp(parameters, axis=1).any():
        return None
    if np.ptp(members.reshape(-1, positions, groups, channels // groups), axis=(1, 3)).any():
        return None
    gains, offsets = parameters[:, 0]
    if groups == 1 and channels > _MOST_EQUAL_GAINS and not (np.ptp(gains) or np.ptp(offsets)):
        fewer = max(count for count in range(1, 33) if channels % count == 0)
        positions, gains, offsets = positions * channels // fewer, gains[:fewer], offsets[:fewer]
    return {
        "gains": gains,
        "offsets": offsets,
        "positions": positions,
        "groups": groups,
        "is_centred": scores.is_centred,
        "epsilon": scores.epsilon,
        "rounded_variance": scores.rounded_variance,
    }
