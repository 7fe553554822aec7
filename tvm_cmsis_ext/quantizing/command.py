"""Quantizes a model, measures what that cost, and writes the file."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from tvm_cmsis_ext import installed, stages
from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.data import labels as label_data
from tvm_cmsis_ext.data import samples as sample_data
from tvm_cmsis_ext.data.labels import Score
from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.importers.formats import format_of
from tvm_cmsis_ext.importers.input_shapes import InputShapes
from tvm_cmsis_ext.importers.pytorch import as_file
from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.layers.naming import Fixes
from tvm_cmsis_ext.machine.part import Part
from tvm_cmsis_ext.options import Options, target_of
from tvm_cmsis_ext.quantizing import choosing, loss, remarks
from tvm_cmsis_ext.quantizing import data as calibration_data
from tvm_cmsis_ext.quantizing.calibrating import Calibration
from tvm_cmsis_ext.quantizing.choosing import Settings
from tvm_cmsis_ext.quantizing.format import Format, Values
from tvm_cmsis_ext.quantizing.loops import quantized_bodies
from tvm_cmsis_ext.quantizing.noise import Noise, decibels
from tvm_cmsis_ext.quantizing.plan import Plan
from tvm_cmsis_ext.quantizing.preparing import prepared
from tvm_cmsis_ext.quantizing.prices import Compiler
from tvm_cmsis_ext.quantizing.progress import Progress
from tvm_cmsis_ext.quantizing.ties import data_ends

_FORMATS = {"TFLite": "tflite", "ONNX": "onnx"}
_SAMPLES_FOR_LAYERS = 32


@dataclass(frozen=True)
class Quantized:
    """What `quantize` wrote. The scores and noises are for the samples that were held out."""

    path: Path
    runtime: str  # in which they were measured
    settings: Settings
    graph: Graph  # as `inspect` gives it
    program: Program  # as `compile` gives it
    samples: int
    calibration_samples: int
    held_out_samples: int
    noises: list[Noise]  # of each output
    agreement: Score | None  # on the class; None if the first output is a single number
    float_accuracy: Score | None
    accuracy: Score | None
    layers_in_order: list[loss.LayerLoss]
    notes: list[str]

    @property
    def signal_to_noise(self) -> list[float]:
        """Each output's ratio in dB: its worst channel's or its typical sample's, whichever is less."""
        return [decibels(max(noise.worst_channel, noise.typical_sample)) for noise in self.noises]

    @property
    def layers(self) -> list[loss.LayerLoss]:
        """The layers that add noise to the outputs, from the most."""
        return sorted(
            (each for each in self.layers_in_order if each.at_outputs < np.inf),
            key=lambda each: each.at_outputs,
        )


def quantize(
    model: Any,
    data: sample_data.Inputs,
    output: str | Path,
    *,
    labels: label_data.Labels | None = None,
    activations: str = "int8",
    weights: str = "int8",
    float_io: bool = False,
    max_loss: float | None = None,
    keep: Mapping[str, str] | None = None,
    cpu: str | None = None,
    part: Part | str | Path | None = None,
    input_shapes: InputShapes = None,
    example_inputs: Any = None,
    state: Mapping[Any, Any] | None = None,
    fix: Fixes | None = None,
    progress: Progress = lambda stage: None,
) -> Quantized:
    """Writes a float TFLite, ONNX or PyTorch model to `output`, quantized for data like `data`."""
    output, settings = Path(output), _checked(Settings(activations, weights, float_io, max_loss, keep or {}))
    target = target_of(cpu, {"part": part})
    sample_data.check_is_not_read(
        output, [model, labels, *(data if isinstance(data, list | tuple) else [data])]
    )
    progress("Reading the model")
    with as_file(model, example_inputs, input_shapes) as source:
        form = _format_of(
            source, {"input_shapes": input_shapes, "state": state, "fix": fix}, output, settings
        )
    network = form.network
    ends = data_ends(network)
    arrays, _, clips = sample_data.given(ends, data)
    notes, split = calibration_data.checked(arrays), calibration_data.split(arrays, network.remembers)
    fitted, held_out = (
        [dict(zip(network.given, (each[index] for each in arrays), strict=True)) for index in side]
        for side in split[:2]
    )
    network = prepared(form, network, fitted)
    choosing.kept(form, network, settings.keep)  # so that a wrong name does not wait for the rest

    output.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=output.parent, prefix=".quantizing-") as folder:
        compiler = Compiler(form, target, Path(folder))
        exact = compiler.graph(Plan(network))
        first = replace(ends.outputs[0], layout=exact.outputs[0].layout)
        wanted = (
            label_data.of_folders(exact, clips)
            if labels is None
            else label_data.fitted(labels, len(arrays[0]), first)
        )
        bodies = quantized_bodies(compiler, network, fitted, settings, progress)
        calibration = Calibration(compiler, network, fitted, settings.activations, bodies, progress)

        def judge_of(samples: Sequence[Values], indices: list[int]) -> Callable[[Plan], loss.Loss]:
            own = None if wanted is None else wanted.reshape(len(arrays[0]), -1)[indices]
            return loss.judge(form, samples, own, first, calibration.gauges)

        judge = judge_of(held_out, split.held_out)
        # Few samples can be lucky, so a limit must hold on all of them too.
        judges = (
            [judge]
            if max_loss is None
            else [judge, judge_of(fitted + held_out, split.fitted + split.held_out)]
        )
        plan, added = choosing.chosen(
            calibration, settings, lambda plan: all(_is_good(each(plan), settings) for each in judges)
        )
        if not _is_good(lost := judge(plan), settings):
            raise Error(remarks.refusal(lost, settings))
        layers = loss.layer_losses(form, plan, added, held_out[:_SAMPLES_FOR_LAYERS])
        progress("Compiling")
        graph = compiler.graph(replace(plan, float_io=float_io))
        program = stages.best_program(graph, target, {})
        compiler.draft.replace(output)

    notes += remarks.notes(plan, settings, split, lost)
    return Quantized(
        path=output,
        runtime=form.runtime,
        settings=settings,
        graph=graph,
        program=program,
        samples=len(arrays[0]),
        calibration_samples=len(fitted),
        held_out_samples=len(held_out),
        layers_in_order=layers,
        notes=notes,
        **lost._asdict(),
    )


def _checked(settings: Settings) -> Settings:
    if settings.activations not in ("int8", "int16") or settings.weights not in ("int8", "int4"):
        given = f"{settings.activations} and {settings.weights}"
        raise Error(f"activations are int8 or int16 and weights int8 or int4, not {given}")
    if settings.max_loss is not None and not 0 <= settings.max_loss <= 100:
        raise Error(f"--max-loss takes points from 0 to 100, not {settings.max_loss}")
    if wrong := [each for each in settings.keep.values() if each not in choosing.KEPT]:
        raise Error(f"--keep takes int16 or float, not {wrong[0]!r}")
    if installed.has_relay():
        raise Error("quantizing needs the environment with Relax; docs/migration.md sets up both")
    return settings


def _format_of(model: Any, options: Options, output: Path, settings: Settings) -> Format:
    if not isinstance(model, str | Path) or (name := format_of(Path(model))) not in _FORMATS:
        raise ModelError("only a TFLite, ONNX or PyTorch model can be quantized")
    with installed.extra("quantize", "quantizing"):
        kind = import_module(f"{__package__}.{_FORMATS[name]}").FORMAT
    if output.suffix.lower() != kind.suffix:
        raise Error(f"the quantized model is a {kind.suffix} file, so it cannot be called {output}")
    if name == "TFLite" and (settings.activations, settings.weights) == ("int16", "int4"):
        raise Error("TFLM takes int4 weights only with int8 activations: choose one of the two options")
    return kind(Path(model), options)


def _is_good(lost: loss.Loss, settings: Settings) -> bool:
    return not lost.is_ruin if settings.max_loss is None else lost.points <= settings.max_loss
