"""Gives each channel its own scale: a factor that the layers on either side take into their weights."""

import math
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.quantizing.channels import Channels
from tvm_cmsis_ext.quantizing.curves import Curve, with_open_curves
from tvm_cmsis_ext.quantizing.format import Format
from tvm_cmsis_ext.quantizing.network import Network, Operator, Role, constant
from tvm_cmsis_ext.quantizing.ranges import fitted
from tvm_cmsis_ext.quantizing.statistics import Extremes, Statistics

# A channel that seldom fires may go far beyond what the data shows. So none gets steps so fine that their
# noise is below this share of the typical channel's, which costs next to nothing.
_LEAST_NOISE = 0.1
_LARGEST_FACTOR = 2.0**16
_ZERO_PLACES = np.linspace(0, 1, 33).clip(1e-4, 1 - 1e-4)  # shares of the codes that lie below zero


def equalized(
    form: Format, network: Network, opened: Collection[Curve], statistics: Statistics
) -> tuple[Network, Statistics]:
    """A network that computes the same with channels of like ranges, and its statistics."""
    network = with_open_curves(network, opened, form.mixes_precisions)
    channels = Channels(network, opened)
    factors = _factors(channels, _importance(channels, opened, statistics), statistics)
    extremes = {
        name: each.scaled(factors[channels.of_tensor[name].ravel()]) if name in channels.of_tensor else each
        for name, each in statistics.extremes.items()
    }
    patches, constants = dict(statistics.patches), dict[str, np.ndarray]()
    for operator in set(network.operators) - {each for curve in opened for each in curve.operators}:
        constants |= _scaled_constants(operator, channels, factors)
        if operator in channels.read_by and (bias := operator.inputs[2]) in patches:
            groups, _, inputs, _ = patches[bias].shape
            patches[bias] = patches[bias] * factors[channels.read_by[operator]].reshape(groups, 1, inputs, 1)
    network = network.with_constants(constants)
    extremes |= {name: Extremes.of(values) for name, values in constants.items() if name in extremes}
    return _with_factors_at_curves(form, network, opened, channels, factors), Statistics(extremes, patches)


def _importance(channels: Channels, opened: Collection[Curve], statistics: Statistics) -> np.ndarray:
    """How much of a channel's noise reaches the outputs, beside that of the others in its tensor."""
    network, importance = channels.network, np.zeros(len(channels.is_pinned))
    curves = {curve.operators[-1]: curve for curve in opened if curve.result in channels.of_tensor}

    def of(ids: np.ndarray) -> np.ndarray:
        return importance[ids] if importance[ids].any() else np.ones(ids.shape)

    for operator in reversed(network.operators):
        if curve := curves.get(operator):
            source = curve.source
            ids, shares = channels.of_tensor[source].ravel(), of(channels.of_tensor[curve.result].ravel())
        elif operator in channels.gated:
            source, gate = channels.gated[operator]
            ids, shares = (
                channels.of_tensor[source].ravel(),
                of(channels.of_tensor[operator.outputs[0]].ravel()),
            )
            gains = statistics.extremes[gate]
            shares = shares * np.square(gains.highs - gains.lows).mean(axis=0)
        elif operator.filter and operator in channels.read_by:
            source, ids = operator.inputs[0], channels.read_by[operator]
            energies = np.square(
                network.array(operator.inputs[1]).ravel()[operator.filter.places], dtype=float
            )
            outputs = of(channels.made_by[operator]).reshape(energies.shape[:2])
            shares = np.einsum("goit,go->gi", energies, outputs).ravel()
        else:
            continue
        if source not in statistics.extremes:
            continue
        # Readers count by the values that they see, so that one after a global mean counts little.
        seen, widths = statistics.extremes[source], np.zeros(len(importance))
        np.maximum.at(widths, channels.of_tensor[source].ravel(), (seen.highs - seen.lows).mean(axis=0))
        if total := shares @ np.square(widths[ids]):
            np.add.at(importance, ids, shares * seen.values / total)
    return importance


def _factors(channels: Channels, importance: np.ndarray, statistics: Statistics) -> np.ndarray:
    network, count = channels.network, len(channels.is_pinned)
    below, above, most = np.zeros(count), np.zeros(count), np.full(count, _LARGEST_FACTOR)
    for name, each in channels.of_tensor.items():
        ceiling = network.writers[name].ceiling
        if name in statistics.extremes and (name in network.rounded or ceiling < math.inf):
            low, high = (abs(end).clip(max=ceiling) for end in fitted(statistics.extremes[name]))
            np.maximum.at(below, each.ravel(), low)
            np.maximum.at(above, each.ravel(), high)
            # A clamp stays where it is. That is no loss while the channel's range ends before it.
            np.minimum.at(most, each.ravel(), ceiling / np.maximum(np.maximum(low, high), 1e-30))
    factors = np.ones(count)
    for ids in channels.families:
        free = ids[~channels.is_pinned[ids]]
        if len(free) and (below[ids] + above[ids]).any():
            widths = _widths(
                below[ids], above[ids], importance[ids] if importance[ids].any() else np.ones(len(ids))
            )
            factors[free] = widths.max() / widths[~channels.is_pinned[ids]]
    factors = factors.clip(1, np.maximum(most, 1))
    for operator, operands in channels.gated.items():
        data, gate, result = (channels.of_tensor[name] for name in (*operands, *operator.outputs))
        factors[gate] = factors[result] / factors[data]
    return factors.astype(np.float32)


def _widths(below: np.ndarray, above: np.ndarray, importance: np.ndarray) -> np.ndarray:
    """The span of each channel's codes, where all must have the same zero point."""
    places = _ZERO_PLACES[:, None]
    choices = np.maximum(below / places, above / (1 - places))
    widths = choices[(np.square(choices) @ importance).argmin()]
    noise = np.square(widths) * importance
    least = np.sqrt(_LEAST_NOISE * noise.mean() / np.maximum(importance, 1e-300))
    return np.maximum(widths, least.clip(widths.max() / _LARGEST_FACTOR, widths.max()))


def _scaled_constants(operator: Operator, channels: Channels, factors: np.ndarray) -> dict[str, np.ndarray]:
    network, result = channels.network, operator.outputs[0] if operator.outputs else ""
    if operator.filter:
        name, bias, places = operator.inputs[1], operator.inputs[2], operator.filter.places
        outputs = factors[channels.made_by[operator]]
        weights = network.array(name).ravel()[places] * outputs.reshape(len(places), -1, 1, 1)
        if operator in channels.read_by:
            weights /= factors[channels.read_by[operator]].reshape(len(places), 1, -1, 1)
        return {
            name: operator.filter.stored(weights, network.tensors[name].shape),
            bias: network.array(bias) * outputs,
        }
    if operator in channels.made_by:
        return {
            name: network.array(name) * factors[channels.made_by[operator]]
            for name in operator.inputs[1:3]
            if name
        }
    if (
        operator.role is Role.SUM
        and result in channels.of_tensor
        and ((each := factors[channels.of_tensor[result]]) != 1).any()
    ):
        return {
            name: values * each for name in operator.inputs if (values := network.constant(name)) is not None
        }
    return {}


def _with_factors_at_curves(
    form: Format, network: Network, opened: Collection[Curve], channels: Channels, factors: np.ndarray
) -> Network:
    """A curve needs true values, so products undo its source's factors and apply its result's."""
    tensors, changed = dict(network.tensors), {}

    def product(source: str, by: np.ndarray, result: str) -> Operator:
        name = f"{result} factors"
        like = tensors.get(source) or tensors[result]
        tensors.update(
            {name: constant(name, by)}, **{each: replace(like, name=each) for each in (source, result)}
        )
        return form.operator(Role.PRODUCT, [source, name], result)

    for curve in opened:
        if curve.result not in channels.of_tensor:
            continue
        before, after = (factors[channels.of_tensor[name]] for name in (curve.source, curve.result))
        renamed, first, last = {}, [], []
        if (before != 1).any():
            renamed[curve.source] = f"{curve.result} source"
            first = [product(curve.source, 1 / before, renamed[curve.source])]
        if (after != 1).any():
            renamed[curve.result] = f"{curve.result} unscaled"
            last = [product(renamed[curve.result], after, curve.result)]
        for operator in curve.operators:
            changed[operator] = [operator.renamed(renamed)]
        changed[curve.operators[0]][:0] = first
        changed[curve.operators[-1]] += last
    return replace(network, tensors=tensors).with_operators(changed)
