"""What each command does with its arguments."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tvm_cmsis_ext import api, quantizing
from tvm_cmsis_ext.cli.arguments import UsageError
from tvm_cmsis_ext.codegen.fitting import Fit
from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.machine.presets import find_part
from tvm_cmsis_ext.options import Options, parse_flash, parse_ram, target_of
from tvm_cmsis_ext.reports import page, summary, text
from tvm_cmsis_ext.reports.quantized import of_quantized
from tvm_cmsis_ext.targets.toolchain import Toolchain

Progress = Callable[[str], None]


class Outcome(NamedTuple):
    facts: summary.Summary
    text: str
    succeeded: bool = True


def inspect(arguments: Namespace, progress: Progress) -> Outcome:
    options = _options(arguments, progress)
    cpu = target_of(arguments.cpu, options)
    graph = api.inspect(arguments.model, **options)
    facts = summary.of_graph(graph) | {"cpu": cpu.name, "part": cpu.part.name, "cores": cpu.cores}
    facts |= summary.of_front(api.front(graph, arguments.cpu, **options))
    return Outcome(facts, text.inspection(facts))


def fit(arguments: Namespace, progress: Progress) -> Outcome:
    options, heading = _options(arguments, progress), [text.fit_heading(arguments.ms)]

    def found(fit: Fit) -> None:
        arguments.print_now("\n".join([*heading, text.fit(summary.of_fit(fit))]))
        heading.clear()

    fits = api.fit(arguments.model, arguments.ms, options.pop("part"), found=found, **options)
    return Outcome(summary.of_fits(fits), text.FIT_FOOTING, not all(each.lacks for each in fits))


def compile(arguments: Namespace, progress: Progress) -> Outcome:
    _check_report_name(arguments)
    options = _options(arguments, progress)
    program = api.compile(
        arguments.model,
        arguments.cpu,
        arguments.output,
        self_test=arguments.self_test,
        format=arguments.format,
        toolchain=_toolchain(arguments),
        package_version=arguments.package_version,
        **options,
    )
    facts = summary.with_saving(summary.of_program(program), api.saving_of(program, **options))
    _write_report(arguments, facts, program)
    return Outcome(facts, text.compilation(facts, str(arguments.output)))


def run(arguments: Namespace, progress: Progress) -> Outcome:
    _check_report_name(arguments)
    _check_data_options(arguments)
    if part := find_part(arguments.part):
        part.clock(arguments.clock)  # so that a contradiction does not wait for the run
    options = _options(arguments, progress)
    result = api.run(
        arguments.model,
        arguments.cpu,
        arguments.input,
        samples=arguments.samples,
        seed=arguments.seed,
        toolchain=_toolchain(arguments),
        check=arguments.check,
        labels=arguments.labels,
        measured=arguments.measured,
        **options,
    )
    if arguments.output:
        samples.save_outputs(arguments.output, result.outputs, result.program.graph.outputs)
    facts = summary.with_saving(
        summary.of_run(result, arguments.clock), api.saving_of(result.program, **options)
    )
    _write_report(arguments, facts, result.program)
    failed = (result.check and not result.check.passed) or (result.measured and result.measured.wrong_values)
    return Outcome(facts, text.run(facts), not failed)


def quantize(arguments: Namespace, progress: Progress) -> Outcome:
    _check_report_name(arguments)
    result = quantizing.quantize(
        arguments.model,
        arguments.data,
        arguments.output,
        labels=arguments.labels,
        activations=arguments.activations,
        weights=arguments.weights,
        float_io=arguments.float_io,
        max_loss=arguments.max_loss,
        keep=_once_each(arguments.keep, "--keep"),
        cpu=arguments.cpu,
        **_options(arguments, progress),
    )
    facts = of_quantized(result)
    if arguments.report:
        _write_page(arguments.report, page.render_noise(facts, arguments.model.resolve().name))
    return Outcome(facts, text.quantization(facts))


def _once_each(pairs: list[tuple[str, str]], option: str) -> dict[str, str]:
    named = dict(pairs)
    if twice := [left for left, right in pairs if named[left] != right]:
        raise UsageError(f"{option} names {twice[0]!r} twice")
    return named


def _options(arguments: Namespace, progress: Progress) -> Any:
    """The `Options` that the command has an argument for."""
    options = {name: value for name, value in vars(arguments).items() if name in Options.__optional_keys__}
    if "ram" in options:  # so that a size that cannot be read does not wait for the model
        options |= {"ram": parse_ram(arguments.ram), "flash": parse_flash(arguments.flash)}
    return options | {
        "input_shapes": {name or at: shape for at, (name, shape) in enumerate(arguments.input_shape)} or None,
        "state": _once_each(arguments.state, "--state"),
        "fix": {name: samples.parse_value(text) for name, text in _once_each(arguments.fix, "--fix").items()},
        "progress": progress,
    }


def _toolchain(arguments: Namespace) -> Toolchain:
    includes, libraries = tuple(arguments.include), tuple(arguments.link)
    return Toolchain(arguments.cc, arguments.optimization, arguments.float_abi, (), includes, libraries)


def _check_data_options(arguments: Namespace) -> None:
    if arguments.input and arguments.samples is not None:
        raise UsageError("--samples counts seeded samples, so it does not go with --input")
    if output := arguments.output:
        samples.format_of(output)
        sources = arguments.model, arguments.labels, arguments.measured, *(arguments.input or ())
        samples.check_is_not_read(output, sources, UsageError)


def _check_report_name(arguments: Namespace) -> None:
    """Refuses `--report model.tflite`, where a word left out would have the report replace a model."""
    if arguments.report and arguments.report.suffix.lower() not in (".html", ".htm"):
        raise UsageError(f"--report takes the name of an .html file, not {arguments.report}")


def _write_report(arguments: Namespace, facts: summary.Summary, program: Program) -> None:
    if arguments.report:
        facts = facts | summary.of_front(program.front)
        _write_page(arguments.report, page.render(facts, arguments.model.resolve().name))


def _write_page(path: Path, html: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(html.encode(errors="replace"))
