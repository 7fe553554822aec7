"""Rewrites that only change how a buffer is viewed."""

from dataclasses import replace

from tvm_cmsis_ext.layers import Graph, Layer, Reshape, Tensor, Transpose, WindowLayer
from tvm_cmsis_ext.layers.weighted import Convolution, Dense


def remove_reshapes(graph: Graph) -> Graph:
    """Points the readers of each reshape at its input's buffer."""
    sources: dict[str, Tensor] = {}

    def resolved(tensor: Tensor) -> Tensor:
        source = sources.get(tensor.name)
        if source is None:
            return tensor
        data = None if source.data is None else source.data.reshape(tensor.shape)
        return replace(tensor, name=source.name, data=data)

    layers = []
    for layer in graph.layers:
        inputs = tuple(map(resolved, layer.inputs))
        if isinstance(layer, Reshape):
            sources[layer.output.name] = inputs[0]
        else:
            layers.append(layer if inputs == layer.inputs else replace(layer, inputs=inputs))
    states = tuple(replace(state, next=resolved(state.next)) for state in graph.states)
    return replace(graph, layers=tuple(layers), outputs=tuple(map(resolved, graph.outputs)), states=states)


def merge_transposes(graph: Graph) -> Graph:
    """Makes one transpose of two in a row, as of a key that is turned for its product and turned back."""
    layers: dict[str, Layer] = {}  # by output
    for layer in graph.layers:
        before = layers.get(layer.input.name) if isinstance(layer, Transpose) else None
        if (
            isinstance(layer, Transpose)
            and isinstance(before, Transpose)
            and graph.sole_consumer(layer.input)
        ):
            layer = _merged(before, layer) or layer
        layers[layer.output.name] = layer
    return replace(graph, layers=tuple(layers.values()))


def _merged(first: Transpose, second: Transpose) -> Layer | None:
    """Two transposes as one layer; None if a reshape between them does more than add or drop a 1."""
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


def stand_sequences_upright(graph: Graph) -> Graph:
    """Views a 1 x W image as W x 1, the same bytes, so that each step is a row that can be streamed."""
    return replace(graph, layers=tuple(map(_upright, graph.layers)))


def _upright(layer: Layer) -> Layer:
    if not isinstance(layer, WindowLayer):
        return layer
    is_one_row = layer.input.shape[1] == layer.output.shape[1] == layer.window.kernel[0] == 1
    if not is_one_row or layer.window.padding.top:
        return layer

    def turned(tensor: Tensor) -> Tensor:
        images, _, width, channels = tensor.shape
        return replace(tensor, shape=(images, width, 1, channels))

    window = layer.window.transposed()
    if isinstance(layer, Convolution):
        layer = replace(layer, weights=layer.weights.swapaxes(1, 2))
    return replace(layer, inputs=(turned(layer.input),), output=turned(layer.output), window=window)


def unflatten_dense_inputs(graph: Graph) -> Graph:
    """Shows a dense layer the rows of the image that it flattens, so that it can take them as they come."""

    def unflattened(layer: Layer) -> Layer:
        producer = graph.producers.get(layer.input.name) if isinstance(layer, Dense) else None
        if producer is None or layer.output.size != layer.output.channels:
            return layer
        return replace(layer, inputs=(replace(layer.input, shape=producer.output.shape),))

    return replace(graph, layers=tuple(map(unflattened, graph.layers)))
