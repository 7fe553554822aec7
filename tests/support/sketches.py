"""Graphs of layers in a line each, and an interpreter for them. Neither needs TVM or a C compiler."""

from dataclasses import replace

import numpy as np

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import Graph, Interval, Quantization, Rescale, State, Tensor, Window
from tvm_cmsis_ext.layers.formula import Formula
from tvm_cmsis_ext.layers.state import Ring
from tvm_cmsis_ext.passes import optimize

CODES = Quantization(0.05, -7)
_QUANTIZATIONS = {"int8": CODES, "int16": Quantization(0.001, 0)}
ANY_CODE = Interval(-128, 127)


def seen(tensor, *shape):
    """Another view of the same values."""
    return tensor.reshaped(shape)


class Sketch:
    def __init__(self, dtype="int8", seed=0):
        self.dtype, self.random = dtype, np.random.default_rng(seed)
        self.inputs, self.layers, self.states = [], [], {}

    def tensor(self, shape, dtype=None):
        dtype = dtype or self.dtype
        return Tensor("", tuple(shape), dtype, _QUANTIZATIONS.get(dtype)).another("t")

    def values(self, tensor):
        if tensor.dtype == "float32":
            return self.random.normal(size=tensor.shape).astype(np.float32)
        return self.random.integers(*tensor.limits, tensor.shape, tensor.dtype, endpoint=True)

    def input(self, *shape, dtype=None):
        self.inputs.append(self.tensor(shape, dtype))
        return self.inputs[-1]

    def constant(self, *shape, values=None):
        tensor = self.tensor(shape)
        return replace(
            tensor,
            data=self.values(tensor) if values is None else np.resize(values, shape).astype(self.dtype),
        )

    def state(self, *shape):
        """It keeps its value until `assign` gives it another."""
        tensor = self.tensor(shape)
        self.states[tensor.name] = State(tensor, tensor, self.values(tensor))
        return tensor

    def assign(self, state, value):
        self.states[state.name] = replace(self.states[state.name], next=value)
        return value

    def graph(self, *outputs):
        return Graph(tuple(self.inputs), outputs, tuple(self.layers), states=tuple(self.states.values()))

    def add(self, kind, inputs, shape=None, dtype=None, **fields):
        output = self.tensor(inputs[0].shape if shape is None else shape, dtype)
        self.layers.append(kind(inputs=tuple(inputs), output=output, **fields).checked())
        return output

    def _weighted(self, kinds, x, weights, shape, **fields):
        if self.dtype == "float32":
            bias = self.random.normal(size=len(weights)).astype(np.float32)
            return self.add(kinds[1], [x], shape, weights=weights, bias=bias, **fields)
        bias = self.random.integers(-999, 999, len(weights), np.int32)
        fields = {
            "bias": bias,
            "rescale": Rescale.of(0.01 / np.sqrt(weights[0].size)),
            "activation": ANY_CODE,
        } | fields
        return self.add(kinds[0], [x], shape, weights=weights, **fields)

    def weights(self, *shape):
        return self.values(self.tensor(shape, "float32" if self.dtype == "float32" else "int8"))

    def conv(
        self, x, channels=4, kernel=1, stride=1, dilation=1, padding=0, groups=1, weights=None, **fields
    ):
        window = Window.of(x.shape[1:3], kernel, stride, dilation, padding)
        weights = self.weights(channels, *window.kernel, x.channels // groups) if weights is None else weights
        shape = x.shape[0], *window.output_size(x.shape[1:3]), len(weights)
        return self._weighted((layers.Conv2D, layers.FloatConv2D), x, weights, shape, window=window, **fields)

    def dense(self, x, units=4, weights=None, **fields):
        weights = self.weights(units, x.channels) if weights is None else weights
        shape = x.size // weights.shape[1], len(weights)
        return self._weighted(
            (layers.FullyConnected, layers.FloatFullyConnected), x, weights, shape, **fields
        )

    def pool(self, x, kernel=2, stride=1, dilation=1, padding=0, kind=layers.MaxPool, activation=ANY_CODE):
        window = Window.of(x.shape[1:3], kernel, stride, dilation, padding)
        shape = x.shape[0], *window.output_size(x.shape[1:3]), x.channels
        return self.add(kind, [x], shape, window=window, activation=activation)

    def binary(self, x, y, kind=layers.Add):
        return self.add(kind, [x, y], np.broadcast_shapes(x.shape, y.shape), activation=ANY_CODE)

    def real(self, formula, *inputs):
        value = formula(*map(Formula.operand, range(len(inputs))))
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return self.add(layers.FloatElementwise, inputs, shape, "float32", formula=value, operators=("any",))

    def lookup(self, x, table=None):
        table = self.values(self.tensor([256])) if table is None else table
        return self.add(layers.Lookup, [x], dtype=table.dtype.name, table=table)

    def clamp(self, x, low=-7, high=90):
        return self.add(layers.Clamp, [x], dtype=x.dtype, activation=Interval(low, high))

    def pad(self, x, *widths, value=CODES.zero_point):
        shape = [length + sum(pair) for length, pair in zip(x.shape, widths, strict=True)]
        return self.add(layers.Pad, [x], shape, widths=widths, value=value)

    def slice(self, x, index):
        parts = [*np.index_exp[index], *[slice(None)] * len(x.shape)]
        ranges = tuple(range(length)[part] for length, part in zip(x.shape, parts, strict=False))
        return self.add(layers.Slice, [x], map(len, ranges), x.dtype, ranges=ranges)

    def join(self, *parts, axis=0):
        shape = np.concatenate([np.empty(part.shape) for part in parts], axis).shape
        return self.add(layers.Concatenate, parts, shape, parts[0].dtype, axis=axis)

    def transpose(self, x, *axes):
        return self.add(layers.Transpose, [x], [x.shape[axis] for axis in axes], x.dtype, axes=axes)

    def tile(self, x, *repeats):
        return self.add(layers.Tile, [x], np.multiply(x.shape, repeats).tolist())

    def loop(self, body, outputs, sequences, firsts):
        """Gives its sequences, and then its last values."""
        steps, inner = sequences[0].shape[0], body.graph(*outputs)
        results = [self.tensor((steps, *each.shape)) for each in outputs] + [
            self.tensor(x.shape) for x in firsts
        ]
        fields = {"output": results[0], "more_outputs": tuple(results[1:]), "body": inner, "steps": steps}
        self.layers.append(layers.Loop(inputs=(*sequences, *firsts), **fields).checked())
        return results

    def rewritten(self, *outputs, rewrite=optimize, runs=4):
        """Asserts that the rewrite changes no output, and gives the graph that it makes."""
        before = self.graph(*outputs)
        after, samples = rewrite(before), [list(map(self.values, self.inputs)) for _ in range(runs)]
        assert_same(outputs_of(after, samples), outputs_of(before, samples))
        return after


def kinds_of(graph):
    return " ".join(type(layer).__name__ for layer in graph.layers)


def assert_same(found, expected):
    """Floats may be summed in another order, but a zero keeps its sign."""
    for ours, theirs in zip(found, expected, strict=True):
        for one, other in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(one, other, *[2e-5 * (one.dtype.kind == "f")] * 2, strict=True)
            assert np.array_equal(np.signbit(one[other == 0]), np.signbit(other[other == 0]))


def outputs_of(graph, samples, states=None):
    """For consecutive runs. `states` are the first values, and are left as the last."""
    states, runs = [state.initial for state in graph.states] if states is None else states, []
    for sample in samples:
        values = dict(zip((tensor.name for tensor in graph.sources), (*sample, *states), strict=True))
        for layer in graph.layers:
            values |= written_by(layer, values)
        runs.append([read(tensor, values) for tensor in graph.outputs])
        states[:] = [read(state.next, values) for state in graph.states]
    return runs


def read(tensor, values):
    found = values[tensor.name] if tensor.data is None else tensor.data
    return np.ascontiguousarray(found).ravel().view(tensor.dtype).reshape(tensor.shape)


def written_by(layer, values):
    with np.errstate(all="ignore"):
        results = _results(layer, *(read(tensor, values) for tensor in layer.inputs))
    pairs = zip(layer.outputs, results, strict=True)
    return {
        tensor.name: np.asarray(result).astype(tensor.dtype).reshape(tensor.shape) for tensor, result in pairs
    }


def _results(layer, *inputs):
    match layer:
        case layers.Reshape() | layers.Duplicate():
            return [inputs[0].ravel().view(layer.output.dtype)]
        case layers.Tile():
            return [np.tile(inputs[0], np.floor_divide(layer.output.shape, layer.input.shape))]
        case layers.ResizeNearest():
            return [inputs[0][:, layer.sources(1)][:, :, layer.sources(2)]]
        case layers.FloatMatMul():
            return [np.matmul(*inputs)]
        case layers.BatchMatMul(second_is_transposed=True):
            first, second = (x.astype(int) - t.zero_point for x, t in zip(inputs, layer.inputs, strict=True))
            rescale = layer.rescale.apply if layer.input.dtype == "int8" else layer.rescale.apply_wide
            return [(rescale(first @ second.T) + layer.output.zero_point).clip(*layer.output.limits)]
        case layers.History():
            return [np.append(*inputs)[inputs[1].size :]]
        case Ring():
            rows, (oldest,), new = inputs[0].reshape(layer.length, -1).copy(), *inputs[1:]
            new = new.reshape(-1, rows.shape[1])
            rows[(oldest + np.arange(len(new))) % layer.length] = new
            oldest = (oldest + len(new)) % layer.length
            return [
                rows,
                oldest,
                *(
                    np.roll(rows, -oldest, 0)[taken.start : taken.stop : abs(taken.step)]
                    for taken in layer.reads
                ),
            ]
        case layers.Loop():
            count = len(layer.body.inputs)
            states = list(inputs[count:])
            steps = outputs_of(
                layer.body, zip(*(x.reshape(layer.steps, -1) for x in inputs[:count]), strict=True), states
            )
            return [*map(np.stack, zip(*steps, strict=True)), *states]
    return [layer.evaluate(*inputs)]
