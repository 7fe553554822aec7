"""Describes a TFLite model's operators by their roles."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from tvm_cmsis_ext.checking import litert
from tvm_cmsis_ext.importers.tflite.model import packed
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.format import harmless
from tvm_cmsis_ext.quantizing.network import MOVES, Filter, Network, Operator, Role, constant, places_of
from tvm_cmsis_ext.quantizing.tflite.operators import CEILINGS, FIXED_RESULTS, LSTM, OPERATORS, Entry

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_ACTIVATIONS = {code: name for name, code in vars(schema.ActivationFunctionType).items() if name.isupper()}
_NEVER_FOLDED = ("CALL_ONCE", "VAR_HANDLE", "CUSTOM", "WHILE", "IF")


def code_of(code: Any) -> int:
    return max(code.builtinCode, code.deprecatedBuiltinCode)  # old files set only one


def kind_of(model: Any, node: Any) -> str:
    return _KINDS.get(code_of(model.operatorCodes[node.opcodeIndex]), "CUSTOM")


def names_of(graph: Any) -> list[str]:
    """A distinct name for each tensor. A file may repeat names, or have none."""
    names = [(tensor.name or b"").decode(errors="replace") for tensor in graph.tensors]
    uses = Counter(names)
    return [
        name if name and uses[name] == 1 else f"{name or 'tensor'}:{index}"
        for index, name in enumerate(names)
    ]


def network_of(model: Any, shapes: Sequence[Sequence[int]]) -> Network:
    """The main graph, for inputs of these shapes. What no input's values bear on becomes a constant."""
    graph, values = model.subgraphs[0], _one_run(model, shapes)
    names = names_of(graph)
    known = {index for index, each in enumerate(graph.tensors) if not each.isVariable and index in values}
    known -= {*graph.inputs, *(index for node in graph.operators for index in _indices(node.outputs))}
    nodes = []
    for node in graph.operators:
        kind, inputs = kind_of(model, node), set(_indices(node.inputs)) - {-1}
        is_known = kind == "SHAPE" or (inputs <= known and kind not in _NEVER_FOLDED)
        if is_known and set(graph.outputs).isdisjoint(outputs := _indices(node.outputs)) and outputs:
            known.update(outputs)
        else:
            nodes.append(node)
    tensors = {name: Tensor(name, (), "resource") for name in names}
    for index, each in values.items():
        name = names[index]
        tensors[name] = constant(name, each) if index in known else Tensor(name, each.shape, each.dtype.name)
    operators = tuple(_operator(kind_of(model, node), node, names, tensors) for node in nodes)
    given, made = (tuple(names[index] for index in side) for side in (graph.inputs, graph.outputs))
    has_variables = any(each.isVariable or each.type == schema.TensorType.RESOURCE for each in graph.tensors)
    return Network(operators, tensors, given, made, has_variables=has_variables).pruned()


def _one_run(model: Any, shapes: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
    """The main graph's tensors on harmless inputs, which shows their shapes and the values of constants."""
    runtime, values = litert.Runtime(packed(model), shapes), {}
    runtime.invoke(
        [harmless(port["shape"], port["dtype"]) for port in runtime.interpreter.get_input_details()]
    )
    for each in runtime.interpreter.get_tensor_details():
        if each["index"] < len(model.subgraphs[0].tensors) and np.dtype(each["dtype"]).kind in "biufc":
            try:
                values[each["index"]] = np.asarray(runtime.interpreter.get_tensor(each["index"]))
            except ValueError:  # nothing uses it, so it has no memory
                values[each["index"]] = np.zeros(each["shape"], each["dtype"])
    return values


def with_quantizers(network: Network) -> Network:
    """Every float that an integer operator may touch is rounded, and so are the inputs and outputs."""
    rounded = set(network.activations((*network.inputs, *network.outputs)))
    for operator in network.operators:
        if precisions_of(operator):
            rounded.update(filter(network.is_float, (*data_of(operator), *operator.outputs)))
    return replace(network, rounded=frozenset(rounded))


def data_of(operator: Operator) -> tuple[str, ...]:
    """The operands that an integer operator reads as activations."""
    is_first = operator.filter or operator.role in MOVES or operator.kind == LSTM
    return operator.inputs[:1] if is_first else operator.inputs


def precisions_of(operator: Operator) -> tuple[str, ...]:
    entry = OPERATORS.get(operator.kind, Entry())
    return entry.precisions if operator.filter or entry.role is not Role.WEIGHTED else ()


def _indices(array: Any) -> list[int]:
    return [] if array is None else [int(index) for index in array]


def _operator(kind: str, node: Any, names: list[str], tensors: Mapping[str, Tensor]) -> Operator:
    entry, options = OPERATORS.get(kind, Entry()), node.builtinOptions
    inputs = [names[index] if index >= 0 else "" for index in _indices(node.inputs)]
    inputs = [[*inputs, ""][place] for place in entry.order] or inputs
    outputs = tuple(names[index] for index in _indices(node.outputs))
    activation = _ACTIVATIONS[getattr(options, "fusedActivationFunction", 0)]
    ceiling = CEILINGS.get(kind, CEILINGS.get(activation, math.inf))
    operator = Operator(
        kind, tuple(inputs), outputs, node, entry.role, ceiling=ceiling, fixed=FIXED_RESULTS.get(kind, {})
    )
    constants: list[Any] = [tensors[name].data if name else None for name in inputs]
    if entry.role is Role.WEIGHTED:
        is_plain = all(
            tensors[name].data is not None and tensors[name].dtype == "float32"
            for name in inputs[1:3]
            if name
        )
        if not is_plain:
            return replace(operator, role=Role.OTHER)
        return replace(operator, filter=_filter(kind, tensors[inputs[0]], tensors[inputs[1]].shape, options))
    if kind == "PAD" and constants[1] is not None:
        operator = replace(operator, zeros_before=dict(enumerate(constants[1][:, 0].tolist())))
    if entry.role in (Role.MOVE, Role.MEAN):
        return replace(
            operator, passed=_passed(kind, constants, tensors[inputs[0]].shape, tensors[outputs[0]].shape)
        )
    if entry.role is Role.SPLIT:
        return replace(operator, axis=int(np.ravel(constants[-1])[0]))
    if entry.role is Role.QUOTIENT and activation != "NONE":
        return replace(operator, role=Role.OTHER)
    return replace(operator, axis=options.axis) if entry.role is Role.JOIN else operator


def _filter(kind: str, source: Tensor, shape: tuple[int, ...], options: Any) -> Filter:
    if kind == "FULLY_CONNECTED":
        return Filter(places_of(shape, (0, 1)), 0)
    if kind == "TRANSPOSE_CONV":
        return Filter(places_of(shape, (0, 3, 1, 2)), 0, shape[1:3], is_transposed=True)
    order = (3, 0, 1, 2) if kind == "DEPTHWISE_CONV_2D" else (0, 3, 1, 2)
    strides, dilations = (
        (options.strideH, options.strideW),
        (options.dilationHFactor, options.dilationWFactor),
    )
    return Filter(
        places_of(shape, order, source.channels // shape[order[1]]), order[0], shape[1:3], strides, dilations
    )


def _passed(
    kind: str, constants: list[Any], source: tuple[int, ...], result: tuple[int, ...]
) -> dict[int, int]:
    rank = len(source)
    if any(values is None for values in constants[1:]):
        return {}
    if kind == "TRANSPOSE":
        return {int(axis) % rank: place for place, axis in enumerate(constants[1])}
    if "POOL" in kind or kind.startswith(("RESIZE", "BATCH_TO_SPACE", "SPACE_TO_BATCH")):
        return {rank - 1: rank - 1} if source[-1] == result[-1] else {}
    if kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"):
        others = sorted(set(range(rank)) - {int(axis) % rank for axis in constants[1].ravel()})
        return {axis: axis if len(result) == rank else place for place, axis in enumerate(others)}
    is_forward = kind == "STRIDED_SLICE" and (constants[3] > 0).all()
    if len(result) == rank and (is_forward or kind in ("PAD", "MIRROR_PAD", "SLICE", "TILE", "BROADCAST_TO")):
        return {axis: axis for axis in range(rank) if source[axis] == result[axis]}
    return {}
