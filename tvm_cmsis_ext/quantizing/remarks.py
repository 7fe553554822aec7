"""What `quantize` says beside its figures, and why it writes nothing."""

from collections.abc import Iterator

from tvm_cmsis_ext.quantizing.choosing import Settings
from tvm_cmsis_ext.quantizing.data import Split
from tvm_cmsis_ext.quantizing.loss import Loss
from tvm_cmsis_ext.quantizing.noise import decibels, overall
from tvm_cmsis_ext.quantizing.plan import Plan

_SHOWN_OUTLIERS = 10
_LOOPS = ("GRU", "LSTM", "Loop", "RNN", "Scan", "SVDF", "WHILE")


def refusal(lost: Loss, settings: Settings) -> str:
    facts = [f"has {decibels(overall(lost.noises)):.1f} dB of signal to noise"]
    if lost.agreement:
        facts.append(f"gives the float model's class on {lost.agreement.share:.0%} of the held-out samples")
    if lost.accuracy:
        facts.append(f"loses {lost.points:.1f} points of accuracy")
    if settings.weights == "int4" and settings.max_loss is None:
        advice = "Leave out --weights int4, or add --max-loss POINTS for 4 bits only where a layer bears them"
    elif "int16" in settings.keep.values():
        advice = "Leave out --keep, or keep those layers in float"
    else:
        advice = "Check that the data is scaled as in training, or compile the float model"
    limit = "be ruined" if settings.max_loss is None else f"lose over {settings.max_loss:g} points"
    return f"the model would {limit}, so it was not written: at best it {' and '.join(facts)}. {advice}"


def notes(plan: Plan, settings: Settings, split: Split, lost: Loss) -> Iterator[str]:
    network = plan.network
    if outliers := split.outliers:
        which = ", ".join(map(str, outliers[:_SHOWN_OUTLIERS])) + ", ..." * (len(outliers) > _SHOWN_OUTLIERS)
        yield f"Left out, since it lies far beyond the other data: sample {which}. Such inputs are clipped."
    for operator in network.operators:
        if (operator.loop or operator.kind in _LOOPS) and operator.outputs[0] not in plan.bodies:
            why = (
                "integers would lose too much, or --keep names it" if operator.loop else "its form is unusual"
            )
            yield f"The {operator.kind} {next(filter(None, operator.outputs))!r} stays in float: {why}."
    why = f"one {settings.activations} scale cannot hold it{', or --keep names it' * bool(settings.keep)}"
    for side, names in (("Input", network.given), ("Output", network.results)):
        for index, name in enumerate(names):
            precision = plan.precision(name)
            if network.is_float(name) and precision != settings.activations and not settings.float_io:
                yield f"{side} {index} stays {precision}: {why}."
    if settings.max_loss and lost.agreement and lost.agreement.total * settings.max_loss < 100:
        held = len(split.held_out)
        yield f"{held} held-out samples are too few to show a loss of {settings.max_loss:g} points."
