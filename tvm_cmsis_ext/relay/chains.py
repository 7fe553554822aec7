"""Chains of Relay operators: one description gives both the pattern and the way to take a match apart."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tvm
from tvm import relay
from tvm.relay.dataflow_pattern import DFPattern, is_constant, is_op, is_tuple, wildcard

from tvm_cmsis_ext import matching
from tvm_cmsis_ext.layers import Interval, Tensor
from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.relay.expressions import operator_of

BINARY_OPERATORS = ("qnn.add", "qnn.subtract", "qnn.mul", "minimum", "maximum")
REAL_PRODUCTS = ("nn.prelu", "nn.batch_matmul")  # their second operand is dequantized too


class Chain:
    """Operators of which each is the first operand of the next. Those that end in ? may be absent."""

    def __init__(self, text: str) -> None:
        self.steps = [(step.removesuffix("?"), step.endswith("?")) for step in text.split()]
        self.required = {operator for operator, is_optional in self.steps if not is_optional}

    def __str__(self) -> str:
        return ", ".join(f"optionally {name}" if is_optional else name for name, is_optional in self.steps)

    def pattern(self) -> DFPattern:
        pattern = is_tuple(None) if self.steps[0][0].endswith("concatenate") else wildcard()
        for operator, is_optional in self.steps:
            longer = is_op(operator)(pattern, *_later_operands(operator))
            pattern = longer | pattern if is_optional else longer
        return pattern

    def calls(self, root: relay.Expr) -> list[relay.Call]:
        """The chain's calls if it ends at `root`, first to last, whatever their other operands are."""
        calls = []
        for operator, is_optional in reversed(self.steps):
            if operator_of(root) == operator:
                calls.append(root)
                root = root.args[0]
            elif not is_optional:
                return []
        return calls[::-1]

    def gap(self, call: relay.Call, reader: Mapping[relay.Expr, relay.Expr]) -> str:
        """The first required step that is missing around `call`. `reader` gives a reader of each node."""
        place = [operator for operator, _ in self.steps].index(call.op.name)
        sides = (
            ("before", self.steps[:place][::-1], lambda node: node.args[0]),
            ("after", self.steps[place + 1 :], reader.get),
        )
        for side, steps, neighbour in sides:
            node = call
            for operator, is_optional in steps:
                if (found := operator_of(neighbour(node))) == operator:
                    node = neighbour(node)
                elif not is_optional:
                    return f"{f'{found} in place of' if found else 'no'} {operator} {side} {node.op.name}"
        return "that a result inside it is also read elsewhere"


def _later_operands(operator: str) -> list[DFPattern]:
    if operator == "qnn.concatenate":
        return [is_tuple(None), is_tuple(None), is_constant(), is_constant()]
    if operator in REAL_PRODUCTS:
        return [is_op("qnn.dequantize")(wildcard(), is_constant(), is_constant())]
    computed = [wildcard()] if operator in BINARY_OPERATORS else []
    return computed + [is_constant() for _ in range(tvm.ir.Op.get(operator).num_inputs - 1 - len(computed))]


@dataclass(frozen=True)
class Match:
    """The calls of a chain, and the tensors that their operands and result stand for."""

    calls: Sequence[relay.Call]
    output: Tensor
    tensors: Callable[[relay.Expr], Sequence[Tensor]]  # several for a tuple

    @property
    def first(self) -> relay.Call:
        return self.calls[0]

    @property
    def input(self) -> Tensor:
        return self.tensor(self.first.args[0])

    @property
    def activation(self) -> Interval:
        """The codes that a closing clip lets through."""
        last = self.calls[-1]
        if operator_of(last) != "clip":
            return self.output.limits
        return matching.clip_codes(self.output.dtype, last.attrs.a_min, last.attrs.a_max)

    def layer(self, kind: type[AnyLayer], *inputs: Tensor, **fields: Any) -> AnyLayer:
        """Unless `inputs` are given, it reads the chain's one input."""
        return kind(inputs=inputs or (self.input,), **{"output": self.output, **fields}).checked()

    def find(self, operator: str) -> relay.Call:
        """The first call of `operator`, or None."""
        return next((call for call in self.calls if call.op.name == operator), None)

    def tensor(self, expr: relay.Expr) -> Tensor:
        return self.tensors(expr)[0]

    def constant(self, expr: relay.Expr) -> np.ndarray | None:
        return self.tensor(expr).data

    def quantized(self, tensor: Tensor, scale: relay.Expr, zero_point: relay.Expr) -> Tensor:
        return replace(tensor, quantization=matching.quantization(*map(self.constant, (scale, zero_point))))
