"""Which of a graph's operators are needed, and which cannot be compiled."""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

import onnx

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS
from tvm_cmsis_ext.importers.refusal import refuse

_ADVICE = {
    "If Loop Scan SequenceMap": "control flow is not supported; export the model by tracing it",
    "LSTM GRU RNN DynamicQuantizeLSTM": "recurrent layers are not supported; export them unrolled",
    "DynamicQuantizeLinear DynamicQuantizeMatMul ConvInteger MatMulInteger MatMulNBits": (
        "dynamic and weight-only quantization are not supported; use onnxruntime's quantize_static"
    ),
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
    switched_on = {attribute.name for attribute in node.attribute if attribute.i}
    if "block_size" in switched_on and node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        return "blocked quantization is not supported; quantize per tensor or per channel"
    if "training_mode" in switched_on:
        return "it is in training mode; export the model for inference"
    return None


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
