"""What each command does with its arguments."""

from argparse import Namespace
from collections.abc import Callable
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


class Outcome(NamedTuple):
    facts: summary.Summary
    text: str
    succeeded: bool = True


def inspect(arguments: Namespace) -> Outcome:
    options = _options(arguments)
    cpu = target_of(arguments.cpu, options)
    graph = api.inspect(arguments.model, **options)
    facts = summary.of_graph(graph) | {"cpu": cpu.name, "part": cpu.part.name, "cores": cpu.cores}
    facts |= summary.of_front(api.front(graph, arguments.cpu, **options))
    return Outcome(facts, text.inspection(facts))


def fit(arguments: Namespace) -> Outcome:
    options, heading = _options(arguments), [text.fit_heading(arguments.ms)]

    def found(fit: Fit) -> None:
        arguments.print_now("\n".join([*heading, text.fit(summary.of_fit(fit))]))
        heading.clear()

    fits = api.fit(arguments.model, arguments.ms, options.pop("part"), found=found, **options)
    return Outcome(summary.of_fits(fits), text.FIT_FOOTING, not all(each.lacks for each in fits))


def compile(arguments: Namespace) -> Outcome:
    options = _options(arguments)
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
    facts = _reported(arguments, summary.of_program(program), program, options)
    return Outcome(facts, text.compilation(facts, str(arguments.output)))


def run(arguments: Namespace) -> Outcome:
    _check_data_options(arguments)
    if part := find_part(arguments.part):
        part.clock(arguments.clock)  # so that a contradiction does not wait for the run
    options = _options(arguments)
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
    facts = _reported(arguments, summary.of_run(result, arguments.clock), result.program, options)
    failed = (result.check and not result.check.passed) or (result.measured and result.measured.wrong_values)
    return Outcome(facts, text.run(facts), not failed)


def quantize(arguments: Namespace) -> Outcome:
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
        **_options(arguments),
    )
    facts = of_quantized(result)
    if arguments.report:
        _write_page(arguments, page.render_noise, facts)
    return Outcome(facts, text.quantization(facts))


def _once_each(pairs: list[tuple[str, str]], option: str) -> dict[str, str]:
    named = dict(pairs)
    if twice := [left for left, right in pairs if named[left] != right]:
        raise UsageError(f"{option} names {twice[0]!r} twice")
    return named


def _options(arguments: Namespace) -> Any:
    """The `Options` that the command has an argument for."""
    options = {name: value for name, value in vars(arguments).items() if name in Options.__optional_keys__}
    if "ram" in options:  # so that a size that cannot be read does not wait for the model
        options |= {"ram": parse_ram(arguments.ram), "flash": parse_flash(arguments.flash)}
    return options | {
        "input_shapes": {name or at: shape for at, (name, shape) in enumerate(arguments.input_shape)} or None,
        "state": _once_each(arguments.state, "--state"),
        "fix": {name: samples.parse_value(text) for name, text in _once_each(arguments.fix, "--fix").items()},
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


def _reported(
    arguments: Namespace, facts: summary.Summary, program: Program, options: Options
) -> summary.Summary:
    """Adds what other inputs and outputs would save, and writes the page if one was asked for."""
    facts = summary.with_saving(facts, api.saving_of(program, **options))
    if arguments.report:
        _write_page(arguments, page.render, facts | summary.of_front(program.front))
    return facts


def _write_page(arguments: Namespace, render: Callable[..., str], facts: summary.Summary) -> None:
    html = render(facts, arguments.model.resolve().name)
    arguments.report.parent.mkdir(parents=True, exist_ok=True)
    arguments.report.write_bytes(html.encode(errors="replace"))
