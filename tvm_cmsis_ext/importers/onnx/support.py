"""Which of a graph's operators are needed, and which cannot be compiled."""

from collections.abc import Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

import onnx

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS, attributes_of
from tvm_cmsis_ext.importers.refusal import refuse

_ADVICE = {
    "If Loop Scan SequenceMap": "control flow is not supported; export the model by tracing it",
    "LSTM GRU RNN DynamicQuantizeLSTM": "recurrent layers are not supported; export them unrolled",
    "DynamicQuantizeLinear DynamicQuantizeMatMul ConvInteger MatMulInteger MatMulNBits": (
        "dynamic and weight-only quantization are not supported; use onnxruntime's quantize_static"
    ),
    "TopK": "sorting is not supported; use ArgMax, or cut the model before it and sort in your own code",
    "NonMaxSuppression NonZero Unique Compress": (
        "the result's shape depends on the data; cut the model before it, and do the rest in your own code"
    ),
}


def check(graph: onnx.GraphProto, known: Collection[str]) -> None:
    refuse((ascii(node.op_type).strip("'"), _advice(node, known)) for node in graph.node)


def _advice(node: onnx.NodeProto, known: Collection[str]) -> str | None:
    for operators, advice in _ADVICE.items():
        if node.op_type in operators.split():
            return advice
    if node.domain not in (*STANDARD_DOMAINS, "com.microsoft"):
        return (
            "custom operators are not supported; export the model without them, and run them in your own code"
        )
    if node.op_type not in known or "Sequence" in node.op_type or "Optional" in node.op_type:
        fused = node.domain == "com.microsoft"
        return "not supported; " + (
            "quantize the model as exported, without onnxruntime's graph optimizations"
            if fused
            else "docs/formats.md lists the operators that can take its place"
        )
    settings = attributes_of(node)
    if node.op_type in ("QuantizeLinear", "DequantizeLinear") and settings.get("block_size"):
        return "blocked quantization is not supported; quantize per tensor or per channel"
    if node.op_type in ("Resize", "Upsample") and not _is_plain_resize(settings):
        return (
            "only nearest and linear resizing to given sizes is supported, without antialiasing or cropping"
        )
    return "it is in training mode; export the model for inference" if settings.get("training_mode") else None


def _is_plain_resize(settings: Mapping[str, Any]) -> bool:
    return (
        settings.get("mode", b"nearest") in (b"nearest", b"linear")
        and settings.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
        and settings.get("coordinate_transformation_mode") != b"tf_crop_and_resize"
        and not settings.get("antialias")
    )


def needed_nodes(graph: onnx.GraphProto, given: Collection[str]) -> list[onnx.NodeProto]:
    """Those that the outputs depend on, in an order that can run: the file's own, if that can."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    pending = [output.name for output in graph.output]
    needs: dict[int, list[int]] = {}
    for name in pending:
        if name not in makers and name not in given:
            raise ModelError(f"the model reads tensor {name!r}, but nothing computes it")
        if name in makers and (index := makers[name]) not in needs:
            sources = [source for source in graph.node[index].input if source]
            needs[index] = [makers[source] for source in sources if source in makers]
            pending += sources
    is_sorted = all(source < index for index, sources in needs.items() for source in sources)
    try:
        return [
            graph.node[index]
            for index in (sorted(needs) if is_sorted else TopologicalSorter(needs).static_order())
        ]
    except CycleError as error:
        raise ModelError("the model's operators depend on each other in a cycle") from error
