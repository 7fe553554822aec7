"""Which tensors to give more bits: those that take the most noise off the outputs for their cycles."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import FLOAT, INT8, INT16, Network
from tvm_cmsis_ext.quantizing.noise import decibels
from tvm_cmsis_ext.quantizing.prices import Prices
from tvm_cmsis_ext.quantizing.spans import Span, spans_of

# The rule: each dB at the outputs is worth this share more cycles, until there are enough of them.
CYCLES_A_DECIBEL = 0.02
ENOUGH = 1e-3  # 30 dB
SLIGHT = ENOUGH / 4  # not worth tracing to a single tensor
NOISY_PORT = 3e-3  # 25 dB: an input or output that adds more changes its type, and no other
TOO_MUCH = 1e-2  # 20 dB: a precision that adds this noise at one tensor cannot hold it, whatever the price

Types = Mapping[str, str]  # the precision of each leader, and the type of each tensor of weights
Noises = Mapping[str, Mapping[str, float]]  # at the outputs, by leader or weights and then by type
_WIDER = {"int4": (INT8,), INT8: (INT16, FLOAT), INT16: (FLOAT,), FLOAT: ()}


class Stop(NamedTuple):
    """A point on the way from the fastest model to the most exact."""

    types: Types
    noise: float
    cycles: float

    @property
    def merit(self) -> float:
        return merit(self.noise, self.cycles)


class _Step(NamedTuple):
    gain: float  # in noise for each cycle
    name: str
    wider: str
    noise: float  # the change in it
    cycles: float


def merit(noise: float, cycles: float) -> float:
    """The ratio of signal to noise in dB, less what the cycles are worth."""
    return decibels(max(noise, ENOUGH)) - math.log(max(cycles, 1), 1 + CYCLES_A_DECIBEL)


def stored_as(form: Format, network: Network, span: Span, types: Types) -> dict[str, str]:
    """The type that each tensor of a span's weights really gets."""
    precision = span.precision(form, network, types)
    found = {}
    for operator in span.weighted:
        name, is_float = operator.inputs[1], precision == FLOAT or operator.inputs[0] not in network.rounded
        found[name] = FLOAT if is_float else types[name] if form.takes_int4(operator, precision) else INT8
    return found


class Widening:
    """The noises of different tensors are taken to add up."""

    def __init__(self, form: Format, network: Network, noises: Noises, prices: Prices) -> None:
        self.form, self.network, self.noises, self.prices = form, network, noises, prices
        self.spans = spans_of(network)
        self.touched: dict[str, list[Span]] = defaultdict(list)  # whose cost a leader or weights bear on
        for span in self.spans:
            for name in self._deciding(span):
                self.touched[name].append(span)

    def holding(self, types: Types, fixed: Collection[str]) -> Types:
        """Widens each tensor that its precision cannot hold."""
        held = dict(types)
        for name in (set(self.network.leaders.values()) & held.keys()).difference(fixed):
            is_port = name in self.network.ports
            limit = NOISY_PORT if is_port else TOO_MUCH
            while self.noises[name].get(held[name], 0) > limit:
                # Once firmware must suit another type, it may as well be one that is good enough.
                held[name], limit = _WIDER[held[name]][0], ENOUGH if is_port else limit
        return held

    def way(self, types: Types, fixed: Collection[str], is_urgent: bool) -> Iterator[Stop]:
        """Takes one best step after another. The `fixed` tensors and weights keep their types.

        Unless it `is_urgent`, the inputs and outputs change only if they are noisy, and float is only for
        where int16 is noisy too, since not every core has an FPU.
        """
        types = dict(types)
        yield (
            stop := Stop(dict(types), self._noise(types, types, self.spans), self._cycles(types, self.spans))
        )
        steps = {name: self._best_step(name, types, fixed, is_urgent) for name in types if name not in fixed}
        while any(steps.values()):
            best = max(step for step in steps.values() if step)
            types[best.name] = best.wider
            yield (stop := Stop(dict(types), max(stop.noise + best.noise, 0), stop.cycles + best.cycles))
            near = {best.name, *(each for span in self.touched[best.name] for each in self._deciding(span))}
            steps |= {each: self._best_step(each, types, fixed, is_urgent) for each in near & steps.keys()}

    def _best_step(self, name: str, types: Types, fixed: Collection[str], is_urgent: bool) -> _Step | None:
        spans, steps = self.touched[name], []
        for wider in _WIDER[types[name]] if name in self.network.leaders or types[name] == "int4" else ():
            after = {**types, name: wider}
            noise = self._noise(after, [name], spans) - self._noise(types, [name], spans)
            if self._loses_int4(spans, types, after, fixed):
                continue
            if not is_urgent and name in self.network.ports and -noise < NOISY_PORT:
                continue
            if wider == FLOAT and not is_urgent and not self._needs_float(name, types):
                continue
            cycles = self._cycles(after, spans) - self._cycles(types, spans)
            if noise < 0 or cycles < 0:
                steps.append(_Step(-noise / cycles if cycles > 0 else math.inf, name, wider, noise, cycles))
        return max(steps, default=None)

    def _needs_float(self, name: str, types: Types) -> bool:
        """Whether int16 would leave noise that float takes away: the tensor's own, or that of weights."""
        spans = self.touched[name]
        left = [self._noise({**types, name: wider}, [name], spans) for wider in (INT16, FLOAT)]
        return left[0] - left[1] > ENOUGH

    def _loses_int4(
        self, spans: Collection[Span], before: Types, after: Types, fixed: Collection[str]
    ) -> bool:
        return any(
            dtype == "int4"
            and name in fixed
            and stored_as(self.form, self.network, span, after)[name] != dtype
            for span in spans
            for name, dtype in stored_as(self.form, self.network, span, before).items()
        )

    def _noise(self, types: Types, names: Collection[str], spans: Collection[Span]) -> float:
        """The noise that the named tensors and the spans' weights add to the outputs."""
        noise = sum(self.noises[name].get(types[name], 0) for name in names if name in self.network.leaders)
        for span in spans:
            for name, dtype in stored_as(self.form, self.network, span, types).items():
                noise += self.noises[name].get(dtype, 0) / len(self.network.weighted[name])
        return noise

    def _cycles(self, types: Types, spans: Collection[Span]) -> float:
        cycles, network = 0.0, self.network
        for span in spans:
            ends = {
                name: types[network.leaders[name]]
                for name in network.activations(span.sources + span.results)
            }
            # Few kernels go from integers to float, so a span with a float end is priced in float.
            precision = FLOAT if FLOAT in ends.values() else span.precision(self.form, network, types)
            is_int4 = precision != FLOAT and "int4" in stored_as(self.form, network, span, types).values()
            cycles += self.prices.of(span.operators, precision, "int4" if is_int4 else INT8)
            for name, own in ends.items():
                if own != precision:
                    pair = (own, precision) if name in span.sources else (precision, own)
                    cycles += self.prices.converting(*pair) * network.tensors[name].size
        return cycles

    def _deciding(self, span: Span) -> list[str]:
        leaders = (self.network.leaders[name] for name in span.sources + span.results)
        return list(dict.fromkeys([*leaders, *(operator.inputs[1] for operator in span.weighted)]))
