"""Settles the type of every tensor: by the user's options first, and then by the rule of `widening`."""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.quantizing.calibrating import Calibration
from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import FLOAT, INT8, INT16, Network, widest
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.spans import spans_of
from tvm_cmsis_ext.quantizing.widening import ENOUGH, Types, Widening, stored_as

KEPT = {"int16": INT16, "float": FLOAT, "float32": FLOAT}


class Settings(NamedTuple):
    activations: str
    weights: str
    float_io: bool
    max_loss: float | None
    keep: Mapping[str, str]


class Choice(NamedTuple):
    plan: Plan
    added: Mapping[str, float]  # the noise that each leader and each tensor of weights adds to the outputs


def chosen(
    calibration: Calibration, settings: Settings, is_good: Callable[[Plan], bool] = lambda plan: True
) -> Choice:
    """The rule's plan, or with `max_loss` the fastest. If that is not good, the first wider one that is."""
    form, network = calibration.form, calibration.network
    by_hand = kept(form, network, settings.keep)
    types = {name: widest([settings.activations, by_hand.get(name, INT8)]) for name in calibration.ranges}
    types |= {name: widest([types[name], INT16]) for name in network.states.values() if name in types}
    in_int4 = _in_int4(calibration, settings, types)
    types |= {name: "int4" if name in in_int4 else INT8 for name in network.weighted}
    noises = calibration.noises(in_int4)
    widening = Widening(form, network, noises, calibration.prices)

    calibration.progress("Weighing noise against cycles")
    fixed = {*by_hand, *(in_int4 if settings.max_loss is None else ())}
    way = widening.way(widening.holding(types, fixed) if settings.max_loss is None else types, fixed, False)
    stops = [next(way)]
    while settings.max_loss is None and stops[-1].noise > ENOUGH and (stop := next(way, None)):
        stops.append(stop)
    # What a loop's noise does to the outputs is not known here, so its body is made quiet at any price.
    stops = stops[-1 if network.is_body else max(range(len(stops)), key=lambda index: stops[index].merit) :]

    calibration.progress("Comparing with the float model")
    if not is_good(plan := calibration.plan(stops[0].types)):
        stops += way
        stops += widening.way(stops[-1].types, fixed, True)
        # If even the widest plan is not good, only the loops are left to blame.
        bodies = (
            calibration.bodies if calibration.bodies and is_good(calibration.plan(stops[-1].types)) else {}
        )

        def plan_at(index: int) -> Plan:
            return replace(calibration.plan(stops[index].types), bodies=bodies)

        plan = plan_at(bisect_left(range(len(stops) - 1), True, key=lambda index: is_good(plan_at(index))))
    used = {**plan.precisions, **{name: weights.dtype for name, weights in plan.weights.items()}}
    return Choice(plan, {name: noises[name].get(dtype, 0) for name, dtype in used.items()})


def names_match(wanted: str, names: Iterable[str]) -> bool:
    """A module holds the names that go on from its own. A TFLite name lists the scopes that it came from."""
    return any(re.search(rf"(^|[/;]){re.escape(wanted)}($|[./;: ])", name) for name in names)


def kept(form: Format, network: Network, keep: Mapping[str, str]) -> dict[str, str]:
    """The precision of the leaders that the named layers read and write."""
    called: dict[tuple[str, ...], list[str]] = {
        (name,): [name] for name in network.inputs if name in network.rounded
    }
    for span in spans_of(network):
        names = [name for operator in span.operators for name in form.names_of(operator)]
        called.setdefault(span.sources + span.results, []).extend(names)
    precisions: dict[str, str] = {}
    for wanted, precision in keep.items():
        found = [tensors for tensors, names in called.items() if names_match(wanted, names)]
        if not found:
            close = get_close_matches(wanted, {name for names in called.values() for name in names}, 3, 0.4)
            advice = f" Did you mean {' or '.join(map(repr, close))}?" if close else ""
            raise Error(f"--keep: the model has no layer or module {wanted!r}.{advice}")
        for leader in (network.leaders[name] for tensors in found for name in tensors):
            precisions[leader] = widest([KEPT[precision], precisions.get(leader, INT8)])
    return precisions


def _in_int4(calibration: Calibration, settings: Settings, types: Types) -> list[str]:
    """The weights that start in 4 bits: all that can if that was asked for, or else those that gain speed."""
    if settings.weights != "int4" and settings.max_loss is None:
        return []
    form, network, prices, names = calibration.form, calibration.network, calibration.prices, []
    types = {**types, **dict.fromkeys(network.weighted, "int4")}
    for span in spans_of(network):
        precision = span.precision(form, network, types)
        for name, dtype in stored_as(form, network, span, types).items():
            if dtype == "int4" and (
                settings.weights == "int4"
                or prices.of(span.operators, precision, dtype) < prices.of(span.operators, precision, INT8)
            ):
                names.append(name)
    return list(dict.fromkeys(names))
