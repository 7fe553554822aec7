"""Reads a .pt2 file as data.

`torch.export.load` unpickles parts of the file, and evaluates its expressions, guards and names as Python.
This reads only the graph's JSON and the raw weights, and calls only tensor operators.
"""

import json
import operator
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
import torch
import torch.ao.quantization.fx._decomposed  # registers the operators of PT2E
from torch._export.serde import serialize

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.input_shapes import InputShapes, resolve
from tvm_cmsis_ext.importers.pytorch import SCOPES

Json = dict[str, Any]

_SCHEMA = 8  # the major version
_LIBRARIES = ("aten", "quantized_decomposed")
_ON_LENGTHS = {
    f"_operator.{name}": getattr(operator, name) for name in ["add", "sub", "mul", "floordiv", "mod", "neg"]
}
# The arguments that may be text. Any other might name a file.
_WORDS = ("approximate", "equation", "indexing", "mode", "padding", "reduce", "rounding_mode")
_BY_KEYWORD = 2
_WITHOUT_GRADIENTS = "torch.ops.higher_order.wrap_with_set_grad_enabled"
_SIMPLE: dict[str, Callable[[Any], Any]] = {
    "as_none": lambda _: None,
    "as_bool": bool,
    "as_int": int,
    "as_float": float,
    "as_string": str,
    "as_device": lambda _: "cpu",
    "as_layout": lambda _: torch.strided,
    "as_scalar_type": serialize.deserialize_scalar_type,
    "as_memory_format": serialize._SERIALIZE_TO_TORCH_MEMORY_FORMAT.__getitem__,
}
_FOLDERS = {"weights": "model_weights_config.json", "constants": "model_constants_config.json"}


class _Scope(torch.nn.Module):
    """Stands for one of the file's modules, so that the exporter notes what ran within it."""

    def forward(self, node: Json, values: dict[str, Any]) -> Any:
        return _call(node, values)


class SavedProgram(torch.nn.Module):
    """Interprets the file's graph, so that the exporter can trace it."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        with self._reading(), zipfile.ZipFile(path) as archive:
            limits.check_count(
                "bytes", sum(each.file_size for each in archive.filelist), limits.MAX_FILE_BYTES
            )
            files = {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}
            program = json.loads(files["models/model.json"])
            if (schema := program["schema_version"]["major"]) != _SCHEMA:
                raise ModelError(
                    f"{path} has version {schema!r} of PyTorch's format, and only {_SCHEMA} is read"
                )
            self.graph, stored = program["graph_module"]["graph"], dict(_stored_tensors(files))
            self.input_labels: list[str] = []
            self.buffer_names: dict[str, str] = {}  # ours, since a module's names end up in Python source
            self.buffer_labels: dict[str, str] = {}  # the file's, for ours
            for kind, spec in map(_only, program["graph_module"]["signature"]["input_specs"]):
                if kind == "user_input":
                    self.input_labels += (
                        [spec["arg"]["as_tensor"]["name"]] if "as_tensor" in spec["arg"] else []
                    )
                elif kind != "constant_input":
                    self.buffer_names[spec["arg"]["name"]] = name = f"stored_{len(self.buffer_names)}"
                    self.buffer_labels[name] = spec[f"{kind}_name"]
                    self.register_buffer(name, stored[self.buffer_labels[name]])
            modules = dict.fromkeys(filter(None, map(_module_of, self.graph["nodes"])))
            self.scope_names = {label: f"scope_{number}" for number, label in enumerate(modules)}
            for name in self.scope_names.values():
                self.add_module(name, _Scope())
            outputs = list(map(_only, program["graph_module"]["signature"]["output_specs"]))
            ours = {label: name for name, label in self.buffer_labels.items()}
            self.results = [spec["arg"] for kind, spec in outputs if kind == "user_output"]
            self.updates = {
                ours[spec["buffer_name"]]: spec["arg"]["name"]
                for kind, spec in outputs
                if kind != "user_output"
            }

    def example_inputs(self, input_shapes: InputShapes) -> list[torch.Tensor]:
        with self._reading():
            known = {label: self.graph["tensor_values"][label] for label in self.input_labels}
            declared = [
                (label, [size.get("as_int") for size in each["sizes"]]) for label, each in known.items()
            ]
            types = [serialize.deserialize_scalar_type(each["dtype"]) for each in known.values()]
            shapes = resolve(declared, input_shapes)
            return [torch.zeros(shape, dtype=dtype) for shape, dtype in zip(shapes, types, strict=True)]

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        values = {name: getattr(self, ours) for name, ours in self.buffer_names.items()}
        values.update(zip(self.input_labels, inputs, strict=True))
        _interpret(self.graph, values, self._in_scope)
        for buffer, name in self.updates.items():
            setattr(self, buffer, values[name])
        return [_value(result, values) for result in self.results]

    def restore_names(self, path: Path) -> None:
        """Gives the modules and weights of the exported model the file's names in place of ours."""
        model = onnx.load(path)
        weights = {ours: label for ours, label in self.buffer_labels.items() if label.endswith(".weight")}
        modules = {ours: label for label, ours in self.scope_names.items()}
        for tensor in model.graph.initializer:
            tensor.name = weights.get(tensor.name, tensor.name)
        for node in model.graph.node:
            node.input[:] = [weights.get(name, name) for name in node.input]
            for entry in (each for each in node.metadata_props if each.key == SCOPES):
                entry.value = re.sub(r"scope_\d+", lambda found: modules.get(found[0], found[0]), entry.value)
        onnx.save(model, path)

    def _in_scope(self, node: Json, values: dict[str, Any]) -> Any:
        name = self.scope_names.get(_module_of(node))
        return self.get_submodule(name)(node, values) if name else _call(node, values)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            raise
        except Exception as error:  # zipfile, zlib, json and torch each have their own
            raise ModelError(
                f"{self.path} is not a whole file from torch.export.save, or is of too old a PyTorch"
            ) from error


def _stored_tensors(files: dict[str, bytes]) -> Iterator[tuple[str, torch.Tensor]]:
    for folder, index in _FOLDERS.items():
        for name, entry in json.loads(files[f"data/{folder}/{index}"])["config"].items():
            if entry["use_pickle"]:
                raise ModelError(
                    f"{name!r} is pickled, and reading it could run code: pass the module itself from Python"
                )
            meta, data = entry["tensor_meta"], files[f"data/{folder}/{entry['path_name']}"]
            dtype = serialize.deserialize_scalar_type(meta["dtype"])
            shape, strides = ([each["as_int"] for each in meta[key]] for key in ("sizes", "strides"))
            limits.check_shape(name, shape)
            storage = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
            yield name, storage.as_strided(shape, strides, meta["storage_offset"]["as_int"]).clone()


def _module_of(node: Json) -> str:
    """The name of the innermost module around a node. The file lists a key, a name and a class for each."""
    return [*node["metadata"].get("nn_module_stack", "").rpartition(";")[2].split(","), ""][1]


def _interpret(graph: Json, values: dict[str, Any], call: Callable[[Json, dict[str, Any]], Any]) -> None:
    for node in graph["nodes"]:
        if not node["outputs"]:  # an assertion
            continue
        if node["target"] == _WITHOUT_GRADIENTS:
            _, body, *operands = (entry["arg"] for entry in node["inputs"])
            inner = body["as_graph"]["graph"]
            names: dict[str, Any] = {}
            _bind(inner["inputs"], [_value(operand, values) for operand in operands], names)
            _interpret(inner, names, call)
            results = [_value(output, names) for output in inner["outputs"]]
        else:
            result = call(node, values)
            results = result if len(node["outputs"]) > 1 else [result]
        _bind(node["outputs"], results, values)


def _call(node: Json, values: dict[str, Any]) -> Any:
    function, positional, keywords = _operator(node["target"]), [], {}
    for entry in node["inputs"]:
        name, value = entry["name"], _value(entry["arg"], values)
        if name in ("train", "training") and value is True:
            raise ModelError("the model was exported in training mode: call eval() on it first")
        if entry["kind"] == _BY_KEYWORD:
            keywords[name] = value
        else:
            positional.append(value)
    return function(*positional, **keywords)


def _operator(target: str) -> Callable[..., Any]:
    if target in _ON_LENGTHS:
        return _ON_LENGTHS[target]
    library, _, rest = target.removeprefix("torch.ops.").partition(".")
    name, _, overload = rest.partition(".")
    qualified = f"{library}::{name}" + ("" if overload == "default" else f".{overload}")
    if library in _LIBRARIES and torch._C._dispatch_has_kernel(qualified):
        found = getattr(getattr(getattr(torch.ops, library), name), overload)
        if all(each.name in _WORDS for each in found._schema.arguments if "str" in str(each.type)):
            return found
    raise ModelError(f"{target!r} is not a plain tensor operator: pass the module itself from Python")


def _value(argument: Json, values: dict[str, Any]) -> Any:
    kind, content = _only(argument)
    if kind in _SIMPLE:
        return _SIMPLE[kind](content)
    if kind in ("as_tensor", "as_name"):
        return values[content["name"] if kind == "as_tensor" else content]
    if kind in ("as_sym_int", "as_optional_tensor"):
        return _value(content, values)
    if kind in ("as_tensors", "as_optional_tensors", "as_sym_ints", "as_ints", "as_floats", "as_bools"):
        return [_value({kind[:-1]: item}, values) for item in content]
    raise ModelError(f"an argument of the kind {kind!r} is not read: pass the module itself from Python")


def _bind(targets: list[Json], results: Any, values: dict[str, Any]) -> None:
    for (kind, content), result in zip(map(_only, targets), results, strict=True):
        if kind == "as_tensors":
            values.update(zip((item["name"] for item in content), result, strict=True))
        elif kind != "as_none":
            values[content["name" if kind == "as_tensor" else "as_name"]] = result


def _only(union: Json) -> tuple[str, Any]:
    (pair,) = union.items()
    return pair
