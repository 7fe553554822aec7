"""What a self-test needs: samples, their outputs, and how far a right result may be from them."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Dequantize, Graph
from tvm_cmsis_ext.planning.placement import Plan

_FLOAT_TOLERANCE = 1e-3  # of an output's largest magnitude
_STATEFUL_SAMPLES = 5  # each costs flash; a prime, so that no stride or period of a model's falls in step
_FEWEST_WARM_UPS = 30


class Example(NamedTuple):
    """A self-test's samples, which runs take in turn, and the outputs of the round after the warm-ups."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]
    warm_ups: int


def sequence_for(state_bytes: int, runs_to_fill: int) -> tuple[int, int]:
    """How many samples and warm-up runs a self-test has. One run would leave most of a state untested."""
    if not state_bytes:
        return 1, 0
    rounds = -(-max(runs_to_fill, _FEWEST_WARM_UPS) // _STATEFUL_SAMPLES)
    return _STATEFUL_SAMPLES, rounds * _STATEFUL_SAMPLES


def tolerances(graph: Graph, example: Example) -> list[float]:
    """How far each output may be off: 0 for integer models, but the order of float sums differs by core."""
    rounds = any(
        np.dtype(layer.output.dtype).kind == "f" and not isinstance(layer, Dequantize)
        for layer in graph.layers
    )

    def tolerance(values: np.ndarray, is_quantized: bool) -> float:
        if values.dtype.name not in ("float32", "float64"):
            return int(is_quantized)
        return _FLOAT_TOLERANCE * float(np.abs(values[np.isfinite(values)]).max(initial=0))

    return [
        tolerance(values, bool(tensor.quantization)) if rounds else 0
        for tensor, values in zip(graph.outputs, example.outputs, strict=True)
    ]


def build_id(plan: Plan) -> str:
    """Tells whether a board's log is of the same kernels and plan, under whatever name."""
    facts = [
        (kernel.cpu.name, kernel.name, kernel.layer.output.shape, kernel.code_bytes, stage.calls(member))
        for stage in plan.stages
        for member, kernel in enumerate(stage.kernels)
    ]
    return f"{zlib.crc32(repr([plan.arena_bytes, facts]).encode()):08x}"
