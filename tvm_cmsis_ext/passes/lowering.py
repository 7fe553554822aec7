"""Rewrites the layers that have no kernel of their own into ones that have."""

from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    BatchMatMul,
    Concatenate,
    Dequantize,
    FloatElementwise,
    FloatTransposeConv2D,
    FullyConnected,
    FullyConnectedToFloat,
    Graph,
    Layer,
    Lookup,
    PointwiseLayer,
    Quantization,
    Quantize,
    Rescale,
    Reshape,
    Select,
    Tensor,
    Tile,
    Transpose,
    TransposeConv2D,
    UnaryLayer,
)
from tvm_cmsis_ext.layers.formula import INT32, Formula
from tvm_cmsis_ext.layers.pooling import Reduction
from tvm_cmsis_ext.passes.rewriting import each_layer
from tvm_cmsis_ext.passes.transposed import as_convolutions
from tvm_cmsis_ext.passes.views import remove_reshapes

_MOST_INPUTS = 32  # each is an argument, and has loops of its own, in one stack frame


def lower_to_kernels(graph: Graph) -> Graph:
    return remove_reshapes(each_layer(lambda layer, _: _lowered(layer))(graph))


def _lowered(layer: Layer) -> Iterator[Layer]:
    if lookup := _as_lookup(layer):
        yield lookup
    elif isinstance(layer, Tile | Transpose) and layer.moves_nothing():
        yield Reshape(inputs=layer.inputs, output=layer.output)
    elif isinstance(layer, TransposeConv2D | FloatTransposeConv2D):
        yield from as_convolutions(layer)
    elif isinstance(layer, FullyConnected) and layer.input.dtype == "int16" and layer.input.zero_point:
        yield _with_zero_point_in_bias(layer)
    elif isinstance(layer, FullyConnectedToFloat) and layer.largest_sum > INT32.high:
        yield from _through_scaled_sums(layer)
    elif isinstance(layer, BatchMatMul):
        yield from _as_dot_products(layer)
    elif isinstance(layer, Reduction):
        yield from _with_neighbouring_axes(layer)
    elif isinstance(layer, Concatenate):
        yield from _in_groups(layer)
    else:
        yield layer


def _as_lookup(layer: Layer) -> Lookup | None:
    """A function of one 8-bit tensor, and perhaps of a constant that is the same everywhere, is a table."""
    if isinstance(layer, Lookup | Quantize | Dequantize | Select):
        return None
    if not isinstance(layer, UnaryLayer | PointwiseLayer):
        return None
    varying = [
        tensor for tensor in layer.inputs if tensor.data is None or tensor.data.min() < tensor.data.max()
    ]
    if len({tensor.name for tensor in varying}) != 1 or varying[0].itemsize > 1:
        return None
    if any(tensor.size != layer.output.size for tensor in varying):
        return None
    source = replace(varying[0], shape=layer.output.shape)
    code = Formula.operand(0, source.limits)
    operands = [
        code if tensor.data is None or tensor in varying else Formula.of(tensor.data.flat[0])
        for tensor in layer.inputs
    ]
    table = layer.formula(*operands).evaluate([np.arange(256) + source.limits.low]).astype(layer.output.dtype)
    return Lookup(inputs=(source,), output=layer.output, label=layer.label, table=table)


def _with_zero_point_in_bias(layer: FullyConnected) -> Layer:
    """The int16 kernels know no input zero point."""
    source = replace(layer.input, quantization=Quantization(layer.input.scale, 0))
    return replace(layer, inputs=(source,), bias=layer.folded_bias.astype(layer.bias.dtype))


def _through_scaled_sums(layer: FullyConnectedToFloat) -> Iterator[Layer]:
    """Sums that need 64 bits drop a few, since a float could not hold them anyway."""
    unit = 2.0 ** (layer.largest_sum.bit_length() - 30)
    sums = replace(layer.output.another("sums"), dtype="int32", quantization=Quantization(1, 0))
    product = FullyConnected(
        inputs=layer.inputs,
        output=sums,
        rounding=layer.rounding,
        weights=layer.weights,
        bias=np.zeros(len(layer.weights), np.int64),
        rescale=replace(Rescale.of(1 / unit), rounds_once=True),
        activation=INT32,
    )
    yield from _lowered(product)
    constants = (each.astype(np.float32) for each in (layer.gains * unit, layer.bias))
    total, gain, bias = map(Formula.operand, range(3))
    yield FloatElementwise(
        inputs=(sums, *(layer.output.another("constant", each.shape, each) for each in constants)),
        output=layer.output,
        label=layer.label,
        formula=(total * gain + bias).clamp(layer.activation),
        operators=("multiply", "add"),
    )


def _in_groups(layer: Concatenate) -> Iterator[Layer]:
    """Joins very many inputs a few at a time, and then joins those results."""
    inputs, shape, axis = list(layer.inputs), list(layer.output.shape), layer.axis
    start = 0
    while (excess := len(inputs) - _MOST_INPUTS) > 0:
        start = start if start + 1 < len(inputs) else 0
        group = slice(start, start + min(excess + 1, _MOST_INPUTS))
        shape[axis] = sum(tensor.shape[axis] for tensor in inputs[group])
        joined = layer.output.another("part", shape)
        yield replace(layer, inputs=tuple(inputs[group]), output=joined)
        inputs[group], start = [joined], start + 1
    yield replace(layer, inputs=tuple(inputs))


def _as_dot_products(layer: BatchMatMul) -> Iterator[Layer]:
    first, second = layer.inputs
    if not layer.second_is_transposed:
        rank = len(second.shape)
        second = yield from _transposed(second, (*range(rank - 2), rank - 1, rank - 2), layer)
    columns = layer.output.channels
    if second.data is None or second.dtype != "int8" or second.size != columns * layer.depth:
        yield replace(layer, inputs=(first, second), second_is_transposed=True)
        return
    yield FullyConnected(
        inputs=(first,),
        output=layer.output,
        label=layer.label,
        rounding=layer.rounding,
        weights=second.data.reshape(columns, layer.depth),
        weight_zero_point=second.zero_point,
        bias=np.zeros(columns, np.int32),
        rescale=layer.rescale,
        activation=layer.output.limits,
    )


def _with_neighbouring_axes(layer: Reduction) -> Iterator[Layer]:
    """Where a kept axis parts the reduced ones, moves those to the front."""
    shape, axes = layer.input.shape, layer.axes
    if all(axis in axes or shape[axis] == 1 for axis in range(min(axes, default=0), max(axes, default=0))):
        yield layer
        return
    order = (*axes, *(axis for axis in range(len(shape)) if axis not in axes))
    source = yield from _transposed(layer.input, order, layer)
    yield replace(layer, inputs=(source,), axes=tuple(range(len(axes))))


def _transposed(source: Tensor, axes: tuple[int, ...], reader: Layer) -> Generator[Layer, None, Tensor]:
    shape = tuple(source.shape[axis] for axis in axes)
    result = source.another("transposed", shape)
    if source.data is not None:
        return replace(result, data=np.ascontiguousarray(source.data.reshape(source.shape).transpose(axes)))
    yield Transpose(inputs=(source,), output=result, label=reader.label, axes=axes)
    return result
