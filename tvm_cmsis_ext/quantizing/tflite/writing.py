"""Writes a plan as a TFLite model. Each operator works in one type, and other tensors are converted."""

from dataclasses import replace

from tvm_cmsis_ext.importers.tflite.model import packed_nibbles
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.network import FLOAT, INT16, MOVES, PRECISIONS, Operator, constant, widest
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.tflite.file import File, While
from tvm_cmsis_ext.quantizing.tflite.lstm import write_lstm
from tvm_cmsis_ext.quantizing.tflite.operators import COPYING, LSTM, OPERATORS, Entry
from tvm_cmsis_ext.quantizing.tflite.reading import data_of, precisions_of

_ABSENT = Tensor("", (), FLOAT)  # an operand that is left out


def _works_in(operator: Operator, precision: str) -> str:
    forms = (*precisions_of(operator), FLOAT)
    return next(each for each in PRECISIONS[PRECISIONS.index(precision) :] if each in forms)


class Writer:
    """Writes a plan's operators into a subgraph."""

    def __init__(self, plan: Plan, file: File) -> None:
        self.plan, self.network, self.graph = plan, plan.network, file.subgraph()
        self.written: dict[str, Tensor] = {}  # the form of each tensor from which the others are converted

    def write(self) -> "Writer":
        self.graph.table.inputs = [self.result(self.plan.port(name)) for name in self.network.inputs]
        self.graph.table.outputs = self.operators()
        return self

    def operators(self) -> list[int]:
        """Writes the operators, after the inputs have been written. Returns the outputs' indices."""
        for name in self.network.inputs:
            self._settle(name)
        for operator in self.network.operators:
            (self._loop if operator.loop else self._operator)(operator)
            for name in operator.outputs:
                self._settle(name)
        return [self.operand(self.plan.port(name)) for name in self.network.outputs]

    def operand(self, tensor: Tensor) -> int:
        """The index of a tensor in this form, to which it is converted if need be."""
        if tensor in self.graph.indices:
            return self.graph.indices[tensor]
        if tensor.data is not None:
            return self.graph.constant(tensor, tensor.codes(tensor.data))
        if (source := self.written.get(tensor.name)) is None:
            return self._tensor(tensor)  # a variable
        self.graph.node(
            "DEQUANTIZE" if tensor.dtype == FLOAT else "QUANTIZE",
            [self.graph.indices[source]],
            [self._tensor(tensor)],
        )
        return self.graph.indices[tensor]

    def _operator(self, operator: Operator) -> None:
        plan = self.plan
        floats = [name for name in (*data_of(operator), *operator.outputs) if self.network.is_float(name)]
        precision = _works_in(operator, widest(map(plan.precision, floats)))
        operands = [
            plan.tensor(name, precision if name in floats else FLOAT) if name else _ABSENT
            for name in operator.inputs
        ]
        results = [plan.tensor(name, precision) for name in operator.outputs]
        if operator.kind in COPYING:
            operands = [_like(each, results[0]) for each in operands]
        elif operator.role in MOVES:
            results = [_like(each, operands[0]) for each in results]
        if operator.kind == LSTM and precision != FLOAT:
            write_lstm(
                self.graph, operator, operands, self.operand(operands[0]), results[0], self.result(results[0])
            )
            return
        if operator.filter and precision != FLOAT:
            inputs = [
                self.operand(operands[0]),
                *self._weights(operator, operands[0]),
                *map(self.operand, operands[3:]),
            ]
        else:
            inputs = [self.operand(each) if each.name else -1 for each in operands]
        order = OPERATORS.get(operator.kind, Entry()).order
        inputs = [inputs[order.index(place)] for place in range(len(order))] or inputs
        self.graph.node(operator.kind, inputs, [self.result(each) for each in results], operator.node)

    def _loop(self, operator: Operator) -> None:
        """A WHILE that carries a counter, the states, the sequences that it reads and those that it fills."""
        assert operator.loop
        body, steps, carried = self.plan.body(operator), operator.loop.steps, len(operator.loop.body.states)
        taken, made = (
            [body.tensor(name) for name in side] for side in (body.network.inputs, body.network.outputs)
        )
        # TFLM gathers no int16, so such a sequence is held in float.
        taken[carried:] = [
            body.tensor(each.name, FLOAT) if each.dtype == INT16 else each for each in taken[carried:]
        ]
        operands, results = (
            [_like(self.network.tensors[name], like) for name, like in zip(names, forms, strict=True)]
            for names, forms in ((operator.inputs, taken), (operator.outputs, made))
        )
        loop = While(self.graph, steps, [*operands, *results[carried:]])
        step = Writer(body, self.graph.file)
        sequences, lists = loop.enter(step.graph, taken[:carried], len(taken) - carried)
        step.written |= {each.name: each for each in taken[:carried]}
        for sequence, element in zip(sequences, taken[carried:], strict=True):
            loop.gather(sequence, step.result(element))
        outputs = step.operators()
        filled = [loop.fill(*pair) for pair in zip(lists, outputs[carried:], strict=True)]
        lasts = [self.result(each) for each in results]
        firsts = [*map(self.operand, operands), *(self.graph.zeros(each) for each in results[carried:])]
        loop.leave(
            [*outputs[:carried], *sequences, *filled],
            firsts,
            [*lasts[:carried], *[None] * len(sequences), *lasts[carried:]],
        )

    def result(self, tensor: Tensor) -> int:
        self.written[tensor.name] = tensor
        return self._tensor(tensor)

    def _settle(self, name: str) -> None:
        """Gives a tensor the precision that the plan has for it, if anything reads it."""
        if self.network.readers[name] or name in self.network.outputs:
            self.operand(planned := self.plan.tensor(name))
            self.written[name] = planned

    def _weights(self, operator: Operator, source: Tensor) -> list[int]:
        assert operator.filter
        name, weights = operator.inputs[1], self.plan.weights[operator.inputs[1]]
        stored = Tensor(name, weights.codes.shape, weights.dtype)
        if stored not in self.graph.indices:
            codes = packed_nibbles(weights.codes) if weights.dtype == "int4" else weights.codes
            self.graph.constant(stored, codes, weights.scales, operator.filter.scale_axis or 0)
        codes, scales = self.plan.bias(operator, source, "int64" if source.dtype == INT16 else "int32")
        return [
            self.graph.indices[stored],
            self.graph.constant(constant(operator.inputs[2], codes), codes, scales),
        ]

    def _tensor(self, tensor: Tensor) -> int:
        """Only the form that the plan gives a tensor has its name alone."""
        name = tensor.name
        is_port = name in self.network.inputs or name in self.network.outputs
        is_own = tensor == (self.plan.port(name) if is_port else self.plan.tensor(name))
        return self.graph.tensor(tensor, name if is_own else f"{name} {tensor.dtype}")


def _like(tensor: Tensor, other: Tensor) -> Tensor:
    return replace(tensor, dtype=other.dtype, quantization=other.quantization)
