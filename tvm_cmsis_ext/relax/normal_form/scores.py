"""Recognises (x - mean) / sqrt(variance + epsilon) of a quantized tensor, however it is spelled."""

import math
from dataclasses import dataclass, replace

import numpy as np
from tvm.relax import Expr

from tvm_cmsis_ext.layers import Quantization
from tvm_cmsis_ext.layers.normalization import RoundedVariance
from tvm_cmsis_ext.relax.expressions import operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form.tables import Table, all_codes
from tvm_cmsis_ext.relax.normal_form.weighted import affine
from tvm_cmsis_ext.relax.operands import Constant, Quantized, quantization_of
from tvm_cmsis_ext.relax.rewriting import axes_of, behind, producer

_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2.0}


@dataclass(frozen=True, eq=False)
class Scores:
    """The standard scores of `source` along `axes`, times `gains`, plus `offsets`."""

    source: Quantized
    axes: tuple[int, ...]
    is_centred: bool
    epsilon: float = 0
    rounded_variance: RoundedVariance | None = None
    gains: np.ndarray | float = 1.0
    offsets: np.ndarray | float = 0.0

    @classmethod
    def of(cls, real: Expr) -> "Scores | None":
        if (call := producer(real, "nn.layer_norm", "nn.rms_norm")) is not None:
            source, known = Quantized.of(call.args[0]), list(map(Constant.of, call.args[1:]))
            is_centred, rank = operator_of(call) == "nn.layer_norm", len(shape_of(real))
            axes = tuple(int(axis) % rank for axis in call.attrs.axes)
            is_plain = axes == tuple(range(rank - len(axes), rank))
            if not (
                source
                and all(known)
                and is_plain
                and (not is_centred or (call.attrs.center and call.attrs.scale))
            ):
                return None
            return cls(
                source,
                axes,
                is_centred,
                float(call.attrs.epsilon),
                None,
                *(each.values for each in known if each),
            )
        if (call := producer(real, "divide")) is not None:
            return _quotient(call.args[0], call.args[1], power=0.5)
        if (call := producer(real, "multiply")) is not None:
            left, right = call.args
            return _quotient(left, right, power=-0.5) or _quotient(right, left, power=-0.5)
        return None


def _quotient(deviations: Expr, spread: Expr, power: float) -> Scores | None:
    """Standard scores, if `spread` is the variance of `deviations`, with an epsilon, to that power."""
    deviations, gains, offsets = affine(deviations)
    scores = None if offsets.any() else _of_rounded_variance(spread, power) or _of_variance(spread, power)
    if scores is None or not _are_deviations(deviations, scores):
        return None
    return replace(scores, gains=scores.gains * gains)


def _of_variance(spread: Expr, power: float) -> Scores | None:
    base, exponent = _as_power(spread)
    variance, gain, epsilon = affine(base)
    if exponent != power or gain.size > 1 or epsilon.size > 1 or not gain.item() > 0:
        return None
    scores = _variance(variance)
    return scores and replace(scores, epsilon=epsilon.item() / gain.item(), gains=gain.item() ** -0.5)


def _of_rounded_variance(spread: Expr, power: float) -> Scores | None:
    """A quantizer that sees the operators one by one rounds the variance, and what follows is a table."""
    table = Table.of(spread)
    call = producer(table.source, "quantize") if table else None
    if not table or call is None or not (quantization := quantization_of(call)):
        return None
    variance, gain, offset = affine(call.args[0])
    scores = _variance(variance)
    if (
        not scores
        or gain.size > 1
        or offset.any()
        or not gain.item() > 0
        or str(call.attrs.out_dtype) != "int8"
    ):
        return None
    with np.errstate(divide="ignore"):
        factors = table.values.astype(np.float64) ** (-2 * power)
    quantization = replace(quantization, scale=quantization.scale / gain.item())
    return replace(scores, rounded_variance=RoundedVariance(quantization, factors))


def _as_power(real: Expr) -> tuple[Expr, float]:
    """(base, exponent), through roots, squares and reciprocals."""
    call = producer(real, *_POWERS, "power", "divide", "multiply")
    if call is None:
        return real, 1
    name, first, last = operator_of(call), call.args[0], call.args[-1]
    if name == "divide":
        inner, exponent = last, -1.0 if _number(first) == 1 else None
    elif name == "multiply":
        inner, exponent = first, 2.0 if first.same_as(last) else None
    else:
        inner, exponent = first, _POWERS.get(name) or _number(last)
    if exponent is None:
        return real, 1
    base, earlier = _as_power(inner)
    return base, earlier * exponent


def _number(real: Expr) -> float | None:
    known = Constant.of(real)
    return float(known.values.item()) if known and known.values.size == 1 else None


def _variance(real: Expr) -> Scores | None:
    """The scores that `real` is the variance, or the mean square, for."""
    if (call := producer(real, "subtract")) is not None:  # the mean square less the square of the mean
        scores, (mean, exponent) = _variance(call.args[0]), _as_power(call.args[1])
        is_variance = scores and not scores.is_centred and exponent == 2 and _is_mean(mean, scores)
        return replace(scores, is_centred=True) if scores and is_variance else None
    call = producer(real, "variance", "mean")
    if call is None or not call.attrs.keepdims:
        return None
    axes, operand = tuple(sorted(axes_of(call))), call.args[0]
    if operator_of(call) == "variance":
        source = Quantized.of(operand)
        return Scores(source, axes, True) if source else None
    if source := _squared_by_table(operand):
        return Scores(source, axes, False)
    deviations, exponent = _as_power(operand)
    centred = behind(deviations, "subtract")
    source = Quantized.of(deviations if centred is None else centred)
    scores = Scores(source, axes, centred is not None) if source else None
    return scores if scores and exponent == 2 and _are_deviations(deviations, scores) else None


def _squared_by_table(real: Expr) -> Quantized | None:
    """The square of a quantized tensor has become a table, which shows its scale and zero point."""
    table = Table.of(real) if producer(real, "take") is not None else None
    if not table or table.values.dtype != np.float32:
        return None
    steps = all_codes("int8") - (zero_point := int(np.argmin(table.values)) - 128) * np.ones(1)
    scale = math.sqrt(abs(table.values.max()) / np.square(steps).max())
    is_square = np.allclose(table.values, np.square(steps * scale), rtol=1e-6, atol=0)
    return Quantized(table.source, Quantization(scale, zero_point)) if is_square else None


def _is_source(real: Expr, scores: Scores) -> bool:
    found, source = Quantized.of(real), scores.source
    if not found or not found.codes.same_as(source.codes):
        return False
    one, other = found.quantization, source.quantization
    return one.zero_point == other.zero_point and math.isclose(one.scale, other.scale, rel_tol=1e-6)


def _is_mean(real: Expr, scores: Scores) -> bool:
    call = producer(real, "mean")
    if call is None or not call.attrs.keepdims:
        return False
    return tuple(sorted(axes_of(call))) == scores.axes and _is_source(call.args[0], scores)


def _are_deviations(real: Expr, scores: Scores) -> bool:
    if not scores.is_centred:
        return _is_source(real, scores)
    call = producer(real, "subtract")
    return call is not None and _is_source(call.args[0], scores) and _is_mean(call.args[1], scores)
