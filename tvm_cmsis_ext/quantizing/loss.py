"""What quantizing cost, on samples that it was not fitted to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.data import labels as label_data
from tvm_cmsis_ext.data.labels import Score
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.format import Format, Runner, Values, stacked
from tvm_cmsis_ext.quantizing.noise import Gauge, Noise, decibels, overall
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.spans import spans_of

_RUINOUS_NOISE, _RUINOUS_POINTS = 0.25, 10  # either ruins a model
_SLIGHT_NOISE = 0.03  # classes that change with less than this were all but tied
_FAINTEST = 1e-6  # a tensor below this is float32's own noise, as the mean of centred values is


class Loss(NamedTuple):
    noises: list[Noise]  # of each output
    agreement: Score | None  # on the class; None if the first output is a single number
    float_accuracy: Score | None
    accuracy: Score | None

    @property
    def points(self) -> float:
        """Lost accuracy, or without labels lost agreement. Without classes, the noise in percent."""
        if self.accuracy and self.float_accuracy:
            return 100 * (self.float_accuracy.hits - self.accuracy.hits) / self.accuracy.total
        if self.agreement:
            return 100 * (self.agreement.total - self.agreement.hits) / self.agreement.total
        return 100 * overall(self.noises)

    @property
    def is_ruin(self) -> bool:
        noise = overall(self.noises)
        return noise > _RUINOUS_NOISE or (noise > _SLIGHT_NOISE and self.points > _RUINOUS_POINTS)


def judge(
    form: Format,
    samples: Sequence[Values],
    labels: np.ndarray | None,
    first: Tensor,
    gauges: Mapping[str, Gauge],
) -> Callable[[Plan], Loss]:
    """Gives what compares a plan with the float model as it was given.

    `first` is the first output, with the layout that says where its classes lie.
    """
    exact = stacked(Runner(form, Plan(form.network), gauges)(samples), gauges)
    before = label_data.predicted(exact[first.name], first)

    @cache
    def loss_of(plan: Plan) -> Loss:
        found = stacked(Runner(form, plan, gauges)(samples), gauges)
        noises = [gauge(exact[name], found[name]) for name, gauge in gauges.items()]
        after = label_data.predicted(found[first.name], first)
        if labels is None or (labels == label_data.UNJUDGED).all():
            return Loss(noises, Score.of(after, before) if first.size > 1 else None, None, None)
        wanted = labels.ravel()
        return Loss(noises, Score.of(after, before), Score.of(before, wanted), Score.of(after, wanted))

    return loss_of


class LayerLoss(NamedTuple):
    """Ratios of signal to noise, in dB."""

    operator: str
    label: str  # untrusted text
    before: float  # of its noisiest input; infinite if they are exact
    after: float
    at_outputs: float  # if nothing but this layer's weights and result were rounded
    precision: str  # of its result
    weights: str | None


def layer_losses(
    form: Format, plan: Plan, added: Mapping[str, float], samples: Sequence[Values]
) -> list[LayerLoss]:
    """The inputs and layers, in order. `added` is the outputs' noise from each leader and weights."""
    network = plan.network
    names = network.activations(sorted(network.rounded))
    noises = _noises(Runner(form, Plan(network), names)(samples), Runner(form, plan, names)(samples))

    def loss(kind: str, label: str, sources: Iterable[str], result: str, weights: Sequence[str]) -> LayerLoss:
        before = max((noises.get(name, 0) for name in sources), default=0)
        own = added.get(result, 0) + sum(added.get(name, 0) / len(network.weighted[name]) for name in weights)
        dtype = next(
            (plan.weights[name].dtype if name in plan.weights else "float32" for name in weights), None
        )
        after = noises.get(result, 0)
        return LayerLoss(
            kind, label, decibels(before), decibels(after), decibels(own), plan.precision(result), dtype
        )

    losses = [loss("Input", name, (), name, ()) for name in network.inputs if name in network.rounded]
    for span in spans_of(network):
        weights = [operator.inputs[1] for operator in span.weighted]
        for result in span.results:
            if result in plan.ranges or weights:
                label = form.names_of(span.main)[0] if len(span.results) == 1 and weights else result
                losses.append(loss(span.main.kind, label, span.sources, result, weights))
    return losses


def _noises(exact_runs: Iterable[Values], rounded_runs: Iterable[Values]) -> dict[str, float]:
    """Each tensor's noise in the typical sample, as a share of its energy."""
    shares: dict[str, list[float]] = {}
    for exact, rounded in zip(exact_runs, rounded_runs, strict=True):
        for name, values in exact.items():
            if _FAINTEST < abs(values).max(initial=0) < np.inf:
                error = np.square(values - rounded[name], dtype=float).sum()
                shares.setdefault(name, []).append(error / np.square(values, dtype=float).sum())
    return {name: float(np.median(each)) for name, each in shares.items()}
