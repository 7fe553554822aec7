"""The stages from a model to a program, each of which reads its own options."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tvm_cmsis_ext import frontend, importers, passes
from tvm_cmsis_ext.checking.verdict import Tracer, partial_results
from tvm_cmsis_ext.codegen.program import Program, generate
from tvm_cmsis_ext.codegen.writers.self_test import Example, sequence_for
from tvm_cmsis_ext.data import samples as sample_data
from tvm_cmsis_ext.errors import Error, TooLarge
from tvm_cmsis_ext.importers import custom, pytorch
from tvm_cmsis_ext.layers import Graph, Layer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.options import Options, announce, input_shapes_of, parse_flash, ram_for
from tvm_cmsis_ext.passes import hops, interface
from tvm_cmsis_ext.passes.feedback import Feedback
from tvm_cmsis_ext.passes.loops import with_steps_shown
from tvm_cmsis_ext.planning.planner import rule
from tvm_cmsis_ext.targets.linking import flash_bound
from tvm_cmsis_ext.targets.recording import record_layers
from tvm_cmsis_ext.targets.runner import execute
from tvm_cmsis_ext.targets.toolchain import Toolchain

Model = Any  # a path, a Relay or Relax tvm.IRModule, or a PyTorch module


def read(model: Model, options: Options) -> Graph:
    if unknown := sorted(set(options) - Options.__optional_keys__):
        raise TypeError(f"unexpected keyword argument {unknown[0]!r}")
    announce("Reading the model", options)
    with pytorch.as_file(model, options.get("example_inputs"), options.get("input_shapes")) as model:
        if isinstance(model, str | Path):
            with custom.registered(options.get("operators")):
                model = importers.load(model, input_shapes_of(options), options.get("fix"))
    announce("Partitioning", options)
    return interface.with_layouts(frontend.lower(model, options.get("params"), convert_layout=True))


def feedback(graph: Graph, options: Options) -> Feedback:
    return Feedback.of(graph, options.get("state") or {}, options.get("fix") or {})


def adapted(graph: Graph, options: Options) -> Graph:
    graph = feedback(graph, options).graph()
    graph = interface.adapted(graph, options.get("integer_io", False), options.get("channels_last", False))
    return hops.with_hops(graph, options.get("stream"), options.get("stream_axis"))


def optimized(graph: Graph, options: Options) -> Graph:
    keep_shapes = options.get("kernels") == "cmsis-nn"
    return passes.optimize(graph, options.get("remove_dead_filters", True), keep_shapes)


def planned(
    graph: Graph,
    cpu: Cpu,
    options: Options,
    example: Example | None = None,
    like: Program | None = None,
    has_files: bool = True,
) -> Program:
    name, kernels = options.get("name", "model"), options.get("kernels", "generated")
    ram, flash = ram_for(cpu, options), parse_flash(options.get("flash"))
    if flash is not None and kernels == "cmsis-nn":
        raise Error(
            "a flash budget needs the generated kernels: the size of CMSIS-NN is up to your build of it"
        )
    if cpu.cores > 1 and kernels == "cmsis-nn":
        raise Error("two cores need the generated kernels: leave out --kernels cmsis-nn")
    input_rows = options.get("input_rows", False)
    return generate(graph, cpu, name, kernels, ram, example, flash, input_rows, flash_bound, like, has_files)


def best_program(graph: Graph, cpu: Cpu, options: Options, example: Example | None = None) -> Program:
    announce("Planning and generating code", options)
    ram = ram_for(cpu, options)
    lean = None if ram is None else hops.with_less_state(graph)
    programs, refusals = [], []
    for each in filter(None, (graph, lean)):
        try:
            programs.append(planned(optimized(each, options), cpu, options, example))
        except TooLarge as refusal:
            refusals.append(refusal)
    if not programs:
        raise refusals[-1]
    return min(programs, key=lambda program: rule(ram)(program.ram_bytes, program.estimated_cycles))


def self_test_example(graph: Graph, options: Options) -> Example:
    """Seeded samples, with the outputs of the portable kernels on this machine."""
    announce("Computing the self-test's outputs", options)
    program = best_program(graph, Cpu.parse("host"), {})
    samples, warm_ups = sequence_for(program.state_bytes, hops.to_fill_window(graph))
    inputs = sample_data.seeded(graph, samples, 0).arrays
    turns = np.arange(warm_ups + samples) % samples
    outputs = execute(program, [values[turns] for values in inputs]).outputs
    return Example(inputs, [values[warm_ups:] for values in outputs], warm_ups)


def as_in_file(
    own: Graph,
    graph: Graph,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    cpu: Cpu,
    toolchain: Toolchain | None,
    options: Options,
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Consecutive samples of the adapted `graph`, as the inputs and outputs of the model's `own`.

    Its state is not an output, so that is taken from a second program, which shows it.
    """
    fed = feedback(own, options)
    inputs = interface.as_in_file(
        hops.windows_of(inputs, graph), graph.inputs, fed.visible_inputs(own.inputs)
    )
    outputs = interface.as_in_file(outputs, graph.outputs, fed.visible_outputs(own.outputs))
    if not fed.sources:
        return fed.as_in_file(inputs, outputs, ())
    program = best_program(fed.graph(shows_state=True), cpu, {**options, "ram": None, "flash": None})
    return fed.as_in_file(inputs, outputs, execute(program, inputs, toolchain).outputs)


def tracer(graph: Graph, cpu: Cpu, toolchain: Toolchain | None, options: Options) -> Tracer:
    """Records the layers whose outputs the passes leave as the model file has them."""
    graph = with_steps_shown(graph)

    @cache
    def program() -> Program:
        ram = "min" if options.get("ram") else None  # with its dead filters, it may not fit the same budget
        return best_program(graph, cpu, {**options, "remove_dead_filters": False, "ram": ram, "flash": None})

    def signature(layer: Layer) -> tuple[object, ...]:
        return layer.label, layer.output.size, layer.output.dtype, layer.output.quantization

    def trace(inputs: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        original = {signature(layer) for layer in graph.layers if layer.label}
        partial = partial_results(graph)
        needed = inputs if graph.states else [values[-1:] for values in inputs]
        recorded = record_layers(program(), needed, toolchain)
        return {
            entry.layer.label: values[-1]
            for entry, values in zip(program().schedule, recorded, strict=True)
            if signature(entry.layer) in original and entry.layer.output.name not in partial
        }

    return trace
