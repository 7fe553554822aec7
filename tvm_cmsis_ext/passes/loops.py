"""Rewrites of loops."""

from collections.abc import Iterator
from dataclasses import replace

from tvm_cmsis_ext.layers import Duplicate, Graph, Layer, Loop, Reshape
from tvm_cmsis_ext.layers.weighted import Dense
from tvm_cmsis_ext.passes.rewriting import Pass, each_layer
from tvm_cmsis_ext.passes.state import takes_the_end


def with_body_rewritten(loop: Loop, rewrite: Pass) -> Loop:
    # As outputs, the states keep their number and their shapes.
    outputs = loop.body.outputs
    body = rewrite(replace(loop.body, outputs=(*outputs, *(state.tensor for state in loop.body.states))))
    return replace(loop, body=replace(body, outputs=body.outputs[: len(outputs)]))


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


@each_layer
def hoist_projections(loop: Layer, graph: Graph) -> Iterator[Layer]:
    """Multiplies whole sequences before the loop, where the steps share each fetch of the weights."""
    if not isinstance(loop, Loop):
        return
    sequences, elements, layers = list(loop.inputs), list(loop.body.inputs), list(loop.body.layers)
    for index in range(len(elements)):
        while isinstance(dense := loop.body.sole_consumer(elements[index]), Dense):
            shape, quantization = (loop.steps, *dense.input.shape), dense.input.quantization
            source = replace(sequences[index], shape=shape, quantization=quantization)
            sequences[index] = dense.output.another("of every step", (loop.steps, *dense.output.shape))
            elements[index] = dense.output
            layers.remove(dense)
            yield replace(dense, inputs=(source,), output=sequences[index], label="")
    body = replace(loop.body, inputs=tuple(elements), layers=tuple(layers))
    yield replace(loop, inputs=tuple(sequences), body=body)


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
    return graph.with_layers(replaced)
