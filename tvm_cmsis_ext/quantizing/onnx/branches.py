"""Replaces each If whose condition hangs on constants and shapes alone by the branch that it takes."""

import onnx
from onnx import helper

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.model import attributes_of, label_of
from tvm_cmsis_ext.quantizing.onnx.preparing import one_run


def take_branches(model: onnx.ModelProto) -> None:
    """onnxruntime would do so too, but can crash on an If within an If."""
    graph = model.graph
    while found := next(((at, node) for at, node in enumerate(graph.node) if node.op_type == "If"), None):
        place, node = found
        known, before = {each.name for each in graph.initializer}, graph.node[:place]
        for each in before:
            if each.op_type in ("Shape", "Size") or known.issuperset(filter(None, each.input)):
                known.update(each.output)
        if (condition := node.input[0]) not in known:
            raise ModelError(
                f"the If {label_of(node)!r} depends on the data: export by tracing, or give --fix"
            )
        is_true = one_run(model, before)[condition].all()
        branch = attributes_of(node)["then_branch" if is_true else "else_branch"]
        ends = (
            helper.make_node("Identity", [own.name], [name])
            for own, name in zip(branch.output, node.output, strict=True)
        )
        inlined = onnx.GraphProto(
            node=[*before, *branch.node, *ends, *graph.node[place + 1 :]], initializer=branch.initializer
        )
        graph.ClearField("node")
        graph.MergeFrom(inlined)
