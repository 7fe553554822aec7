"""The labels and quantization of a model's inputs and outputs, which TVM's types do not hold."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from tvm_cmsis_ext.layers import (
    ArgMax,
    Fallback,
    Graph,
    IndexArithmetic,
    Layer,
    Lookup,
    Quantization,
    State,
    Tensor,
)
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.layers.state import Tie

_ATTRIBUTE = "cmsis_nn.interface"


@dataclass(frozen=True)
class Port:
    label: str
    quantization: Quantization | None = None


@dataclass(frozen=True)
class StatePort:
    """One more parameter of `main`, after the inputs, and its next value as one more result."""

    label: str
    initial: Sequence[float]  # flattened, or one value for all

    @classmethod
    def of(cls, label: str, initial: np.ndarray) -> "StatePort":
        values = initial.ravel()
        return cls(
            label, (values[:1] if values.tobytes() == values[:1].tobytes() * values.size else values).tolist()
        )

    def state(self, tensor: Tensor, following: Tensor) -> State:
        return State(
            tensor, following, np.resize(np.array(self.initial, tensor.dtype), tensor.shape), self.label
        )


@dataclass(frozen=True)
class Interface:
    """What an importer knows from the file. It travels as an attribute of the module's `main`."""

    inputs: Sequence[Port]
    outputs: Sequence[Port]
    rounding: Rounding
    states: Sequence[StatePort] = ()
    ties: Sequence[Tie] = ()

    def as_attributes(self) -> dict[str, str]:
        return {_ATTRIBUTE: json.dumps(asdict(self))}

    @classmethod
    def from_attributes(cls, attributes: Mapping[str, object] | None) -> "Interface | None":
        if attributes is None or _ATTRIBUTE not in attributes:
            return None
        fields = json.loads(str(attributes[_ATTRIBUTE]))
        for side in ("inputs", "outputs"):
            fields[side] = [
                Port(port["label"], port["quantization"] and Quantization(**port["quantization"]))
                for port in fields[side]
            ]
        states = [StatePort(**port) for port in fields.get("states", ())]
        ties = [Tie(*tie) for tie in fields.get("ties", ())]
        return cls(fields["inputs"], fields["outputs"], Rounding(fields["rounding"]), states, ties)

    def attached_to(self, mod: Any) -> Any:
        """Changes a Relax module in place."""
        mod["main"] = mod["main"].with_attr(self.as_attributes())
        return mod

    def applied_to(self, graph: Graph) -> Graph:
        def described(tensors: Sequence[Tensor], ports: Sequence[Port]) -> tuple[Tensor, ...]:
            pairs = zip(tensors, ports, strict=True)
            return tuple(replace(tensor, quantization=port.quantization) for tensor, port in pairs)

        inputs, outputs = len(self.inputs), len(self.outputs)
        carried = zip(self.states, graph.inputs[inputs:], graph.outputs[outputs:], strict=True)
        return replace(
            graph,
            inputs=described(graph.inputs[:inputs], self.inputs),
            outputs=described(graph.outputs[:outputs], self.outputs),
            states=tuple(port.state(tensor, following) for port, tensor, following in carried),
            ties=tuple(self.ties),
            input_labels=tuple(port.label for port in self.inputs),
            output_labels=tuple(port.label for port in self.outputs),
        )


def flattened(value: Any) -> tuple[Tensor, ...]:
    """The tensors of a parameter or a result, which may be tuples within tuples."""
    return (
        tuple(each for field in value for each in flattened(field)) if isinstance(value, tuple) else (value,)
    )


def rounding_of(attributes: Mapping[str, object] | None) -> Rounding:
    """The rounding of the Relax function that has these attributes."""
    interface = Interface.from_attributes(attributes)
    return interface.rounding if interface else Rounding.RELAX


def with_known_quantization(graph: Graph) -> Graph:
    """Gives each input and output the quantization with which the nearest layer reads or writes its codes."""
    known: dict[str, Quantization] = {}
    for layer in graph.layers:
        for tensor in (*layer.inputs, layer.output):
            if tensor.quantization:
                known.setdefault(tensor.name, tensor.quantization)
    carriers = list(filter(_keeps_codes, graph.layers))
    for layer in (*carriers, *reversed(carriers)):
        names = [tensor.name for tensor in (*layer.inputs, layer.output)]
        if shared := next((known[name] for name in names if name in known), None):
            known.update({name: shared for name in names if name not in known})

    def described(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(replace(tensor, quantization=known.get(tensor.name)) for tensor in tensors)

    return replace(graph, inputs=described(graph.inputs), outputs=described(graph.outputs))


def _keeps_codes(layer: Layer) -> bool:
    is_plain = layer.input.quantization is layer.output.quantization is None if layer.inputs else False
    return is_plain and not isinstance(layer, ArgMax | Fallback | IndexArithmetic | Lookup)
