"""Chooses the reference for a format, and finds the first layer that differs from it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.checking.difference import CannotRun, Comparison, Difference, Samples, Tensors
from tvm_cmsis_ext.layers import Graph, Reshape, Transpose

# Given samples, what the last made of each layer that the model file also has, by label.
Tracer = Callable[[Sequence[np.ndarray]], Tensors]


class Reference(NamedTuple):
    title: str
    module: str  # imported only when it is needed
    substitute: "Reference | None" = None  # for a model that it cannot run

    def comparisons(self, path: Path, samples: Samples) -> Iterator[Comparison]:
        """A comparison for each sample, as consecutive runs. Each holds until the next is asked for."""
        return import_module(self.module).comparisons(path, samples)


REFERENCES = {
    "TFLite": Reference(
        "TensorFlow Lite Micro",
        "tvm_cmsis_ext.checking.tflm",
        Reference(
            "TensorFlow Lite Micro (with LiteRT's reference kernels for what it lacks)",
            "tvm_cmsis_ext.checking.stepwise",
        ),
    ),
    "ONNX": Reference("onnxruntime", "tvm_cmsis_ext.checking.onnx"),
    "NNEF": Reference("the NNEF interpreter", "tvm_cmsis_ext.checking.nnef"),
}


@dataclass(frozen=True)
class Check:
    reference: str
    samples: int
    largest_error: float  # of any output
    failed_sample: int | None = None  # the first
    first_difference: Difference | None = None  # in that sample, in the order that layers run
    constant_outputs: tuple[int, ...] = ()  # the same in each of several samples, so hardly checked
    judged_by_layer: int = 0  # the samples whose outputs differ by more than is allowed, though no layer does

    @property
    def passed(self) -> bool:
        return self.first_difference is None


def check_outputs(
    reference: Reference,
    path: Path,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    trace: Tracer,
) -> Check:
    """A sample whose outputs differ is judged again layer by layer. That finds the first wrong layer,
    and for a runtime that computes in float it tells a fault from roundings that have added up."""
    samples, largest, judged = len(outputs[0]), 0.0, 0
    comparisons = reference.comparisons(path, ([values[n, ...] for values in inputs] for n in range(samples)))
    try:
        for sample, compare in enumerate(comparisons):
            computed = [values[sample] for values in outputs]
            differences = compare(computed, {})
            largest = float(np.max([largest, *(difference.error for difference in differences)]))
            if any(difference.exceeded for difference in differences):
                by_layer = compare(computed, trace([values[: sample + 1] for values in inputs]))
                if first := next((difference for difference in by_layer if difference.exceeded), None):
                    return Check(reference.title, samples, largest, sample, first)
                judged += 1
    except CannotRun:
        if reference.substitute is None:
            raise
        return check_outputs(reference.substitute, path, inputs, outputs, trace)
    return Check(
        reference.title, samples, largest, constant_outputs=_constant(outputs), judged_by_layer=judged
    )


def partial_results(graph: Graph) -> set[str]:
    """The tensors on the way to one of the file's. All the layers of an operator share its label, but only
    the last gives its result, perhaps before a reshape or a transpose."""
    whole = {layer.label: layer.output.name for layer in graph.layers}
    partial = set()
    for layer in reversed(graph.layers):
        if layer.output.name != whole[layer.label]:
            partial.add(layer.output.name)
        elif isinstance(layer, Reshape | Transpose):
            whole[layer.label] = layer.input.name
    return partial


def _constant(outputs: Sequence[np.ndarray]) -> tuple[int, ...]:
    return tuple(
        index
        for index, values in enumerate(outputs)
        if len(values) > 1 and np.array_equal(values[1:], values[:-1], equal_nan=True)
    )
