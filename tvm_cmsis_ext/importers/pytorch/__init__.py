"""PyTorch models, by way of PyTorch's own ONNX exporter. Importing this package does not import PyTorch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar, cast

from tvm_cmsis_ext import installed
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.formats import format_of
from tvm_cmsis_ext.importers.input_shapes import InputShapes

if TYPE_CHECKING:
    from tvm import IRModule

SCOPES = "pkg.torch.onnx.name_scopes"  # a node's metadata: the modules around it, and then its own name
Function = TypeVar("Function", bound=Callable[..., Any])


def load(path: Path, input_shapes: InputShapes = None) -> "IRModule":
    with as_file(path, input_shapes=input_shapes) as exported:
        from tvm_cmsis_ext.importers import onnx

        return onnx.load(exported)


def exported_first(function: Function) -> Function:
    """Gives a function of a model an ONNX file in place of a PyTorch one."""

    @wraps(function)
    def call(model: Any, *arguments: Any, **options: Any) -> Any:
        with as_file(model, options.get("example_inputs"), options.get("input_shapes")) as exported:
            return function(exported, *arguments, **options)

    return cast(Function, call)


@contextmanager
def as_file(model: Any, example_inputs: Any = None, input_shapes: InputShapes = None) -> Iterator[Any]:
    """A temporary ONNX file for a module, an exported program or a .pt2 file. Any other model as it is."""
    is_archive = isinstance(model, str | Path) and format_of(Path(model)) == "PyTorch"
    torch = sys.modules.get("torch")
    if not is_archive and not (torch and isinstance(model, torch.nn.Module | torch.export.ExportedProgram)):
        yield model
        return
    if installed.has_relay():
        raise ModelError("a PyTorch model needs the environment with Relax; docs/migration.md sets up both")
    with installed.extra("torch", "a PyTorch model"):
        from tvm_cmsis_ext.importers.pytorch import archive, exporting
    with TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        if is_archive:
            saved = archive.SavedProgram(Path(model))
            exporting.export(saved, saved.example_inputs(input_shapes), path, saved.input_labels)
            saved.restore_names(path)
        else:
            exporting.export(model, example_inputs, path)
        yield path
