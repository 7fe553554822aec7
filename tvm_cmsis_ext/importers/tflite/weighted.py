"""Convolutions and matrix products. Each function returns real values, which the converter quantizes."""

from typing import Any

from tvm import relax

from tvm_cmsis_ext.importers.tflite import reading
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.relax import qdq


def convolution(node: RelaxNode) -> relax.Expr:
    layer = reading.convolution_of(node)
    images = node.real() if layer.unit_axis is None else relax.op.expand_dims(node.real(), layer.unit_axis)
    sums = qdq.conv2d(images, node.weights(layer.to_ohwi, 0), layer.window, layer.groups)
    return _finished(node, sums, layer.filters, layer.options)


def transposed_convolution(node: RelaxNode) -> relax.Expr:
    options = node.operator.options("TransposeConvOptions")
    window, spare = reading.transposed_window(node, options)
    geometry = (window.stride, tuple(window.padding), spare, window.dilation, 1)
    if node.is_quantized or node.array_of(node.tensor(1)) is not None:
        sums = relax.op.nn.conv2d_transpose(
            node.real(2), node.weights((0, 1, 2, 3), 0), *geometry, "NHWC", "OHWI"
        )
    else:  # no layer takes it, and TVM compiles no other layout
        planes, weights = relax.op.permute_dims(node.real(2), [0, 3, 1, 2]), node.weights((3, 0, 1, 2), 1)
        planes = relax.op.nn.conv2d_transpose(planes, weights, *geometry, "NCHW", "IOHW")
        sums = relax.op.permute_dims(planes, [0, 2, 3, 1])
    return _finished(node, sums, node.shape(1)[0], options, source=2, bias=3)


def fully_connected(node: RelaxNode) -> relax.Expr:
    options = node.operator.options("FullyConnectedOptions")
    shape = reading.vectors_shape(node, options)
    vectors = node.real() if shape == node.shape() else relax.op.reshape(node.real(), shape)
    return _finished(node, relax.op.matmul(vectors, node.weights((1, 0), 1)), node.shape(1)[0], options)


def batch_matmul(node: RelaxNode) -> relax.Expr:
    options = node.operator.options("BatchMatMulOptions")
    factors = []
    for position, is_adjoint in enumerate((options.AdjX(), options.AdjY())):
        *batch, rows, columns = range(len(node.shape(position)))
        factor = node.real(position)
        factors.append(relax.op.permute_dims(factor, [*batch, columns, rows]) if is_adjoint else factor)
    return relax.op.matmul(*factors)


def _finished(
    node: RelaxNode, sums: relax.Expr, channels: int, options: Any, source: int = 0, bias: int = 2
) -> relax.Expr:
    """Adds the bias and the fused activation. `source` and `bias` are positions among the inputs."""
    if node.is_quantized:  # as TFLM does, this ignores the bias's own scale
        codes = reading.bias_codes(node, options, channels, bias)
        sums = relax.op.add(
            sums, qdq.bias(codes, node.tensor(source).quantization.scale, node.tensor(1).scales)
        )
    elif node.has_input(bias):
        sums = relax.op.add(sums, node.input(bias))
    return qdq.clip(sums, *reading.activation_bounds(options.FusedActivationFunction()))
