"""Describes an ONNX model's operators by their roles."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS, attributes_of, inputs_of
from tvm_cmsis_ext.importers.onnx.types import described
from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.quantizing.network import (
    SHARES,
    Filter,
    Network,
    Operator,
    Recurrence,
    Role,
    constant,
    places_of,
)
from tvm_cmsis_ext.quantizing.onnx.preparing import one_run, simplified
from tvm_cmsis_ext.quantizing.ties import as_body

_KINDS = {
    Role.GAIN: "BatchNormalization InstanceNormalization LayerNormalization RMSNormalization",
    Role.RAMP: "Abs LeakyRelu Neg PRelu Relu",
    Role.FUNCTION: "Celu Clip Cos Elu Erf Exp Gelu HardSigmoid HardSwish Log Max Min Mish Pow Reciprocal Selu"
    " Sigmoid Sin Softplus Softsign Sqrt Swish Tanh ThresholdedRelu",
    Role.SUM: "Add Sub",
    Role.PRODUCT: "Mul",
    Role.QUOTIENT: "Div",
    Role.MEAN: "GlobalAveragePool ReduceMean ReduceSum",
    Role.VIEW: "Flatten Identity Reshape Squeeze Unsqueeze",
    Role.MOVE: "AveragePool DepthToSpace Expand Gather GlobalMaxPool MaxPool Pad ReduceMax Resize Slice"
    " SpaceToDepth Tile TopK Transpose",
    Role.SPLIT: "Split",
    Role.JOIN: "Concat",
    Role.SELECT: "Where",
    Role.SOFTMAX: "Softmax",
    Role.TRANSFORM: "DFT STFT",
}
_ROLES = {kind: role for role, kinds in _KINDS.items() for kind in kinds.split()}


def network_of(model: onnx.ModelProto) -> Network:
    graph = model.graph
    tensors = {each.name: constant(each.name, numpy_helper.to_array(each)) for each in graph.initializer}
    inputs = tuple(each.name for each in inputs_of(graph))
    seen = one_run(model, graph.node)
    tensors |= {name: Tensor(name, values.shape, values.dtype.name) for name, values in seen.items()}
    operators = (
        _with_body(each, model, tensors) for node in graph.node for each in _operators(node, tensors)
    )
    outputs = tuple(each.name for each in graph.output)
    return _with_matmul_biases(Network(tuple(operators), tensors, inputs, outputs))


def _operators(node: onnx.NodeProto, tensors: dict[str, Tensor]) -> Iterator[Operator]:
    kind, attributes = node.op_type, attributes_of(node)
    role = _ROLES.get(kind, Role.OTHER) if node.domain in STANDARD_DOMAINS else Role.OTHER
    operator = Operator(kind, tuple(node.input), tuple(node.output), node, role)
    constants: list[Any] = [tensors[name].data if name else None for name in (*node.input, "", "", "", "")]
    if kind in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        yield from _product(operator, attributes, tensors)
    elif role is Role.GAIN:
        is_last = kind in ("LayerNormalization", "RMSNormalization")
        has_vectors = all(
            tensors[name].data is not None and len(tensors[name].shape) == 1
            for name in node.input[1:3]
            if name
        )
        yield replace(operator, axis=-1 if is_last else 1, role=role if has_vectors else Role.OTHER)
    elif (
        kind == "Clip" and constants[1] is not None and (constants[2] is not None or not any(node.input[2:]))
    ):
        ceiling = math.inf if constants[2] is None else float(constants[2])
        yield (
            replace(operator, role=Role.RAMP, ceiling=ceiling) if constants[1] in (0, -ceiling) else operator
        )
    elif role in (Role.MOVE, Role.MEAN):
        shapes = tensors[node.input[0]].shape, tensors[node.output[0]].shape
        operator = replace(operator, passed=_passed(kind, attributes, constants, *shapes))
        if (
            kind == "Pad"
            and operator.passed
            and attributes.get("mode", b"constant") == b"constant"
            and not any(node.input[3:])
        ):
            operator = replace(operator, zeros_before=dict(enumerate(np.split(constants[1], 2)[0].tolist())))
        yield operator
    else:
        yield replace(operator, axis=attributes.get("axis", 0), fixed=SHARES if role is Role.SOFTMAX else {})


def _with_body(operator: Operator, model: onnx.ModelProto, tensors: dict[str, Tensor]) -> Operator:
    """A Scan along the first axes, whose body reads nothing from outside it but constants."""
    if operator.kind != "Scan":
        return operator
    attributes, step = (
        attributes_of(operator.node),
        onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import),
    )
    step.graph.CopyFrom(attributes["body"])
    carried = len(operator.inputs) - attributes["num_scan_inputs"]
    directions = set(attributes.get("scan_input_directions", (0,)))
    outside = sorted({name for node in step.graph.node for name in node.input} & tensors.keys())
    ports = [each.name for each in (*step.graph.input, *step.graph.output)]
    is_plain = (
        len(directions) == 1
        and not any(attributes.get("scan_input_axes", ()))
        and len(set(ports)) == len(ports)
    )
    if not is_plain or any(tensors[name].data is None for name in outside):
        return operator
    step.graph.initializer.extend(numpy_helper.from_array(tensors[name].data, name) for name in outside)
    for place, (entry, name) in enumerate(zip(step.graph.input, operator.inputs, strict=True)):
        entry.CopyFrom(described(entry.name, tensors[name].dtype, tensors[name].shape[place >= carried :]))
    steps = tensors[operator.inputs[carried]].shape[0]
    return replace(
        operator, loop=Recurrence(as_body(network_of(simplified(step)), carried), steps, directions == {1})
    )


def _product(
    operator: Operator, attributes: dict[str, Any], tensors: dict[str, Tensor]
) -> Iterator[Operator]:
    (source, name, bias), result = (*operator.inputs, "")[:3], operator.outputs[0]
    weights, is_dense = tensors[name], operator.kind in ("Gemm", "MatMul")
    is_plain = not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1
    if (
        weights.data is None
        or weights.dtype != "float32"
        or not is_plain
        or (is_dense and len(weights.shape) != 2)
    ):
        yield operator
        return
    window = _filter(operator.kind, weights.shape, attributes)
    weighted = replace(operator, role=Role.WEIGHTED, axis=-1 if is_dense else 1, filter=window)
    if not bias or (
        tensors[bias].data is not None and tensors[bias].shape == (math.prod(window.places.shape[:2]),)
    ):
        yield weighted
    elif is_dense:  # what it adds is no bias
        product = f"{result} product"
        tensors[product] = replace(tensors[result], name=product)
        yield replace(weighted, inputs=(source, name), outputs=(product,))
        yield Operator("Add", (product, bias), (result,), helper.make_node("Add", [], []), Role.SUM)
    else:
        yield operator


def _filter(kind: str, shape: tuple[int, ...], attributes: dict[str, Any]) -> Filter:
    groups, ones = attributes.get("group", 1), (1,) * (len(shape) - 2)
    if kind in ("Gemm", "MatMul"):
        axis = 0 if attributes.get("transB") else 1
        return Filter(places_of(shape, (axis, 1 - axis)), axis)
    if kind == "Conv":
        strides, dilations = attributes.get("strides", ones), attributes.get("dilations", ones)
        return Filter(places_of(shape, range(len(shape)), groups), 0, shape[2:], strides, dilations)
    # Stored by input and then by a group's output, so no axis runs along the outputs of several groups.
    places = places_of(shape, range(len(shape)), groups).swapaxes(1, 2)
    scale_axis = 1 if groups == 1 else 0 if places.shape[1:3] == (1, 1) else None
    return Filter(places, scale_axis, shape[2:], is_transposed=True)


def _passed(
    kind: str,
    attributes: dict[str, Any],
    constants: list[Any],
    source: tuple[int, ...],
    result: tuple[int, ...],
) -> dict[int, int]:
    rank = len(source)
    if kind == "Transpose":
        return {axis: place for place, axis in enumerate(attributes.get("perm", range(rank)[::-1]))}
    if "Pool" in kind:
        return {1: 1}
    if kind.startswith("Reduce"):
        reduced = set(range(rank)) if constants[1] is None else {int(axis) % rank for axis in constants[1]}
        others = [axis for axis in range(rank) if axis not in reduced]
        return {axis: axis if len(result) == rank else place for place, axis in enumerate(others)}
    same = {axis: axis for axis in range(rank) if len(result) == rank and source[axis] == result[axis]}
    if kind == "Pad":  # a value other than zero would need the factors too
        is_plain = constants[1] is not None and (constants[1] >= 0).all() and not np.any(constants[2])
        return same if is_plain else {}
    if kind == "Slice":
        return same if constants[4] is None or (constants[4] > 0).all() else {}
    return same if kind in ("Expand", "Resize", "Tile") else {}


def _with_matmul_biases(network: Network) -> Network:
    """MatMul has no bias of its own, so it takes the Add after it."""
    changed: dict[Operator, list[Operator]] = {}
    for operator in network.operators:
        adding = operator.filter and operator.kind == "MatMul" and network.sole_reader(operator.outputs[0])
        if adding and adding.kind == "Add":
            for bias in adding.inputs:
                values, shape = network.constant(bias), network.tensors[operator.outputs[0]].shape
                if values is not None and values.shape == shape[-1:]:
                    changed[operator] = [
                        replace(operator, inputs=(*operator.inputs, bias), outputs=adding.outputs)
                    ]
                    changed[adding] = []
    return network.with_operators(changed)
