"""Measures what rounding one tensor alone does to the outputs, by adding its error to the float model."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.format import Format, Runner, Values, stacked
from tvm_cmsis_ext.quantizing.network import Network, Operator, Role
from tvm_cmsis_ext.quantizing.noise import Gauge, overall
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.progress import Progress, counted

# What some tensors become: an activation is rounded as the `Tensor` says, and a constant has new values.
Change = Mapping[str, Tensor | np.ndarray]
_MOST_GROUPS = 96  # to start with: more changes than this are tried several at a time


class Probe:
    def __init__(
        self,
        form: Format,
        network: Network,
        names: Collection[str],
        samples: Sequence[Values],
        gauges: Mapping[str, Gauge],
        progress: Progress,
    ) -> None:
        """`names` are the tensors that may be changed."""
        self.network, self.samples, self.gauges, self.progress = network, samples, gauges, progress
        states = {target: source for source, target in network.states.items()}
        self.places = {name: states.get(name, name) for name in network.activations(names)}
        self.exact = list(Runner(form, Plan(network), [*self.places.values(), *gauges])(samples))
        self.outputs = stacked(self.exact, gauges)
        computed = [name for name in self.places.values() if name not in network.inputs]
        constants = [name for name in names if name not in self.places]
        self.unchanged = {name: network.array(name) for name in constants}
        self.unchanged |= {
            _error_of(name): np.zeros(network.tensors[name].shape, "float32") for name in computed
        }
        self.run = Runner(form, Plan(_opened(form, network, computed, constants)), gauges)

    def __call__(self, change: Change) -> float:
        """The noise at the outputs."""
        found = stacked(self.run(self._inputs(change)), self.gauges)
        return overall([gauge(self.outputs[name], found[name]) for name, gauge in self.gauges.items()])

    def each(
        self, changes: Mapping[str, Change], slight: float, groups: int = _MOST_GROUPS
    ) -> dict[str, float]:
        """The noise of each change. A group shares a `slight` noise evenly, and is halved if it has more."""

        def shares(names: Sequence[str]) -> Iterator[tuple[str, float]]:
            noise = self({tensor: new for name in names for tensor, new in changes[name].items()})
            if noise <= slight or len(names) == 1:
                yield from ((name, noise / len(names)) for name in names)
            else:
                yield from shares(names[: len(names) // 2])
                yield from shares(names[len(names) // 2 :])

        names, size = list(changes), math.ceil(len(changes) / groups) or 1
        starts = counted("Measuring the noise of each layer", range(0, len(names), size), self.progress)
        return dict(pair for start in starts for pair in shares(names[start : start + size]))

    def _inputs(self, change: Change) -> Iterator[Values]:
        for sample, exact in zip(self.samples, self.exact, strict=True):
            inputs = {**sample, **self.unchanged}
            for name, new in change.items():
                if not isinstance(new, Tensor):
                    inputs[name] = new
                    continue
                values = exact[place := self.places[name]]
                rounded = new.real(new.codes(values))
                if place in self.network.inputs:
                    inputs[place] = rounded
                else:
                    inputs[_error_of(place)] = np.nan_to_num(rounded - values)
            yield inputs


def rounding(plan: Plan, names: Collection[str], precision: str) -> Change:
    tensors = (plan.tensor(name, precision) for name in names if name in plan.ranges)
    return {x.name: x if x.data is None else x.real(x.codes(x.data)) for x in tensors}


def _error_of(name: str) -> str:
    return f"{name} error"


def _opened(form: Format, network: Network, computed: Sequence[str], constants: Sequence[str]) -> Network:
    """The network with an input for each of the constants, and one that is added to each computed tensor."""
    tensors = {**network.tensors, **{name: replace(network.tensors[name], data=None) for name in constants}}
    changed: dict[Operator, list[Operator]] = {}
    for name in computed:
        clean, error = f"{name} clean", _error_of(name)
        tensors |= {each: replace(tensors[name], name=each) for each in (clean, error)}
        steps = changed.setdefault(network.writers[name], [network.writers[name]])
        steps[0] = steps[0].renamed({name: clean})
        steps.append(form.operator(Role.SUM, [clean, error], name))
    inputs = (*network.inputs, *constants, *map(_error_of, computed))
    return replace(network, tensors=tensors, inputs=inputs).with_operators(changed)
