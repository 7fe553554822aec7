"""Keeps onnxruntime's integer products exact on every host.

On x86 without VNNI, it adds pairs of uint8 x int8 products in 16 bits, where they saturate. With uint8
weights it does not. Its own cure, `session.x64quantprecision`, is an optimization, and the check has none on.
"""

import copy
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto

from tvm_cmsis_ext.importers.onnx.model import Editor, graphs_in

_PRODUCTS = ("QLinearConv", "QLinearMatMul", "QGemm")
_INPUT_ZERO_POINT, _WEIGHTS, _WEIGHT_ZERO_POINT = 2, 3, 5  # among the operands of each
_MIXED = [TensorProto.UINT8, TensorProto.INT8]


def with_exact_products(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model with the same values, and uint8 weights wherever int8 ones met a uint8 input."""
    products = [node for graph in graphs_in(model.graph) for node in graph.node if node.op_type in _PRODUCTS]
    types = _element_types(model) if products else {}
    if any(None in _zero_point_types(node, types) for node in products):  # one is computed, which is rare
        types = _element_types(onnx.shape_inference.infer_shapes(model))
    if not any(_zero_point_types(node, types) == _MIXED for node in products):
        return model
    model = copy.deepcopy(model)
    for graph in graphs_in(model.graph):
        nodes = list(graph.node)
        del graph.node[:]
        for node in nodes:
            if node.op_type in _PRODUCTS and _zero_point_types(node, types) == _MIXED:
                _raise_weights(Editor(graph, f"{node.output[0]} unsigned"), node)
            graph.node.append(node)
    return model


def _zero_point_types(node: onnx.NodeProto, types: Mapping[str, int]) -> list[int | None]:
    return [types.get(node.input[place]) for place in (_INPUT_ZERO_POINT, _WEIGHT_ZERO_POINT)]


def _raise_weights(editor: Editor, node: onnx.NodeProto) -> None:
    for place in _WEIGHTS, _WEIGHT_ZERO_POINT:
        wide = editor.add("Cast", node.input[place], to=TensorProto.INT32)
        node.input[place] = editor.add("Cast", editor.add("Add", wide, np.int32(128)), to=TensorProto.UINT8)


def _element_types(model: onnx.ModelProto) -> dict[str, int]:
    types: dict[str, int] = {}
    for graph in graphs_in(model.graph):
        types |= {each.name: each.type.tensor_type.elem_type for each in (*graph.input, *graph.value_info)}
        types |= {each.name: each.data_type for each in graph.initializer}
    return types
