"""Layers that map each value on its own: activations and changes of quantization."""

from dataclasses import dataclass

import numpy as np

from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer
from tvm_cmsis_ext.layers.tensor import Interval
from tvm_cmsis_ext.layers.window import Reach


@dataclass(frozen=True, eq=False, kw_only=True)
class UnaryLayer(Layer):
    def reach(self, index: int) -> Reach | None:
        return Reach() if self.input.rows == self.output.rows else None


@dataclass(frozen=True, eq=False, kw_only=True)
class Lookup(UnaryLayer):
    """Any function of an 8-bit code, as a table of outputs from the lowest code to the highest."""

    table: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Clamp(UnaryLayer, IntegerLayer):
    """Limits codes to `activation`, as ReLU6 does."""

    activation: Interval


@dataclass(frozen=True, eq=False, kw_only=True)
class Relu(UnaryLayer, IntegerLayer):
    """ReLU, requantized."""


@dataclass(frozen=True, eq=False, kw_only=True)
class LeakyRelu(UnaryLayer, IntegerLayer):
    """Leaky ReLU."""

    alpha: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Logistic(UnaryLayer, IntegerLayer):
    """The logistic sigmoid."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Tanh(UnaryLayer, IntegerLayer):
    """The hyperbolic tangent."""


@dataclass(frozen=True, eq=False, kw_only=True)
class HardSwish(UnaryLayer, IntegerLayer):
    """x * relu6(x + 3) / 6."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Requantize(UnaryLayer):
    """From one integer type and quantization to another."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(UnaryLayer):
    """From float32 to codes. Ties round away from zero, as in TFLM."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantize(UnaryLayer):
    """From codes to float32."""
