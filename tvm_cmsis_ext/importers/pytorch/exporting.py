"""Calls PyTorch's ONNX exporter."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxscript  # noqa: F401  PyTorch would miss it only halfway through
import torch

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.onnx.ties import declare_ties
from tvm_cmsis_ext.importers.pytorch.buffers import Unbuffered
from tvm_cmsis_ext.importers.pytorch.pooling import TRANSLATIONS
from tvm_cmsis_ext.importers.quiet import without_logs
from tvm_cmsis_ext.layers.state import Tie

_OPSET = 21


def export(model: Any, example_inputs: Any, path: Path, input_labels: Sequence[str] | None = None) -> None:
    is_module = isinstance(model, torch.nn.Module)
    if is_module and example_inputs is None:
        raise ModelError("a PyTorch module needs example_inputs: a tensor of each input's shape and type")
    given = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    arguments = tuple(torch.tensor(x) if isinstance(x, np.ndarray) else x for x in given) if is_module else ()
    program = _exported(model, arguments, input_labels)
    if not (changed := list(program.exported_program.graph_signature.buffers_to_mutate.values())):
        program.save(path)
        return
    if any(name.endswith("running_mean") for name in changed):
        raise ModelError("the model was exported in training mode: call eval() on it first")
    if not is_module:
        model, arguments = model.module(), model.example_inputs[0]
    values = [model.get_buffer(name).detach() for name in changed]
    labels = [getattr(model, "buffer_labels", {}).get(name, name) for name in changed]
    ties = [
        Tie(f"next {label}", label, each.ravel().tolist() if each.any() else ())
        for label, each in zip(labels, values, strict=True)
    ]
    inputs, outputs = (
        [each.name for each in ends] for ends in (program.model.graph.inputs, program.model.graph.outputs)
    )
    names = [*inputs, *labels], [*outputs, *(tie.output for tie in ties)]
    proto = _exported(Unbuffered(model, changed), (arguments, values), *names).model_proto
    declare_ties(proto, ties)
    onnx.save(proto, path)


def _exported(model: Any, arguments: tuple[Any, ...], inputs: Any, outputs: Any = None) -> Any:
    with _evaluating(model), without_logs(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return torch.onnx.export(
                model,
                arguments,
                input_names=inputs,
                output_names=outputs,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
                custom_translation_table=TRANSLATIONS,
            )
        except Exception as error:  # it runs the model, which may raise anything
            raise _explained(error) from error


@contextmanager
def _evaluating(model: Any) -> Iterator[None]:
    """Puts a module in evaluation mode for a while, even one from PT2E, which refuses `eval()`."""
    modes = {part: part.training for part in model.modules()} if isinstance(model, torch.nn.Module) else {}
    for part in modes:
        part.training = False
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training


def _explained(error: BaseException) -> ModelError:
    """The exporter wraps the cause in pages of advice."""
    while error.__cause__ and not isinstance(error, ModelError):
        error = error.__cause__
    if isinstance(error, ModelError):
        return error
    cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
    return ModelError(f"PyTorch cannot export the model: {cause[:400]!r}")
