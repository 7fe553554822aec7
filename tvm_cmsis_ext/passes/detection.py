"""Spares a detector the float copies of its scores and boxes, which are often its largest tensors."""

from collections.abc import Iterator
from dataclasses import replace

from tvm_cmsis_ext.layers import Dequantize, Detect, Graph, Layer, Suppress, Tensor, TopK
from tvm_cmsis_ext.passes.rewriting import each_layer


@each_layer
def detect_from_codes(layer: Layer, graph: Graph) -> Iterator[Layer]:
    def codes_of(tensor: Tensor) -> Tensor:
        producer = graph.producers.get(tensor.name)
        is_converted = isinstance(producer, Dequantize) and producer.input.data is None
        return replace(producer.input, shape=tensor.shape) if producer and is_converted else tensor

    if isinstance(layer, Detect | Suppress):
        yield replace(layer, inputs=(*map(codes_of, layer.inputs[:2]), *layer.inputs[2:]))
    elif isinstance(layer, TopK) and (codes := codes_of(layer.input)) is not layer.input:
        best = codes.another("best", layer.output.shape)  # codes are in the order of their values
        yield replace(layer, inputs=(codes,), output=best)
        yield replace(
            graph.producers[layer.input.name], inputs=(best,), output=layer.output, label=layer.label
        )
