"""Which of a graph's operators are needed, and why one that the table does not allow is refused."""

from collections.abc import Collection, Sequence
from graphlib import CycleError, TopologicalSorter

import onnx

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import custom
from tvm_cmsis_ext.importers.onnx import table
from tvm_cmsis_ext.importers.onnx.constants import OF_SHAPES, can_evaluate
from tvm_cmsis_ext.importers.onnx.custom import name_of, registration
from tvm_cmsis_ext.importers.onnx.model import STANDARD_DOMAINS, attributes_of
from tvm_cmsis_ext.importers.onnx.types import Type
from tvm_cmsis_ext.importers.refusal import refuse

_OLDEST_SCAN = 9  # before it, a Scan had a batch axis and sequence lengths
UNKNOWN_CONDITION = "its condition is not known at compile time; --fix the input that decides it, or trace it"
_ADVICE = {
    "If": UNKNOWN_CONDITION,
    "Scan": f"its version is not supported; export the model with opset {_OLDEST_SCAN} or later",
    "SequenceMap": "sequences are not supported; export the model by tracing it",
    "DynamicQuantizeLinear DynamicQuantizeMatMul DynamicQuantizeLSTM ConvInteger MatMulInteger MatMulNBits": (
        "dynamic and weight-only quantization are not supported; use onnxruntime's quantize_static"
    ),
    "NonZero Unique Compress": (
        "the result's shape depends on the data; cut the model before it, and do the rest in your own code"
    ),
}


_ATTRIBUTE_ADVICE = {
    "block_size": "quantize per tensor or per channel",
    "training_mode": "export the model for inference",
}


def advice_on(
    nodes: Sequence[onnx.NodeProto], graph: onnx.GraphProto, opset: int, constants: Collection[str]
) -> list[str | None]:
    """Why the table does not allow each node. One message refuses all that constants will not decide."""
    read = {output.name for output in graph.output}.union(*map(_sources, nodes))
    advice, known, verdicts = [_advice(node, opset, read) for node in nodes], set(constants), []
    for node, refusal in zip(nodes, advice, strict=True):
        is_foreseen = node.op_type == "If" or can_evaluate(node.op_type, node.domain)
        if is_foreseen and (node.op_type in OF_SHAPES or known.issuperset(filter(None, node.input))):
            known.update(node.output)
        else:
            verdicts.append(
                (ascii(node.op_type if node.domain in table.DOMAINS else name_of(node)).strip("'"), refusal)
            )
    refuse(verdicts)
    return advice


def is_loop(node: onnx.NodeProto, opset: int) -> bool:
    return node.domain in STANDARD_DOMAINS and node.op_type in ("Loop", *["Scan"] * (opset >= _OLDEST_SCAN))


def _advice(node: onnx.NodeProto, opset: int, read: Collection[str]) -> str | None:
    if is_loop(node, opset) or registration(node):
        return None
    signature = table.DOMAINS.get(node.domain, {}).get(node.op_type)
    if signature is None:
        return _advice_for_unlisted(node)
    if node.domain in STANDARD_DOMAINS and _is_newer_than_table(node.op_type, opset):
        return f"its version is not supported; export the model with opset {table.NEWEST_OPSET} or earlier"
    for name, value in attributes_of(node).items():
        if isinstance(value, bytes):
            value = value.decode("latin-1")
        elif value in list(Type) and any(
            isinstance(each, Type) for each in signature.attributes.get(name, ())
        ):
            value = Type(value)
        if fault := signature.attribute_fault({name: value}):
            return f"{fault}; {_ATTRIBUTE_ADVICE[name]}" if name in _ATTRIBUTE_ADVICE else fault
    for position, name in enumerate(node.output):
        if name in read and position >= (signature.outputs or len(node.output)):
            return f"output {position} is not supported; export the model without it"
    return None


def _is_newer_than_table(operator: str, opset: int) -> bool:
    if opset > max(onnx.defs.onnx_opset_version(), table.NEWEST_OPSET):
        return True
    return (
        opset > table.NEWEST_OPSET
        and onnx.defs.get_schema(operator, opset).since_version > table.NEWEST_OPSET
    )


def _advice_for_unlisted(node: onnx.NodeProto) -> str:
    for operators, advice in _ADVICE.items():
        if node.op_type in operators.split():
            return advice
    if node.domain == "ai.onnx.ml":
        return (
            "classical models, such as scikit-learn's, are out of scope: only neural networks compile. "
            "Train a small network in its place, or use a generator of C for such models, such as emlearn"
        )
    if node.domain not in table.DOMAINS:
        return custom.ADVICE
    if node.domain not in STANDARD_DOMAINS:
        return "not supported; quantize the model as exported, without onnxruntime's graph optimizations"
    return (
        "not supported; build it from simpler operators, or cut the model there and finish in your own code"
    )


def _sources(node: onnx.NodeProto) -> list[str]:
    return [*filter(None, node.input), *read_outside(node)]


def read_outside(node: onnx.NodeProto) -> list[str]:
    """The tensors that a node's subgraphs read from outside themselves."""
    sources = []
    for graph in (attribute.g for attribute in node.attribute if attribute.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = (*(name for inner in graph.node for name in _sources(inner)), *(x.name for x in graph.output))
        sources += [name for name in read if name not in own]
    return sources


def needed_nodes(graph: onnx.GraphProto, given: Collection[str]) -> list[onnx.NodeProto]:
    """The nodes that the outputs depend on, in an order that can run: the file's own, if that can."""
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output if name}
    pending = [output.name for output in graph.output]
    needs: dict[int, list[int]] = {}
    for name in pending:
        if name not in makers and name not in given:
            raise ModelError(f"the model reads tensor {name!r}, but nothing computes it")
        if name in makers and (index := makers[name]) not in needs:
            sources = _sources(graph.node[index])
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
