"""Suggests `--state` where a model's names and shapes make it plain."""

import re
import shlex

from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.passes.feedback import are_alike

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_OF_INPUTS = {"in", "input", "prev", "previous", "past", "old", "init", "initial"}
_OF_OUTPUTS = {"out", "output", "next", "new", "present", "updated", "final", "last", "n"}


def remarks(graph: Graph) -> list[str]:
    """The first input is taken for the signal, whose names and shapes a denoiser's output shares."""
    inputs = list(zip(graph.input_labels, graph.inputs, strict=False))[1:]
    pairs = [
        (source, target)
        for source, output in zip(graph.output_labels, graph.outputs, strict=False)
        for target, port in inputs
        if (source + target).isprintable() and are_alike(output, port) and _follows(source, target)
    ]
    if not pairs or any(len(set(side)) < len(pairs) for side in zip(*pairs, strict=True)):
        return []
    flags = " ".join(f"--state {shlex.quote(f'{source}={target}')}" for source, target in pairs)
    return [f"If each run's input is the run before's output, keep it in place, as state: {flags}"]


def _follows(output: str, port: str) -> bool:
    if re.fullmatch(r"([hc])_?n=\1_?0?", f"{output}={port}"):  # as PyTorch's documents have it
        return True
    stem = _stem(port, _OF_INPUTS)
    return _stem(output, _OF_OUTPUTS) == stem and not all(map(str.isdecimal, stem))


def _stem(label: str, affixes: set[str]) -> list[str]:
    return [word for word in map(str.lower, _WORDS.findall(label)) if word not in affixes]
