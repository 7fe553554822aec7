"""The reference for a .tflite file that TFLM cannot run whole: each operator, as a model of its own.

LiteRT's reference kernels find the shapes, move values, and stand in for what TFLM lacks. They round some
operators differently, so TFLM does the arithmetic wherever it can.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema

from tvm_cmsis_ext.checking import litert, tflm, undefined
from tvm_cmsis_ext.checking.difference import CannotRun, Comparison, Difference, Samples, Tensors
from tvm_cmsis_ext.checking.rehearsal import rehearse
from tvm_cmsis_ext.checking.single import alone
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.tflite import custom
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES, Model, OperatorInfo, read
from tvm_cmsis_ext.importers.tflite.operators import OPERATORS, Computes, named

_ROUNDING_ON_CODES = {"QUANTIZE", "DEQUANTIZE", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", "RELU6", "ELU", "RSQRT"}
_ROUNDING = named(Computes.ON_REALS) | named(Computes.IN_INT8) | _ROUNDING_ON_CODES


Values = dict[int, np.ndarray]  # by a tensor's index


def comparisons(path: Path, samples: Samples) -> Iterator[Comparison]:
    file, samples = model_bytes(path), list(samples)
    rehearse(lambda: list(map(Stepper(file).run, samples)))
    stepper = Stepper(file)
    model = stepper.graph(0)

    def compare(
        count: int, values: Values, outputs: Sequence[np.ndarray], tensors: Tensors
    ) -> list[Difference]:
        if tensors and tflm.computes_in_float(model):  # roundings add up, so each operator reads our tensors
            again = Stepper(file) if stepper.has_state else stepper
            for earlier in samples[:count] if stepper.has_state else ():
                again.run(earlier)
            values = again.run(samples[count], replaced=tflm.by_index(model, tensors))
        expected = [values[tensor.index] for tensor in model.outputs]
        return tflm.differences(model, values.__getitem__, expected, outputs, tensors)

    for count, inputs in enumerate(samples):
        yield partial(compare, count, stepper.run(inputs))


class Stepper:
    """Runs a model one operator at a time. It keeps the model's state from run to run."""

    def __init__(self, file: bytes) -> None:
        self.graph = cache(partial(read, file))
        self._stored = schema.ModelT.InitFromPackedBuf(file, 0)
        self._runtimes: dict[Hashable, tflm.Interpreter | litert.Interpreter] = {}
        self._variables: dict[Hashable, np.ndarray] = {}
        self._initialized: set[int] = set()  # the subgraphs that a CALL_ONCE has run
        self.has_state = any(each.is_variable or each.dtype == "resource" for each in self.graph(0).tensors)

    def run(self, inputs: Sequence[np.ndarray], number: int = 0, replaced: Values | None = None) -> Values:
        """Every tensor of a subgraph. The readers of one in `replaced` read that in its place."""
        graph, replaced = self.graph(number), replaced or {}
        values = {tensor.index: tensor.data for tensor in graph.tensors if tensor.data is not None}
        values |= {tensor.index: given for tensor, given in zip(graph.inputs, inputs, strict=True)}
        computed = {}
        for operator, table in zip(
            graph.operators, self._stored.subgraphs[number].operators or (), strict=True
        ):
            for tensor, result in zip(
                operator.outputs, self._results(graph, operator, table, values), strict=True
            ):
                computed[tensor.index] = values[tensor.index] = result
                if tensor.index in replaced and replaced[tensor.index].size == result.size:
                    values[tensor.index] = replaced[tensor.index].reshape(result.shape)
        return values | computed

    def _called(self, number: int, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = self.run(inputs, number)
        return [values[tensor.index] for tensor in self.graph(number).outputs]

    def _results(self, graph: Model, operator: OperatorInfo, table: Any, values: Values) -> list[np.ndarray]:
        options, operands = table.builtinOptions, [values[each.index] for each in operator.inputs if each]
        if (own := custom.registration(operator)) and (own.reference or operator.name not in OPERATORS):
            node = custom.node_of(operator, [each and values[each.index] for each in operator.inputs])
            pairs = zip(own.expected(node, len(operator.outputs)), operator.outputs, strict=True)
            return [result.astype(tensor.dtype) for result, tensor in pairs]
        match operator.name:
            case "WHILE":
                while self._called(options.condSubgraphIndex, operands)[0].all():
                    operands = self._called(options.bodySubgraphIndex, operands)
                return operands
            case "IF":
                branch = options.thenSubgraphIndex if operands[0].all() else options.elseSubgraphIndex
                return self._called(branch, operands[1:])
            case "CALL_ONCE":
                if options.initSubgraphIndex not in self._initialized:
                    self._initialized.add(options.initSubgraphIndex)
                    self.run([], options.initSubgraphIndex)
                return []
            case "VAR_HANDLE":
                return [np.array(repr((options.container or b"", options.sharedName or b"")))]
            case "ASSIGN_VARIABLE":
                self._variables[operands[0].item()] = operands[1]
                return []
            case "READ_VARIABLE":
                if (kept := self._variables.get(operands[0].item())) is None:
                    raise Error(
                        "cannot check this model: only TFLM gives a value to a variable that is read first"
                    )
                return [kept.reshape(operator.outputs[0].shape)]
        results = self._computed(graph, operator, table, values)
        return (
            [undefined.defined_quotients(operator, operands, *results)]
            if undefined.is_division(operator)
            else results
        )

    def _computed(self, graph: Model, operator: OperatorInfo, table: Any, values: Values) -> list[np.ndarray]:
        given = {each.index: values[each.index] for each in operator.inputs if each}
        changing = [i for i in given if graph.tensors[i].data is None or graph.tensors[i] in graph.inputs]
        # TFLM needs shapes and axes as constants, and those are the integers that are not codes.
        varying = [index for index in changing if given[index].dtype.name not in ("int32", "int64")]
        arguments = [given[index] for index in varying]
        key = (operator, *((given[i].shape, i in varying or given[i].tobytes()) for i in changing))
        if key in self._runtimes:
            return self._runtimes[key].invoke(arguments)

        def first_run(runtime: Callable[[bytes], tflm.Interpreter | litert.Interpreter]) -> list[np.ndarray]:
            try:
                started = runtime(alone(self._stored, graph.number, table, varying, given))
                results, self._runtimes[key] = started.invoke(arguments), started
            except CannotRun as error:
                raise CannotRun(f"{operator.name}: {error}") from None
            return results

        if operator.is_custom or any(each and each.is_variable for each in operator.inputs):
            return first_run(tflm.Interpreter)
        if _rounds(operator) and operator.name in named(
            Computes.IN_INT8
        ):  # LiteRT lacks some; they only broadcast
            given[table.outputs[0]] = np.empty(np.broadcast_shapes(*(each.shape for each in given.values())))
            return first_run(tflm.Interpreter)
        results = first_run(partial(litert.Interpreter, operator=operator.name))
        if varying and _rounds(operator):
            given.update(zip(table.outputs, results, strict=True))
            with suppress(CannotRun):
                return first_run(tflm.Interpreter)
        return results


def _rounds(operator: OperatorInfo) -> bool:
    return operator.name in _ROUNDING and any(each.dtype in CODE_TYPES for each in operator.tensors)
