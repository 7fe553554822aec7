"""The facts of a quantized model, as the plain data that --json prints."""

from collections import Counter

from tvm_cmsis_ext.quantizing import Quantized
from tvm_cmsis_ext.quantizing.loss import LayerLoss
from tvm_cmsis_ext.quantizing.noise import decibels
from tvm_cmsis_ext.reports.summary import QUANTIZE_ADVICE, Summary, finite_or_none, of_graph, of_score


def of_quantized(result: Quantized) -> Summary:
    summary, program = of_graph(result.graph), result.program
    for facts, ratio, noise in zip(summary["outputs"], result.signal_to_noise, result.noises, strict=True):
        facts["signal_to_noise_db"] = finite_or_none(ratio)
        facts["worst_channel_db"] = finite_or_none(decibels(noise.worst_channel))
        facts["typical_sample_db"] = finite_or_none(decibels(noise.typical_sample))
    scores = {name: getattr(result, name) for name in ("agreement", "float_accuracy", "accuracy")}
    advice = [each for each in summary["advice"] if each != QUANTIZE_ADVICE]
    return summary | {
        "file": str(result.path),
        "runtime": result.runtime,
        **result.settings._asdict(),
        "samples": result.samples,
        "calibration_samples": result.calibration_samples,
        "held_out_samples": result.held_out_samples,
        **{name: of_score(score) for name, score in scores.items() if score},
        "cpu": program.cpu.name,
        "part": program.cpu.part.name,
        "estimated_cycles": program.estimated_cycles,
        "ram_bytes": program.ram_bytes,
        "estimated_flash_bytes": program.flash_bytes,
        "losses": list(map(_loss_facts, result.layers)),
        "noise_by_layer": list(map(_loss_facts, result.layers_in_order)),
        "advice": advice + _other_types(result) + result.notes,
    }


def _loss_facts(loss: LayerLoss) -> Summary:
    return {
        "operator": loss.operator,
        "name": loss.label,
        "precision": loss.precision,
        "weights": loss.weights,
        "before_db": finite_or_none(loss.before),
        "after_db": finite_or_none(loss.after),
        "at_outputs_db": finite_or_none(loss.at_outputs),
    }


def _other_types(result: Quantized) -> list[str]:
    layers, settings = result.layers_in_order, result.settings
    results = Counter(each.precision for each in layers if each.precision != settings.activations)
    weights = Counter(each.weights for each in layers if each.weights not in (None, settings.weights))
    counts = [f"{count} {dtype} result{'s' * (count > 1)}" for dtype, count in results.items()]
    counts += [f"{count} layer{'s' * (count > 1)} with {dtype} weights" for dtype, count in weights.items()]
    return [f"In other types: {', '.join(counts)}. --report shows which."] if counts else []
