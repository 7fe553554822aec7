"""Seeded random models with awkward shapes."""

import itertools
import random
from collections.abc import Callable, Sequence

import numpy as np

from tvm_cmsis_ext.testing.flatbuffer import Value
from tvm_cmsis_ext.testing.network import Network

# Each of these reads only nearby rows of its input, so that a chain of them can be streamed.
STREAMABLE = ("conv", "depthwise", "pool", "residual", "pad", "activation", "constant")
STEPS = (
    *STREAMABLE, "gate", "branches", "split", "slice", "transpose", "reshape", "resize", "transpose_conv",
    "extreme", "matmul", "requantize", "dense", "softmax", "reduce",
)  # fmt: skip

_CHANNELS = (1, 2, 3, 4, 5, 7, 8, 12, 13, 16, 19, 24, 37)
_KERNELS = (1, 1, 2, 3, 3, 3, 5, (1, 7), (7, 1), (2, 3), (4, 1))
_STRIDES = (1, 1, 1, 1, 1, 2, 2, (1, 2), (2, 1), 3)
_LARGEST = 6000  # values in a tensor, beyond which no step makes it larger


def random_model(
    seed: int,
    steps: int = 6,
    dtype: str = "int8",
    operators: Sequence[str] = STEPS,
    shape: Sequence[int] | None = None,
) -> bytes:
    """A .tflite file of `steps` steps, each drawn from `operators`. Some inner tensors are outputs too."""
    grower = _Grower(seed, dtype)
    draw = grower.random
    shape = shape or (
        draw.choice((1, 1, 1, 1, 2)),
        draw.randint(1, 15),
        draw.randint(1, 15),
        draw.choice(_CHANNELS),
    )
    tensors = grower.grow(shape, steps, operators)
    return grower.net.build(*dict.fromkeys([x for x in tensors[:-1] if draw.random() < 0.15] + tensors[-1:]))


def random_cnn(seed: int, steps: int = 10, dtype: str = "int8") -> bytes:
    """A deep image classifier, all of whose layers but the last few can be streamed."""
    grower = _Grower(seed, dtype)
    draw, net = grower.random, grower.net
    shape = (1, draw.randint(17, 40), draw.randint(9, 24), draw.choice((1, 3, 4)))
    features = grower.grow(shape, steps, ("conv", "depthwise", "residual", *STREAMABLE))[-1]
    return net.build(net.dense(net.reduce("MEAN", features, (1, 2)), 10))


class _Grower:
    """Each step, named as in `STEPS`, takes an NHWC tensor to another."""

    def __init__(self, seed: int, dtype: str) -> None:
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.net = Network(seed, dtype)

    def grow(self, shape: Sequence[int], steps: int, operators: Sequence[str]) -> list[Value]:
        chosen: list[Callable[[Value], Value]] = [getattr(self, self.pick(operators)) for _ in range(steps)]
        return list(itertools.accumulate(chosen, lambda x, step: step(x), initial=self.net.input(shape)))[1:]

    def conv(self, x: Value) -> Value:
        groups = self.pick([1] * 8 + [count for count in (2, 3, 4) if x.shape[3] % count == 0])
        filters = groups * self.pick(_CHANNELS[: len(_CHANNELS) // groups])
        return self.net.conv(x, filters, groups=groups, **self._window(x), **self._weighting())

    def depthwise(self, x: Value) -> Value:
        multiplier = self.pick((1, 1, 1, 2, 3)) if x.shape[3] < 12 else 1
        return self.net.depthwise(x, multiplier, **self._window(x), **self._weighting())

    def pool(self, x: Value) -> Value:
        window = {key: value for key, value in self._window(x).items() if key != "dilation"}
        name = self.pick(("MAX_POOL_2D", "AVERAGE_POOL_2D"))
        return self.net.pool(name, x, activation=self.pick(("NONE", "NONE", "RELU6")), **window)

    def residual(self, x: Value) -> Value:
        inner = self.net.conv(x, self.pick(_CHANNELS), self.pick((1, 1, 3)), activation="RELU6")
        if self.pick((True, False)):
            inner = self.net.depthwise(inner, kernel=self.pick((3, 5)), activation="RELU6")
        first, second = self.random.sample([x, self.net.conv(inner, x.shape[3], self.pick((1, 1, 3)))], 2)
        return self.net.binary(self.pick(("ADD", "ADD", "ADD", "SUB")), first, second, self._activation())

    def pad(self, x: Value) -> Value:
        rows, columns = ([self.random.randint(0, 2) for _ in range(2)] for _ in range(2))
        return self.net.pad(x, [(0, 0), rows, columns, (0, self.pick((0, 0, 0, 3)))])

    def activation(self, x: Value) -> Value:
        only_int8 = () if x.dtype == "int16" else ("HARD_SWISH", "PRELU")
        name = self.pick(("RELU", "RELU6", "LEAKY_RELU", "LOGISTIC", "TANH", *only_int8))
        if name == "PRELU":
            return self.net.binary(
                name, x, self.net.constant(self.net.rng.normal(0, 0.5, (1, 1, x.shape[3])))
            )
        return self.net.unary(
            name, x, **({"alpha": self.pick((0.01, 0.2, 1.5))} if name == "LEAKY_RELU" else {})
        )

    def constant(self, x: Value) -> Value:
        shape = self.pick(((), x.shape[3:], (x.shape[2], 1), x.shape))
        first, second = self.random.sample([x, self.net.constant(self.net.rng.normal(1, 0.5, shape))], 2)
        return self.net.binary(self.pick(("ADD", "SUB", "MUL")), first, second, self._activation())

    def gate(self, x: Value) -> Value:
        summary = self.net.conv(self.net.reduce("MEAN", x, (1, 2), keep=True), x.shape[3])
        return self.net.binary("MUL", x, self.net.unary("LOGISTIC", summary))

    def branches(self, x: Value) -> Value:
        parts = [self.net.conv(x, self.pick(_CHANNELS[:8]), kernel) for kernel in (1, 3)]
        return self.net.concatenate(self.random.sample([*parts, x], self.pick((2, 3))))

    def split(self, x: Value) -> Value:
        axis = self.pick([axis for axis in (1, 2, 3) if x.shape[axis] % 2 == 0] or [0])
        if x.shape[axis] % 2:
            return self.net.concatenate([x, x], self.pick((1, 2, 3)))
        first, second = self.net.split(x, 2, axis)
        return self.net.concatenate([self.activation(second), first], self.pick((1, 2, 3)))

    def slice(self, x: Value) -> Value:
        index = [slice(self.random.randint(0, n // 3), n - self.random.randint(0, n // 3)) for n in x.shape]
        index[self.pick((1, 2, 3))] = slice(None, None, self.pick((1, 2, -1, -2)))
        return self.net.slice(x, index)

    def transpose(self, x: Value) -> Value:
        return self.net.transpose(x, [0, *self.random.sample((1, 2, 3), 3)])

    def reshape(self, x: Value) -> Value:
        return self.net.reshape(x, [x.shape[0], *self.random.sample(x.shape[1:], 3)])

    def resize(self, x: Value) -> Value:
        name = self.pick(["RESIZE_NEAREST_NEIGHBOR"] + ["RESIZE_BILINEAR"] * (x.dtype != "int16"))
        size = [self.pick((min(2 * length, 16), self.random.randint(1, 16))) for length in x.shape[1:3]]
        return self.net.resize(
            name, x, size, **self.pick(({}, {"alignCorners": True}, {"halfPixelCenters": True}))
        )

    def transpose_conv(self, x: Value) -> Value:
        stride = self.pick((1, 2, 2, (3, 2))) if x.sample.size < _LARGEST // 8 else 1
        geometry = (self.pick((1, 2, 3, (4, 3))), stride, self.pick(("SAME", "VALID")))
        return self.net.transpose_conv(x, self.pick(_CHANNELS[:8]), *geometry, self._activation())

    def extreme(self, x: Value) -> Value:
        return self.net.binary(
            self.pick(("MINIMUM", "MAXIMUM")), x, self.net.conv(x, self.pick((1, x.shape[3])))
        )

    def matmul(self, x: Value) -> Value:
        return self.net.matmul(x, self.net.conv(x, x.shape[3]), adjoint_y=True)

    def requantize(self, x: Value) -> Value:
        other = {"int8": "int16", "int16": "int8", "float32": "int8"}[x.dtype]
        return self.net.convert(self.net.convert(x, other), x.dtype)

    def dense(self, x: Value) -> Value:
        flatten = self.pick((True, False))
        y = self.net.dense(x, self.pick(_CHANNELS), flatten=flatten, **self._weighting())
        return self.net.reshape(y, (x.shape[0], 1, 1, -1)) if flatten else y

    def softmax(self, x: Value) -> Value:
        return self.net.softmax(x, self.pick((1.0, 1.0, 0.4)))

    def reduce(self, x: Value) -> Value:
        name = self.pick(["MEAN"] + ["REDUCE_MAX"] * (x.dtype != "int16"))
        return self.net.reduce(name, x, self.pick(((1,), (2,), (3,), (1, 2))), keep=True)

    def _window(self, x: Value) -> dict:
        kernel, stride = self.pick(_KERNELS), self.pick(_STRIDES)
        dilation = self.pick((1, 1, 1, 1, 2, (1, 3)))
        fits = np.all(np.multiply(np.subtract(kernel, 1), dilation) < x.shape[1:3])
        padding = self.pick(("SAME", "SAME", "VALID")) if fits else "SAME"
        return {"kernel": kernel, "stride": stride, "dilation": dilation, "padding": padding}

    def _weighting(self) -> dict:
        return {
            "activation": self._activation(),
            "per_channel": self.random.random() < 0.8,
            "bias": self.random.random() < 0.9,
            "dead": self.pick((0, 0, 0, 0.3)),
        }

    def _activation(self) -> str:
        return self.pick(("NONE", "NONE", "RELU", "RELU", "RELU6", "RELU_N1_TO_1"))
