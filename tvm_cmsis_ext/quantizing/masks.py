"""Attention masks, whose minus infinity would swamp the range of the scores."""

from collections.abc import Iterator, Sequence

import numpy as np

from tvm_cmsis_ext.quantizing.format import Format, Runner, Values
from tvm_cmsis_ext.quantizing.network import Network, Operator, Role
from tvm_cmsis_ext.quantizing.plan import Plan

MASKING = -1e3  # a score below this is hidden from a softmax
NEGLIGIBLE = 12  # a score this far below the largest has a share that even int16 rounds to zero


def without_hidden(scores: np.ndarray) -> np.ndarray:
    if scores.min() < MASKING <= scores.max():
        return scores.clip(min=scores[scores >= MASKING].min() - NEGLIGIBLE)
    return scores


def with_soft_masks(form: Format, network: Network, samples: Sequence[Values]) -> Network:
    """Raises each constant mask to just below the scores."""
    if not (masks := list(_masks(network))):
        return network
    runs = list(Runner(form, Plan(network), [scores for _, scores, _ in masks])(samples))
    operators, softened = {}, {}
    for operator, scores, place in masks:
        low, high = min(run[scores].min() for run in runs), max(run[scores].max() for run in runs)
        mask, name, changed = network.array(operator.inputs[place]), operator.inputs[place], operator
        if operator.role is Role.SELECT and (condition := network.constant(operator.inputs[0])) is not None:
            mask = np.where(condition == (place == 1), mask, np.float32(0))
            changed = form.operator(Role.SUM, [scores, name], operator.outputs[0])
            operators[operator] = [changed]
        lowest = low - NEGLIGIBLE
        if changed.role is Role.SUM:
            lowest += mask[mask >= MASKING].min(initial=0) - high
        softened[name] = np.where(mask < MASKING, lowest, mask).astype(mask.dtype)
    return network.with_constants(softened).with_operators(operators)


def _masks(network: Network) -> Iterator[tuple[Operator, str, int]]:
    """Each operator that hides scores from a softmax, those scores, and the place of its mask."""
    for name in dict.fromkeys(each.inputs[0] for each in network.operators if each.role is Role.SOFTMAX):
        operator = network.writers.get(name)
        if not operator or operator.role not in (Role.SUM, Role.SELECT):
            continue
        hides = np.any if operator.role is Role.SUM else np.all
        if len(scores := network.activations(operator.inputs)) == 1:
            for place, operand in enumerate(operator.inputs):
                if (mask := network.constant(operand)) is not None and hides(mask < MASKING):
                    yield operator, scores[0], place
