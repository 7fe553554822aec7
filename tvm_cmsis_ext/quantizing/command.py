"""Quantizes a model, measures what that cost, and writes the file."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tvm_cmsis_ext import api, installed
from tvm_cmsis_ext.data import labels as label_data
from tvm_cmsis_ext.data import samples as sample_data
from tvm_cmsis_ext.data.labels import Score
from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.importers.formats import format_of
from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.pytorch import as_file
from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.quantizing import data as calibration
from tvm_cmsis_ext.quantizing import loss
from tvm_cmsis_ext.quantizing.quantizer import Quantizer, Settings

_QUANTIZERS = {"TFLite": "tflite", "ONNX": "onnx"}
_SAMPLES_FOR_LAYERS = 100


@dataclass(frozen=True)
class Quantized:
    path: Path
    quantizer: str
    settings: Settings
    graph: Graph  # as `inspect` gives it
    samples: int
    calibration_samples: int
    agreement: Score | None  # on the class; None if the first output is a single number
    signal_to_noise: list[float]  # of each output, in dB
    layers: list[loss.LayerLoss]
    float_accuracy: Score | None
    accuracy: Score | None
    notes: list[str]


def quantize(
    model: Any,
    data: sample_data.Inputs,
    output: str | Path,
    *,
    labels: label_data.Labels | None = None,
    activations: str = "int8",
    weights: str = "int8",
    float_io: bool = False,
    input_shapes: InputShapes = None,
    example_inputs: Any = None,
    progress: Callable[[str], None] = lambda stage: None,
) -> Quantized:
    """Writes a float TFLite, ONNX or PyTorch model to `output`, quantized for the ranges of `data`."""
    if activations not in ("int8", "int16") or weights not in ("int8", "int4"):
        raise Error(
            f"activations are int8 or int16 and weights int8 or int4, not {activations} and {weights}"
        )
    if installed.has_relay():
        raise Error("quantizing needs the environment with Relax; docs/migration.md sets up both")
    output, settings = Path(output), Settings(activations, weights, float_io)
    sample_data.check_is_not_read(
        output, [model, labels, *(data if isinstance(data, list | tuple) else [data])]
    )
    progress("Reading the model")
    with as_file(model, example_inputs, input_shapes) as source:
        quantizer = _quantizer_for(source, input_shapes)
    if output.suffix.lower() != quantizer.suffix:
        raise Error(f"the quantized model is a {quantizer.suffix} file, so it cannot be called {output}")
    arrays = sample_data.given(quantizer.ends, data).arrays
    notes = calibration.checked(arrays)
    samples, first = list(zip(*arrays, strict=True)), quantizer.ends.outputs[0]
    wanted = None if labels is None else label_data.fitted(labels, len(samples), first)

    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output.parent, prefix=".quantizing-") as folder:
        progress(f"Quantizing with {quantizer.title}")
        calibrating = calibration.chosen(samples, calibration.MOST_SAMPLES)
        draft = Path(folder, output.name)
        draft.write_bytes(quantizer.quantize(calibrating, settings, Path(folder)))
        graph = _compiled(draft, input_shapes, progress)
        progress("Comparing the two models")
        exact, rounded = loss.outputs_of(quantizer, samples)
        layers = loss.layer_losses(quantizer, calibrating[:_SAMPLES_FOR_LAYERS])
        draft.replace(output)

    before, after = (label_data.predicted(outputs[0], first) for outputs in (exact, rounded))
    return Quantized(
        path=output,
        quantizer=quantizer.title,
        settings=settings,
        graph=graph,
        samples=len(samples),
        calibration_samples=len(calibrating),
        agreement=Score.of(after, before) if first.size > 1 or wanted is not None else None,
        signal_to_noise=list(map(loss.signal_to_noise, exact, rounded)),
        layers=layers,
        float_accuracy=None if wanted is None else Score.of(before, wanted),
        accuracy=None if wanted is None else Score.of(after, wanted),
        notes=notes + quantizer.notes,
    )


def _quantizer_for(model: Any, input_shapes: InputShapes) -> Quantizer:
    if not isinstance(model, str | Path) or (name := format_of(Path(model))) not in _QUANTIZERS:
        raise ModelError("only a TFLite, ONNX or PyTorch model can be quantized")
    with installed.extra("quantize", "quantizing"):
        module = import_module(f"{__package__}.{_QUANTIZERS[name]}")
    return module.QUANTIZER(Path(model), input_shapes)


def _compiled(path: Path, input_shapes: InputShapes, progress: Callable[[str], None]) -> Graph:
    try:
        return api.inspect(path, input_shapes=input_shapes, progress=progress)
    except ModelError as error:
        raise ModelError(f"the quantized model would not compile, so it was not written: {error}") from error
