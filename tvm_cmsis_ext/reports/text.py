"""A summary as text for a terminal."""

import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import numpy as np

from tvm_cmsis_ext.reports import groups
from tvm_cmsis_ext.reports.summary import Summary

_SHOWN_SAMPLES = 10
_SHOWN_LOSSES = 5
_LOSS_COLUMNS = "at_outputs_db", "before_db", "after_db"
_SHOWN_VALUES = 16
_LONGEST_NAME = 48
_LONGEST_OPERATOR = 24
_WIDTH = 110
_SPARE_COLUMNS = "Instructions", "Stalls", "MACs", "MACs/cycle", "Output"  # in the order of their going
_FIT_ROW = "{:<9}  {:<16}  {:>3}  {:>8}  {:>8}  {:>7}  {:>7}  {:>9}  {:>9}  {}"  # of fixed widths
FIT_FOOTING = "\nSizes are in bytes, and the model's alone: leave room for the rest of your firmware."


def inspection(summary: Summary) -> str:
    layers = summary["layers"]
    rows = []
    for layer in layers:
        operator, where = (
            _cut(layer["operator"], _LONGEST_OPERATOR),
            "offloaded" if layer["offloaded"] else "fallback",
        )
        rows.append([layer["index"], operator, shape(layer), layer["macs"] or "", where, _name(layer)])
    offloaded = sum(layer["offloaded"] for layer in layers)
    macs = f", with {summary['macs']:,} MACs" if summary["macs"] else ""
    return _paragraphs(
        list(tensors(summary)),
        _table(["#", "Layer", "Output", "MACs", "Runs as", "Name"], "><<><<", rows),
        [f"{offloaded} of {len(layers)} layers are offloaded{macs}."],
        _remarks(summary),
        _front(summary) if "front" in summary else [],
    )


def _front(summary: Summary) -> list[str]:
    front, header = summary["front"], ["RAM", "Est. cycles", "Over the fastest", ""]
    rows = plans(front)
    if any(plan["worst_cycles"] > plan["estimated_cycles"] for plan in front):
        for row, cell in zip(
            (header, *rows), ("At worst", *(f"{plan['worst_cycles']:,}" for plan in front)), strict=True
        ):
            row.insert(2, cell)
    return [
        f"Plans for {processor(summary)}. --ram with a plan's RAM, its stack included, compiles it:",
        *_table(header, ">" * (len(header) - 1) + "<", rows),
    ]


def plans(front: Sequence[Summary]) -> list[list[str]]:
    rows = []
    for plan in front:
        roles = {"min": plan is front[0], "default": plan["is_default"], "fastest": plan is front[-1]}
        excess = max(plan["estimated_cycles"], 1) / max(front[-1]["estimated_cycles"], 1) - 1
        figures = f"{plan['ram_bytes']:,}", f"{plan['estimated_cycles']:,}", f"{excess:+.1%}"
        rows.append([*figures, ", ".join(role for role in roles if roles[role])])
    return rows


def fit_heading(deadline_ms: float | None) -> str:
    question = f"Fits in {deadline_ms:g} ms" if deadline_ms else "Fits"
    return _FIT_ROW.format("Part", "CPU", "MHz", "Est. ms", "At worst", "RAM", "of", "Flash", "of", question)


def fit(facts: Summary) -> str:
    faults = {"RAM": "too little RAM", "flash": "too little flash", "time": "too slow"}
    how = f"yes, with {' '.join(facts['options'])}" if facts["options"] else "yes"
    verdict = f"no: {', '.join(faults[lack] for lack in facts['lacks'])}" if facts["lacks"] else how
    names = printable(facts["part"]), facts["cpu"] + " x2" * (facts["cores"] > 1)
    times = (f"{facts[key]:,.2f}" for key in ("estimated_ms", "worst_ms"))
    keys = "ram_bytes", "part_ram_bytes", "estimated_flash_bytes", "part_flash_bytes"
    sizes = (f"{facts[key]:,}" if facts[key] else "?" for key in keys)
    return _FIT_ROW.format(*names, f"{facts['clock_mhz']:g}", *times, *sizes, verdict)


def compilation(summary: Summary, folder: str) -> str:
    return _paragraphs(
        [f"Compiled {len(summary['layers'])} layers for {processor(summary)} into {printable(folder)}:"],
        ["  " + ", ".join(summary["files"])],
        list(tensors(summary)),
        _totals(summary),
        _remarks(summary),
    )


def run(summary: Summary) -> str:
    samples = f"{summary['samples']} {_plural('sample', summary['samples'])}"
    return _paragraphs(
        [f"Ran {samples} for {processor(summary)} on {summary['target']}."],
        _layer_costs(summary),
        _operator_costs(summary),
        _totals(summary),
        _remarks(summary),
        *(list(_values(index, output)) for index, output in enumerate(summary["outputs"])),
        [f"Accuracy: {_score(summary['accuracy'])}"] if "accuracy" in summary else [],
        [board_verdict(summary)] if "measured_cycles" in summary else [],
        [verdict(summary["check"])] if "check" in summary else [],
    )


def board_verdict(summary: Summary) -> str:
    wrong, cycles = summary["measured_wrong_values"], summary["measured_cycles"]
    result = f"FAILED, with {wrong:,} wrong {_plural('value', wrong)}" if wrong else "passed"
    ratio = (
        f" ({cycles / summary['estimated_cycles']:.2f}x the estimate)"
        if "estimated_cycles" in summary
        else ""
    )
    stack = summary["measured_stack_bytes"]
    return f"The board's self-test {result}. It took {cycles:,} cycles{ratio} and {stack:,} bytes of stack."


def quantization(summary: Summary) -> str:
    heading = (
        "Wrote {file}: {activations} activations and {weights} weights, from {calibration_samples:,} samples."
    )
    figures = [f"On {summary['held_out_samples']:,} other samples, in {summary['runtime']}:"]
    titles = {
        "float_accuracy": "Float accuracy",
        "accuracy": "Quantized accuracy",
        "agreement": "Same class as float",
    }
    figures += [f"{title:19} {_score(summary[key])}" for key, title in titles.items() if key in summary]
    for index, output in enumerate(summary["outputs"]):
        worst, typical = (decibels(output[key]) for key in ("worst_channel_db", "typical_sample_db"))
        figures.append(f"Signal to noise     output {index}: worst channel {worst}, typical sample {typical}")
    costs = [
        f"Estimated for {processor(summary)}:",
        f"Cycles              {summary['estimated_cycles']:,}",
        f"RAM                 {summary['ram_bytes']:,} bytes",
        f"Flash               {summary['estimated_flash_bytes']:,} bytes",
    ]
    rows = [
        [
            printable(loss["operator"]),
            loss["precision"],
            *(decibels(loss[key]) for key in _LOSS_COLUMNS),
            _name(loss),
        ]
        for loss in summary["losses"][:_SHOWN_LOSSES]
    ]
    return _paragraphs(
        [printable(heading.format(**summary))],
        list(tensors(summary)),
        figures,
        costs,
        _table(["Adds the most noise", "Type", "At the outputs", "Before", "After", "Name"], "<<>>><", rows)
        if rows
        else [],
        _remarks(summary),
    )


def decibels(ratio: float | None) -> str:
    return "exact" if ratio is None else f"{ratio:.1f} dB"


_WITHIN_A_ROUNDING = "That is within a rounding: one step of a code, or a float's last digits."
_ROUNDINGS_ADD_UP = (
    "That is only roundings adding up: given our inputs to it, each layer is within one step of the "
    "runtime's codes, or within the last digits of its floats."
)


def verdict(check: Summary) -> str:
    if check["passed"]:
        reference = check["reference"]
        error, samples = check["largest_error"], f"on {check['samples']} sample(s)"
        passed = f"Check passed: the outputs equal those of {reference} bit for bit, {samples}."
        if error != 0:
            size = "not finite" if error is None else f"{error:g}"
            why = _ROUNDINGS_ADD_UP if check["judged_by_layer"] else _WITHIN_A_ROUNDING
            passed = f"Check passed: the outputs agree with {reference} (largest error {size}), {samples}."
            passed += f" {why}"
        if constant := check["constant_outputs"]:
            which = f"{_plural('output', len(constant))} {', '.join(map(str, constant))}"
            return f"{passed} But {which} never varied, so this shows little: give real data with --input."
        return passed
    first = check["first_difference"]
    layer = "tensor" if first["layer"] is None else f"layer {first['layer']},"
    error = "NaN or infinity" if first["error"] is None else f"up to {first['error']:g}"
    return (
        f"Check FAILED on sample {first['sample']}: the first to differ from {check['reference']} is "
        f"{layer} {first['name']!r}, by {error} ({first['tolerance']:g} is allowed)."
    )


def shape(facts: Summary) -> str:
    return f"{facts['dtype']} {'x'.join(map(str, facts['shape'])) or 'scalar'}"


def printable(text: str) -> str:
    """A model's text, with nothing left in it that could steer the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def _score(score: Summary) -> str:
    return "{share:.2%} ({hits:,} of {total:,})".format(**score)


def part(name: str) -> str:
    """What the cycles are estimated for."""
    generic = {"typical": "a typical part", "tcm": "memory with no wait states"}
    return generic.get(name, f"the {printable(name)}")


def stalls(cycles: Summary) -> str:
    in_ram = ", {ram:,} for RAM" * bool(cycles["ram"])
    return ("{code:,} for code, {constants:,} for constants, {unaligned:,} unaligned" + in_ram).format(
        **cycles
    )


def layer_list(indices: Sequence[int]) -> str:
    return f"{_plural('layer', len(indices))} {groups.spans(indices)}"


def processor(summary: Summary) -> str:
    is_plain = summary["part"] == "typical" or summary["cpu"] == "host"
    cpu = summary["cpu"] + " x2" * (summary.get("cores", 1) > 1)
    return cpu if is_plain else f"{cpu} ({printable(summary['part'])})"


def _plural(noun: str, count: int) -> str:
    return f"{noun}s" if count > 1 else noun


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def _name(facts: Summary) -> str:
    """The end of a long name: converters put the scopes first."""
    return _cut(printable(facts["name"])[::-1], min(_LONGEST_NAME, _room() // 3))[::-1]


def _paragraphs(*paragraphs: Sequence[str]) -> str:
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines)


def _table(header: Sequence[str], alignments: str, rows: Sequence[Sequence[object]]) -> list[str]:
    """A table that would wrap in a terminal leaves out its spare columns. A file or a pipe gets them all."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in (header, *rows)]
    columns = [
        [f"{cell:{side}{max(map(len, column))}}" for cell in column]
        for side, column in zip(alignments, zip(*cells, strict=True), strict=True)
    ]
    for spare in _SPARE_COLUMNS:
        if len("  ".join(column[0] for column in columns)) > _room():
            columns = [column for column in columns if column[0].strip() != spare]
    return ["  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def _room() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def tensors(summary: Summary) -> Iterator[str]:
    for kind in ("input", "output"):
        for index, tensor in enumerate(summary[f"{kind}s"]):
            yield _heading(kind, index, tensor)


def _heading(kind: str, index: int, tensor: Summary) -> str:
    meaning = f", scale {tensor['scale']:.6g}, zero point {tensor['zero_point']}" if "scale" in tensor else ""
    name = f" ({_name(tensor)})" if tensor["name"] else ""
    layout = f" ({tensor['layout']})" if "layout" in tensor else ""
    return f"{kind.capitalize()} {index}{name}: {shape(tensor)}{layout}{meaning}"


def _layer_costs(summary: Summary) -> list[str]:
    rows: list[tuple[list[object], Summary]] = []
    for layer in summary["layers"]:
        kernel = layer["kernel"] if layer["offloaded"] else "fallback"
        rows.append(
            ([layer["index"], _cut(layer["operator"], _LONGEST_OPERATOR), shape(layer), kernel], layer)
        )
    if "between_layers" in summary:
        rows.append((["", "Between layers", "", ""], summary["between_layers"]))
    rows.append((["", "Total", "", ""], summary))
    return _costs(["#", "Layer", "Output", "Kernel"], "><<<", rows)


def _operator_costs(summary: Summary) -> list[str]:
    operators = groups.by_operator(summary["layers"]) if "estimated_cycles" in summary else []
    rows = [([_cut(group["operator"], _LONGEST_OPERATOR), group["count"]], group) for group in operators]
    return _costs(["Operator", "Layers"], "<>", rows) if rows else []


def _costs(header: list[str], alignments: str, rows: Sequence[tuple[list[object], Summary]]) -> list[str]:
    """Each row's own cells, and then the figures of its cost. The last row has every figure."""
    titles = list(_figures(rows[-1][1]))
    cells = [[*own, *(_figures(cost).get(title, "") for title in titles)] for own, cost in rows]
    return _table(header + titles, alignments + ">" * len(titles), cells)


def _figures(cost: Summary) -> dict[str, object]:
    macs = {"MACs": cost.get("macs") or ""}
    measured = {"Measured": cost["measured_cycles"]} if "measured_cycles" in cost else {}
    if "instructions" not in cost:
        return macs | measured
    return {
        **macs,
        "Instructions": cost["instructions"],
        "Est. cycles": cost["estimated_cycles"],
        **measured,
        "Stalls": sum(cost["stall_cycles"].values()),
        "MACs/cycle": f"{cost['macs_per_cycle']:.2f}" if cost.get("macs") else "",
        "Share": f"{cost.get('share', 1):.1%}",
    }


def _totals(summary: Summary) -> list[str]:
    lines = [
        "RAM    an arena of {arena_bytes:,} bytes, and at most {stack_bound_bytes:,} of stack",
        "Flash  about {estimated_flash_bytes:,} bytes, of which {constant_bytes:,} are constants",
    ]
    if "estimated_cycles" in summary:
        at_clock = "{estimated_ms:.3f} ms at {clock_mhz:g} MHz, " if "clock_mhz" in summary else ""
        static = "static data {static_bytes:,}, " if summary["static_bytes"] else ""
        stack = "stack {stack_bytes:,} (at most {stack_bound_bytes:,})"
        lines = [
            "Time   " + at_clock + "{estimated_cycles:,} cycles, estimated for {what}",
            "Stalls " + stalls(summary["stall_cycles"]),
            "RAM    {ram_bytes:,} bytes: arena {arena_bytes:,}, " + static + stack,
            "Flash  {flash_bytes:,} bytes, of which {constant_bytes:,} are constants",
        ]
    elif "why_no_profile" in summary:
        lines.insert(0, "Time   not estimated: {why_no_profile}")
    elif "target" in summary:
        lines.insert(0, "Time   not estimated on the host: choose a Cortex-M with --cpu")
    if "waiting_cycles" in summary:
        second, first = "{second_core_cycles:,} cycles", "{waiting_cycles:,}"
        lines.insert(2, f"Cores  the second works for {second}, and the first waits {first} for it")
    if summary["cores"] > 1:
        lines = [line + " on each core" * line.startswith("RAM") for line in lines]
    if (banks := summary["banks"])[-1]["name"] != "arena" or len(banks) > 1:
        lines.append("Banks  " + ", ".join("{name} {bytes:,}".format(**bank) for bank in banks))
    if summary["state_bytes"]:
        lines.append("State  the {state_bank}'s first {state_bytes:,} bytes last from run to run")
    return [line.format(**summary, what=part(summary["part"])) for line in lines]


def _remarks(summary: Summary) -> list[str]:
    leads = {True: "Fallback to TVM's plain C in", False: "Note on"}
    remarks = [
        f"{leads[is_fallback]} {layer_list(indices)}: {printable(remark)}"
        for is_fallback, remark, indices in groups.remarks(summary["layers"])
    ]
    return [_filled(remark) for remark in remarks + summary["advice"]]


def _filled(paragraph: str) -> str:
    return textwrap.fill(paragraph, min(_WIDTH, _room()), subsequent_indent="  ", break_on_hyphens=False)


def _values(index: int, output: Summary) -> Iterator[str]:
    yield _heading("output", index, output)
    is_real = output["dtype"].startswith("float")
    samples = np.array(output["values"], float).reshape(-1, int(np.prod(output["shape"])))
    is_vector = 1 < samples.shape[1] == output["shape"][-1]
    for values in samples[:_SHOWN_SAMPLES]:
        shown = " ".join(f"{value:.6g}" if is_real else f"{value:4.0f}" for value in values[:_SHOWN_VALUES])
        real = (values - output.get("zero_point", 0)) * output.get("scale", 1)
        line = f"  [{shown} ...]" if len(values) > _SHOWN_VALUES else f"  [{shown}]"
        if is_vector:
            line += f"  largest: index {real.argmax()} ({real.max():.3g})"
        elif len(values) == 1 and "scale" in output:
            line += f"  = {real[0]:.6g}"
        yield line
    if len(samples) > _SHOWN_SAMPLES:
        yield f"  and {len(samples) - _SHOWN_SAMPLES:,} more samples; --output saves them all"
