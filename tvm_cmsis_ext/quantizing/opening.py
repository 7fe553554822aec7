"""Which curves to open: to compute with a scale for each channel, where a table would be faster but noisy."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.quantizing.channels import Channels
from tvm_cmsis_ext.quantizing.curves import Curve, with_open_curves
from tvm_cmsis_ext.quantizing.equalizing import equalized
from tvm_cmsis_ext.quantizing.format import Values
from tvm_cmsis_ext.quantizing.network import INT8, Network
from tvm_cmsis_ext.quantizing.noise import Gauge
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.prices import Compiler, Prices
from tvm_cmsis_ext.quantizing.probing import Probe, rounding
from tvm_cmsis_ext.quantizing.progress import Progress
from tvm_cmsis_ext.quantizing.ranges import ranges_of
from tvm_cmsis_ext.quantizing.statistics import Statistics
from tvm_cmsis_ext.quantizing.widening import ENOUGH, SLIGHT, TOO_MUCH, merit


@dataclass(frozen=True)
class Opening:
    compiler: Compiler
    network: Network
    statistics: Statistics
    bodies: Mapping[str, Plan]
    precision: str

    def equalized(self, opened: Collection[Curve]) -> tuple[Network, Statistics]:
        return equalized(self.compiler.form, self._opened(opened), opened, self.statistics)

    def worth_it(
        self,
        curves: Sequence[Curve],
        samples: Sequence[Values],
        gauges: Mapping[str, Gauge],
        progress: Progress,
    ) -> list[Curve]:
        """The curves whose noise is worth the cycles of opening them, by the rule in `widening`."""
        network = self.network
        curves = [curve for curve in curves if {curve.source, curve.result} <= network.rounded]
        channels = Channels(self._opened(curves), curves)
        if not (curves := [curve for curve in curves if curve.result in channels.of_tensor]):
            return []
        plan = Plan(network, {}, ranges_of(network, self.statistics.extremes))
        tensors = {curve.result: {curve.source, curve.result, *curve.inner(network)} for curve in curves}
        changes = {
            curve.result: rounding(plan, tensors[curve.result] | channels.freed_by(curve), self.precision)
            for curve in curves
        }
        noises = Probe(self.compiler.form, network, plan.ranges, samples, gauges, progress).each(
            changes, SLIGHT
        )
        if sum(noises.values()) < SLIGHT:
            return []

        progress("Pricing the curves")
        closed, opened = self._cycles(network, self.statistics), self._cycles(*self.equalized(curves))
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

    def _opened(self, curves: Collection[Curve]) -> Network:
        return with_open_curves(self.network, curves, self.compiler.form.mixes_precisions)

    def _cycles(self, network: Network, statistics: Statistics) -> Counter[str]:
        plan = Plan(network, {}, ranges_of(network, statistics.extremes), {}, self.bodies)
        return Prices(self.compiler, plan).by_tensor(self.precision, INT8)
