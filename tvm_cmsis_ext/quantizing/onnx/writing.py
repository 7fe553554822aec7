"""Writes a plan as an ONNX model, with a QuantizeLinear and a DequantizeLinear at each rounded tensor."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_cmsis_ext.importers.onnx.ties import declare_ties
from tvm_cmsis_ext.importers.onnx.types import described
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.layers.state import Tie
from tvm_cmsis_ext.quantizing.network import FLOAT, Operator
from tvm_cmsis_ext.quantizing.plan import Plan

_WEIGHT_TYPES = {"int8": np.int8, "int4": ml_dtypes.int4}


def model_of(plan: Plan, header: onnx.ModelProto) -> onnx.ModelProto:
    """`header` has the opsets and the metadata."""
    model = onnx.ModelProto()
    model.CopyFrom(header)
    _Writer(plan, model.graph).write()
    if states := plan.network.states:  # so that no later command needs --state
        firsts = {
            name: tuple(each.ravel().tolist()) * bool(each.any())
            for name, each in plan.network.initial.items()
        }
        declare_ties(model, [Tie(output, fed, firsts[fed]) for output, fed in states.items()])
    return model


class _Writer:
    def __init__(self, plan: Plan, graph: onnx.GraphProto) -> None:
        self.plan, self.network, self.graph = plan, plan.network, graph
        self.real, self.weights, self.limits = cache(self._real), cache(self._weights), cache(self._limits)
        self.codes: dict[str, str] = {}  # where a tensor's own name is taken by a float input or output

    def write(self) -> None:
        self.graph.name = "quantized"
        for name in self.network.inputs:
            self.graph.input.append(_described(self.plan.port(name)))
            if self.plan.port(name) != self.plan.tensor(name):
                self.codes[name] = self._node("QuantizeLinear", [name, *self.limits(name)], f"{name} codes")
        for operator in self.network.operators:
            self._operator(operator)
        for name in self.network.outputs:
            self.graph.output.append(_described(self.plan.port(name)))
            if self.network.constant(name) is not None:
                self.real(name)

    def _operator(self, operator: Operator) -> None:
        source = self.plan.tensor(operator.inputs[0]) if operator.filter else None
        if source and source.quantization:
            bias = self._stored(operator.inputs[2], *self.plan.bias(operator, source, "int32"), axis=0)
            inputs = [self.real(source.name), self.weights(operator.inputs[1]), bias]
        else:
            inputs = [name and self.real(name) for name in operator.inputs]
        rounded = [name for name in operator.outputs if self.plan.precision(name) != FLOAT]
        outputs = [f"{name} exact" if name in rounded else name for name in operator.outputs]
        if operator.loop:
            self._scan(operator, inputs, outputs)
        elif operator.kind == "MatMul" and inputs[2:]:
            product = self._node("MatMul", inputs[:2], f"{operator.outputs[0]} product")
            self._node("Add", [product, inputs[2]], outputs[0])
        else:
            node = self.graph.node.add(
                op_type=operator.kind, domain=operator.node.domain, input=inputs, output=outputs
            )
            node.attribute.extend(operator.node.attribute)
        for name in rounded:
            is_float_port = name in self.network.outputs and not self.plan.port(name).quantization
            self.codes[name] = f"{name} codes" if is_float_port else name
            self._node("QuantizeLinear", [f"{name} exact", *self.limits(name)], self.codes[name])
            if is_float_port:
                self._node("DequantizeLinear", [self.codes[name], *self.limits(name)], name)

    def _scan(self, operator: Operator, inputs: list[str], outputs: list[str]) -> None:
        """Writes a Scan that takes and gives its body's codes."""
        body, graph = self.plan.body(operator), onnx.GraphProto()
        _Writer(body, graph).write()

        def converted(kind: str, source: str, tensor: Tensor, result: str) -> str:
            return self._node(kind, [source, *self._limits_of(f"{tensor.name} outside", tensor)], result)

        operands = [
            converted("QuantizeLinear", name, tensor, f"{tensor.name} given") if tensor.quantization else name
            for name, tensor in zip(inputs, map(body.tensor, body.network.inputs), strict=True)
        ]
        made = [body.tensor(name) for name in body.network.outputs]
        results = [
            f"{name} in the loop" if each.quantization else name
            for name, each in zip(outputs, made, strict=True)
        ]
        node = self.graph.node.add(op_type="Scan", input=operands, output=results)
        node.attribute.extend(
            [
                helper.make_attribute("body", graph),
                *(each for each in operator.node.attribute if each.name != "body"),
            ]
        )
        for result, tensor, name in zip(results, made, outputs, strict=True):
            if tensor.quantization:
                converted("DequantizeLinear", result, tensor, name)

    def _real(self, name: str) -> str:
        """What an operator reads in place of a tensor."""
        tensor = self.plan.tensor(name)
        if tensor.data is not None:
            self._constant(name, tensor.codes(tensor.data))
        if not tensor.quantization:
            return name
        return self._node(
            "DequantizeLinear", [self.codes.get(name, name), *self.limits(name)], f"{name} real"
        )

    def _limits(self, name: str) -> tuple[str, str]:
        return self._limits_of(name, self.plan.tensor(name))

    def _limits_of(self, name: str, tensor: Tensor) -> tuple[str, str]:
        return (
            self._constant(f"{name} scale", np.float32(tensor.scale)),
            self._constant(f"{name} zero point", np.array(tensor.zero_point, tensor.dtype)),
        )

    def _weights(self, name: str) -> str:
        weights, window = self.plan.weights[name], self.network.filter_of(name)
        return self._stored(
            name, weights.codes.astype(_WEIGHT_TYPES[weights.dtype]), weights.scales, window.scale_axis
        )

    def _stored(self, name: str, codes: np.ndarray, scales: np.ndarray, axis: int | None) -> str:
        scales = scales.reshape(()) if scales.size == 1 else scales
        operands = [
            self._constant(f"{name} codes", codes),
            self._constant(f"{name} scale", scales),
            self._constant(f"{name} zero point", np.zeros(scales.shape, codes.dtype)),
        ]
        return self._node("DequantizeLinear", operands, f"{name} real", axis=axis if scales.ndim else None)

    def _constant(self, name: str, values: Any) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values), name))
        return name

    def _node(self, kind: str, inputs: list[str], output: str, **attributes: Any) -> str:
        self.graph.node.append(helper.make_node(kind, inputs, [output], **attributes))
        return output


def _described(tensor: Tensor) -> onnx.ValueInfoProto:
    return described(tensor.name, tensor.dtype, tensor.shape)
