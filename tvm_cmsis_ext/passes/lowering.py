"""Rewrites the layers that have no kernel of their own into ones that have."""

import itertools
from collections.abc import Generator, Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import (
    BatchMatMul,
    BinaryLayer,
    Conv2D,
    Dequantize,
    FullyConnected,
    Graph,
    Layer,
    Lookup,
    Quantize,
    Sides,
    Tensor,
    Transpose,
    TransposeConv2D,
    UnaryLayer,
    Window,
)
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.movement import Interleave
from tvm_cmsis_ext.layers.pooling import AxesReduction


def lower_to_kernels(graph: Graph) -> Graph:
    return replace(graph, layers=tuple(part for layer in graph.layers for part in _lowered(layer)))


def _lowered(layer: Layer) -> Iterator[Layer]:
    if lookup := _as_lookup(layer):
        yield lookup
    elif isinstance(layer, TransposeConv2D):
        yield from _by_phases(layer)
    elif isinstance(layer, BatchMatMul):
        yield from _as_dot_products(layer)
    elif isinstance(layer, AxesReduction):
        yield from _with_neighbouring_axes(layer)
    else:
        yield layer


def _as_lookup(layer: Layer) -> Lookup | None:
    """A function of one 8-bit tensor, and perhaps of a constant that is the same everywhere, is a table."""
    if not isinstance(layer, UnaryLayer | BinaryLayer) or isinstance(layer, Lookup | Quantize | Dequantize):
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


def _by_phases(layer: TransposeConv2D) -> Iterator[Layer]:
    """The outputs at each offset within the stride are a plain convolution with some of the taps."""
    stride, phases = layer.window.stride, []
    for y, x in itertools.product(range(stride[0]), range(stride[1])):
        weights, top, bottom = _phase_taps(layer, layer.weights, 0, y)
        weights, left, right = _phase_taps(layer, weights, 1, x)
        window = Window(weights.shape[1:3], padding=Sides(top, left, bottom, right))
        shape = (layer.input.shape[0], *window.output_size(layer.input.shape[1:3]), layer.output.channels)
        phases.append(
            Conv2D(
                inputs=layer.inputs,
                output=replace(layer.output, name=f"{layer.output.name}_phase_{y}_{x}", shape=shape),
                label=layer.label,
                weights=weights,
                bias=layer.bias,
                rescale=layer.rescale,
                activation=layer.activation,
                window=window,
            )
        )
    if stride == (1, 1) and phases[0].output.shape == layer.output.shape:
        yield replace(phases[0], output=layer.output)
        return
    yield from phases
    outputs = tuple(phase.output for phase in phases)
    yield Interleave(inputs=outputs, output=layer.output, label=layer.label, stride=stride)


def _phase_taps(
    layer: TransposeConv2D, weights: np.ndarray, axis: int, phase: int
) -> tuple[np.ndarray, int, int]:
    """Along one axis: the convolution's weights, and its padding before and after."""
    window = layer.window
    places = np.arange(window.kernel[axis]) * window.dilation[axis] - window.padding[axis] - phase
    taps = np.flatnonzero(places % window.stride[axis] == 0)
    lags = places[taps] // window.stride[axis]  # output j of the phase takes tap k from input j - lag
    before = int(lags.max(initial=0))
    size = before - int(lags.min()) + 1 if len(taps) else 1
    kernel = np.zeros((size, *np.moveaxis(weights, axis + 1, 0).shape[1:]), weights.dtype)
    kernel[before - lags] = np.moveaxis(weights, axis + 1, 0)[taps]
    outputs = max(len(range(phase, layer.output.shape[axis + 1], window.stride[axis])), 1)
    after = max(outputs + size - 1 - before - layer.input.shape[axis + 1], 0)
    return np.ascontiguousarray(np.moveaxis(kernel, 0, axis + 1)), before, after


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
        weights=second.data.reshape(columns, layer.depth),
        weight_zero_point=second.zero_point,
        bias=np.zeros(columns, np.int32),
        rescale=layer.rescale,
        activation=layer.output.limits,
    )


def _with_neighbouring_axes(layer: AxesReduction) -> Iterator[Layer]:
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
    result = replace(source, name=f"{reader.output.name}_transposed", shape=shape)
    if source.data is not None:
        return replace(result, data=np.ascontiguousarray(source.data.reshape(source.shape).transpose(axes)))
    yield Transpose(inputs=(source,), output=result, label=reader.label, axes=axes)
    return result
