"""Makes each buffer that a model changes an input and an output, since ONNX has no variables."""

from collections.abc import Sequence
from typing import Any

import torch


class Unbuffered(torch.nn.Module):
    """Takes the model's inputs and then the buffers, and gives its outputs and then their next values."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, inputs: tuple[Any, ...], values: list[torch.Tensor]) -> tuple[Any, list[torch.Tensor]]:
        buffers = {name: each.clone() for name, each in zip(self.names, values, strict=True)}
        outputs = torch.func.functional_call(self.model, buffers, inputs)
        return outputs, list(buffers.values())
