"""MediaPipe's transposed convolution with a bias, as its selfie segmentation models have it."""

import struct

import numpy as np
from tvm.relax import op

from tvm_cmsis_ext import custom_operator

SAME = 1


def geometry(node):
    """The strides, and the rows and columns that are cut from the result: top, left, bottom and right."""
    padding, stride_width, stride_height = struct.unpack_from("<3i", node.raw_options)
    strides, size, kernel = np.array([stride_height, stride_width]), node.shape(0)[1:3], node.shape(1)[1:3]
    cut = np.maximum(kernel - np.subtract(size, 1) % strides - 1, 0) * (padding == SAME)
    return strides.tolist(), [*(cut // 2).tolist(), *(cut - cut // 2).tolist()]


def reference(node):
    (images, weights, bias), ((down, across), (top, left, bottom, right)) = node.inputs, geometry(node)
    rows, columns = down * (images.shape[1] - 1) + 1, across * (images.shape[2] - 1) + 1
    sums = np.zeros(
        (len(images), rows + weights.shape[1] - 1, columns + weights.shape[2] - 1, len(bias)), "f4"
    )
    for y, x in np.ndindex(weights.shape[1:3]):
        sums[:, y : y + rows : down, x : x + columns : across] += images @ weights[:, y, x].T
    return sums[:, top : -bottom or None, left : -right or None] + bias


@custom_operator("Convolution2DTransposeBias", reference)
def transposed_convolution(node):
    (images, weights, bias), (strides, cut) = node.reals, geometry(node)
    sums = op.nn.conv2d_transpose(images, weights, strides, cut, data_layout="NHWC", kernel_layout="OHWI")
    return op.add(sums, bias)
