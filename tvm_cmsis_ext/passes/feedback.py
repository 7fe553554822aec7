"""Inputs that the caller does not give: `--state` feeds one from an output, and `--fix` gives it a value."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.layers import (
    Dequantize,
    Graph,
    Layer,
    Lookup,
    Quantize,
    Requantize,
    Reshape,
    State,
    Tensor,
)
from tvm_cmsis_ext.layers.naming import Fixes, fixed_values, position_of
from tvm_cmsis_ext.layers.state import Tie
from tvm_cmsis_ext.passes.unused import remove_unused_layers
from tvm_cmsis_ext.passes.views import remove_reshapes

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Feedback:
    """What becomes of the inputs of `own`, by their positions."""

    own: Graph
    sources: Mapping[int, int]  # the output that feeds each
    values: Mapping[int, np.ndarray]  # the first of a fed input, and the only one of a fixed input

    @classmethod
    def of(cls, own: Graph, state: Mapping[Any, Any], fix: Fixes) -> "Feedback":
        inputs, outputs = _labels(own.input_labels, own.inputs), _labels(own.output_labels, own.outputs)
        given = [Tie(*pair) for pair in state.items()]
        fixed = {position_of(key, inputs, "input"): value for key, value in fix.items()}
        named = [*fixed, *(position_of(tie.input, inputs, "input") for tie in given)]
        if twice := [at for at in named if named.count(at) > 1]:
            raise Error(f"--state and --fix can set input {inputs[twice[0]] or twice[0]!r} only once")
        initial = {position_of(tie.input, inputs, "input"): tie.initial for tie in own.ties}
        keys = {position_of(tie.input, inputs, "input"): tie.output for tie in (*own.ties, *given)}
        sources = {at: position_of(key, outputs, "output") for at, key in keys.items() if at not in fixed}
        values = {
            at: fixed_values(fixed[at], own.inputs[at].dtype, own.inputs[at].shape, inputs[at])
            for at in fixed
        }
        for at, source in sources.items():
            port, output = own.inputs[at], own.outputs[source]
            if not are_alike(output, port):
                raise Error(
                    f"--state: output {outputs[source] or source!r} is {output.dtype} {output.shape}, "
                    f"but input {inputs[at] or at!r} is {port.dtype} {port.shape}"
                )
            reals = np.resize(np.array(initial.get(at) or 0, np.float32), port.shape)
            values[at] = port.codes(reals, ties_to_even=False).astype(port.dtype)
        return cls(own, sources, values)

    @property
    def _hidden_outputs(self) -> set[int]:
        """The outputs that are state, unless the model has no other."""
        fed = set(self.sources.values())
        return fed if len(fed) < len(self.own.outputs) else fed - {0}

    def visible_inputs(self, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(item for at, item in enumerate(items) if at not in self.values)

    def visible_outputs(self, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(item for at, item in enumerate(items) if at not in self._hidden_outputs)

    def graph(self, shows_state: bool = False) -> Graph:
        """The model with its state and constants. If it `shows_state`, it keeps all of its outputs."""
        if not self.values:
            return self.own
        graph = remove_reshapes(self.own)
        for at, values in self.values.items():
            port, label = graph.inputs[at], _labels(graph.input_labels, graph.inputs)[at]
            if at in self.sources:
                graph = _with_state(graph, State(port, graph.outputs[self.sources[at]], values, label))
            else:
                constant = Reshape(inputs=(port.another("fixed", data=values),), output=port)
                graph = replace(graph, layers=(constant, *graph.layers))
        inputs, labels = self.visible_inputs(graph.inputs), self.visible_inputs(graph.input_labels)
        graph = replace(graph, inputs=inputs, input_labels=labels, ties=())
        if not shows_state:
            outputs, labels = self.visible_outputs(graph.outputs), self.visible_outputs(graph.output_labels)
            graph = replace(graph, outputs=outputs, output_labels=labels)
        return remove_unused_layers(remove_reshapes(graph))

    def as_in_file(
        self, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray], shown: Sequence[np.ndarray]
    ) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Consecutive samples of all the file's inputs and outputs. `shown` is what a graph with all gave."""
        given, computed, count = iter(inputs), iter(outputs), len(outputs[0])

        def hidden(at: int) -> np.ndarray:
            port, first = self.own.inputs[at], self.values[at]
            if at not in self.sources:
                return np.stack([first] * count)
            values, output = shown[self.sources[at]], self.own.outputs[self.sources[at]]
            if conversion := _conversion(output, port):
                values = conversion.evaluate(values).astype(port.dtype)
            return np.stack([first, *values.reshape(count, *port.shape)[:-1]])

        return (
            [hidden(at) if at in self.values else next(given) for at in range(len(self.own.inputs))],
            [
                shown[at] if at in self._hidden_outputs else next(computed)
                for at in range(len(self.own.outputs))
            ],
        )


def are_alike(output: Tensor, port: Tensor) -> bool:
    """Whether an output could feed an input. Axes of length 1 do not count."""
    first, second = ([length for length in tensor.shape if length > 1] for tensor in (output, port))
    return output.dtype == port.dtype and first == second


def _labels(labels: Sequence[str], ports: Sequence[Tensor]) -> Sequence[str]:
    return labels or [""] * len(ports)


def _conversion(output: Tensor, port: Tensor) -> Layer | None:
    """Converters give a state's two ends their own scales."""
    if not output.quantization or not port.quantization or output.quantization == port.quantization:
        return None
    return Requantize(inputs=(output,), output=port.another("next", output.shape)).checked()


def _with_state(graph: Graph, state: State) -> Graph:
    port, writer = state.tensor, graph.producers.get(state.next.name)
    layers = graph.layers
    if conversion := _conversion(state.next, port):
        layers, state = (*layers, conversion), replace(state, next=conversion.output)
    elif isinstance(writer, Dequantize) and writer.input.data is None and not state.initial.any():
        # The state of a quantized model with float ends is kept as its codes.
        codes = writer.input.another("as state", port.shape)
        state = replace(state, tensor=codes, next=writer.input, initial=codes.codes(state.initial))
        readers = (
            _from_codes(each, codes) if each in graph.consumers[port.name] else each for each in layers
        )
        layers = (Dequantize(inputs=(codes,), output=port), *readers)
    return replace(graph, layers=layers, states=(*graph.states, state))


def _from_codes(reader: Layer, codes: Tensor) -> Layer:
    """A reader of a state's real values. One that quantizes them again needs no floats."""
    output = reader.output
    if isinstance(reader, Quantize) and (output.dtype, output.quantization) == (
        codes.dtype,
        codes.quantization,
    ):
        return Reshape(inputs=(codes,), output=output)
    if isinstance(reader, Quantize) and codes.itemsize == 1:
        table = reader.evaluate(codes.real(np.arange(256) + codes.limits.low))
        return Lookup(inputs=(replace(codes, shape=output.shape),), output=output, table=table)
    return reader
