"""Fits a network's factors, ranges and weights to its data, and measures the noise of each."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.quantizing import weights, widening
from tvm_cmsis_ext.quantizing.channels import Channels
from tvm_cmsis_ext.quantizing.curves import Curve, curves_of, with_open_curves
from tvm_cmsis_ext.quantizing.equalizing import equalized
from tvm_cmsis_ext.quantizing.format import Format, Runner, Values
from tvm_cmsis_ext.quantizing.network import FLOAT, INT8, INT16, Network
from tvm_cmsis_ext.quantizing.noise import Gauge
from tvm_cmsis_ext.quantizing.plan import Plan, Weights, codes_of
from tvm_cmsis_ext.quantizing.prices import Compiler, Prices
from tvm_cmsis_ext.quantizing.probing import Change, Probe
from tvm_cmsis_ext.quantizing.progress import Progress, counted
from tvm_cmsis_ext.quantizing.ranges import ranges_of
from tvm_cmsis_ext.quantizing.spans import spans_of
from tvm_cmsis_ext.quantizing.statistics import Statistics, observed
from tvm_cmsis_ext.quantizing.widening import ENOUGH, TOO_MUCH, Noises, Types

_PROBED_MACS = 1e9  # of all the samples in one probe
_FEWEST_PROBED, _MOST_PROBED = 16, 200
_MOST_PROBES = 96  # at first: more tensors than this are probed in groups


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
        macs = sum(_macs(network, each) for each in network.weighted)
        self.probed = samples[: int(np.clip(_PROBED_MACS / (macs + 1), _FEWEST_PROBED, _MOST_PROBED))]
        curves = [curve for curve in curves if {curve.source, curve.result} <= network.rounded]
        self.network, self.statistics = self._equalized(
            network, self._worth_opening(network, curves, statistics), statistics
        )
        self.ranges = ranges_of(self.network, self.statistics.extremes)
        self.prices = Prices(compiler, Plan(self.network, {}, self.ranges, {}, bodies))
        self.weights = cache(self._weights)

    def plan(self, types: Types) -> Plan:
        stored = {
            name: self.weights(name, dtype)
            for span in spans_of(self.network)
            for name, dtype in widening.stored_as(self.form, self.network, span, types).items()
            if dtype != FLOAT
        }
        return Plan(
            self.network, {name: types[name] for name in self.ranges}, self.ranges, stored, self.bodies
        )

    def noises(self, in_int4: Collection[str]) -> Noises:
        """What each tensor's rounding alone would add to the outputs."""
        network, plan = self.network, Plan(self.network, {}, self.ranges)
        changes: dict[str, dict[str, Change]] = {INT8: {}, "int4": {}}
        for name, dtype in counted(
            "Rounding weights",
            [*((n, INT8) for n in network.weighted), *((n, "int4") for n in in_int4)],
            self.progress,
        ):
            rounded = self.weights(name, dtype)
            changes[dtype][name] = {name: weights.real_values(network, name, rounded), **rounded.biases}
        names = [*self.ranges, *(name for change in changes[INT8].values() for name in change)]
        probe = Probe(self.form, network, names, self.probed, self.gauges)
        found = {"int4": self._each(probe, changes["int4"], ENOUGH, _MOST_PROBES)}
        found[INT8] = self._each(probe, changes[INT8], TOO_MUCH / 2, 1)  # only a large noise is worth float
        found[INT16], suspects = {}, list(self.ranges)
        for precision in (INT8, INT16)[self.precision == INT16 :]:
            rounding = {name: _rounding(plan, [name], precision) for name in suspects}
            found[precision] |= self._each(
                probe, rounding, ENOUGH / 4, _MOST_PROBES if precision == self.precision else 1
            )
            suspects = [name for name in suspects if found[precision][name] > ENOUGH / 4]
        return {
            name: {dtype: each[name] for dtype, each in found.items() if name in each}
            for name in (*self.ranges, *network.weighted)
        }

    def _each(
        self, probe: Probe, changes: Mapping[str, Change], slight: float, groups: int
    ) -> dict[str, float]:
        """The noise of each change. A group shares a `slight` noise evenly, and is halved if it has more."""

        def shares(names: Sequence[str]) -> Iterator[tuple[str, float]]:
            noise = probe({tensor: new for name in names for tensor, new in changes[name].items()})
            if noise <= slight or len(names) == 1:
                yield from ((name, noise / len(names)) for name in names)
            else:
                yield from shares(names[: len(names) // 2])
                yield from shares(names[len(names) // 2 :])

        names, size = list(changes), math.ceil(len(changes) / groups) or 1
        starts = counted("Measuring the noise of each layer", range(0, len(names), size), self.progress)
        return dict(pair for start in starts for pair in shares(names[start : start + size]))

    def _weights(self, name: str, dtype: str) -> Weights:
        return weights.rounded(Plan(self.network, {}, self.ranges), name, dtype, self.statistics, self.form)

    def _equalized(
        self, network: Network, opened: Collection[Curve], statistics: Statistics
    ) -> tuple[Network, Statistics]:
        network = with_open_curves(network, opened, self.form.mixes_precisions)
        return equalized(self.form, network, opened, statistics)

    def _worth_opening(
        self, network: Network, curves: Sequence[Curve], statistics: Statistics
    ) -> list[Curve]:
        """A table is faster than a curve with a scale for each channel, and stays if it is good enough."""
        channels = Channels(with_open_curves(network, curves, self.form.mixes_precisions), curves)
        curves = [curve for curve in curves if curve.result in channels.of_tensor]
        if not curves:
            return []
        plan = Plan(network, {}, ranges_of(network, statistics.extremes))
        probe = Probe(self.form, network, plan.ranges, self.probed[:_FEWEST_PROBED], self.gauges)
        changes = {
            curve.result: _rounding(
                plan, {curve.source, *curve.inner(network), *channels.freed_by(curve)}, self.precision
            )
            for curve in curves
        }
        noises = self._each(probe, changes, ENOUGH / 4, _MOST_PROBES)
        if sum(noises.values()) < ENOUGH / 4:
            return []
        self.progress("Pricing the curves")
        other, seen = self._equalized(network, curves, statistics)
        closed, opened = (
            Prices(self.compiler, replace(each, bodies=self.bodies)).by_tensor(self.precision, INT8)
            for each in (plan, Plan(other, {}, ranges_of(other, seen.extremes)))
        )
        extra = dict.fromkeys(noises, 0)
        owners = {
            name: curve.result
            for curve in curves
            for name in (curve.source, curve.result, *curve.inner(network))
        }
        for name in closed.keys() | opened.keys():
            if owner := owners.get(name) or owners.get(name.rpartition(" ")[0]):
                extra[owner] += opened[name] - closed[name]
        # The other tensors' noise is not known yet. A model with much of it has a use for every curve.
        floor, total = np.clip(sum(noises.values()) / len(noises), ENOUGH, TOO_MUCH), closed.total()
        return [
            curve
            for curve in curves
            if widening.merit(floor, total + extra[curve.result])
            > widening.merit(floor + noises[curve.result], total)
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


def _rounding(plan: Plan, names: Collection[str], precision: str) -> Change:
    tensors = (plan.tensor(name, precision) for name in names if name in plan.ranges)
    return {x.name: x if x.data is None else x.real(codes_of(x, x.data)) for x in tensors}


def _macs(network: Network, name: str) -> int:
    users = network.weighted[name]
    return sum(
        network.tensors[each.outputs[0]].size * math.prod(each.filter.places.shape[2:])
        for each in users
        if each.filter
    )
