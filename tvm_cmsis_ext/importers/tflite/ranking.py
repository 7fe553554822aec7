"""TOPK_V2 and NON_MAX_SUPPRESSION, which LiteRT has and TFLM lacks."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.tflite.node import RelaxNode
from tvm_cmsis_ext.relax.composites import emit_layer


def top_k(node: RelaxNode) -> list[relax.Expr]:
    *lines, _ = node.shape()
    results = [relax.TensorType((*lines, *node.integers(1)), each.dtype) for each in node.operator.outputs]
    return emit_layer(layers.TopK, [node.input()], results, label=node.output.label, axis=len(lines))


def suppress(node: RelaxNode) -> list[relax.Expr]:
    """A score must exceed its threshold, and an overlap that equals its own suppresses."""
    (most,), has_scores = node.integers(2), node.operator.name.endswith("V5")
    overlap, threshold = (np.float32(node.array(position).item()) for position in (3, 4))
    if has_scores and node.array(5).any():
        raise ModelError("soft suppression is not supported; export it with soft_nms_sigma = 0")
    limits.check_shape(node.output.label, (most,))
    results = [((most,), "int32"), ((), "int32"), ((most,), "float32")][: 2 + has_scores]
    boxes, count, *scores = emit_layer(
        layers.Suppress,
        [relax.op.expand_dims(node.input(0), 0), relax.op.expand_dims(node.input(1), [0, 1])],
        [relax.TensorType(*result) for result in results],
        label=node.output.label,
        most_of_a_class=most,
        least_score=np.nextafter(threshold, np.float32(np.inf)),
        most_overlap=np.nextafter(overlap, np.float32(-1)),
        padding=0,
    )
    return [boxes, *scores, count]


CONVERSIONS: dict[str, Callable[[RelaxNode], Any]] = {
    "TOPK_V2": top_k,
    "NON_MAX_SUPPRESSION_V4": suppress,
    "NON_MAX_SUPPRESSION_V5": suppress,
}
