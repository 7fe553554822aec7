"""Names the tensors of a model from PyTorch after the modules that compute them."""

import re
from collections import Counter

import onnx

_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules around a node, from the outermost, and then its own name


def name_by_module(model: onnx.ModelProto) -> dict[str, list[str]]:
    """Renames all but the model's inputs and outputs. Returns what else each tensor may be called."""
    graph = model.graph
    kept = {each.name for each in (*graph.input, *graph.output, *graph.initializer)}
    kept |= {
        name for node in graph.node if any(each.g.node for each in node.attribute) for name in _names(graph)
    }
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


def _names(graph: onnx.GraphProto) -> set[str]:
    """All that a branch or a loop's body might read from outside itself."""
    return {name for node in graph.node for name in node.output}


def _modules(node: onnx.NodeProto) -> list[str]:
    """Weights tell best: the exporter gives a convolution the scope of the normalization that it took in."""
    owners = [name.removesuffix(".weight") for name in node.input[1:2] if name.endswith(".weight")]
    scopes = next((entry.value for entry in node.metadata_props if entry.key == _SCOPES), "")
    *modules, call = re.findall(r"'([^']*)'", scopes) or [""]
    is_functional = node.op_type in ("Add", "Mul", "Concat", "ReduceMean")
    return owners + [f"{module}/{call}" if is_functional else module for module in modules[-1:] if module]
