"""Spans: the operators between rounded tensors, which the compiler makes one layer of."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from tvm_cmsis_ext.passes.sets import Sets
from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import FLOAT, Network, Operator, widest


@dataclass(frozen=True, eq=False)
class Span:
    operators: tuple[Operator, ...]
    sources: tuple[str, ...]  # the rounded tensors that it reads
    results: tuple[str, ...]  # and writes

    @property
    def weighted(self) -> list[Operator]:
        return [operator for operator in self.operators if operator.filter]

    @property
    def main(self) -> Operator:
        return (self.weighted or self.operators)[0]

    def precision(self, form: Format, network: Network, precisions: Mapping[str, str]) -> str:
        """What it works in, where each leader has its precision."""
        deciding = (
            self.main.inputs[:1] if self.weighted and form.mixes_precisions else self.sources + self.results
        )
        return widest(precisions.get(network.leaders.get(name, ""), FLOAT) for name in deciding)


def spans_of(network: Network) -> list[Span]:
    joined = Sets[Operator]()
    for operator in network.operators:
        for name in set(network.activations(operator.inputs)) - network.rounded:
            if name in network.writers:
                joined.join(operator, network.writers[name])
    members = defaultdict(list)
    for operator in network.operators:
        members[joined.root(operator)].append(operator)
    spans = []
    for operators in members.values():
        results = [name for each in operators for name in each.outputs if name in network.rounded]
        sources = dict.fromkeys(name for each in operators for name in each.inputs if name in network.rounded)
        spans.append(Span(tuple(operators), tuple(sources), tuple(results)))
    return spans
