"""Convolutions, pools and resizing. TVM's converters hide their padding from a pattern, or misread it."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.limits import check_shape
from tvm_cmsis_ext.importers.nchw import indexing, operators, resizing, sliding
from tvm_cmsis_ext.importers.nchw.module import check_scales
from tvm_cmsis_ext.importers.nchw.sliding import Pair, Slide
from tvm_cmsis_ext.importers.onnx.node import Converter, OnnxNode
from tvm_cmsis_ext.relax.expressions import constant, shape_of
from tvm_cmsis_ext.relax.rewriting import emit, producer, reshape

_NEAREST: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _window(node: OnnxNode, sizes: Sequence[int]) -> list[Slide]:
    """A slide for each spatial axis."""
    mode, pads = node.get("auto_pad") or "NOTSET", node.get("pads") or [0] * 2 * len(sizes)
    if len(sizes) != len(node.shape) - 2 or len(pads) != 2 * len(sizes) or min(pads) < 0:
        raise ModelError(f"a window of {list(sizes)} with padding {pads} does not fit shape {node.shape}")
    window = sliding.slides(sizes, node.get("strides"), node.get("dilations"))
    if mode in ("NOTSET", "VALID"):
        pairs = zip(pads, pads[len(sizes) :], strict=False) if mode == "NOTSET" else [(0, 0)] * len(sizes)
    else:
        same = map(Slide.same_padding, window, node.shape[2:])
        pairs = [pair if mode == "SAME_UPPER" else (pair[1], pair[0]) for pair in same]
    return [slide.padded(pair) for slide, pair in zip(window, pairs, strict=True)]


def _convolution(node: OnnxNode) -> Expr:
    weights = node.operand(1)
    window = _window(node, shape_of(weights)[2:])
    return sliding.convolution(node.data, weights, node.optional(2), window, node.get("group", 1))


def _transposed_convolution(node: OnnxNode) -> Expr:
    weights, mode = node.operand(1), node.get("auto_pad", "")
    window = _window(node, shape_of(weights)[2:])
    wanted, added = node.get("output_shape"), node.get("output_padding") or [0] * len(window)

    def cropped(axis: int, slide: Slide) -> Pair:
        length, (before, after) = node.shape[2 + axis], slide.padding
        if wanted or mode.startswith("SAME"):
            whole = (length - 1) * slide.stride + slide.extent + added[axis]
            total = whole - (wanted[axis - len(window)] if wanted else min(length * slide.stride, whole))
            before = max(total // 2 if mode == "SAME_UPPER" else total - total // 2, 0)
            after = total - before
        return before, after - added[axis]

    window = [slide.padded(cropped(axis, slide)) for axis, slide in enumerate(window)]
    return sliding.transposed_convolution(node.data, weights, node.optional(2), window, node.get("group", 1))


def _pool_window(node: OnnxNode) -> tuple[Expr, list[Slide]]:
    """The data, with any padding that counts, and a slide for every axis."""
    data, window = node.data, [Slide(), Slide(), *_window(node, node.get("kernel_shape", []))]
    overhangs = [
        _overhang(*axis) if node.get("ceil_mode") else 0 for axis in zip(node.shape, window, strict=True)
    ]
    if node.get("count_include_pad"):
        data = indexing.pad(data, [slide.padding for slide in window])
        window = [slide.padded((0, 0)) for slide in window]
    window = [
        slide.padded((slide.padding[0], slide.padding[1] + extra))
        for slide, extra in zip(window, overhangs, strict=True)
    ]
    return data, window


def _lp_pool(node: OnnxNode) -> Expr:
    data, window = _pool_window(node)
    power = node.get("p", 2)
    terms = indexing.pad(
        emit(op.power(op.abs(data), node.number(power))), [slide.padding for slide in window]
    )
    means = sliding.pool(terms, [slide.padded((0, 0)) for slide in window], average=True)
    return op.power(
        op.multiply(means, node.number(math.prod(node.get("kernel_shape")))), node.number(1 / power)
    )


def _max_pool(node: OnnxNode) -> list[Expr]:
    data, window = _pool_window(node)
    pooled = sliding.pool(data, window, average=False)
    return [pooled] if node.output_count == 1 else [pooled, _max_indices(node, window[2:], shape_of(pooled))]


def _global_max_pool(node: OnnxNode) -> Expr:
    """In float, a global maximum is a pool, which as in onnxruntime starts from the lowest finite number."""
    if producer(node.data, "dequantize") is not None:
        return node.in_tvm()
    return sliding.pool(node.data, [Slide(), Slide(), *map(Slide, node.shape[2:])], average=False)


def _max_indices(node: OnnxNode, window: Sequence[Slide], shape: tuple[int, ...]) -> Expr:
    """Where in the flattened input each window has its first largest value."""
    lengths, rank = node.shape[2:], len(window)
    coordinates = []
    for axis, (slide, length) in enumerate(zip(window, lengths, strict=True)):
        starts = np.arange(shape[2 + axis])[:, None] * slide.stride - slide.padding[0]
        # A padded cell stands for the nearest real one, which leaves the first largest where it is.
        ends = starts % slide.dilation, length - 1 - (length - 1 - starts) % slide.dilation
        cells = np.clip(starts + np.arange(slide.size) * slide.dilation, *ends)
        coordinates.append(np.expand_dims(cells, [n for n in range(2 * rank) if n % rank != axis]))
    places, reported = (
        np.ravel_multi_index(coordinates, lengths, "clip", order).reshape(math.prod(shape[2:]), -1)
        for order in ("C", "F" if node.get("storage_order") else "C")
    )
    planes = reshape(node.data, (math.prod(shape[:2]), math.prod(lengths)))
    best = op.argmax(indexing.take(planes, places, 1), 2)
    cell = op.add(best, constant(np.arange(0, places.size, places.shape[1], dtype=np.int64)))
    within = op.take(constant(reported.ravel().astype(np.int64)), cell, 0, "clip")
    offsets = np.arange(math.prod(shape[:2]), dtype=np.int64)[:, None] * math.prod(lengths)
    return op.reshape(op.add(within, constant(offsets)), shape)


def _overhang(length: int, slide: Slide) -> int:
    """The cells that ceil_mode adds. Its last window must start before the input ends."""
    travel = length + sum(slide.padding) - slide.extent
    extra = -travel % slide.stride
    return extra if travel + extra < length + slide.padding[0] else 0


def _resize(node: OnnxNode) -> Expr:
    """Converts Resize and Upsample. Until opset 11, both take only scales."""
    is_old = node.operator == "Upsample" or node.opset < 11
    mode = "asymmetric" if is_old else node.get("coordinate_transformation_mode", "half_pixel")
    method = node.get("mode", "nearest")
    axes = [node.axis(axis) for axis in node.get("axes") or range(len(node.shape))]
    lengths, scales = [node.shape[axis] for axis in axes], node.setting(1 if is_old else 2, "scales")
    check_scales(np.array(scales))
    sizes = [math.floor(np.float32(n) * np.float32(scale)) for n, scale in zip(lengths, scales, strict=False)]
    sizes = sizes or node.setting(3, "sizes")
    if len(sizes) != len(axes) or min(sizes) < 1:
        raise ModelError(f"shape {node.shape} cannot be resized to {sizes}")
    check_shape(node.operator, sizes)
    places = {}
    for axis, length, size, scale in zip(axes, lengths, sizes, scales or [None] * len(axes), strict=True):
        rounding = (
            ("floor" if size >= length else "ceil")
            if is_old
            else node.get("nearest_mode", "round_prefer_floor")
        )
        exact = resizing.coordinates(mode, length, size, scale)
        places[axis] = exact if method == "linear" else _NEAREST[rounding](exact)
    return resizing.resize(node.data, places, linear=method == "linear")


def _roi_align(node: OnnxNode) -> Expr:
    """TVM's converter subtracts the half pixel before it scales."""
    boxes = emit(op.multiply(node.operand(1), node.number(node.get("spatial_scale", 1.0))))
    attributes = {**node.attributes, "spatial_scale": 1.0}
    return node.in_tvm(inputs=[node.data, boxes, node.operand(2)], attributes=attributes)


def _local_response_normalization(node: OnnxNode) -> Expr:
    sizes = [1, node.get("size"), *[1] * (len(node.shape) - 2)]
    numbers = node.get("alpha", 1e-4), node.get("beta", 0.75), node.get("bias", 1.0)
    return operators.local_response_normalization(node.data, sizes, *numbers)


CONVERTERS: dict[str, Converter] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "MaxPool": _max_pool,
    "AveragePool": lambda node: sliding.pool(*_pool_window(node), average=True),
    "GlobalMaxPool": _global_max_pool,
    "LpPool": _lp_pool,
    "Resize": _resize,
    "Upsample": _resize,
    "RoiAlign": _roi_align,
    "LRN": _local_response_normalization,
}
