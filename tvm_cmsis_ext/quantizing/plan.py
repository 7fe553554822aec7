"""All that a format needs to know to write a network quantized."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Quantization, Tensor
from tvm_cmsis_ext.quantizing.network import FLOAT, Network, Operator, Role

Ranges = Mapping[str, Mapping[str, Quantization]]  # of each leader, by precision


class Weights(NamedTuple):
    codes: np.ndarray  # int8, in the file's order
    scales: np.ndarray  # one for each output, or one for all
    dtype: str
    biases: Mapping[str, np.ndarray]  # by name: real values, corrected for the weights' mean error


@dataclass(frozen=True, eq=False)
class Plan:
    """A network's precisions, ranges and weights. With no precisions, it is the float model."""

    network: Network
    precisions: Mapping[str, str] = field(default_factory=dict)  # of each leader
    ranges: Ranges = field(default_factory=dict)
    weights: Mapping[str, Weights] = field(default_factory=dict)
    bodies: Mapping[str, "Plan"] = field(default_factory=dict)  # of the loops in integers, by first result
    float_io: bool = False

    def body(self, operator: Operator) -> "Plan":
        assert operator.loop
        return self.bodies.get(operator.outputs[0]) or Plan(operator.loop.body)

    def precision(self, name: str) -> str:
        return self.precisions.get(self.network.leaders.get(name, ""), FLOAT)

    def tensor(self, name: str, precision: str | None = None) -> Tensor:
        """A tensor as the quantized model has it, or as it would be in another precision."""
        tensor, precision = self.network.tensors[name], precision or self.precision(name)
        if precision == FLOAT or name not in self.network.rounded:
            return tensor
        leader = self.network.leaders[name]
        writer, reader = self.network.writers.get(leader), self.network.sole_reader(leader)
        is_joined = reader and reader.role is Role.JOIN and self.precision(reader.outputs[0]) == precision
        if reader and is_joined and not (writer and writer.fixed) and leader not in self.network.inputs:
            quantization = self.tensor(reader.outputs[0]).quantization  # so that joining is a copy
        else:
            quantization = self.ranges[leader][precision]
        return replace(tensor, dtype=precision, quantization=quantization)

    def port(self, name: str) -> Tensor:
        """An input or output as the caller sees it."""
        is_state = name in self.network.states or name in self.network.states.values()
        return self.tensor(name, FLOAT if self.float_io and not is_state else None)

    def bias(self, operator: Operator, source: Tensor, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """The codes and scales of the bias of an operator that reads `source`."""
        weights = self.weights[operator.inputs[1]]
        scales = np.float32(source.scale) * weights.scales
        codes = np.rint(weights.biases[operator.inputs[2]].astype(np.float64) / scales)
        return codes.clip(-np.iinfo(dtype).max, np.iinfo(dtype).max).astype(dtype), scales
