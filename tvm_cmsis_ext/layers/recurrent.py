"""TFLM's integer recurrent operators, and the layers that passes break them into."""

import math
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers.elementwise import Multiply
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.layer import Layer, rule
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.rules import ScaledLayer, beyond
from tvm_cmsis_ext.layers.state import Remembering
from tvm_cmsis_ext.layers.tensor import Interval, Quantization, Tensor
from tvm_cmsis_ext.layers.unary import Logistic, Tanh
from tvm_cmsis_ext.layers.weighted import FullyConnected

GATES = ("input", "forget", "output", "cell")  # in this order, the three sigmoids lie side by side
GATE_SUM = Tensor("", (), "int16", Quantization(2.0**-12, 0))
_GATE = Tensor("", (), "int16", Quantization(2.0**-15, 0))
_SIGMOID = Interval(0, 2**15 - 1)


class Projection(NamedTuple):
    """The constants of a dense layer inside a recurrent one."""

    weights: np.ndarray
    bias: np.ndarray
    rescale: Rescale

    def layer(self, source: Tensor, output: Tensor) -> FullyConnected:
        return FullyConnected(inputs=(source,), output=output, activation=output.limits, **self._asdict())

    def offence(self) -> str | None:
        if self.weights.dtype != np.int8:
            return f"{self.weights.dtype} weights"
        return beyond(2.0 ** (int(self.rescale.shifts.max()) - 1), 7 if self.bias.dtype == np.int64 else 30)


class LstmGates(Layer):
    """An LSTM's gates, from the input's and the hidden state's shares of their sums."""

    @staticmethod
    def gate(name: str, first: Formula, second: Formula) -> Formula:
        curve = (Tanh if name == "cell" else Logistic)(inputs=(GATE_SUM,), output=_GATE)
        return curve.formula((first + second).clamp(GATE_SUM.limits))


class LstmCell(Remembering):
    """One step of an LSTM: from its gates and its cell state, to the hidden state and the next cell state."""

    cell_limits: Interval

    @property
    def cell_exponent(self) -> int:
        return round(math.log2(self.inputs[1].scale))

    @property
    def products(self) -> tuple[Multiply, Multiply, Multiply]:
        """What is kept of the cell state, what is added to it, and the hidden state."""
        cell = self.inputs[1]
        kept, added, hidden = (
            Multiply(inputs=(_GATE, factor), output=output, activation=output.limits)
            for factor, output in ((cell, cell), (_GATE, cell), (_GATE, self.output))
        )
        return kept, added, hidden

    def kept(self, forget: Formula, cell: Formula) -> Formula:
        return self.products[0].formula(forget.known_within(_SIGMOID), cell)

    def next_cell(self, kept: Formula, admit: Formula, candidate: Formula) -> Formula:
        added = self.products[1].formula(admit.known_within(_SIGMOID), candidate)
        return (kept + added).clamp(self.cell_limits)

    def squashed(self, cell: Formula) -> Formula:
        source = Tensor("", (), "int16", Quantization(2.0**self.cell_exponent, 0))
        return Tanh(inputs=(source,), output=_GATE).formula(cell).known_within(_GATE.limits)

    def hidden(self, reveal: Formula, squashed: Formula) -> Formula:
        return self.products[2].formula(reveal.known_within(_SIGMOID), squashed)


class Lstm(ScaledLayer):
    """An LSTM with 16-bit gates, from a sequence and its hidden and cell states to the same three."""

    of_input: Projection  # their channels are those of each of the `GATES` in turn
    of_hidden: Projection
    cell_limits: Interval
    is_time_major: bool

    @property
    def steps(self) -> int:
        return self.input.shape[0 if self.is_time_major else 1]

    @property
    def batch(self) -> int:
        return self.input.shape[1 if self.is_time_major else 0]

    @property
    def macs(self) -> int:
        return self.steps * self.batch * (self.of_input.weights.size + self.of_hidden.weights.size)

    @property
    def overwrites(self) -> dict[int, int]:
        return {1: 1, 2: 2}

    @property
    def is_usual(self) -> bool:
        """Whether CMSIS-NN could take it: the cell state is clipped, and has a scale that converters give."""
        return self.cell_limits.low == -self.cell_limits.high and 2**-12 <= self.inputs[2].scale <= 2**-9

    def cell(self, gates: Tensor, cell: Tensor, hidden: Tensor, next_cell: Tensor) -> LstmCell:
        return LstmCell(
            inputs=(gates, cell), output=hidden, more_outputs=(next_cell,), cell_limits=self.cell_limits
        )

    @rule
    def types_suit(self) -> str | None:
        """The cell state is int16. The rest is int8 with an int32 bias, or int16 with an int64 bias."""
        types = (*(tensor.dtype for tensor in (self.output, *self.inputs)), self.of_input.bias.dtype.name)
        allowed = ("int8",) * 3 + ("int16", "int32"), ("int16",) * 4 + ("int64",)
        return None if types in allowed else ", ".join(types)

    @rule
    def int16_is_symmetric(self) -> str | None:
        """int16 tensors have zero point 0."""
        points = (tensor.zero_point for tensor in self.inputs if tensor.dtype == "int16")
        return next((f"zero point {point}" for point in points if point), None)

    @rule
    def scales_are_in_range(self) -> str | None:
        """Weights are int8, the gates' sums can be scaled as a dense layer's, and the states' scales lie
        between 2^-20 and 2."""
        scales = (f"scale {each.scale:g}" for each in self.inputs[1:] if not 2**-20 <= each.scale <= 2)
        return self.of_input.offence() or self.of_hidden.offence() or next(scales, None)


class TimeFilter(Remembering):
    """Moves one new value into each filter's memory, and weighs the memories of each unit's filters.

    From the new values and the memory, which is (batch, filters, time), to the output and the next memory.
    """

    weights: np.ndarray  # (filters, time), of the memory's type
    bias: np.ndarray
    rescale: Rescale

    @property
    def macs(self) -> int:
        return self.inputs[1].size


class Svdf(TimeFilter, ScaledLayer):
    """A dense layer whose outputs are filtered over time, with an 8-bit or 16-bit memory."""

    features: Projection

    @property
    def macs(self) -> int:
        return self.input.shape[0] * (self.features.weights.size + self.weights.size)

    @property
    def is_usual(self) -> bool:
        """Whether CMSIS-NN could take it: the memory has zero point 0, as converters give it."""
        return not self.inputs[1].zero_point

    @rule
    def types_suit(self) -> str | None:
        """Input and output are int8, the bias is int32, and the memory and its weights are both int8, or
        both int16 with zero point 0."""
        memory = self.inputs[1]
        types = (
            self.input.dtype,
            self.output.dtype,
            self.bias.dtype.name,
            memory.dtype,
            self.weights.dtype.name,
        )
        allowed = [("int8", "int8", "int32", each, each) for each in ("int8", "int16")]
        if memory.dtype == "int16" and memory.zero_point:
            return f"zero point {memory.zero_point}"
        return None if types in allowed else ", ".join(types)

    @rule
    def scales_are_in_range(self) -> str | None:
        """The feature weights are int8, and neither rescaling reaches 2^30."""
        return self.features.offence() or beyond(2.0 ** (int(self.rescale.shifts.max()) - 1), 30)
