"""Channels-first operators, as layers take them: on NHWC images."""

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.relax.expressions import operator_of, shape_of
from tvm_cmsis_ext.relax.rewriting import integers


def window_of(call: Call) -> Window:
    """The window of a channels-first pool or convolution."""
    attrs = call.attrs
    kernel = attrs.pool_size if "pool" in operator_of(call) else shape_of(call.args[1])[2:]
    return Window.of(shape_of(call.args[0])[2:], kernel, attrs.strides, attrs.dilation, attrs.padding)


def resize_images(call: Call, images: Expr) -> Expr:
    """A channels-first resize, on NHWC images."""
    attrs = call.attrs
    modes = attrs.method, attrs.coordinate_transformation_mode, attrs.rounding_method
    return op.image.resize2d(images, call.args[1], None, "NHWC", *modes)


def as_ohwi(call: Call, weights: np.ndarray) -> np.ndarray:
    """The weights of a plain or transposed convolution, I being the channels of one group."""
    if operator_of(call) == "nn.conv2d":
        return weights.transpose(0, 2, 3, 1)
    return np.concatenate(np.split(weights.transpose(1, 2, 3, 0), int(call.attrs.groups), 3))


def transposed_product(call: Call, images: Expr, filters: Expr) -> Expr:
    """A channels-first transposed convolution, of NHWC images by OHWI filters without groups."""
    window = window_of(call)
    geometry = window.stride, tuple(window.padding), integers(call.attrs.output_padding), window.dilation
    return op.nn.conv2d_transpose(images, filters, *geometry, 1, "NHWC", "OHWI")
