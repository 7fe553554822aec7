"""Rewrites of loops."""

from collections.abc import Callable
from dataclasses import replace

from tvm_cmsis_ext.layers import Duplicate, Graph, Layer, Loop, Reshape, Tensor
from tvm_cmsis_ext.layers.weighted import Dense
from tvm_cmsis_ext.passes.state import takes_the_end


def with_bodies_rewritten(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    def rewritten(layer: Layer) -> Layer:
        if not isinstance(layer, Loop):
            return layer
        # As outputs, the states keep their number and their shapes.
        outputs = layer.body.outputs
        body = rewrite(
            replace(layer.body, outputs=(*outputs, *(state.tensor for state in layer.body.states)))
        )
        return replace(layer, body=replace(body, outputs=body.outputs[: len(outputs)]))

    return replace(graph, layers=tuple(map(rewritten, graph.layers)))


def with_steps_shown(graph: Graph) -> Graph:
    """For a check: each named tensor of a loop's body becomes a sequence, and an output under that name."""
    layers, outputs = list[Layer](), list(graph.outputs)
    for layer in graph.layers:
        if not isinstance(layer, Loop) or not layer.rounding.only_at_quantizers:
            layers.append(layer)
            continue
        named = [each for each in layer.body.layers if each.label not in ("", layer.label)]
        sequences = [each.output.another("at each step", (layer.steps, *each.output.shape)) for each in named]
        first, *more = (*layer.written_sequences, *sequences, *layer.last_values)
        body = replace(layer.body, outputs=(*layer.body.outputs, *(each.output for each in named)))
        label = layer.label if first is layer.output else ""
        layers.append(replace(layer, output=first, more_outputs=tuple(more), body=body, label=label))
        for each, sequence in zip(named, sequences, strict=True):
            outputs.append(sequence.another("shown"))
            layers.append(Duplicate(inputs=(sequence,), output=outputs[-1], label=each.label))
    return replace(graph, layers=tuple(layers), outputs=tuple(outputs), output_labels=())


def hoist_projections(graph: Graph) -> Graph:
    """Multiplies whole sequences before the loop, where the steps share each fetch of the weights."""
    layers: list[Layer] = []
    for layer in graph.layers:
        while isinstance(layer, Loop) and (pair := _hoisted(layer)):
            layers.append(pair[0])
            layer = pair[1]
        layers.append(layer)
    return replace(graph, layers=tuple(layers))


def _hoisted(loop: Loop) -> tuple[Layer, Loop] | None:
    for index, element in enumerate(loop.body.inputs):
        dense = loop.body.sole_consumer(element)
        if isinstance(dense, Dense):
            source = replace(loop.inputs[index], shape=(loop.steps, *dense.input.shape))
            shape = (loop.steps, *dense.output.shape)
            products = dense.output.another("of every step", shape)
            body = replace(
                loop.body,
                inputs=_with(loop.body.inputs, index, dense.output),
                layers=tuple(layer for layer in loop.body.layers if layer is not dense),
            )
            source = replace(source, quantization=dense.input.quantization)
            return (
                replace(dense, inputs=(source,), output=products, label=""),
                replace(loop, inputs=_with(loop.inputs, index, products), body=body),
            )
    return None


def _with(tensors: tuple[Tensor, ...], index: int, tensor: Tensor) -> tuple[Tensor, ...]:
    return *tensors[:index], tensor, *tensors[index + 1 :]


def remove_unused_steps(graph: Graph) -> Graph:
    """Stops writing a sequence that nothing reads, or only where it ends in a state's last value."""
    replaced: dict[Layer, Layer] = {}
    for loop in (layer for layer in graph.layers if isinstance(layer, Loop) and layer.last_values):
        lasts = {
            state.next.name: last for state, last in zip(loop.body.states, loop.last_values, strict=True)
        }
        kept = []
        for element, sequence in zip(loop.body.outputs, loop.written_sequences, strict=True):
            cut, last = graph.sole_consumer(sequence), lasts.get(element.name)
            if cut and last and takes_the_end(cut) and cut.output.nbytes == last.nbytes:
                replaced[cut] = Reshape(inputs=(last,), output=cut.output)
            elif graph.consumers[sequence.name] or sequence.name in graph.output_names:
                kept.append((element, sequence))
        if len(kept) < len(loop.body.outputs):
            first, *more = (*(sequence for _, sequence in kept), *loop.last_values)
            body = replace(loop.body, outputs=tuple(element for element, _ in kept))
            replaced[loop] = replace(loop, output=first, more_outputs=tuple(more), body=body, label="")
    return replace(graph, layers=tuple(replaced.get(layer, layer) for layer in graph.layers))
