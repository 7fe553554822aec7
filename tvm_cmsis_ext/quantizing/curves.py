"""Curves: elementwise functions of one tensor, such as SiLU, however many operators spell them."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from tvm_cmsis_ext.quantizing.network import ELEMENTWISE, Network, Operator, Role


class Curve(NamedTuple):
    source: str
    operators: tuple[Operator, ...]

    @property
    def result(self) -> str:
        return self.operators[-1].outputs[0]

    def inner(self, network: Network) -> set[str]:
        """The tensors and constants that nothing but the curve sees."""
        operands = {name for operator in self.operators for name in operator.inputs}
        return {name for name in operands - {self.source} if network.is_float(name)}


def curves_of(network: Network) -> Iterator[Curve]:
    """The longest curves that lead from one rounded tensor to another."""
    places, taken = {operator: place for place, operator in enumerate(network.operators)}, set[Operator]()
    for last in reversed(network.operators):
        if last in taken or not _is_elementwise(last, network) or last.outputs[0] not in network.rounded:
            continue
        members, found = {last}, None
        while True:
            written = {each.outputs[0] for each in members}
            sources = {name for each in members for name in network.activations(each.inputs)} - written
            if len(sources) == 1 and sources <= network.rounded:
                found = Curve(min(sources), tuple(sorted(members, key=places.__getitem__)))
            if not (earlier := _only_feeding(members, sources, network)):
                break
            members.add(max(earlier, key=places.__getitem__))
        if found and any(_bends(operator, network) for operator in found.operators):
            taken.update(found.operators)
            yield found


def with_open_curves(network: Network, curves: Collection[Curve], takes_sums: bool) -> Network:
    """Nothing is rounded inside `curves`, nor, if `takes_sums`, between a weighted layer and one."""
    unrounded = {name for curve in curves for name in curve.inner(network)}
    for curve in curves if takes_sums else ():
        writer, readers = network.writers.get(curve.source), network.readers[curve.source]
        is_private = set(readers) <= set(curve.operators) and curve.source not in network.outputs
        if writer and writer.filter and not writer.filter.is_transposed and is_private:
            unrounded.add(curve.source)
    return replace(network, rounded=network.rounded - unrounded)


def _only_feeding(members: set[Operator], sources: set[str], network: Network) -> list[Operator]:
    return [
        network.writers[name]
        for name in sources
        if name in network.writers
        and name not in network.outputs
        and _is_elementwise(network.writers[name], network)
        and members.issuperset(network.readers[name])
    ]


def _is_elementwise(operator: Operator, network: Network) -> bool:
    if operator.role not in ELEMENTWISE or not network.is_float(operator.outputs[0]):
        return False
    shape = network.tensors[operator.outputs[0]].shape
    operands = (network.tensors[name] for name in operator.inputs if name)
    return all(each.shape == shape if each.data is None else each.size == 1 for each in operands)


def _bends(operator: Operator, network: Network) -> bool:
    is_square = operator.role is Role.PRODUCT and len(network.activations(operator.inputs)) > 1
    return is_square or operator.role is Role.FUNCTION
