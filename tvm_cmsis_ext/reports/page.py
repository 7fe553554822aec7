"""A summary as one self-contained web page."""

from tvm_cmsis_ext.codegen.templates import environment_of
from tvm_cmsis_ext.reports import arena, groups, text
from tvm_cmsis_ext.reports.summary import Summary


def render(summary: Summary, title: str) -> str:
    return _page(
        "page.html.j2",
        summary,
        title=title,
        total=summary,
        board=text.board_verdict(summary) if "measured_cycles" in summary else None,
        operators=groups.by_operator(summary["layers"]),
        remarks=groups.remarks(summary["layers"]),
        arena=arena.picture(summary),
    )


def render_noise(summary: Summary, title: str) -> str:
    """The page of a quantized model."""
    ratios = (layer["at_outputs_db"] for layer in summary["noise_by_layer"])
    noises = [0 if ratio is None else 10 ** (-ratio / 10) for ratio in ratios]
    return _page("noise.html.j2", summary, title=title, noises=noises)


def _page(template: str, summary: Summary, **more: object) -> str:
    environment = environment_of("reports").overlay(autoescape=True, keep_trailing_newline=False)
    wordings = text.printable, text.shape, text.verdict, text.part, text.stalls, text.plans, text.layer_list
    environment.filters |= {wording.__name__: wording for wording in wordings}
    environment.filters |= {"commas": "{:,}".format, "percent": _percent, "decibels": text.decibels}
    shared = {"processor": text.processor(summary), "tensors": text.tensors(summary)}
    return environment.get_template(template).render(summary, **shared, **more)


def _percent(part: float, whole: float) -> str:
    return f"{100 * part / (whole or 1):.3f}%"
