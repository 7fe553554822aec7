"""Assertions on what was offloaded, and on what the generated code computes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tvm_cmsis_ext import api, frontend
from tvm_cmsis_ext.checking.tflm import interpret
from tvm_cmsis_ext.data import samples
from tvm_cmsis_ext.layers import Fallback
from tvm_cmsis_ext.testing.flatbuffer import load_bytes


def assert_offloaded(mod: Any, layers: Sequence[str], left: Sequence[str] = ()) -> None:
    """Asserts, in order, the layers that a module's offloaded operators become and the operators left to TVM.

    assert_offloaded(mod, ["Conv2D", "Softmax"], left=["exp"])
    """
    lowered = frontend.lower(mod).layers
    offloaded = [type(layer).__name__ for layer in lowered if not isinstance(layer, Fallback)]
    fallbacks = [layer for layer in lowered if isinstance(layer, Fallback)]
    if offloaded != list(layers) or [layer.operators[0] for layer in fallbacks] != list(left):
        reasons = "".join(f"\n  {layer.operators[0]} stays in TVM: {layer.reason}" for layer in fallbacks)
        raise AssertionError(
            f"expected {list(layers)}, leaving {list(left)}, but offloaded {offloaded}{reasons}"
        )


def assert_outputs(
    mod: Any,
    inputs: Sequence[np.ndarray],
    expected: Sequence[np.ndarray],
    cpu: str = "host",
    tolerance: float = 0,
    **options: Any,
) -> api.Run:
    """Runs a module or a model file on a target, and compares its outputs. `options` are those of `run`."""
    run = api.run(mod, cpu, list(inputs), **{"profile": False, **options})
    for index, (actual, wanted) in enumerate(zip(run.outputs, expected, strict=True)):
        message = f"output {index} on {cpu}"
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=tolerance, err_msg=message, strict=True)
    return run


def assert_matches_tflm(
    model: bytes, cpu: str = "host", count: int = 3, seed: int = 0, tolerance: float = 0, **options: Any
) -> api.Run:
    """Asserts that a .tflite file's outputs on a target are TFLM's, for `count` seeded inputs."""
    mod = load_bytes(model)
    inputs = samples.seeded(frontend.lower(mod), count, seed).arrays
    return assert_outputs(mod, inputs, interpret(model, inputs), cpu, tolerance, **options)
