"""Names the tensors of a model from PyTorch after the modules that compute them."""

import re
from collections import Counter

import onnx

from tvm_cmsis_ext.importers.pytorch import SCOPES


def name_by_module(model: onnx.ModelProto) -> dict[str, list[str]]:
    """Renames all but the model's inputs and outputs. Returns what else each tensor may be called."""
    graph = model.graph
    kept = {each.name for each in (*graph.input, *graph.output, *graph.initializer)}
    if any(each.g.node for node in graph.node for each in node.attribute):  # a body may read any name
        kept |= {name for node in graph.node for name in node.output}
    uses = Counter(kept | {name for node in graph.node for name in node.output})
    renamed, aliases = {}, {}
    for node in graph.node:
        modules = _modules(node)
        for name in filter(None, node.output):
            if modules and name not in kept:
                uses[modules[0]] += 1
                renamed[name] = modules[0] + f":{uses[modules[0]]}" * (uses[modules[0]] > 1)
            aliases[renamed.get(name, name)] = [*modules, name, node.name]
    for node in graph.node:
        node.input[:] = [renamed.get(name, name) for name in node.input]
        node.output[:] = [renamed.get(name, name) for name in node.output]
    return aliases


def _modules(node: onnx.NodeProto) -> list[str]:
    """A convolution goes by its weights, since it has the scope of any normalization that it took in."""
    owners = [
        name.removesuffix(".weight")
        for name in node.input[1:2]
        if node.op_type.startswith("Conv") and name.endswith(".weight")
    ]
    scopes = next((entry.value for entry in node.metadata_props if entry.key == SCOPES), "")
    *modules, call = re.findall(r"'([^']*)'", scopes) or [""]
    is_functional = node.op_type in ("Add", "Mul", "Concat", "ReduceMean")
    return owners + [f"{module}/{call}" if is_functional else module for module in modules[-1:] if module]
