"""Convolutions and matrix products, with every constant factor and term after them fused in."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Sides, Window
from tvm_cmsis_ext.passes.asymmetric import int8_shares
from tvm_cmsis_ext.passes.transposed import without_groups
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.constants import RESHAPES
from tvm_cmsis_ext.relax.expressions import operator_of, shape_of
from tvm_cmsis_ext.relax.normal_form.images import as_ohwi, transposed_product, window_of
from tvm_cmsis_ext.relax.operands import Coding, Constant, Quantized, fitting_zero_point
from tvm_cmsis_ext.relax.rewriting import behind, channels_last, emit, producer, reshape

LARGEST_BIAS = {"int8": 2**30, "int16": 2**38}  # leaves half of a sum's 32 or 40 bits for the products
LEAST_RESCALE = 2**-30
LARGEST_WEIGHT = 255  # an 8-bit code less its zero point


@dataclass(frozen=True, eq=False)
class Filters:
    """Output channel c is scales[c] * (steps[c] . input) + offsets[c]. Input channels are the last axis."""

    steps: np.ndarray  # integers
    scales: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, weights: Constant) -> "Filters | None":
        """The filters of weights that were quantized to 8 bits, with one scale for each output channel."""
        if weights.scales is None:
            return None
        scales, steps = weights.scales.reshape(len(weights.scales), -1), weights.stored
        fits = not np.ptp(scales, axis=1).any() and np.abs(steps).max() <= LARGEST_WEIGHT
        return cls(steps, scales[:, 0], np.zeros(len(steps))) if fits else None

    @classmethod
    def uniform(cls, channels: int, kernel: tuple[int, int], weight: float) -> "Filters":
        """Depthwise filters of one weight. The largest code gives a bias the finest steps."""
        return cls(np.full((channels, *kernel, 1), 127), np.full(channels, weight / 127), np.zeros(channels))

    def then(self, gains: np.ndarray, offsets: np.ndarray) -> "Filters":
        scales = self.scales * np.where(gains, np.abs(gains), np.abs(gains).max() or 1)
        return Filters((self.steps.T * np.sign(gains).astype(int)).T, scales, self.offsets * gains + offsets)

    def within_range(self, source: Coding, target: Coding) -> "Filters":
        """Coarsens a channel whose weights count for nothing beside its bias, or beside one output step."""
        units = np.maximum(np.abs(self.offsets) / LARGEST_BIAS[source.dtype], target.scale * LEAST_RESCALE)
        scales = np.maximum(self.scales, units / source.scale)
        return Filters(np.rint(self.steps.T * (self.scales / scales)).T.astype(int), scales, self.offsets)

    @property
    def parts(self) -> int:
        """How many int8 weights must be added up to make the largest of these."""
        return len(int8_shares(self.steps))

    def split(self) -> "Filters":
        """int8 filters that give the same sums when the input's channels are repeated `parts` times."""
        return replace(self, steps=np.concatenate(int8_shares(self.steps), axis=-1))


@dataclass(frozen=True, eq=False)
class Product:
    """A convolution or matrix product of codes, with the constant factors and terms after it."""

    source: Quantized
    filters: Filters
    call: Call
    shape: tuple[int, ...]  # of the result, after any reshape that keeps its channels on one axis
    channel_axis: int

    @classmethod
    def of(cls, real: Expr) -> "Product | None":
        core, gains, offsets = affine(real)
        inner = behind(core, *RESHAPES)
        product = cls._alone(core) if inner is None else cls.of(inner)
        product = product and product._reshaped(shape_of(core))
        if product is None or not np.isfinite(gains + offsets).all():
            return None
        is_by_channel = varying_axes([gains, offsets], len(product.shape)) <= {product.channel_axis}
        return product.then(gains.ravel(), offsets.ravel()) if is_by_channel else None

    @classmethod
    def _alone(cls, real: Expr) -> "Product | None":
        call = producer(real, "nn.conv2d", "nn.conv2d_transpose", "matmul")
        if call is None or not (source := Quantized.of(call.args[0])) or not (filters := filters_of(call)):
            return None
        shape = shape_of(real)
        return cls(source, filters, call, shape, len(shape) - 1 if operator_of(call) == "matmul" else 1)

    def _reshaped(self, shape: tuple[int, ...]) -> "Product | None":
        place = math.prod(self.shape[: self.channel_axis]), self.shape[self.channel_axis]
        places = [(math.prod(shape[:axis]), length) for axis, length in enumerate(shape)]
        return replace(self, shape=shape, channel_axis=places.index(place)) if place in places else None

    def then(self, gains: np.ndarray, offsets: np.ndarray) -> "Product":
        return replace(self, filters=self.filters.then(gains, offsets))

    @property
    def units(self) -> np.ndarray:
        """What one step of each channel's sum stands for."""
        return self.source.quantization.scale * self.filters.scales

    @property
    def bias_error(self) -> float:
        """The most that a channel's offset loses by becoming a whole number of sums."""
        sums = self.filters.offsets / self.units
        return float((np.abs(sums - np.rint(sums)) * self.units).max())

    @property
    def ends(self) -> np.ndarray:
        """The least result that any input can give in each channel, and the greatest."""
        coding, steps = self.source.coding, self.filters.steps.reshape(len(self.units), -1)
        low, high = (limit - coding.zero_point for limit in coding.limits)
        positive, negative = np.maximum(steps, 0).sum(axis=1), np.minimum(steps, 0).sum(axis=1)
        sums = np.array([positive * low + negative * high, positive * high + negative * low])
        return sums * self.units + self.filters.offsets

    def codes(self, target: Coding, after: Callable[[Expr], Expr] = lambda codes: codes) -> Expr:
        """The layer, and what is to come `after` it while its channels are last."""
        source, filters, call = self.source, self.filters, self.call

        def on_images(codes: Expr) -> Expr:
            if operator_of(call) == "nn.conv2d":
                return after(convolve(source.with_codes(codes), filters, window_of(call), target))
            repeated = _repeated(source.with_codes(codes), filters.parts)
            return after(_layer(repeated, filters.split(), target, partial(transposed_product, call)))

        is_dense = operator_of(call) == "matmul"
        codes = after(_dense(source, filters, target)) if is_dense else channels_last(source.codes, on_images)
        return reshape(codes, self.shape)


def lower(real: Expr, target: Coding) -> Expr | None:
    """The codes of `real`, if it is a per-channel affine function of a quantized tensor or product."""
    if product := Product.of(real):
        return product.codes(target)
    core, gains, offsets = affine(real)
    source, axes = Quantized.of(core), varying_axes([gains, offsets], len(shape_of(core)))
    if (
        not source
        or source.coding.dtype != target.dtype
        or len(axes) != 1
        or not np.isfinite(gains + offsets).all()
    ):
        return None
    gains, offsets = (each.ravel() for each in np.broadcast_arrays(gains, offsets))
    return _scale_channels(source, min(axes), gains, offsets, target)


def varying_axes(constants: Iterable[np.ndarray], rank: int) -> set[int]:
    """The axes of a tensor along which any of these, broadcast against it, has several values."""
    return {
        axis for each in constants for axis, length in enumerate(each.shape, rank - each.ndim) if length > 1
    }


def affine(real: Expr) -> tuple[Expr, np.ndarray, np.ndarray]:
    """(core, gains, offsets), for real = core * gains + offsets."""
    gains, offsets = np.ones(()), np.zeros(())
    while (call := producer(real, "add", "subtract", "multiply", "divide")) is not None:
        name, (first, second) = operator_of(call), map(Constant.of, call.args)
        known, inner = second or first, call.args[0 if second else 1]
        if known is None or shape_of(inner) != shape_of(real) or (name == "divide" and not second):
            break
        values = known.values.astype(np.float64)
        if name == "add" or (name == "subtract" and second):
            offsets = offsets + gains * (values if name == "add" else -values)
        elif name == "subtract":
            gains, offsets = -gains, offsets + gains * values
        else:
            with np.errstate(all="ignore"):
                gains = gains * values if name == "multiply" else gains / values
        real = inner
    return real, gains, offsets


def filters_of(call: Call) -> Filters | None:
    weights, name = Constant.of(call.args[1]), operator_of(call)
    if weights is None or weights.stored.ndim != (2 if name == "matmul" else 4):
        return None
    filters = Filters.of(weights.moved(np.transpose if name == "matmul" else partial(as_ohwi, call)))
    if filters is None or name != "nn.conv2d_transpose":
        return filters
    return replace(filters, steps=without_groups(filters.steps, int(call.attrs.groups)))


def _scale_channels(
    source: Quantized, axis: int, gains: np.ndarray, offsets: np.ndarray, target: Coding
) -> Expr:
    """A batch normalization, say, as a 1x1 depthwise layer."""
    # Any code serves as the one weight: take the one whose sums' steps come nearest to each offset.
    weights = np.arange(127, 0, -1)[:, None]
    biases = weights * offsets / (source.quantization.scale * np.where(gains, gains, 1))
    best = weights[np.argmin(np.abs(biases - np.rint(biases)) / weights, axis=0), 0]
    filters = Filters(best.reshape(-1, 1, 1, 1), 1 / best, np.zeros(len(gains))).then(gains, offsets)

    def scaled(codes: Expr) -> Expr:
        shape = shape_of(codes)
        images = codes if len(shape) == 4 else reshape(codes, (1, 1, -1, len(gains)))
        return reshape(convolve(source.with_codes(images), filters, Window(), target), shape)

    return channels_last(source.codes, scaled, axis)


def convolve(source: Quantized, filters: Filters, window: Window, target: Coding) -> Expr:
    """A convolution of NHWC images."""
    images, height, _, channels = shape_of(source.codes)
    groups, parts = channels // filters.steps.shape[3], filters.parts
    source, filters = _repeated(source, parts), filters.split()
    if groups > 1 and parts > 1:
        # Read as neighbouring pixels, the repeats leave each group its own channels.
        source = source.with_codes(reshape(source.codes, (images, height, -1, channels)))
        filters, window = _widened(filters, window, parts)
    return _layer(source, filters, target, lambda real, weights: qdq.conv2d(real, weights, window, groups))


def _widened(filters: Filters, window: Window, parts: int) -> tuple[Filters, Window]:
    outputs, height, _, depth = filters.steps.shape
    steps = np.zeros((outputs, height, window.extent[1], depth), int)
    steps[:, :, :: window.dilation[1]] = filters.steps
    steps = steps.reshape(outputs, height, -1, depth // parts)
    top, left, bottom, right = window.padding
    stride = window.stride[0], window.stride[1] * parts
    padding = Sides(top, left * parts, bottom, right * parts)
    return replace(filters, steps=steps), Window(steps.shape[1:3], stride, (window.dilation[0], 1), padding)


def _dense(source: Quantized, filters: Filters, target: Coding) -> Expr:
    if fitting_zero_point(filters.steps) is None:
        source, filters = _repeated(source, filters.parts), filters.split()
    return _layer(source, filters, target, op.matmul, channel_axis=1)


def _repeated(source: Quantized, times: int) -> Quantized:
    last = len(shape_of(source.codes)) - 1
    return source if times == 1 else source.with_codes(emit(op.concat([source.codes] * times, last)))


def _layer(
    source: Quantized,
    filters: Filters,
    target: Coding,
    product: Callable[[Expr, Expr], Expr],
    channel_axis: int = 0,
) -> Expr:
    input_scale = source.quantization.scale
    filters = filters.within_range(source.coding, target)
    zero_point = fitting_zero_point(filters.steps) or 0
    codes = np.moveaxis(filters.steps + zero_point, 0, channel_axis).astype(np.int8)
    scales = filters.scales.astype(np.float32)
    scales = scales if np.ptp(scales) else scales[:1]
    # Files hold this product in float32, so a bias in these units comes back whole.
    bias = np.rint(filters.offsets / (np.float32(input_scale) * scales))
    bias = bias.astype(np.int32 if source.coding.dtype == "int8" else np.int64)
    sums = product(source.real, qdq.weights(codes, scales, zero_point, channel_axis))
    return emit(target.quantize(op.add(sums, qdq.bias(bias, input_scale, scales))))
