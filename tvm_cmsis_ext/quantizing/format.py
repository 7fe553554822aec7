"""What each file format provides. The methods of quantizing are written once, on top of this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.options import Options
from tvm_cmsis_ext.quantizing.network import Network, Operator, Role
from tvm_cmsis_ext.quantizing.plan import Plan

Values = Mapping[str, np.ndarray]  # by tensor
Step = Callable[[Values], Values]  # one run of a model: from its inputs to the tensors that are watched


class Format(ABC):
    runtime: str  # the name of what runs its files here
    suffix: str
    # Whether an operator's operands and result may differ in precision. If so, a weighted layer works in its
    # input's, and its sum can go through a curve unrounded. If not, an operator works in the widest of them.
    mixes_precisions: bool
    network: Network  # the float model

    @abstractmethod
    def with_quantizers(self, network: Network) -> Network:
        """Says which tensors may be rounded."""

    @abstractmethod
    def operator(self, role: Role, inputs: Sequence[str], output: str) -> Operator:
        """A new sum or product."""

    @abstractmethod
    def write(self, plan: Plan) -> bytes:
        """The model's file. Each tensor keeps its name, and holds codes if it is rounded."""

    @abstractmethod
    def load(self, plan: Plan, watched: Sequence[str]) -> Callable[[], Step]:
        """Gives what starts the model afresh."""

    def options_to_compile(self, network: Network) -> Options:
        """What the compiler must be told that the file does not say."""
        return {}

    def takes_int4(self, operator: Operator, precision: str) -> bool:
        """Whether an operator that works in this precision may have 4-bit weights."""
        # A depthwise layer has few weights, on which much depends.
        return operator.filter is not None and not operator.filter.is_depthwise

    def shares_int4_scale(self, operator: Operator) -> bool:
        """Whether an operator's 4-bit weights must have one scale for all outputs."""
        return False

    def names_of(self, operator: Operator) -> Sequence[str]:
        """What a user may call an operator, from the most telling name."""
        return operator.outputs


def harmless(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """An input that any model runs on: ones, which can divide, or for integers zeros, which can index."""
    return np.full(shape, np.dtype(dtype).kind == "f", dtype)


def stacked(runs: Iterable[Values], names: Iterable[str]) -> dict[str, np.ndarray]:
    """The named tensors of some runs, each with a leading axis of samples."""
    runs = list(runs)
    return {name: np.stack([run[name] for run in runs]) for name in names}


class Runner:
    """Runs a plan on real values, and gives real values."""

    def __init__(self, form: Format, plan: Plan, watched: Iterable[str]) -> None:
        self.plan, self.network = plan, plan.network
        self.watched = list(dict.fromkeys(watched))
        computed = [name for name in self.watched if name not in self.network.inputs]
        self.start = form.load(plan, list(dict.fromkeys([*computed, *self.network.states])))

    def __call__(self, samples: Iterable[Values]) -> Iterator[dict[str, np.ndarray]]:
        """Consecutive runs, from the initial state. A sample that holds a state starts that afresh."""
        step, states = self.start(), self.network.states
        ports = {name: self.plan.port(name) for name in self.network.inputs}
        tensors = {name: self.plan.tensor(name) for name in self.watched}
        fed = {name: ports[name].codes(values) for name, values in self.network.initial.items()}
        for sample in samples:
            inputs = fed | {name: ports[name].codes(values) for name, values in sample.items()}
            found = {**inputs, **step(inputs)}
            fed = {target: found[source].reshape(ports[target].shape) for source, target in states.items()}
            if odd := [name for name, each in tensors.items() if found[name].shape != each.shape]:
                raise ModelError(f"the shape of {odd[0]!r} depends on the data: cut the model before it")
            yield {name: tensor.real(found[name]) for name, tensor in tensors.items()}
