"""Makes each input the output of a layer, so that the planner can stream it like any other tensor."""

from dataclasses import replace

from tvm_cmsis_ext.layers import Graph, InputRows, Layer


def read_inputs_by_rows(graph: Graph) -> Graph:
    """Reads each input just before its first use, and in that view: a flat input may be an image there."""
    unread = {tensor.name: index for index, tensor in enumerate(graph.inputs)}
    labels = dict(enumerate(graph.input_labels))
    layers: list[Layer] = []
    for layer in (*graph.layers, None):
        for tensor in layer.inputs if layer else graph.inputs:
            if (index := unread.pop(tensor.name, None)) is not None:
                view = tensor if tensor.nbytes == graph.inputs[index].nbytes else graph.inputs[index]
                layers.append(InputRows(inputs=(), output=view, index=index, label=labels.get(index, "")))
        layers += [layer] if layer else []
    return replace(graph, layers=tuple(layers))
