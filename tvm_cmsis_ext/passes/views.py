"""Rewrites that only change how a buffer is viewed."""

from collections.abc import Iterator
from dataclasses import replace

from tvm_cmsis_ext.layers import Graph, Layer, Reshape, Tensor, Transpose, WindowLayer
from tvm_cmsis_ext.layers.weighted import Convolution, Dense
from tvm_cmsis_ext.passes.rewriting import each_layer, each_pair


def remove_reshapes(graph: Graph) -> Graph:
    """Points the readers of each reshape at its input's buffer."""
    sources: dict[str, Tensor] = {}

    def resolved(tensor: Tensor) -> Tensor:
        source = sources.get(tensor.name)
        if source is None:
            return tensor
        return replace(tensor, name=source.name, data=source.reshaped(tensor.shape).data)

    layers = []
    for layer in graph.layers:
        inputs = tuple(map(resolved, layer.inputs))
        if isinstance(layer, Reshape):
            sources[layer.output.name] = inputs[0]
        else:
            layers.append(layer if inputs == layer.inputs else replace(layer, inputs=inputs))
    states = tuple(replace(state, next=resolved(state.next)) for state in graph.states)
    return replace(graph, layers=tuple(layers), outputs=tuple(map(resolved, graph.outputs)), states=states)


@each_pair
def merge_transposes(first: Layer, second: Layer) -> Layer | None:
    """Makes one transpose of two in a row, as of a key that is turned for its product and turned back.

    A reshape between them may do no more than add or drop a 1.
    """
    if not isinstance(first, Transpose) or not isinstance(second, Transpose):
        return None
    given, taken = ([axis for axis, n in enumerate(x.shape) if n > 1] for x in (first.output, second.input))
    if [first.output.shape[axis] for axis in given] != [second.input.shape[axis] for axis in taken]:
        return None
    origins = {axis: first.axes[earlier] for earlier, axis in zip(given, taken, strict=True)}
    order = [origins[axis] for axis in second.axes if axis in origins]
    if order == sorted(order):
        return Reshape(inputs=first.inputs, output=second.output)
    # The output keeps its shape, so its axes of length 1 stay where they are.
    places = dict(
        zip(sorted(order), (place for place, axis in enumerate(second.axes) if axis in origins), strict=True)
    )
    axes = tuple(
        places[origins[axis]] if axis in origins else place for place, axis in enumerate(second.axes)
    )
    shape = tuple(second.output.shape[axes.index(axis)] for axis in range(len(axes)))
    return replace(second, inputs=(replace(second.input, name=first.input.name, shape=shape),), axes=axes)


@each_layer
def stand_sequences_upright(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Views a 1 x W image as W x 1, the same bytes, so that each step is a row that can be streamed."""
    if not isinstance(layer, WindowLayer):
        return
    is_one_row = layer.input.shape[1] == layer.output.shape[1] == layer.window.kernel[0] == 1
    if not is_one_row or layer.window.padding.top:
        return

    def turned(tensor: Tensor) -> Tensor:
        images, _, width, channels = tensor.shape
        return replace(tensor, shape=(images, width, 1, channels))

    window = layer.window.transposed()
    if isinstance(layer, Convolution):
        layer = replace(layer, weights=layer.weights.swapaxes(1, 2))
    yield replace(layer, inputs=(turned(layer.input),), output=turned(layer.output), window=window)


@each_layer
def unflatten_dense_inputs(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Shows a dense layer the rows of the image that it flattens, so that it can take them as they come."""
    producer = graph.producers.get(layer.input.name) if isinstance(layer, Dense) else None
    if producer and layer.output.size == layer.output.channels:
        yield replace(layer, inputs=(replace(layer.input, shape=producer.output.shape),))
