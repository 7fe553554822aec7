"""A whole model as layers."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from tvm_cmsis_ext.layers.layer import Layer
from tvm_cmsis_ext.layers.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """Layers in an order that can run. Each buffer is written by one layer, or is an input or a constant."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    input_labels: tuple[str, ...] = ()  # the model's own names, where it has them: untrusted text
    output_labels: tuple[str, ...] = ()

    @cached_property
    def producers(self) -> dict[str, Layer]:
        return {layer.output.name: layer for layer in self.layers}

    @cached_property
    def consumers(self) -> dict[str, list[Layer]]:
        """The layers that read each buffer, each listed once; empty for a buffer that none reads."""
        readers: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            for name in dict.fromkeys(tensor.name for tensor in layer.inputs):
                readers[name].append(layer)
        return readers

    @cached_property
    def output_names(self) -> frozenset[str]:
        return frozenset(tensor.name for tensor in self.outputs)

    def sole_consumer(self, tensor: Tensor) -> Layer | None:
        """The one layer that reads `tensor`, if nothing else does and the caller does not either."""
        readers = self.consumers[tensor.name]
        return readers[0] if len(readers) == 1 and tensor.name not in self.output_names else None
