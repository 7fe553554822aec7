"""Makes a `Curve` layer of elementwise operators that lead from codes, or a layer's sums, to a quantize."""

from collections.abc import Callable
from functools import partial

import numpy as np
from tvm import relax
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.layers.curves import Curve, Fit, Response, Ruler, fit_to_codes, fit_to_sums
from tvm_cmsis_ext.layers.curves.response import LANDMARKS
from tvm_cmsis_ext.matching import code_bounds
from tvm_cmsis_ext.relax.composites import emit_layer
from tvm_cmsis_ext.relax.expressions import constant, dtype_of, operator_of, shape_of
from tvm_cmsis_ext.relax.match import clip_bounds
from tvm_cmsis_ext.relax.normal_form.chains import Chain, tabulated
from tvm_cmsis_ext.relax.normal_form.weighted import Product, affine, varying_axes
from tvm_cmsis_ext.relax.operands import Coding, Quantized, quantization_of
from tvm_cmsis_ext.relax.rewriting import emit, producer

_MOST_GAIN = {
    "int8": 2**20,
    "int16": 2**6,
}  # within what a weighted layer's rules let it multiply its sums by


def after_product(real: Expr, target: Coding) -> Expr | None:
    """The codes of a function of a weighted layer's sums, which are not rounded to one scale on the way."""
    limits, clip = target.limits, producer(real, "clip")
    if clip is not None:  # last of all, it only narrows the output's range
        real, limits = clip.args[0], code_bounds(*clip_bounds(clip), target, target.dtype)
    chain = Chain.of(real)
    product = Product.of(chain.argument) if chain else None
    if chain is None or product is None:
        return None
    if not varying_axes(chain.constants, len(product.shape)) <= {product.channel_axis}:
        return None
    response = _response(chain, chain.function, product.ends, target, limits)
    with np.errstate(all="ignore"):
        reals = LANDMARKS[:, None] * np.ones_like(response.factors)
        bounds = chain.function(np.array([[-np.inf], [np.inf]]))
        is_clip = np.array_equal(chain.function(reals), reals.clip(*bounds))
    linear = product.then(chain.gains.ravel(), chain.offsets.ravel())
    # Only a result that is wider than the input can have steps finer than the sums'.
    widens = (product.source.coding.dtype, target.dtype) == ("int8", "int16")
    if is_clip and not (widens and linear.bias_error > target.scale / 4):
        codes = np.sort(np.rint(response.codes(np.nan_to_num(bounds))), axis=0).astype(target.dtype)
        reached = np.rint(linear.ends / target.scale) + target.zero_point
        return linear.codes(target, partial(_clamped, *_shared_where_unreached(codes, reached)))
    sums = Ruler(product.units, product.filters.offsets, Interval.of_type("int32"))
    if (fit := fit_to_sums(response, sums, _MOST_GAIN[product.source.coding.dtype])) is None:
        return None
    (units, origins, held), between = fit.ruler, Coding(1, 0, fit.ruler.dtype)

    def curve(codes: Expr) -> Expr:
        low, high = np.array(held)[:, None]
        return _emit_curve(Quantized(_clamped(low, high, codes), between), -1, fit, response, target)

    return product.then(1 / units, -origins / units).codes(between, curve)


def after_codes(call: Call) -> Expr | None:
    """A rule for a quantize that no other layer has taken."""
    return _as_layer(call, lambda real: (source, None) if (source := Quantized.of(real)) else None)


def after_table(call: Call) -> Expr | None:
    """A rule for what is left to do, channel by channel, after a function of int8 codes became a table."""
    return _as_layer(call, tabulated)


def _as_layer(call: Call, read: Callable[[Expr], tuple[Quantized, np.ndarray | None] | None]) -> Expr | None:
    quantization = quantization_of(call) if operator_of(call) == "quantize" else None
    chain = Chain.of(call.args[0]) if quantization and dtype_of(call) in ("int8", "int16") else None
    if quantization is None or chain is None:
        return None
    core, gains, offsets = affine(chain.argument)
    shape, found = shape_of(call), read(core)
    axes = varying_axes([gains, offsets, *chain.constants], len(shape))
    if found is None or len(axes) > 1 or not np.isfinite(gains + offsets).all():
        return None
    (source, table), function = found, chain.function
    gains, offsets = gains.ravel(), offsets.ravel()
    if table is not None:
        function = partial(_looked_up, chain, table[:, None] * gains + offsets)
        gains, offsets = np.ones(1), np.zeros(1)
    axis = max(axes, default=len(shape) - 1)
    units = gains * source.coding.scale * np.ones(shape[axis] if axes else 1)
    ruler = Ruler(units, offsets - units * source.coding.zero_point, source.coding.limits)
    target = Coding(quantization.scale, quantization.zero_point, dtype_of(call))
    response = _response(chain, function, ruler.ends, target, target.limits)
    fit = fit_to_codes(response, ruler)
    return None if fit is None else _emit_curve(source, axis, fit, response, target)


def _looked_up(chain: Chain, table: np.ndarray, places: np.ndarray) -> np.ndarray:
    indices = np.rint(places).clip(0, len(table) - 1).astype(int)
    return chain.function(table[indices, np.arange(table.shape[1])])


def _response(
    chain: Chain,
    function: Callable[[np.ndarray], np.ndarray],
    ends: np.ndarray,
    target: Coding,
    limits: Interval,
) -> Response:
    factors, terms = (
        each.ravel() * np.ones_like(ends[0]) / target.scale for each in (chain.gains, chain.offsets)
    )
    return Response(function, factors, terms + target.zero_point, limits, ends)


def _emit_curve(source: Quantized, axis: int, fit: Fit, response: Response, target: Coding) -> Expr:
    shape = shape_of(source.codes)
    inner_axes = (1,) * (len(shape[axis:]) - 1)
    constants = [constant(values.reshape(-1, *inner_axes)) for values in fit.varying.values()]
    before, after = (Quantization(each.scale, each.zero_point) for each in (source.quantization, target))
    (codes,) = emit_layer(
        Curve,
        [source.codes, *constants],
        [relax.TensorType(shape, target.dtype)],
        [before, *[None] * len(constants), after],
        **fit.fields(response),
    )
    return codes


def _shared_where_unreached(bounds: np.ndarray, reached: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A channel that never passes its own bound, as one with a gain of 0, can take the widest of them."""
    (low, high), (least, most) = bounds, reached
    return np.where(least < low, low, low.min()), np.where(most > high, high, high.max())


def _clamped(low: np.ndarray, high: np.ndarray, codes: Expr) -> Expr:
    """Clamps codes between each channel's own bounds."""
    if (bounds := (int(low.min()), int(high.max()))) != Interval.of_type(dtype_of(codes)):
        codes = emit(op.clip(codes, *bounds))
    for limit, ends in ((op.maximum, low), (op.minimum, high)):
        codes = emit(limit(codes, constant(ends))) if (ends != ends[0]).any() else codes
    return codes
