"""An ONNX operator, as the functions of a user's registration see it."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import numpy_helper

from tvm_cmsis_ext.importers import custom
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS, attributes_of, label_of


def name_of(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}::{node.op_type}"


def registration(node: onnx.NodeProto) -> custom.CustomOperator | None:
    return custom.find(name_of(node))


def node_of(node: onnx.NodeProto, inputs: Sequence[Any]) -> custom.CustomNode:
    def options() -> dict[str, Any]:
        return {name: _plain(value) for name, value in attributes_of(node).items()}

    return custom.CustomNode(inputs, options, reals=inputs, label=label_of(node))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
