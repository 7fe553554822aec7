"""Layers from float32 to float32. They share their geometry and its rules with the integer layers."""

from collections.abc import Callable
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.layers.elementwise import BroadcastingLayer
from tvm_cmsis_ext.layers.formula import Bounds, Formula
from tvm_cmsis_ext.layers.layer import Layer, VectorLayer, rule, typed
from tvm_cmsis_ext.layers.movement import Resize
from tvm_cmsis_ext.layers.pooling import PoolingWindow, Reduction
from tvm_cmsis_ext.layers.products import MatrixProduct, TransposedConvolution
from tvm_cmsis_ext.layers.weighted import Convolution, Dense, FilterLayer


class FloatLayer(Layer):
    types_are_float32 = typed("float32")


class ClampedLayer(FloatLayer):
    activation: Bounds = Bounds()


class FloatWeightedLayer(FilterLayer, ClampedLayer):
    """output = clamp(bias + sum of weight * input), summed in any order. Weights are float32 or float16."""

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return (self.products(inputs[0], self.filters) + self.bias).clip(*self.activation)

    @rule
    def constants_cover_channels(self) -> str | None:
        """There is one filter and one bias for each output channel."""
        fits = self.bias.shape == self.weights.shape[:1] == (self.output.channels,)
        return None if fits else f"{len(self.weights)} filters for {self.output.channels} channels"


class FloatConv2D(Convolution, FloatWeightedLayer):
    """Convolution: plain, grouped or depthwise."""


class FloatFullyConnected(Dense, FloatWeightedLayer):
    """A dense layer."""


class FloatTransposeConv2D(TransposedConvolution, FloatWeightedLayer):
    """Transposed convolution."""


class FloatMatMul(MatrixProduct, ClampedLayer):
    """(..., M, K) times (..., K, N). The leading axes broadcast."""


class FloatPool(PoolingWindow, ClampedLayer):
    """Max or average pooling, of the cells that are not padding."""

    operation: str  # "max" or "mean"

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        pool = np.nanmax if self.operation == "max" else np.nanmean
        return pool(self.window.cells(inputs[0], np.nan), (4, 5)).clip(*self.activation)


class FloatReduce(Reduction, ClampedLayer):
    """The largest value, the mean or the sum over `axes`. The output may keep or drop them."""

    operation: str  # "max", "mean" or "sum"

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return getattr(np, self.operation)(inputs[0], self.axes).clip(*self.activation)


class FloatResizeBilinear(Resize, FloatLayer):
    """Bilinear resizing."""

    def sources(self, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each output index: the input indices on either side, and the second's weight."""
        places = self._centres(axis) - np.float32(self.half_pixel_centers / 2)
        places = places.clip(0, self.input.shape[axis] - 1)
        return np.floor(places).astype(int), np.ceil(places).astype(int), places % 1


class FloatSoftmax(VectorLayer, FloatLayer):
    """Softmax over the last axis, or its logarithm."""

    is_logarithm: bool = False

    def formula(
        self,
        value: Formula,
        exp: Callable[[Formula], Formula] = lambda x: x.apply("exp"),
        log: Callable[[Formula], Formula] = lambda x: x.apply("log"),
    ) -> Formula:
        lowered = value - value.across("maximum")
        if self.is_logarithm:
            return (lowered := lowered.kept()) - log(exp(lowered).across("add"))
        return (power := exp(lowered).kept()) * (Formula.real(1) / power.across("add"))

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return self.formula(Formula.operand(0)).evaluate(inputs)


class FloatElementwise(BroadcastingLayer, FloatLayer):
    """Arithmetic and activations. Neighbours are merged into one."""

    MOST_INPUTS: ClassVar[int] = 3  # each takes a pointer and a vector

    formula: Formula  # its operands are the inputs
    operators: tuple[str, ...]  # that the model spells it with, for the report

    def evaluate(self, *inputs: np.ndarray) -> np.ndarray:
        return np.broadcast_to(self.formula.evaluate(inputs), self.output.shape)

    @rule
    def types_are_float32(self) -> str | None:
        """The output is float32, and so is each input but the wide codes of a merged dequantize."""
        reals = (
            each for each in self.inputs if each.dtype not in ("int16", "int32") or not each.quantization
        )
        return (
            None if {each.dtype for each in (*reals, self.output)} == {"float32"} else ", ".join(self.types)
        )
