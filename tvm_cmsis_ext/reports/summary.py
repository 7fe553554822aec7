"""The facts of a graph, a program or a run, as the plain data that --json prints."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from tvm_cmsis_ext.api import Run, Saving
from tvm_cmsis_ext.checking.verdict import Check
from tvm_cmsis_ext.codegen.fitting import Fit
from tvm_cmsis_ext.codegen.program import Program, Tradeoff
from tvm_cmsis_ext.data.labels import Score
from tvm_cmsis_ext.layers import Fallback, FloatElementwise, Graph, Layer, Tensor
from tvm_cmsis_ext.layers.floats import FloatLayer
from tvm_cmsis_ext.layers.weighted import Convolution
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.reports.stream import remarks as stream_remarks
from tvm_cmsis_ext.reports.ties import remarks as tie_remarks
from tvm_cmsis_ext.targets.boards import describe_target
from tvm_cmsis_ext.targets.profile import ProfiledCost

Summary = dict[str, Any]

QUANTIZE_ADVICE = (
    "This model computes in float. Quantizing it with `tvm-cmsis quantize` would make it much faster."
)
_LAYOUT_ADVICE = "NCHW layers are in plain C. Partition the module with convert_layout=True, or not at all."
_WORTH_SAYING = 0.02  # of the arena or the cycles


def of_graph(graph: Graph) -> Summary:
    return _graph_facts(graph, list(graph.layers))


def of_program(program: Program) -> Summary:
    summary = _graph_facts(program.graph, [entry.layer for entry in program.schedule])
    for facts, entry in zip(summary["layers"], program.schedule, strict=True):
        facts |= {
            "kernel": entry.kernel.name,
            "note": entry.kernel.note,
            "calls": entry.calls,
            "constant_bytes": entry.constant_bytes,
        }
    if stream := program.graph.stream:
        summary["stream"] = asdict(stream)
        summary["advice"] += stream_remarks(stream)
    summary["advice"] += _worst_input(program) + _excesses(program)
    return {
        "name": program.name,
        "cpu": program.cpu.name,
        "part": program.cpu.part.name,
        "cores": program.cpu.cores,
        "files": list(program.package or program.files),
        "arena_bytes": program.arena_bytes,
        "banks": [{"name": bank.name, "offset": bank.start, "bytes": bank.size} for bank in program.banks],
        "state_bank": next(bank.name for bank in program.banks if bank.start == program.state_offset),
        "state_bytes": program.state_bytes,
        "stack_bound_bytes": program.stack_bytes,
        "constant_bytes": program.constant_bytes,
        "estimated_flash_bytes": program.flash_bytes,
        "worst_cycles": program.worst_cycles,
        **summary,
        "regions": [asdict(region) for region in program.regions],
    }


def of_run(run: Run, clock_mhz: float | None = None) -> Summary:
    summary, graph = of_program(run.program), run.program.graph
    del summary["files"]
    summary["target"] = describe_target(run.program.cpu)
    summary["samples"] = run.outputs[0].size // graph.outputs[0].size
    for facts, values in zip(summary["outputs"], run.outputs, strict=True):
        facts["values"] = finite_or_none(values)
    if profile := run.profile:
        for facts, cost in zip(summary["layers"], profile.layers, strict=True):
            facts |= _cost_facts(cost, facts["macs"], profile.cycles)
        summary |= _cost_facts(profile, summary["macs"], profile.cycles) | {
            "between_layers": _cost_facts(profile.rest, 0, profile.cycles),
            "ram_bytes": profile.ram_bytes,
            "static_bytes": profile.static_bytes,
            "stack_bytes": profile.stack_bytes,
        }
        del summary["share"]
        if run.program.cpu.cores > 1:
            for facts, cost in zip([summary, *summary["layers"]], [profile, *profile.layers], strict=True):
                facts["second_core_cycles"] = cost.second_core_cycles
                facts["waiting_cycles"] = cost.waiting_cycles
        if clock_mhz := run.program.cpu.part.clock(clock_mhz):
            summary |= {"clock_mhz": clock_mhz, "estimated_ms": profile.cycles / clock_mhz / 1000}
    if board := run.measured:
        for facts, cycles in zip(summary["layers"], board.layer_cycles, strict=True):
            facts["measured_cycles"] = cycles
        summary |= {
            "measured_cycles": board.cycles,
            "measured_stack_bytes": board.stack_bytes,
            "measured_wrong_values": board.wrong_values,
        }
        if not board.cycles:
            summary["advice"].append("The board's clock did not move: start it before the self-test.")
    if run.why_no_profile:
        summary["why_no_profile"] = run.why_no_profile
    if run.accuracy:
        summary["accuracy"] = of_score(run.accuracy)
    if run.check:
        summary["check"] = _check_facts(run.check, summary["layers"])
    return summary


def of_front(front: Sequence[Tradeoff]) -> Summary:
    return {"front": [asdict(plan) for plan in front]}


def of_fits(fits: Sequence[Fit]) -> Summary:
    return {"deadline_ms": fits[0].deadline_ms, "parts": list(map(of_fit, fits))}


def of_fit(fit: Fit) -> Summary:
    budgets = {"--cores": 2 * (fit.cpu.cores > 1), "--ram": fit.ram, "--flash": fit.flash}
    return {
        "part": fit.part.name,
        "cpu": fit.cpu.name,
        "cores": fit.cpu.cores,
        "clock_mhz": fit.part.clock_mhz,
        "estimated_cycles": fit.estimated_cycles,
        "estimated_ms": fit.estimated_ms,
        "worst_cycles": fit.worst_cycles,
        "worst_ms": fit.worst_ms,
        "ram_bytes": fit.ram_bytes,
        "part_ram_bytes": fit.part.ram_bytes,
        "estimated_flash_bytes": fit.flash_bytes,
        "part_flash_bytes": fit.part.flash_bytes,
        "fits": not fit.lacks,
        "lacks": fit.lacks,
        "options": [f"{option} {size}" for option, size in budgets.items() if size],
    }


def of_score(score: Score) -> Summary:
    return {**score._asdict(), "share": score.share}


def with_saving(summary: Summary, saving: Saving | None) -> Summary:
    """Adds what other inputs and outputs would save, if that is worth a change to the firmware."""
    if saving is None:
        return summary
    gains = []
    if saving.arena_bytes >= _WORTH_SAYING * summary["arena_bytes"]:
        gains.append(f"{saving.arena_bytes:,} of the arena's {summary['arena_bytes']:,} bytes")
    if saving.share_of_cycles >= _WORTH_SAYING:
        gains.append(f"about {saving.share_of_cycles:.0%} of the cycles")
    if not gains:
        return summary
    flags = [f"--{option.replace('_', '-')}" for option in saving.options]
    advice = f"{' and '.join(flags)} would save {' and '.join(gains)}."
    return summary | {"saving": saving._asdict() | {"options": flags}, "advice": [*summary["advice"], advice]}


def _excesses(program: Program) -> list[str]:
    part = program.cpu.part
    return [
        f"This does not fit the {part.name}: it needs {needed:,} bytes of {memory}, of {size:,}."
        for memory, (needed, size) in Fit.of(program).excesses.items()
    ]


def _worst_input(program: Program) -> list[str]:
    if not program.worst_surplus or program.cpu.isa is Isa.HOST:
        return []
    cycles, mhz = program.worst_cycles, program.cpu.part.clock_mhz
    at_clock = f", or {cycles / mhz / 1000:,.3f} ms" if mhz else ""
    return [f"The time depends on the input. The worst takes an estimated {cycles:,} cycles{at_clock}."]


def _graph_facts(graph: Graph, layers: list[Layer]) -> Summary:
    def ends(tensors: tuple[Tensor, ...], labels: tuple[str, ...]) -> list[Summary]:
        return [_tensor_facts(*pair) for pair in zip(tensors, labels or [""] * len(tensors), strict=True)]

    in_float = any(isinstance(layer, Fallback | FloatLayer) and _is_float(layer.output) for layer in layers)
    is_nchw = any(isinstance(layer, Fallback) and "Found NCHW" in layer.reason for layer in layers)
    is_quantized = any(layer.macs and not isinstance(layer, Fallback | FloatLayer) for layer in layers)
    return {
        "inputs": ends(graph.inputs, graph.input_labels),
        "outputs": ends(graph.outputs, graph.output_labels),
        "states": [_tensor_facts(state.tensor, state.label) for state in graph.states],
        "macs": sum(layer.macs for layer in layers),
        "layers": [_layer_facts(index, layer) for index, layer in enumerate(layers)],
        "advice": [QUANTIZE_ADVICE] * (in_float and not is_quantized)
        + [_LAYOUT_ADVICE] * is_nchw
        + tie_remarks(graph),
    }


def _is_float(tensor: Tensor) -> bool:
    return np.dtype(tensor.dtype).kind == "f"


def _tensor_facts(tensor: Tensor, label: str) -> Summary:
    quantization = asdict(tensor.quantization) if tensor.quantization else {}
    layout = {"layout": tensor.layout} if tensor.layout else {}
    return {"name": label, "shape": list(tensor.shape), "dtype": tensor.dtype, **layout, **quantization}


def _layer_facts(index: int, layer: Layer) -> Summary:
    operator = type(layer).__name__
    if isinstance(layer, Convolution) and layer.is_depthwise:
        operator = operator.replace("Conv2D", "DepthwiseConv2D")
    return {
        "index": index,
        "operator": ", ".join(layer.operators)
        if isinstance(layer, Fallback | FloatElementwise)
        else operator,
        "name": layer.label,
        "shape": list(layer.output.shape),
        "dtype": layer.output.dtype,
        "macs": layer.macs,
        "offloaded": not isinstance(layer, Fallback),
        "reason": layer.reason if isinstance(layer, Fallback) else "",
    }


def _cost_facts(cost: ProfiledCost, macs: int, all_cycles: int) -> Summary:
    return {
        "instructions": cost.instructions,
        "estimated_cycles": cost.cycles,
        "stall_cycles": cost.stalls._asdict(),
        "macs_per_cycle": macs / max(cost.cycles, 1),
        "share": cost.cycles / max(all_cycles, 1),
        "flash_bytes": cost.flash_bytes,
    }


def _check_facts(check: Check, layers: list[Summary]) -> Summary:
    facts: Summary = {"passed": check.passed, "reference": check.reference, "samples": check.samples}
    facts["largest_error"] = finite_or_none(check.largest_error)
    facts["constant_outputs"], facts["judged_by_layer"] = list(check.constant_outputs), check.judged_by_layer
    if first := check.first_difference:
        facts["first_difference"] = {
            "sample": check.failed_sample,
            "layer": next((layer["index"] for layer in layers if layer["name"] == first.label), None),
            "name": first.label,
            "error": finite_or_none(first.error),
            "tolerance": first.tolerance,
        }
    return facts


def finite_or_none(values: np.ndarray | float) -> Any:
    """Replaces NaN and infinities, which JSON lacks, with None."""
    return np.where(np.isfinite(values), np.asarray(values).astype(object), np.array(None)).tolist()
