"""A model's inputs and outputs as firmware has them: integers, and images with their channels last."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import (
    Dequantize,
    Graph,
    Layer,
    Quantize,
    Reshape,
    Tensor,
    Transpose,
    UnaryLayer,
    WindowLayer,
)
from tvm_cmsis_ext.layers.movement import Resize
from tvm_cmsis_ext.layers.products import TransposedConvolution
from tvm_cmsis_ext.layers.weighted import Dense
from tvm_cmsis_ext.passes.rewriting import each_layer
from tvm_cmsis_ext.passes.unused import remove_unused_layers
from tvm_cmsis_ext.passes.views import remove_reshapes

CHANNELS_FIRST = {3: "NCW", 4: "NCHW"}  # by rank
CHANNELS_LAST = {3: "NWC", 4: "NHWC"}


def with_layouts(graph: Graph) -> Graph:
    """Names the layout of each image at the graph's ends."""
    return replace(
        graph,
        inputs=tuple(replace(port, layout=_layout(graph, port, forward=True)) for port in graph.inputs),
        outputs=tuple(replace(port, layout=_layout(graph, port, forward=False)) for port in graph.outputs),
    )


def adapted(graph: Graph, integer_io: bool, channels_last: bool) -> Graph:
    if integer_io:
        graph = with_integers(graph)
    if channels_last:
        for index, port in enumerate(graph.inputs):
            if len(port.shape) == 4 and not port.layout:
                raise Error(f"--channels-last: no convolution or pool shows which axis of input {index} is C")
        graph = with_channels_last(graph)
    return graph


def with_integers(graph: Graph) -> Graph:
    """Drops the quantization of each input and the dequantization of each output. Other floats stay."""
    graph = remove_reshapes(graph)
    inputs, outputs = list(graph.inputs), list(graph.outputs)
    reshapes: dict[Layer, Layer] = {}
    for index, port in enumerate(inputs):
        readers = graph.consumers[port.name]
        forms = {(reader.output.dtype, reader.output.quantization) for reader in readers}
        only_quantized = len(forms) == 1 and all(isinstance(reader, Quantize) for reader in readers)
        if only_quantized and port.name not in graph.output_names:
            inputs[index] = replace(readers[0].output, name=port.name, shape=port.shape, layout=port.layout)
            reshapes |= {reader: Reshape(inputs=(inputs[index],), output=reader.output) for reader in readers}
    for index, port in enumerate(outputs):
        if isinstance(writer := graph.producers.get(port.name), Dequantize) and writer.input.data is None:
            outputs[index] = replace(writer.input, shape=port.shape, layout=port.layout)
    return _tidied(replace(graph.with_layers(reshapes), inputs=tuple(inputs), outputs=tuple(outputs)))


def with_channels_last(graph: Graph) -> Graph:
    """Transposes each channels-first image at the ends, and cancels that with the model's own transpose."""
    inputs, outputs, layers = list(graph.inputs), list(graph.outputs), list(graph.layers)
    for index, port in enumerate(inputs):
        if port.layout in CHANNELS_FIRST.values():
            inputs[index] = _as_channels_last(port)
            layers.insert(0, _transpose(inputs[index], port))
    for index, port in enumerate(outputs):
        if port.layout in CHANNELS_FIRST.values():
            outputs[index] = _as_channels_last(port)
            layers.append(_transpose(port, outputs[index]))
    graph = replace(graph, inputs=tuple(inputs), outputs=tuple(outputs), layers=tuple(layers))
    return _tidied(_cancel_transposes(remove_reshapes(graph)))


CHANGES = {"integer_io": with_integers, "channels_last": with_channels_last}  # by their options


def as_in_file(
    arrays: Sequence[np.ndarray], ports: Sequence[Tensor], own: Sequence[Tensor]
) -> list[np.ndarray]:
    """Samples of adapted inputs or outputs, in the types and layouts of the model's `own`."""
    restored = []
    for values, port, original in zip(arrays, ports, own, strict=True):
        if port.dtype != original.dtype:
            values = port.real(values)
        restored.append(np.moveaxis(values, -1, 2) if port.layout != original.layout else values)
    return restored


def _layout(graph: Graph, port: Tensor, forward: bool) -> str:
    """Follows a port to the nearest layers that take images, and sees which of its axes is their channels."""
    if (rank := len(port.shape)) not in CHANNELS_FIRST:
        return ""
    waiting, seen = [(port.name, port.shape, False)], {port.name}
    for name, shape, is_transposed in waiting:
        for layer, near, far in _neighbours(graph, name, forward):
            if isinstance(layer, WindowLayer | TransposedConvolution | Resize):
                if shape[-1] == near.channels and not is_transposed:
                    return CHANNELS_LAST[rank]
                if shape[1] == near.channels and (is_transposed or _is_one_line(shape)):
                    return CHANNELS_FIRST[rank]
            elif not isinstance(layer, Dense) and far.name not in seen:
                seen.add(far.name)
                transposes = isinstance(layer, Transpose)
                resizes = near.shape == shape and len(far.shape) == rank and not isinstance(layer, Reshape)
                grown = far.shape if resizes and not transposes and not is_transposed else shape
                waiting.append((far.name, grown, is_transposed or transposes))
    return ""


def _neighbours(graph: Graph, name: str, forward: bool) -> Iterator[tuple[Layer, Tensor, Tensor]]:
    """Each layer beside a buffer, its view of that buffer, and a tensor on its other side."""
    if forward:
        for layer in graph.consumers[name]:
            yield layer, next(tensor for tensor in layer.inputs if tensor.name == name), layer.output
    elif writer := graph.producers.get(name):
        yield from ((writer, writer.output, tensor) for tensor in writer.inputs)


def _is_one_line(shape: tuple[int, ...]) -> bool:
    """Whether a channels-first image has the same bytes in both layouts."""
    return shape[1] == 1 or max(shape[2:]) == 1


def _as_channels_last(port: Tensor) -> Tensor:
    images, channels, *space = port.shape
    shape = images, *space, channels
    return replace(port.another("channels last", shape), layout=CHANNELS_LAST[len(shape)])


def _transpose(source: Tensor, target: Tensor) -> Layer:
    layer = Transpose(inputs=(source,), output=target, axes=tuple(map(source.layout.index, target.layout)))
    return Reshape(inputs=(source,), output=target) if layer.moves_nothing() else layer


@each_layer
def _cancel_transposes(last: Layer, graph: Graph) -> Iterator[Layer]:
    """Where a transpose undoes an earlier one, only the elementwise layers between the two are needed."""
    if not isinstance(last, Transpose):
        return
    between: list[Layer] = []
    first = graph.producers.get(last.input.name)
    while isinstance(first, UnaryLayer):
        between.insert(0, first)
        first = graph.producers.get(first.input.name)
    if not isinstance(first, Transpose):
        return
    places = moved = np.arange(last.input.size)
    for transpose in (first, last):
        moved = transpose.evaluate(moved.reshape(transpose.input.shape)).ravel()
    if not np.array_equal(places, moved):
        return
    source, shape = first.input, last.output.shape
    for layer in between:
        output = layer.output.another("untransposed", shape)
        yield replace(layer, inputs=(replace(layer.input, name=source.name, shape=shape),), output=output)
        source = output
    yield Reshape(inputs=(source,), output=last.output)


def _tidied(graph: Graph) -> Graph:
    return remove_unused_layers(remove_reshapes(graph))
