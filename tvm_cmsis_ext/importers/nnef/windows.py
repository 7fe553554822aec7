"""NNEF's sliding windows. A convolution's attributes cover the spatial axes, and a pool's all axes."""

import math
from collections.abc import Sequence

import numpy as np
from tvm.relax import Expr, op

from tvm_cmsis_ext.importers.nchw import indexing, operators, resizing, sliding
from tvm_cmsis_ext.importers.nchw.sliding import Pair, Slide
from tvm_cmsis_ext.importers.nnef.node import Converter, NnefNode
from tvm_cmsis_ext.relax.expressions import shape_of
from tvm_cmsis_ext.relax.rewriting import floats

_NUMPY_MODES = {
    "constant": "constant",
    "replicate": "edge",
    "reflect": "reflect",
    "reflect-even": "symmetric",
}
_UPSAMPLING = {"symmetric": "half_pixel", "asymmetric": "asymmetric", "aligned": "align_corners"}


def _padded(data: Expr, widths: Sequence[Pair], border: str, value: float = 0.0) -> Expr:
    return indexing.pad(data, widths, _NUMPY_MODES[border], value)


def _window(node: NnefNode, sizes: Sequence[int], lengths: Sequence[int]) -> list[Slide]:
    """An empty padding is automatic: as TFLite's SAME over `lengths`."""
    window = sliding.slides(sizes, node["stride"], node["dilation"])
    same = [slide.same_padding(length) for slide, length in zip(window, lengths, strict=True)]
    return [slide.padded(pair) for slide, pair in zip(window, node["padding"] or same, strict=True)]


def _bordered(
    node: NnefNode, window: list[Slide], border: str, natural: Sequence[str]
) -> tuple[Expr, list[Slide]]:
    """Leaves padding to the window where the border is one that it has anyway, and applies the rest."""
    is_natural = border in natural
    widths = np.array([slide.padding for slide in window])
    left = np.maximum(widths, 0) * is_natural
    applied = [(0, 0)] * (len(node.shape) - len(window)) + list(map(tuple, (widths - left).tolist()))
    data = _padded(node.data, applied, "constant" if is_natural else border)
    return data, [slide.padded(tuple(pair)) for slide, pair in zip(window, left.tolist(), strict=True)]


def _convolution(node: NnefNode) -> Expr:
    _, weights, bias = node.inputs
    window = _window(node, shape_of(weights)[2:], node.shape[2:])
    data, window = _bordered(node, window, node["border"], natural=("constant", "ignore"))
    return sliding.convolution(data, weights, bias, window, node["groups"] or node.shape[1])


def _deconvolution(node: NnefNode) -> Expr:
    data, weights, bias = node.inputs
    window = []
    for slide, length, size in zip(
        _window(node, shape_of(weights)[2:], node.output_shape[2:]),
        node.shape[2:],
        node.output_shape[2:],
        strict=True,
    ):
        before = slide.padding[0]
        window.append(slide.padded((before, (length - 1) * slide.stride + slide.extent - before - size)))
    groups = node.output_shape[1] // shape_of(weights)[1]
    return sliding.transposed_convolution(data, weights, bias, window, groups)


def _pool(node: NnefNode) -> Expr:
    window = _window(node, node["size"], node.shape)
    is_sum = node.operation == "box" and not node["normalize"]
    border = "constant" if is_sum and node["border"] == "ignore" else node["border"]  # alike, to a sum
    data, window = _bordered(node, window, border, natural=("ignore",))
    pooled = sliding.pool(data, window, average=node.operation != "max_pool")
    return op.multiply(pooled, floats(math.prod(node["size"]))) if is_sum else pooled


def _nearest_upsample(node: NnefNode) -> Expr:
    factors = enumerate(node["factor"], start=2)
    places = {axis: np.arange(node.output_shape[axis]) // factor for axis, factor in factors}
    return resizing.resize(node.data, places, linear=False)


def _multilinear_upsample(node: NnefNode) -> Expr:
    # Resizing repeats the edge, as two of the borders do. The others get a frame of their own.
    frame = int(node["border"] in ("constant", "reflect") and node["method"] != "aligned")
    data = node.data
    if frame:
        data = _padded(data, [(0, 0)] * 2 + [(1, 1)] * len(node["factor"]), node["border"])
    places = {
        axis: frame
        + resizing.coordinates(_UPSAMPLING[node["method"]], node.shape[axis], node.output_shape[axis])
        for axis in range(2, len(node.shape))
    }
    return resizing.resize(data, places, linear=True)


def _local_response_normalization(node: NnefNode) -> Expr:
    return operators.local_response_normalization(
        node.data, node["size"], node["alpha"], node["beta"], node["bias"]
    )


CONVERTERS: dict[str, Converter] = {
    "conv": _convolution,
    "deconv": _deconvolution,
    "max_pool": _pool,
    "avg_pool": _pool,
    "box": _pool,
    "pad": lambda node: _padded(node.data, node["padding"], node["border"], node["value"]),
    "nearest_upsample": _nearest_upsample,
    "multilinear_upsample": _multilinear_upsample,
    "local_response_normalization": _local_response_normalization,
}
