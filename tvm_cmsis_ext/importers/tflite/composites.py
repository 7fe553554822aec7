"""Operators that become one composite each. A conversion that gives None leaves its types to TVM's."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from tvm import relax

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.tflite import formulas
from tvm_cmsis_ext.importers.tflite.model import CODE_TYPES
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.importers.tflite.reading import activation_bounds
from tvm_cmsis_ext.matching import code_bounds
from tvm_cmsis_ext.relax.composites import emit_layer

_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def divide(node: RelaxNode) -> relax.Expr | None:
    if not node.is_quantized:
        return None
    bounds = activation_bounds(node.operator.options("DivOptions").FusedActivationFunction())
    return _on_reals(
        layers.Divide, node, 2, activation=code_bounds(*bounds, node.output.quantization, "int8")
    )


def _if_quantized(kind: type[layers.Layer], node: RelaxNode) -> relax.Expr | None:
    return _on_reals(kind, node, len(node.operator.inputs)) if node.is_quantized else None


def compare(node: RelaxNode) -> relax.Expr | None:
    if node.tensor(0).dtype != "int8":
        return None
    return _on_reals(layers.Compare, node, 2, relation=node.operator.name.lower())


def cumulative_sum(node: RelaxNode) -> relax.Expr:
    options, (axis,) = node.operator.options("CumsumOptions"), node.integers(1)
    flags = {"is_exclusive": options.Exclusive(), "is_reversed": options.Reverse()}
    return _on_reals(layers.CumulativeSum, node, 1, axis=range(len(node.shape()))[axis], **flags)


def select(node: RelaxNode) -> relax.Expr:
    """Picks values by a condition; as in TFLM, codes are picked whatever their quantization."""
    choice = relax.BlockBuilder.current().normalize(formulas.select(node))
    if node.output.dtype not in ("int8", "int16"):
        return choice
    return emit_layer(layers.Select, choice.args, [choice.ty], label=node.output.label)[0]


def update_slice(node: RelaxNode) -> relax.Expr:
    if 0 in node.shape(1):
        return node.input()
    operands, result = list(map(node.input, range(3))), relax.TensorType(node.shape(), node.output.dtype)
    return emit_layer(layers.UpdateSlice, operands, [result], label=node.output.label)[0]


def detect(node: RelaxNode) -> list[relax.Expr]:
    options = node.operator.custom_options

    def option(name: str, default: Any = None) -> Any:
        if options.get(name, default) is None:
            raise ModelError(f"it lacks the option {name}")
        return options.get(name, default)

    most, classes = int(option("max_detections")), int(option("num_classes"))
    labels, is_by_class = int(option("max_classes_per_detection", 1)), option("use_regular_nms", False)
    if min(labels, classes) > 1 and not is_by_class:
        raise ModelError(
            "with several classes for a detection, TFLM writes past its outputs; "
            "export it with max_classes_per_detection = 1"
        )
    slots = max(most * labels, most, 1)
    limits.check_shape(node.output.label, (slots, 4))
    return emit_layer(
        layers.Detect,
        list(map(node.input, range(3))),
        [relax.TensorType(shape, "float32") for shape in ((1, slots, 4), (1, slots), (1, slots), (1,))],
        label=node.output.label,
        classes=classes,
        most=most,
        most_of_a_class=int(option("detections_per_class", 100)) if is_by_class else None,
        least_score=float(option("nms_score_threshold")),
        most_overlap=float(option("nms_iou_threshold")),
        divisors=[float(option(f"{axis}_scale")) for axis in "yxhw"],
    )


def _on_reals(kind: type[layers.Layer], node: RelaxNode, count: int, **fields: Any) -> relax.Expr:
    """A layer on the first `count` inputs, which broadcast to its result."""
    tensors = *map(node.tensor, range(count)), node.output
    quantizations = [each.quantization if each.dtype in CODE_TYPES else None for each in tensors]
    result = relax.TensorType(np.broadcast_shapes(*map(node.shape, range(count))), node.output.dtype)
    operands = list(map(node.input, range(count)))
    return emit_layer(kind, operands, [result], quantizations, label=node.output.label, **fields)[0]


COMPOSITES: dict[str, Callable[[RelaxNode], Any]] = {
    **dict.fromkeys(_COMPARISONS, compare),
    "DIV": divide,
    "RSQRT": partial(_if_quantized, layers.InverseRoot),
    "LOG_SOFTMAX": partial(_if_quantized, layers.LogSoftmax),
    "ADD_N": partial(_if_quantized, layers.AddMany),
    "CUMSUM": cumulative_sum,
    "SELECT": select,
    "SELECT_V2": select,
    "DYNAMIC_UPDATE_SLICE": update_slice,
    "'TFLite_Detection_PostProcess'": detect,
}
