"""Brings a network of either format into the form that the methods of quantizing expect."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.quantizing.format import Format, Values
from tvm_cmsis_ext.quantizing.front_end import with_float_front_end
from tvm_cmsis_ext.quantizing.masks import with_soft_masks
from tvm_cmsis_ext.quantizing.network import FLOAT, Network, Operator, Role


def prepared(form: Format, network: Network, samples: Sequence[Values]) -> Network:
    network = _with_products(form, _with_own_constants(network))
    network = with_float_front_end(form.with_quantizers(with_soft_masks(form, network, samples)))
    unread = {name for name in network.given if not network.readers[name]}  # so no file could give its scale
    return replace(network, rounded=network.rounded - unread)


def _with_own_constants(network: Network) -> Network:
    """Each operator has a bias if it has weights, and shares no float constant but its weights."""
    changed: dict[Operator, Sequence[Operator]] = {}
    constants: dict[str, np.ndarray] = {}
    for operator in network.operators:
        inputs = list(operator.inputs)
        for place, name in enumerate(inputs):
            is_shared = network.is_float(name) and len(network.readers[name]) > 1
            if is_shared and network.constant(name) is not None and not (operator.filter and place == 1):
                inputs[place] = f"{operator.outputs[0] if operator.outputs else name} operand {place}"
                constants[inputs[place]] = network.array(name)
        if operator.filter and not any(inputs[2:3]):
            inputs[2:3] = [f"{operator.outputs[0]} bias"]
            constants[inputs[2]] = np.zeros(math.prod(operator.filter.places.shape[:2]), FLOAT)
        changed[operator] = [replace(operator, inputs=tuple(inputs))]
    return network.with_constants(constants).with_operators(changed)


def _with_products(form: Format, network: Network) -> Network:
    """A division by a constant becomes a product, which has integer kernels and passes factors on."""
    changed: dict[Operator, Sequence[Operator]] = {}
    constants: dict[str, np.ndarray] = {}
    for operator in network.operators:
        if operator.role is Role.QUOTIENT and network.is_float(name := operator.inputs[1]):
            if (divisors := network.constant(name)) is not None and divisors.all():
                constants[name] = 1 / divisors
                changed[operator] = [form.operator(Role.PRODUCT, operator.inputs, operator.outputs[0])]
            elif network.constant(operator.inputs[0]) is not None:
                changed[operator] = [replace(operator, role=Role.FUNCTION)]
    return network.with_constants(constants).with_operators(changed)
