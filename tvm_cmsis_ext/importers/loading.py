"""Picks the importer for a file's format and for the IR that is installed."""

from contextlib import nullcontext
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_cmsis_ext import installed
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.formats import format_of
from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.layers.naming import Fixes

if TYPE_CHECKING:
    from tvm import IRModule

_RELAX_IMPORTERS = {"TFLite": "tflite.converter", "ONNX": "onnx", "NNEF": "nnef", "PyTorch": "pytorch"}
_RELAY_IMPORTERS = {"TFLite": "relay_tflite", "Relay": "relay_saved"}


def load(path: str | PathLike[str], input_shapes: InputShapes = None, fix: Fixes | None = None) -> "IRModule":
    """Imports a model. `input_shapes`, by name or position, fixes the inputs' dynamic lengths.

    An ONNX model reads constants in place of the inputs in `fix`, which may decide its branches and shapes.
    """
    name = format_of(Path(path))
    importers, other = (_RELAY_IMPORTERS, "Relax") if installed.has_relay() else (_RELAX_IMPORTERS, "Relay")
    if name not in importers:
        raise ModelError(f"a {name} model needs the environment with {other}; docs/migration.md sets up both")
    with installed.extra(name.lower(), name) if name in ("ONNX", "NNEF") else nullcontext():
        importer = import_module(f"{__package__}.{importers[name]}")
    if name == "ONNX":
        return importer.load(Path(path), input_shapes, fix)
    return importer.load(Path(path), input_shapes)
