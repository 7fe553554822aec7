"""A whole model as layers."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tvm_cmsis_ext.layers.layer import Layer
from tvm_cmsis_ext.layers.state import State, Tie
from tvm_cmsis_ext.layers.stream import Streaming
from tvm_cmsis_ext.layers.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Graph:
    """Layers in an order that can run. One layer writes each buffer, except inputs, state and constants."""

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    layers: tuple[Layer, ...]
    input_labels: tuple[str, ...] = ()  # the model's own names, where it has them: untrusted text
    output_labels: tuple[str, ...] = ()
    states: tuple[State, ...] = ()
    ties: tuple[Tie, ...] = ()  # that the model's file declares
    stream: Streaming | None = None  # if it was made from a model of a whole window

    @property
    def whole_inputs(self) -> tuple[Tensor, ...]:
        """The inputs that the caller fills before a run. The others come from an `InputRows`."""
        return tuple(tensor for tensor in self.inputs if tensor.name not in self.producers)

    @property
    def sources(self) -> tuple[Tensor, ...]:
        """What exists as a run starts."""
        return *self.whole_inputs, *(state.tensor for state in self.states)

    @cached_property
    def producers(self) -> dict[str, Layer]:
        return {tensor.name: layer for layer in self.layers for tensor in layer.outputs}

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
        """The buffers that are read after the run: by the caller, or by the next run."""
        return frozenset(tensor.name for tensor in (*self.outputs, *(state.next for state in self.states)))

    def with_layers(self, changes: Mapping[Any, Layer | None]) -> "Graph":
        """Each layer that is a key gives way to its value, or goes if that is None."""
        return replace(self, layers=tuple(filter(None, (changes.get(each, each) for each in self.layers))))

    def sole_consumer(self, tensor: Tensor) -> Layer | None:
        """The one layer that reads `tensor`, if nothing else does, during the run or after it."""
        readers = self.consumers[tensor.name]
        return readers[0] if len(readers) == 1 and tensor.name not in self.output_names else None
