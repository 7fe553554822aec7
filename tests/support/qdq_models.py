"""Builds QDQ models whose every tensor has the type that the test asks for."""

import numpy as np
import onnx
from onnx_models import Net

from tvm_cmsis_ext import api
from tvm_cmsis_ext.checking.onnx import session_of

WEIGHTED = {"Conv2D", "FullyConnected"}


class QdqNet(Net):
    """Takes each range from what onnxruntime makes of one sample."""

    def __init__(self):
        super().__init__(opset=21)
        self.feeds, self.scales, self.results = {}, {}, []

    def source(self, dtype, *shape, scale=2.0, zero_point=None):
        """An input of codes, dequantized. `scale` is the size of its largest value."""
        limits, name = np.iinfo(dtype), self.input(*shape, dtype=dtype)
        self.feeds[name] = self.random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        point = -20 * (dtype == "int8") if zero_point is None else zero_point
        return self._real(name, np.float32(scale / limits.max), np.array(point, dtype))

    def _real(self, codes, scale, zero_point):
        real = self.DequantizeLinear(codes, scale, zero_point)
        self.scales[real] = scale
        return real

    def values(self, name):
        return session_of(self.model(name)).run(None, self.feeds)[0]

    def weighted(self, operator, x, *shape, axis=0, largest=127, **attributes):
        """Channels differ by 300 times in range, and some lie far to one side of 0."""
        channels = shape[axis]
        ranges = self.random.permutation(np.geomspace(0.1, 30, channels))
        scales = (ranges / largest / np.sqrt(np.prod(shape) / channels)).astype(np.float32)
        codes = self.random.integers(-largest, largest, shape, np.int8, endpoint=True)
        units = scales * self.scales[x]
        offsets = np.rint(self.random.normal(size=channels) * np.sqrt(ranges) / 2 / units).astype(np.int32)
        weights, bias = (
            self.DequantizeLinear(codes, scales, axis=axis),
            self.DequantizeLinear(offsets, units, axis=0),
        )
        if operator == "MatMul":
            return self.Add(self.MatMul(x, weights), bias)
        return getattr(self, operator)(x, weights, bias, **attributes)

    def levelled(self, x, axis=1, least=0.1):
        """Times a factor for each channel, which brings its largest value near 1."""
        values = np.abs(np.nan_to_num(self.values(x), neginf=0))
        others = tuple(other for other in range(values.ndim) if other != axis % values.ndim)
        largest = np.maximum(values.max(others, keepdims=True), least)
        return self.Mul(x, self.random.uniform(0.7, 1, largest.shape) / largest)

    def quantized(self, x, dtype):
        """`x` after a quantize and a dequantize. The codes become an output."""
        values = np.nan_to_num(self.values(x), neginf=0)
        low, high = min(values.min(), 0), max(values.max(), 0)
        scale = np.float32((high - low) / 255 if dtype == "int8" else max(high, -low) / 32767)
        point = np.array(round(-128 - low / scale) if dtype == "int8" else 0, dtype)
        self.results.append(codes := self.QuantizeLinear(x, scale, point))
        return self._real(codes, scale, point)

    def checked_run(self, folder, cpu, **options):
        """Every output is within a step of onnxruntime's. Returns the run's program."""
        onnx.save(self.model(*self.results), path := folder / "model.onnx")
        run = api.run(path, cpu, check=True, profile=False, **options)
        assert run.check.passed, run.check.first_difference
        return run.program


def kinds_in(program):
    """The kinds of layer that compute something."""
    return {type(entry.layer).__name__ for entry in program.schedule} - {"Reshape", "Transpose"}
