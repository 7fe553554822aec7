"""Spells LSTM, GRU and RNN as a Scan over one cell, which has tensors to round where they have none."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from tvm_cmsis_ext.importers.cells import Arithmetic
from tvm_cmsis_ext.importers.onnx.model import Editor, attributes_of
from tvm_cmsis_ext.importers.onnx.recurrent import USUAL_FUNCTIONS, Stored, cell_of
from tvm_cmsis_ext.quantizing.network import Network, Operator

_PLAIN = {"hidden_size", "direction", "activations", "linear_before_reset"}  # other attributes must be 0
_FUNCTIONS = (b"Sigmoid", b"Tanh", b"Relu", b"HardSigmoid")


def spell_out(model: onnx.ModelProto, network: Network) -> bool:
    """`network` describes the model, which is changed in place. Returns whether it was."""
    recurrent = {each.outputs: each for each in network.operators if _is_plain(each, network)}
    graph = onnx.GraphProto()
    for node in model.graph.node:
        if operator := recurrent.get(tuple(node.output)):
            _spell(operator, network, _Builder(graph, next(filter(None, operator.outputs))))
        else:
            graph.node.append(node)
    model.graph.ClearField("node")
    model.graph.MergeFrom(graph)
    return bool(recurrent)


def _operands(operator: Operator) -> list[str]:
    """X, W, R, B, the lengths, the first h and c, and the peepholes; empty if absent."""
    return [*operator.inputs, *[""] * 8][:8]


def _is_plain(operator: Operator, network: Network) -> bool:
    if operator.kind not in USUAL_FUNCTIONS:
        return False
    (x, *stored, lengths, _, _, peepholes), attributes = _operands(operator), attributes_of(operator.node)
    return (
        all(network.constant(name) is not None for name in (*stored, lengths, peepholes) if name)
        and (not lengths or bool((network.array(lengths) == network.tensors[x].shape[0]).all()))
        and not any(value for name, value in attributes.items() if name not in _PLAIN)
        and set(attributes.get("activations", ())) <= set(_FUNCTIONS)
    )


class _Builder(Editor):
    @property
    def arithmetic(self) -> Arithmetic:
        add, subtract, multiply = (partial(self.add, kind) for kind in ("Add", "Sub", "Mul"))
        return Arithmetic(add, subtract, multiply, self.dense, self.part, self.constant, lambda x: x)

    def dense(self, x: str, weights: np.ndarray, bias: np.ndarray | None) -> str:
        return self.add("Gemm", x, weights, *([] if bias is None else [bias]), transB=1)

    def part(self, x: str, start: int, size: int) -> str:
        return self.add("Slice", x, [start], [start + size], [1])

    def port(self, ports: Any, name: str, shape: Sequence[int]) -> str:
        ports.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))
        return name


def _spell(operator: Operator, network: Network, outer: _Builder) -> None:
    ways = [
        _direction(operator, network, outer, way) for way in range(len(network.array(operator.inputs[1])))
    ]
    for place, name in enumerate(operator.outputs):
        if name:
            parts = [outer.add("Unsqueeze", results[place], [0 if place else 1]) for results in ways]
            joined = outer.add("Concat", *parts, axis=0 if place else 1) if parts[1:] else parts[0]
            outer.add("Identity", joined, output=name)


def _direction(operator: Operator, network: Network, outer: _Builder, way: int) -> list[str]:
    """The outputs of all steps, and the last states."""
    (x, w, r, b, _, *initial, p), attributes = _operands(operator), attributes_of(operator.node)
    (steps, batch, _), (gates, units) = network.tensors[x].shape, network.tensors[r].shape[1:]
    biases, peepholes = (
        network.array(name)[way] if name else np.zeros(size, np.float32)
        for name, size in ((b, 2 * gates), (p, 3 * units))
    )
    stored = Stored(
        network.array(w)[way],
        network.array(r)[way],
        biases.reshape(2, -1),
        peepholes,
        attributes.get("linear_before_reset", 0),
    )
    inner = outer if steps == 1 else _Builder(onnx.GraphProto(name="step"), outer.name("step"))
    usual = USUAL_FUNCTIONS[operator.kind]
    named = [name.decode() for name in attributes.get("activations", ())][way * len(usual) :][: len(usual)]
    cell, weights, bias = cell_of(
        operator.kind, stored, [partial(inner.add, each) for each in named or usual], inner.arithmetic
    )
    firsts = [
        outer.add("Gather", name, way, axis=0)
        if name
        else outer.constant(np.zeros((batch, units), np.float32))
        for name in initial[: 2 if operator.kind == "LSTM" else 1]
    ]
    shares = outer.dense(outer.add("Reshape", x, [steps * batch, -1]), weights, bias)  # of all steps at once
    if steps == 1:
        lasts = cell(shares, firsts)
        return [outer.add("Unsqueeze", lasts[0], [0]), *lasts]

    states = [inner.port(inner.graph.input, inner.name("state"), (batch, units)) for _ in firsts]
    following = cell(inner.port(inner.graph.input, inner.name("share"), (batch, gates)), states)
    for name in (*following, inner.add("Identity", following[0])):
        inner.port(inner.graph.output, name, (batch, units))
    backward = [int(way or attributes.get("direction") == b"reverse")]
    *lasts, outputs = names = [outer.name("Scan") for _ in inner.graph.output]
    operands = [*firsts, outer.add("Reshape", shares, [steps, batch, gates])]
    directions = {"scan_input_directions": backward, "scan_output_directions": backward}
    outer.graph.node.append(
        helper.make_node("Scan", operands, names, body=inner.graph, num_scan_inputs=1, **directions)
    )
    return [outputs, *lasts]
