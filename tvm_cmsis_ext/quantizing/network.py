"""A float model of either format, with each operator described by what quantizing may do to it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Quantization, Tensor

INT8, INT16, FLOAT = PRECISIONS = ("int8", "int16", "float32")  # from the narrowest
SHARES = {INT8: Quantization(1 / 256, -128), INT16: Quantization(1 / 32768, 0)}  # what softmax kernels give


class Role(Enum):
    WEIGHTED = auto()  # of its data, constant weights and bias, in that order
    GAIN = auto()  # ends in a constant gain and offset for each channel, its second and third operands
    RAMP = auto()  # elementwise, and f(kx) = k f(x) for k > 0, as ReLU
    FUNCTION = auto()  # elementwise, of any other shape
    SUM = auto()  # or a difference
    PRODUCT = auto()
    QUOTIENT = auto()
    MEAN = auto()  # or a sum along axes
    VIEW = auto()  # a change of shape alone
    MOVE = auto()  # moves, picks or pools the codes of its first operand, and so keeps its quantization
    SPLIT = auto()  # a move that deals out one axis among its results
    JOIN = auto()  # a concatenation
    SELECT = auto()  # of a condition, and the values where it holds and where it does not
    SOFTMAX = auto()
    TRANSFORM = auto()  # a Fourier transform
    OTHER = auto()


MOVES = (Role.VIEW, Role.MOVE, Role.SPLIT)
ELEMENTWISE = (Role.RAMP, Role.FUNCTION, Role.SUM, Role.PRODUCT)


class Filter(NamedTuple):
    """How a weighted operator reads its weights."""

    places: np.ndarray  # of the flattened weights, by group, output, input channel and tap
    scale_axis: int | None  # of the stored weights, for a scale for each output; None if they share one
    kernel: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    is_transposed: bool = False

    @property
    def inputs(self) -> int:
        return self.places.shape[0] * self.places.shape[2]

    @property
    def is_depthwise(self) -> bool:
        return bool(self.kernel) and self.places.shape[2] == 1

    def stored(self, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Puts values that are arranged like `places` back in the file's order."""
        flat = np.empty(values.size, values.dtype)
        flat[self.places.ravel()] = values.ravel()
        return flat.reshape(shape)


def places_of(shape: tuple[int, ...], order: Iterable[int], groups: int = 1) -> np.ndarray:
    """`Filter.places`, where `order` lists the weights' axes of outputs, input channels and taps."""
    places = np.arange(math.prod(shape), dtype=np.int32).reshape(shape).transpose(tuple(order))
    return places.reshape(groups, len(places) // groups, places.shape[1], -1)


class Recurrence(NamedTuple):
    """A loop takes the first states and some sequences, and gives the last states and other sequences."""

    body: "Network"  # one step: from the states and an element of each sequence, in that order, to the same
    steps: int
    is_backward: bool = False


@dataclass(frozen=True, eq=False)
class Operator:
    kind: str  # as its format calls it
    inputs: tuple[str, ...]  # empty where one is left out
    outputs: tuple[str, ...]
    node: Any  # the format's own, for its attributes
    role: Role = Role.OTHER
    axis: int = -1  # of a filter's or gain's channels, or of a join or split
    passed: Mapping[int, int] = field(default_factory=dict)  # axes that a move or mean leaves as they are
    zeros_before: Mapping[int, int] = field(default_factory=dict)  # by axis, if it only pads with zeros
    ceiling: float = math.inf  # the size at which it clamps its result, as ReLU6 does
    filter: Filter | None = None
    loop: Recurrence | None = None
    fixed: Mapping[str, Quantization] = field(default_factory=dict)  # its kernels' results, by precision

    def renamed(self, names: Mapping[str, str]) -> "Operator":
        inputs, outputs = (
            tuple(names.get(name, name) for name in side) for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)


@dataclass(frozen=True, eq=False)
class Network:
    operators: tuple[Operator, ...]
    tensors: Mapping[str, Tensor]  # constants have their data
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    rounded: frozenset[str] = frozenset()  # the tensors that may be quantized, weights aside
    states: Mapping[str, str] = field(default_factory=dict)  # the input that each of these outputs feeds
    initial: Mapping[str, np.ndarray] = field(default_factory=dict)  # of each input that is fed
    is_body: bool = False  # of a loop
    has_variables: bool = False  # it keeps state of its own from run to run

    @cached_property
    def writers(self) -> dict[str, Operator]:
        return {name: operator for operator in self.operators for name in operator.outputs}

    @cached_property
    def readers(self) -> dict[str, list[Operator]]:
        readers = defaultdict(list)
        for operator in self.operators:
            for name in dict.fromkeys(operator.inputs):
                readers[name].append(operator)
        return readers

    @cached_property
    def weighted(self) -> dict[str, list[Operator]]:
        """The operators that read each tensor of weights."""
        users = defaultdict(list)
        for operator in self.operators:
            if operator.filter:
                users[operator.inputs[1]].append(operator)
        return dict(users)

    @cached_property
    def leaders(self) -> dict[str, str]:
        """For each rounded tensor, the one whose quantization it has. Most are their own."""
        leaders = {name: self.states.get(name, name) for name in self.tensors if name in self.rounded}
        for operator in self.operators:
            if operator.role in MOVES and (source := operator.inputs[0]) in leaders:
                for name in self.rounded.intersection(operator.outputs).difference(self.states):
                    # The parts of a packed state, such as an LSTM's halves, have unlike ranges.
                    is_part = self.tensors[name].size < self.tensors[source].size
                    if not (is_part and leaders[source] in self.states.values()):
                        leaders[name] = leaders[source]
        return leaders

    @property
    def given(self) -> list[str]:
        """The inputs that a sample holds."""
        return [name for name in self.inputs if name not in self.states.values()]

    @property
    def results(self) -> list[str]:
        """The outputs that are not fed back, or else the first."""
        return [name for name in self.outputs if name not in self.states] or [self.outputs[0]]

    @cached_property
    def ports(self) -> set[str]:
        """The leaders of the inputs and outputs that the caller sees."""
        if self.is_body:
            return set()
        return {self.leaders[name] for name in (*self.given, *self.results) if name in self.rounded}

    @property
    def remembers(self) -> bool:
        return bool(self.states) or self.has_variables

    def constant(self, name: str) -> np.ndarray | None:
        return self.tensors[name].data if name in self.tensors else None

    def array(self, name: str) -> np.ndarray:
        values = self.constant(name)
        assert values is not None, name
        return values

    def filter_of(self, weights: str) -> Filter:
        window = self.weighted[weights][0].filter
        assert window
        return window

    def is_float(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].dtype == FLOAT

    def activations(self, names: Iterable[str]) -> list[str]:
        """The floats among `names` that are computed or given at run time."""
        return [name for name in names if self.is_float(name) and self.constant(name) is None]

    def sole_reader(self, name: str) -> Operator | None:
        readers = self.readers[name]
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def with_constants(self, arrays: Mapping[str, np.ndarray]) -> "Network":
        added = {name: constant(name, values) for name, values in arrays.items()}
        return replace(self, tensors={**self.tensors, **added})

    def with_operators(self, changed: Mapping[Operator, Sequence[Operator]]) -> "Network":
        """Each key gives way to its value."""
        operators = (each for operator in self.operators for each in changed.get(operator, [operator]))
        return replace(self, operators=tuple(operators)).pruned()

    def pruned(self) -> "Network":
        """The network without the tensors that nothing uses."""
        used = {*self.inputs, *self.outputs}.union(*(each.inputs + each.outputs for each in self.operators))
        tensors = {name: tensor for name, tensor in self.tensors.items() if name in used}
        return replace(self, tensors=tensors, rounded=self.rounded & tensors.keys())


def constant(name: str, values: np.ndarray) -> Tensor:
    values = np.asarray(values, FLOAT if values.dtype == np.float64 else None)
    return Tensor(name, values.shape, values.dtype.name, data=values)


def widest(precisions: Iterable[str]) -> str:
    return max(precisions, key=PRECISIONS.index, default=FLOAT)


def along(values: np.ndarray, axis: int | None, rank: int) -> np.ndarray:
    """A vector, shaped to broadcast along one axis of a tensor."""
    return values.reshape([-1 if axis is not None and each == axis % rank else 1 for each in range(rank)])
