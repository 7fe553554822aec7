"""Rewrites that only change how a buffer is viewed."""

from dataclasses import replace

from tvm_cmsis_ext.layers import Graph, Reshape, Tensor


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
            layers.append(replace(layer, inputs=inputs))
    return replace(graph, layers=tuple(layers), outputs=tuple(map(resolved, graph.outputs)))
