"""Softmax."""

from dataclasses import dataclass

from tvm_cmsis_ext.layers.layer import Layer


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Layer):
    """Softmax of beta * input over the last axis."""

    beta: float = 1.0
