"""Builders for quantized layers, with seeded weights and scales that keep their outputs lively."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tflite import ActivationFunctionType, Padding

from tvm_cmsis_ext.layers import Quantization, Window
from tvm_cmsis_ext.testing.flatbuffer import ModelWriter, Value

Size = int | Sequence[int]

_BOUNDS = {"NONE": (-np.inf, np.inf), "RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
_BINARY: dict[str, Callable[..., np.ndarray]] = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "MINIMUM": np.minimum,
    "MAXIMUM": np.maximum,
    "PRELU": lambda x, slopes: np.where(x < 0, x * slopes, x),
}
_UNARY: dict[str, Callable[..., np.ndarray]] = {
    "RELU": lambda x: np.maximum(x, 0),
    "RELU6": lambda x: np.clip(x, 0, 6),
    "LEAKY_RELU": lambda x, alpha: np.where(x < 0, x * alpha, x),
    "LOGISTIC": lambda x: (1 + np.tanh(x / 2)) / 2,
    "TANH": np.tanh,
    "HARD_SWISH": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {"MEAN": np.mean, "SUM": np.sum, "REDUCE_MAX": np.max}
# TFLite fixes these outputs' quantization: (scale, zero point) in int8.
_FIXED = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}


class Network(ModelWriter):
    """A model from a few lines of Python.

        net = Network(seed=1)
        x = net.conv(net.input((1, 9, 7, 3)), 8, kernel=3, stride=2, activation="RELU")
        file, module = net.build(x), net.module(x)

    Weighted layers also take `per_channel`, `bias` (a bool, or its type), `weight_zero_point`,
    `codes` (the int8 weights themselves), `dead` (the share of all-zero filters) and `quantization`.
    """

    def conv(
        self, x: Value, filters: int, kernel: Size = 1, stride: Size = 1, dilation: Size = 1,
        padding: Any = "SAME", groups: int = 1, activation: str = "NONE", **weighting: Any,
    ) -> Value:  # fmt: skip
        """`padding` is SAME, VALID, or (top, left, bottom, right), which becomes a PAD before it."""
        return self._convolve(
            "CONV_2D", x, filters, groups, kernel, stride, dilation, padding, activation, weighting
        )

    def depthwise(
        self, x: Value, multiplier: int = 1, kernel: Size = 3, stride: Size = 1, dilation: Size = 1,
        padding: Any = "SAME", activation: str = "NONE", **weighting: Any,
    ) -> Value:  # fmt: skip
        name, groups = "DEPTHWISE_CONV_2D", x.shape[3]
        return self._convolve(
            name, x, groups * multiplier, groups, kernel, stride, dilation, padding, activation, weighting
        )

    def dense(
        self, x: Value, units: int, activation: str = "NONE", flatten: bool = False, **weighting: Any
    ) -> Value:
        """Over the last axis, or with `flatten` over all but the first."""
        vectors = x.sample.reshape(len(x.sample), -1) if flatten else x.sample
        shape, weighting = (units, vectors.shape[-1]), {"per_channel": False, **weighting}
        weights, bias, output = self._weighted(x, shape, lambda w: vectors @ w.T, activation, **weighting)
        options = {"keepNumDims": vectors.ndim != 2, **_fused(activation)}
        return self.operator("FULLY_CONNECTED", [x, weights, bias], output, **options)

    def transpose_conv(
        self, x: Value, filters: int, kernel: Size = 3, stride: Size = 2, padding: str = "SAME",
        activation: str = "NONE", **weighting: Any,
    ) -> Value:  # fmt: skip
        window = Window.of((), kernel, stride)
        overhang = np.maximum(np.subtract(window.kernel, window.stride), 0) * (padding == "VALID")
        shape = (x.shape[0], *(np.multiply(x.shape[1:3], window.stride) + overhang).tolist(), filters)
        taps = np.sqrt(max(np.prod(window.kernel) / np.prod(window.stride), 1))
        weights, bias, output = self._weighted(
            x,
            (filters, *window.kernel, x.shape[3]),
            lambda w: np.resize(x.sample @ w[:, 0, 0].T * taps, shape),  # of the right magnitude, no more
            activation,
            **weighting,
        )
        inputs = [self.integers(shape), weights, x, *([bias] if bias else [])]
        return self.operator(
            "TRANSPOSE_CONV", inputs, output, **_strides(window, padding), **_fused(activation)
        )

    def matmul(self, x: Value, y: Value, adjoint_x: bool = False, adjoint_y: bool = False) -> Value:
        left, right = (
            v.sample.swapaxes(-1, -2) if flip else v.sample for v, flip in ((x, adjoint_x), (y, adjoint_y))
        )
        return self.operator(
            "BATCH_MATMUL", [x, y], self.tensor(left @ right, x.dtype), adjX=adjoint_x, adjY=adjoint_y
        )

    def pool(
        self, name: str, x: Value, kernel: Size = 2, stride: Size | None = None, padding: str = "VALID",
        activation: str = "NONE",
    ) -> Value:  # fmt: skip
        """MAX_POOL_2D or AVERAGE_POOL_2D. The stride defaults to the kernel."""
        window = Window.of(x.shape[1:3], kernel, stride or kernel, None, padding)
        reduce = np.nanmax if name == "MAX_POOL_2D" else np.nanmean
        output = self.like(x, np.clip(reduce(window.cells(x.sample, np.nan), (4, 5)), *_BOUNDS[activation]))
        options = {"filterHeight": window.kernel[0], "filterWidth": window.kernel[1], **_fused(activation)}
        return self.operator(name, [x], output, **_strides(window, padding), **options)

    def binary(self, name: str, x: Value, y: Value, activation: str = "NONE") -> Value:
        """ADD, SUB, MUL, MINIMUM, MAXIMUM or PRELU."""
        sample = np.clip(_BINARY[name](x.sample, y.sample), *_BOUNDS[activation])
        if name in ("MINIMUM", "MAXIMUM"):
            return self.operator(name, [x, self.requantize(y, x.dtype, x.quantization)], self.like(x, sample))
        options = {} if name == "PRELU" else _fused(activation)
        return self.operator(name, [x, y], self.tensor(sample, x.dtype), **options)

    def unary(self, name: str, x: Value, **options: float) -> Value:
        """RELU, RELU6, LEAKY_RELU (with `alpha`), LOGISTIC, TANH or HARD_SWISH."""
        quantization = x.quantization if name == "RELU6" else _fixed(name, x.dtype)
        output = self.tensor(_UNARY[name](x.sample, **options), x.dtype, quantization)
        return self.operator(name, [x], output, **options)

    def softmax(self, x: Value, beta: float = 1.0) -> Value:
        powers = np.exp(beta * (x.sample - x.sample.max(-1, keepdims=True)))
        output = self.tensor(powers / powers.sum(-1, keepdims=True), x.dtype, _fixed("SOFTMAX", x.dtype))
        return self.operator("SOFTMAX", [x], output, beta=beta)

    def reduce(self, name: str, x: Value, axes: Sequence[int], keep: bool = False) -> Value:
        """MEAN, SUM or REDUCE_MAX."""
        sample = _REDUCTIONS[name](x.sample, tuple(axes), keepdims=keep)
        output = self.like(x, sample) if name == "REDUCE_MAX" else self.tensor(sample, x.dtype)
        return self.operator(name, [x, self.integers(axes)], output, keepDims=keep)

    def argmax(self, x: Value, axis: int = -1) -> Value:
        output = self.tensor(x.sample.argmax(axis), "int32")
        return self.operator("ARG_MAX", [x, self.integers(axis % x.sample.ndim)], output, outputType=2)

    def convert(self, x: Value, dtype: str, quantization: Quantization | None = None) -> Value:
        """QUANTIZE, or DEQUANTIZE to float32."""
        name = "DEQUANTIZE" if dtype == "float32" else "QUANTIZE"
        return self.operator(name, [x], self.tensor(x.sample, dtype, quantization))

    def requantize(self, x: Value, dtype: str, quantization: Quantization | None) -> Value:
        """Converts `x`, unless it has this type and quantization already."""
        return (
            x if (x.dtype, x.quantization) == (dtype, quantization) else self.convert(x, dtype, quantization)
        )

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        return self.move("RESHAPE", x, x.sample.reshape(shape), shape)

    def transpose(self, x: Value, axes: Sequence[int]) -> Value:
        return self.move("TRANSPOSE", x, x.sample.transpose(axes), axes)

    def tile(self, x: Value, repeats: Sequence[int]) -> Value:
        return self.move("TILE", x, np.tile(x.sample, repeats), repeats)

    def pad(self, x: Value, widths: Sequence[Sequence[int]]) -> Value:
        return self.move("PAD", x, np.pad(x.sample, widths), widths)

    def slice(self, x: Value, index: Sequence[Any]) -> Value:
        """STRIDED_SLICE, with one Python slice for each axis."""
        bounds = np.transpose([part.indices(length) for part, length in zip(index, x.shape, strict=True)])
        open_ends = sum(1 << axis for axis, stop in enumerate(bounds[1]) if stop < 0)
        return self.move("STRIDED_SLICE", x, x.sample[tuple(index)], *bounds, endMask=open_ends)

    def resize(self, name: str, x: Value, size: Sequence[int], **options: bool) -> Value:
        """RESIZE_BILINEAR or RESIZE_NEAREST_NEIGHBOR, with `alignCorners` or `halfPixelCenters`."""
        rows, columns = (np.arange(new) * old // new for new, old in zip(size, x.shape[1:3], strict=True))
        return self.move(name, x, x.sample[:, rows][:, :, columns], size, **options)

    def concatenate(self, parts: Sequence[Value], axis: int = -1) -> Value:
        output = self.like(parts[0], np.concatenate([part.sample for part in parts], axis))
        alike = [self.requantize(part, output.dtype, output.quantization) for part in parts]
        return self.operator("CONCATENATION", alike, output, axis=axis)

    def split(self, x: Value, parts: int, axis: int = -1) -> list[Value]:
        outputs = [self.like(x, sample) for sample in np.split(x.sample, parts, axis)]
        self.operator("SPLIT", [self.integers(axis), x], *outputs, numSplits=parts)
        return outputs

    def move(self, name: str, x: Value, sample: np.ndarray, *integers: Any, **options: Any) -> Value:
        """Any operator of one tensor and some constant integers that keeps the quantization."""
        return self.operator(name, [x, *map(self.integers, integers)], self.like(x, sample), **options)

    def like(self, x: Value, sample: np.ndarray) -> Value:
        return self.tensor(sample, x.dtype, x.quantization)

    def _convolve(
        self, name: str, x: Value, filters: int, groups: int, kernel: Size, stride: Size, dilation: Size,
        padding: Any, activation: str, weighting: dict[str, Any],
    ) -> Value:  # fmt: skip
        if not isinstance(padding, str):
            top, left, bottom, right = padding[:4]
            x, padding = self.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)]), "VALID"
        window = Window.of(x.shape[1:3], kernel, stride, dilation, padding)
        patches = window.cells(x.sample, 0)
        patches = patches.reshape(*patches.shape[:3], groups, -1, *window.kernel)

        def sums(weights: np.ndarray) -> np.ndarray:
            grouped = weights.reshape(groups, -1, *weights.shape[1:])
            return np.einsum("nyxgihw,gohwi->nyxgo", patches, grouped).reshape(*patches.shape[:3], filters)

        shape = (filters, *window.kernel, x.shape[3] // groups)
        options = {"dilationHFactor": window.dilation[0], "dilationWFactor": window.dilation[1]}
        if name == "DEPTHWISE_CONV_2D":
            options["depthMultiplier"], weighting = filters // groups, {"channel_axis": 3, **weighting}
        weights, bias, output = self._weighted(x, shape, sums, activation, **weighting)
        inputs = [x, weights, *([bias] if bias else [])]
        return self.operator(
            name, inputs, output, **_strides(window, padding), **_fused(activation), **options
        )

    def _weighted(
        self, x: Value, shape: Sequence[int], sums: Callable[[np.ndarray], np.ndarray], activation: str,
        per_channel: bool = True, bias: bool | str = True, weight_zero_point: int = 0,
        codes: np.ndarray | None = None, dead: float = 0, quantization: Quantization | None = None,
        channel_axis: int = 0, int4: bool = False,
    ) -> tuple[Value, Value | None, Value]:  # fmt: skip
        """Weights, bias and output. `shape` has the output channel first; the file, at `channel_axis`."""
        low, high = (-8, 8) if int4 else (-127, 128)
        codes = self.rng.integers(low, high, shape) if codes is None else np.reshape(codes, shape).copy()
        codes[self.rng.random(len(codes)) < dead] = weight_zero_point
        steps = (codes.astype(np.float64) - weight_zero_point).T
        spread = max(float(np.sqrt(np.mean(sums(steps.T) ** 2))), 1.0)
        scales = (self.rng.uniform(0.7, 2.5, len(codes) if per_channel else 1) / spread).astype(np.float32)
        real, offsets = (steps * scales).T, self.rng.normal(0.2, 0.5, len(codes)) * bool(bias)
        output = self.tensor(np.clip(sums(real) + offsets, *_BOUNDS[activation]), x.dtype, quantization)
        if not x.quantization:
            weights = self.stored(real.swapaxes(0, channel_axis).astype(np.float32))
            return weights, self.stored(offsets.astype(np.float32)) if bias else None, output
        weights = self.stored(
            codes.swapaxes(0, channel_axis).astype(np.int8), scales, weight_zero_point, channel_axis
        )
        if int4:
            self.pack_nibbles(weights)
        units = np.float32(x.quantization.scale) * scales
        usual_dtype = "int64" if x.dtype == "int16" else "int32"
        dtype = bias if isinstance(bias, str) else usual_dtype
        whole = np.clip(np.rint(offsets / units), -(2**29), 2**29).astype(dtype)
        return weights, self.stored(whole, units) if bias else None, output


def _strides(window: Window, padding: str) -> dict[str, int]:
    return {"strideH": window.stride[0], "strideW": window.stride[1], "padding": getattr(Padding, padding)}


def _fused(activation: str) -> dict[str, int]:
    return {"fusedActivationFunction": getattr(ActivationFunctionType, activation)}


def _fixed(name: str, dtype: str) -> Quantization | None:
    if name not in _FIXED or dtype == "float32":
        return None
    return Quantization(1 / 32768, 0) if dtype == "int16" else Quantization(*_FIXED[name])
