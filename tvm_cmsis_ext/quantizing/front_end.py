"""The front end of a model of sound, which stays in float: a spectrum spans more than any one scale holds.

The compiler makes one layer of its window, transform, power and bands if no quantizer lies between them.
"""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers.signal.spectra import is_mostly_zeros, windowed_dft
from tvm_cmsis_ext.quantizing.network import MOVES, Network, Operator, Role

_SCALING = (*MOVES, Role.SUM, Role.PRODUCT)


def with_float_front_end(network: Network) -> Network:
    """Nothing is rounded from the signal to the first layer that was learned, or to the scaled logarithm."""
    wide: set[str] = set()
    logarithms: set[str] = set()
    for operator in network.operators:
        if _is_transform(operator, network):
            wide |= {*operator.outputs, *_signal_before(operator, network)}
        elif not wide.isdisjoint(operator.inputs) and _passes_on(operator, network):
            (logarithms if operator.kind.upper() == "LOG" else wide).update(operator.outputs)
        elif operator.role in _SCALING and logarithms.issuperset(
            network.activations(operator.inputs) or [""]
        ):
            logarithms.update(operator.outputs)
    wide |= logarithms
    inside = {each for each in network.operators if not wide.isdisjoint(each.outputs)}
    constants = {name for each in inside for name in each.inputs if network.constant(name) is not None}
    # What the rest of the model reads is rounded for it, and widened again if that does harm.
    ends = {name for each in set(network.operators) - inside for name in each.inputs}
    ends |= logarithms.intersection(network.outputs)
    return replace(network, rounded=network.rounded - (wide - ends) - constants)


def _is_transform(operator: Operator, network: Network) -> bool:
    if not operator.filter:
        return operator.role is Role.TRANSFORM
    places = operator.filter.places
    return len(places) == 1 and windowed_dft(_matrix(operator, network)) is not None


def _signal_before(operator: Operator, network: Network) -> set[str]:
    """The tensors that lead to a transform, back to the input or to a layer that was learned."""
    found, waiting = set[str](), [operator]
    for each in waiting:
        for name in set(each.inputs[:1] if each.filter else each.inputs) - found:
            if name in network.tensors and network.constant(name) is None:
                found.add(name)
                waiting += [writer] if (writer := network.writers.get(name)) and not writer.filter else []
    return found


def _passes_on(operator: Operator, network: Network) -> bool:
    if operator.filter:
        return len(operator.filter.places) == 1 and is_mostly_zeros(_matrix(operator, network))
    return not operator.loop and operator.role not in (Role.GAIN, Role.SOFTMAX)


def _matrix(operator: Operator, network: Network) -> np.ndarray:
    assert operator.filter
    places = operator.filter.places[0]
    return network.array(operator.inputs[1]).ravel()[places].reshape(len(places), -1)
