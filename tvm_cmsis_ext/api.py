"""Compile, run and inspect a model file or a TVM module. The command line is a thin shell over these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from typing_extensions import Unpack

from tvm_cmsis_ext import stages
from tvm_cmsis_ext.checking.verdict import REFERENCES, Check, Reference, check_outputs
from tvm_cmsis_ext.codegen.fitting import Fit, fit_part
from tvm_cmsis_ext.codegen.program import Program, Tradeoff
from tvm_cmsis_ext.codegen.workers import spread
from tvm_cmsis_ext.data import labels as label_data
from tvm_cmsis_ext.data import samples as sample_data
from tvm_cmsis_ext.errors import Error, PluginError
from tvm_cmsis_ext.importers import custom, pytorch
from tvm_cmsis_ext.importers.formats import format_of
from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.part import Part
from tvm_cmsis_ext.machine.presets import find_part, presets
from tvm_cmsis_ext.options import Options, announce, parse_ram, target_of
from tvm_cmsis_ext.packages import package_for
from tvm_cmsis_ext.packages.package import FIRST_VERSION
from tvm_cmsis_ext.passes import hops, interface
from tvm_cmsis_ext.stages import Model
from tvm_cmsis_ext.targets import profile as profiler
from tvm_cmsis_ext.targets.board_log import Measurement, read_log
from tvm_cmsis_ext.targets.executable import functions_without_source
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

CHECKED_SAMPLES = 8
_LAYERS_PER_PROCESS = 80  # over all of its parts: to fit fewer would not repay starting one


@dataclass(frozen=True)
class Run:
    """Arrays have a leading axis of samples, unless there is one sample and it was given without."""

    program: Program
    inputs: list[np.ndarray]  # as the model got them
    outputs: list[np.ndarray]
    profile: profiler.Profile | None  # None on the host
    check: Check | None
    why_no_profile: str | None = None  # if QEMU could not give one
    accuracy: label_data.Score | None = None  # of the first output, if there were labels
    measured: Measurement | None = None  # on the user's board


class Saving(NamedTuple):
    """What a program would gain from other inputs and outputs."""

    options: tuple[str, ...]
    arena_bytes: int
    share_of_cycles: float  # estimated


def inspect(model: Model, **options: Unpack[Options]) -> Graph:
    """The model as layers, before any rewrite. What is not offloaded is a `Fallback`, with its reason."""
    return stages.adapted(stages.read(model, options), options)


def compile(
    model: Model,
    cpu: str | None = None,
    output: str | Path | None = None,
    *,
    self_test: bool = False,
    format: str = "folder",
    toolchain: Toolchain | None = None,
    package_version: str = FIRST_VERSION,
    **options: Unpack[Options],
) -> Program:
    """Generates the model's sources, and writes them in `format` into the folder `output` if one is given.

    `toolchain` builds a "library" or a "loadable"; an "arduino" library and a "cmsis-pack" have a version.
    """
    target = target_of(cpu, options)
    package = package_for(format)(
        target, _hard_to_carry(target, options), toolchain or Toolchain(), package_version
    )
    if self_test and target.isa is Isa.HOST:
        raise Error("a self-test is for a board: choose a Cortex-M with --cpu or --part")
    if self_test and options.get("input_rows"):
        raise Error("a self-test brings its own sample, so it does not go with --input-rows")
    graph = inspect(model, **options)
    self_test |= package.has_self_test and not (options.get("input_rows") or functions_without_source(graph))
    program = stages.best_program(
        graph, target, options, stages.self_test_example(graph, options) if self_test else None
    )
    program = replace(program, package=package.files(program))
    if output is not None:
        program.write(output)
    return program


@pytorch.exported_first  # so that a check has the file too
def run(
    model: Model,
    cpu: str | None = None,
    inputs: sample_data.Inputs | None = None,
    *,
    samples: int | None = None,
    seed: int = 0,
    toolchain: Toolchain | None = None,
    profile: bool = True,
    check: bool = False,
    labels: label_data.Labels | None = None,
    measured: str | Path | None = None,
    **options: Unpack[Options],
) -> Run:
    """Compiles the model and runs it on QEMU or the host: on `inputs`, or else on seeded samples."""
    target = target_of(cpu, options)
    reference = _reference_for(model) if check else None
    has_library = toolchain and toolchain.includes and toolchain.libraries
    if options.get("kernels") == "cmsis-nn" and not has_library:
        raise Error("running CMSIS-NN's kernels needs your build of it: give --include DIR and --link LIB.a")
    if labels is not None and inputs is None:
        raise Error("labels need the inputs that they belong to: give --input")
    options["operators"] = operators = custom.loaded(options.get("operators"))
    own = stages.read(model, options)
    graph = stages.adapted(own, options)
    if inputs is None:
        if samples is None:
            samples = CHECKED_SAMPLES + hops.to_fill_window(graph) if check else 1
        arrays, has_sample_axis, clips = sample_data.seeded(graph, samples, seed)
    else:
        arrays, has_sample_axis, clips = sample_data.given(graph, inputs)
    if labels is None:
        wanted = label_data.of_folders(graph, clips)
    else:
        wanted = label_data.fitted(labels, len(arrays[0]), graph.outputs[0])
    program = stages.best_program(graph, target, options)
    board = None if measured is None else read_log(Path(measured), program)

    announce(f"Building and running for {target.name}", options)
    execution = costs = verdict = why_no_profile = accuracy = None
    if profile and target.isa is not Isa.HOST:
        try:
            execution, costs = profiler.profile(program, arrays, toolchain)
        except PluginError as error:
            why_no_profile = str(error)
    execution = execution or execute(program, arrays, toolchain)
    if reference:
        announce(f"Checking against {reference.title}", options)
        given, computed = stages.as_in_file(own, graph, arrays, execution.outputs, target, toolchain, options)
        trace = stages.tracer(own, target, toolchain, options)
        with custom.registered(operators):
            verdict = check_outputs(reference, Path(model), given, computed, trace)
        if any(each.reference for each in operators):
            verdict = replace(verdict, reference=f"{verdict.reference} and your operators' references")
    if wanted is not None:
        accuracy = label_data.Score.of(label_data.predicted(execution.outputs[0], graph.outputs[0]), wanted)

    def as_given(tensors: list[np.ndarray]) -> list[np.ndarray]:
        return tensors if has_sample_axis else [values[0, ...] for values in tensors]

    return Run(
        program,
        as_given(arrays),
        as_given(execution.outputs),
        costs,
        verdict,
        why_no_profile,
        accuracy,
        board,
    )


def front(model: Model | Graph, cpu: str | None = None, **options: Unpack[Options]) -> tuple[Tradeoff, ...]:
    """The plans worth having, from the smallest to the fastest. It also takes what `inspect` returns."""
    target = target_of(cpu, options)
    graph = stages.optimized(model if isinstance(model, Graph) else inspect(model, **options), options)
    announce("Planning", options)
    return stages.planned(graph, target, {**options, "ram": None, "flash": None}, has_files=False).front


def fit(
    model: Model,
    ms: float | None = None,
    parts: Sequence[Part | str | Path] = (),
    *,
    found: Callable[[Fit], None] = lambda fit: None,
    **options: Unpack[Options],
) -> list[Fit]:
    """How the model fits each of `parts`, or each preset, and whether any run there takes at most `ms`.

    A part with two cores has a fit for one and for both, unless `cores` says which.
    `found` is told each fit as soon as it is known.
    """
    chosen = [find_part(part) for part in parts or presets().values()]
    real = [part for part in chosen if part and part.clock_mhz]
    if len(real) < len(chosen):
        raise Error("fit needs parts with a clock: name presets, or give clock_mhz in a .toml file")
    cpus = [
        Cpu.parse(None, part).with_cores(cores)
        for part in real
        for cores in ([options["cores"]] if "cores" in options else range(1, part.cores + 1))
        if parts or cores != 2 or part.cores == 2
    ]
    graph = stages.optimized(inspect(model, **options), options)
    own: Options = {key: options[key] for key in ("name", "kernels", "input_rows") if key in options}  # type: ignore[assignment]
    most = len(graph.layers) * len(cpus) // _LAYERS_PER_PROCESS
    fits = []
    # Parts whose cores are timed alike have many of their schedules in common.
    with spread(partial(_fit_on, graph, own, ms), cpus, most, lambda cpu: id(cpu.timing)) as results:
        for cpu in cpus:
            announce(f"Compiling for the {cpu.part.name}{' on two cores' * (cpu.cores > 1)}", options)
            each = next(results)
            budgets: Options = {**own, "ram": each.ram, "flash": each.flash}
            fits.append(replace(each, _compile=partial(stages.planned, graph, cpu, budgets)))
            found(fits[-1])
    return fits


def _fit_on(graph: Graph, options: Options, ms: float | None, cpu: Cpu) -> Fit:
    def figures(ram: int | None, flash: int | None, like: Program | None) -> Program:
        budgets: Options = {**options, "ram": ram, "flash": flash}
        return stages.planned(like.graph if like else graph, cpu, budgets, like=like, has_files=False)

    return fit_part(figures, ms)


def saving_of(program: Program, **options: Unpack[Options]) -> Saving | None:
    """What `integer_io` and `channels_last` would save a program that was compiled with `options`."""
    graph, useful = program.graph, []
    for option, change in interface.CHANGES.items():
        if len((changed := change(graph)).layers) < len(graph.layers):
            graph = changed
            useful.append(option)
    if not useful:
        return None
    announce("Trying other inputs and outputs", options)
    try:
        other = stages.planned(graph, program.cpu, options, like=program, has_files=False)
    except Error:  # it does not fit where the program did, so it saves nothing
        return None
    before, after = program.estimated_cycles, other.estimated_cycles
    return Saving(tuple(useful), program.arena_bytes - other.arena_bytes, 1 - after / before)


def _hard_to_carry(target: Cpu, options: Options) -> set[str]:
    """The options in use that ask something of the firmware, as the command line spells them."""
    is_used = {
        "--input-rows": options.get("input_rows"),
        "--kernels cmsis-nn": options.get("kernels") == "cmsis-nn",
        "--cores 2": target.cores > 1,
        "banks of RAM": isinstance(parse_ram(options.get("ram")), dict),
    }
    return {option for option in is_used if is_used[option]}


def _reference_for(model: Model) -> Reference:
    if isinstance(model, str | Path) and (name := format_of(Path(model))) in REFERENCES:
        return REFERENCES[name]
    raise Error("only a TFLite, ONNX or NNEF file can be checked: a TVM module has no runtime of its own")
