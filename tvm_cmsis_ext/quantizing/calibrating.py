"""Fits a network's factors, ranges and weights to its data, and measures the noise of each."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.quantizing import weights, widening
from tvm_cmsis_ext.quantizing.channels import Channels
from tvm_cmsis_ext.quantizing.curves import Curve, curves_of, with_open_curves
from tvm_cmsis_ext.quantizing.equalizing import equalized
from tvm_cmsis_ext.quantizing.format import Format, Runner, Values
from tvm_cmsis_ext.quantizing.network import FLOAT, INT8, INT16, Network, Operator
from tvm_cmsis_ext.quantizing.noise import Gauge
from tvm_cmsis_ext.quantizing.plan import Plan, Weights
from tvm_cmsis_ext.quantizing.prices import Compiler, Prices
from tvm_cmsis_ext.quantizing.probing import Change, Probe, rounding
from tvm_cmsis_ext.quantizing.progress import Progress, counted
from tvm_cmsis_ext.quantizing.ranges import ranges_of
from tvm_cmsis_ext.quantizing.spans import spans_of
from tvm_cmsis_ext.quantizing.statistics import Statistics, observed
from tvm_cmsis_ext.quantizing.widening import ENOUGH, SLIGHT, TOO_MUCH, Noises, Types, merit

_PROBED_MACS = 1e9  # of all the samples in one probe
_FEWEST_PROBED, _MOST_PROBED = 16, 200


class Calibration:
    def __init__(
        self,
        compiler: Compiler,
        network: Network,
        samples: Sequence[Values],
        precision: str,
        bodies: Mapping[str, Plan],
        progress: Progress,
    ) -> None:
        """`precision` is that of the tensors that are not widened."""
        self.compiler, self.form, self.precision, self.progress = compiler, compiler.form, precision, progress
        self.bodies, curves = bodies, list(curves_of(network))
        network, statistics, self.gauges = _observed(self.form, network, curves, samples, progress)
        macs = sum(_macs(network, operator) for operator in network.operators)
        self.probed = samples[: int(np.clip(_PROBED_MACS / (macs + 1), _FEWEST_PROBED, _MOST_PROBED))]
        opened = self._worth_opening(network, statistics, curves)
        self.network, self.statistics = equalized(self.form, network, opened, statistics)
        self.prices = self._prices(self.network, self.statistics)
        self.in_float = self.prices.plan  # with every range, but no precision or weights
        self.ranges = self.in_float.ranges
        self.weights = cache(self._weights)

    def plan(self, types: Types) -> Plan:
        stored = {
            name: self.weights(name, dtype)
            for span in spans_of(self.network)
            for name, dtype in widening.stored_as(self.form, self.network, span, types).items()
            if dtype != FLOAT
        }
        return replace(self.in_float, precisions={name: types[name] for name in self.ranges}, weights=stored)

    def noises(self, in_int4: Collection[str]) -> Noises:
        """What each tensor's rounding alone would add to the outputs."""
        network, plan = self.network, self.in_float
        changes: dict[str, dict[str, Change]] = {INT8: {}, "int4": {}}
        wanted = [*((name, INT8) for name in network.weighted), *((name, "int4") for name in in_int4)]
        for name, dtype in counted("Rounding weights", wanted, self.progress):
            rounded = self.weights(name, dtype)
            changes[dtype][name] = {name: weights.real_values(network, name, rounded), **rounded.biases}
        names = [*self.ranges, *(name for change in changes[INT8].values() for name in change)]
        probe = Probe(self.form, network, names, self.probed, self.gauges, self.progress)
        # Only a large noise of 8-bit weights is worth float, so they are tried all together first.
        found = {
            "int4": probe.each(changes["int4"], ENOUGH),
            INT8: probe.each(changes[INT8], TOO_MUCH / 2, groups=1),
            INT16: {},
        }

        def roundings(names: Iterable[str], precision: str) -> dict[str, Change]:
            return {name: rounding(plan, [name], precision) for name in names}

        found[self.precision] |= probe.each(roundings(self.ranges, self.precision), SLIGHT)
        if self.precision == INT8:
            noisy = (name for name in self.ranges if found[INT8][name] > SLIGHT)
            found[INT16] = probe.each(roundings(noisy, INT16), SLIGHT, groups=1)
        return {
            name: {dtype: each[name] for dtype, each in found.items() if name in each}
            for name in (*self.ranges, *network.weighted)
        }

    def _weights(self, name: str, dtype: str) -> Weights:
        return weights.rounded(self.in_float, name, dtype, self.statistics, self.form)

    def _prices(self, network: Network, statistics: Statistics) -> Prices:
        ranges = ranges_of(network, statistics.extremes)
        return Prices(self.compiler, Plan(network, ranges=ranges, bodies=self.bodies))

    def _worth_opening(self, network: Network, statistics: Statistics, curves: list[Curve]) -> list[Curve]:
        """The curves to compute with a scale for each channel, where a table would be faster but noisy.

        The rule in `widening` says whose noise is worth the cycles.
        """
        form, precision = self.form, self.precision
        curves = [curve for curve in curves if {curve.source, curve.result} <= network.rounded]
        channels = Channels(with_open_curves(network, curves, form.mixes_precisions), curves)
        if not (curves := [curve for curve in curves if curve.result in channels.of_tensor]):
            return []
        prices = self._prices(network, statistics)
        tensors = {curve.result: {curve.source, curve.result, *curve.inner(network)} for curve in curves}
        changes = {
            curve.result: rounding(prices.plan, tensors[curve.result] | channels.freed_by(curve), precision)
            for curve in curves
        }
        samples = self.probed[:_FEWEST_PROBED]
        probe = Probe(form, network, prices.plan.ranges, samples, self.gauges, self.progress)
        noises = probe.each(changes, SLIGHT)
        if sum(noises.values()) < SLIGHT:
            return []
        self.progress("Pricing the curves")
        closed = prices.by_tensor(precision, INT8)
        opened = self._prices(*equalized(form, network, curves, statistics)).by_tensor(precision, INT8)
        owners = {name: result for result, names in tensors.items() for name in names}
        extra = Counter[str | None]()
        for name in closed.keys() | opened.keys():  # an open curve's own tensors are named after its result
            extra[owners.get(name) or owners.get(name.rpartition(" ")[0])] += opened[name] - closed[name]
        # The noise of the other tensors is not known yet, so that of a typical curve stands for it.
        rest, total = np.clip(np.mean(list(noises.values())), ENOUGH, TOO_MUCH), closed.total()
        return [
            each
            for each in curves
            if merit(rest, total + extra[each.result]) > merit(rest + noises[each.result], total)
        ]


def _observed(
    form: Format, network: Network, curves: Sequence[Curve], samples: Sequence[Values], progress: Progress
) -> tuple[Network, Statistics, dict[str, Gauge]]:
    """The network with no infinite tensor rounded, its statistics, and a gauge for each result."""
    channels = Channels(with_open_curves(network, curves, form.mixes_precisions), curves)
    clamped = [name for each in network.operators if each.ceiling < math.inf for name in each.outputs]
    axes = {name: channels.axis(name) for name in network.activations(sorted({*network.rounded, *clamped}))}
    sources = [operator.inputs[0] for operator in network.operators if operator.filter]
    outputs: dict[str, list[np.ndarray]] = {name: [] for name in network.results}

    def runs() -> Iterator[Values]:
        run = Runner(form, Plan(network), [*axes, *sources, *outputs])
        for tensors in run(counted("Measuring ranges", samples, progress)):
            for name, values in outputs.items():
                values.append(tensors[name])
                if np.isnan(values[-1]).any():
                    raise Error(
                        f"the float model gives NaN in {name!r}: check that the data is scaled as in training"
                    )
            yield tensors

    statistics = observed(network, axes, runs(), len(samples))
    endless = {
        name for name, each in statistics.extremes.items() if not np.isfinite(each.highs - each.lows).all()
    }
    gauges = {name: Gauge(network, name, np.stack(values)) for name, values in outputs.items()}
    extremes = {name: each for name, each in statistics.extremes.items() if name not in endless}
    return replace(network, rounded=network.rounded - endless), replace(statistics, extremes=extremes), gauges


def _macs(network: Network, operator: Operator) -> int:
    if not operator.filter:
        return 0
    return network.tensors[operator.outputs[0]].size * math.prod(operator.filter.places.shape[2:])
