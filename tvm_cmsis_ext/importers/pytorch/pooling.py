"""Adaptive average pooling in ONNX.

Where windows differ in size, the exporter would gather and mask their cells, and add them up one by one. Once
quantized, each of those additions is a layer, and rounds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnxscript import ir
from onnxscript import opset21 as op


def adaptive_average(self: Any, output_size: Sequence[int]) -> Any:
    """Adaptive average pooling, with parameters named as in aten.adaptive_avg_pool2d."""
    rank = len(self.shape)
    if list(output_size) == [1, 1]:
        return op.ReduceMean(self, [rank - 2, rank - 1])
    images, axes = self, list(zip(self.shape[-2:], output_size, strict=True))
    if rank == 4 and not any(length % count for length, count in axes):
        window = [length // count for length, count in axes]
        return op.AveragePool(images, kernel_shape=window, strides=window)
    for length, count in reversed(axes):
        if length != count:
            shares = op.Constant(value=ir.tensor(_shares(length, count)))
            images = op.MatMul(images, shares)
        images = op.Transpose(images, perm=[*range(rank - 2), rank - 1, rank - 2])
    return images


def _shares(length: int, count: int) -> np.ndarray:
    """What each input adds to each output. An output's shares are equal, so int8 holds them exactly."""
    places, outputs = np.arange(length)[:, None], np.arange(count)
    inside = (places >= outputs * length // count) & (places * count < (outputs + 1) * length)
    return (inside / inside.sum(axis=0)).astype(np.float32)


TRANSLATIONS = {torch.ops.aten.adaptive_avg_pool2d.default: adaptive_average}
