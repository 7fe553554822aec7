"""`--state` and `--fix`, on a network that is to be quantized."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext import stages
from tvm_cmsis_ext.layers import Graph, State
from tvm_cmsis_ext.layers.state import Tie
from tvm_cmsis_ext.options import Options
from tvm_cmsis_ext.quantizing.network import Network


def data_ends(network: Network) -> Graph:
    """What the caller gives and gets. It has the states too, since sound is cut up otherwise for those."""
    states = (
        State(network.tensors[fed], network.tensors[output], network.initial[fed])
        for output, fed in network.states.items()
    )
    return replace(_ends(network, network.given, network.results), states=tuple(states))


def _ends(network: Network, inputs: Sequence[str], outputs: Sequence[str]) -> Graph:
    """A graph of nothing but these inputs and outputs, for the code that reads options and data."""
    given, made = (tuple(network.tensors[name] for name in side) for side in (inputs, outputs))
    return Graph(given, made, (), input_labels=tuple(inputs), output_labels=tuple(outputs))


def as_body(network: Network, carried: int) -> Network:
    """Makes a network a loop's body, whose first `carried` outputs feed its first inputs."""
    states = dict(zip(network.outputs[:carried], network.inputs[:carried], strict=True))
    zeros = {
        name: np.zeros(network.tensors[name].shape, network.tensors[name].dtype) for name in states.values()
    }
    return replace(network, states=states, initial=zeros, is_body=True)


def tied(network: Network, options: Options, declared: Sequence[Tie] = ()) -> Network:
    """The network with the state that the options and the file declare, and constants for fixed inputs."""
    ends = replace(_ends(network, network.inputs, network.outputs), ties=tuple(declared))
    feedback = stages.feedback(ends, options)
    states = {network.outputs[source]: network.inputs[place] for place, source in feedback.sources.items()}
    values = {network.inputs[place]: each for place, each in feedback.values.items()}
    initial = {name: values.pop(name) for name in states.values()}
    inputs = tuple(name for name in network.inputs if name not in values)
    return replace(network.with_constants(values), inputs=inputs, states=states, initial=initial).pruned()
