"""Concatenations and slices that copy nothing, because one tensor lies inside another."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tvm_cmsis_ext.layers import Concatenate, Layer, Slice, State, Tensor
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.state import STATE_BUFFER, state_offsets


class Home(NamedTuple):
    """Where a tensor lies: `offset` bytes into the buffer of the tensor named `buffer`."""

    buffer: str
    offset: int = 0


class NoCopy(Kernel[Layer]):
    """Stands for a layer whose output is already in place."""

    name = "no_copy"
    takes_row_ranges = False
    call_depth = 1

    def cycles(self, rows: int) -> float:
        return 0

    def write(self, unit: Unit) -> str:
        return "/* The output is already in place. */\n(void)input0, (void)output;"


class Nesting:
    """The tensors that lie inside others, and the layers that this leaves with nothing to do."""

    def __init__(self, layers: Iterable[Layer] = (), states: Sequence[State] = ()) -> None:
        self._parents = {
            tensor.name: Home(STATE_BUFFER, offset)
            for state, offset in zip(states, state_offsets(states)[0], strict=True)
            for tensor in (state.tensor, state.next)
        }
        old, new = {state.tensor.name for state in states}, {state.next.name for state in states}
        self.idle_layers: set[Layer] = set()
        for layer in layers:
            # What lay inside a state would be read too late, or written too early.
            changes_state = layer.output.name in new or any(tensor.name in old for tensor in layer.inputs)
            if not changes_state and (parts := _parts(layer)) and self._can_nest(parts):
                self._parents.update((part.name, home) for part, home in parts)
                self.idle_layers.add(layer)

    def home(self, name: str) -> Home:
        offset = 0
        while parent := self._parents.get(name):
            name, offset = parent.buffer, offset + parent.offset
        return Home(name, offset)

    @property
    def shared_buffers(self) -> set[str]:
        return {self.home(name).buffer for name in self._parents}

    def _can_nest(self, parts: list[tuple[Tensor, Home]]) -> bool:
        return len({part.name for part, _ in parts}) == len(parts) and all(
            part.name not in self._parents and home.offset % 4 == 0 for part, home in parts
        )


def _parts(layer: Layer) -> list[tuple[Tensor, Home]]:
    """The tensors of `layer` that are unbroken runs of bytes of another of its tensors."""
    if any(tensor.data is not None for tensor in layer.inputs):
        return []
    if isinstance(layer, Concatenate) and math.prod(layer.output.shape[: layer.axis]) == 1:
        offsets = accumulate((part.nbytes for part in layer.inputs), initial=0)
        return [(part, Home(layer.output.name, at)) for part, at in zip(layer.inputs, offsets, strict=False)]
    if isinstance(layer, Slice):
        # From the last axis: the bytes between two of its cells, and those of the slice so far.
        offset, stride, run = 0, layer.input.itemsize, layer.input.itemsize
        for taken, length in zip(layer.ranges[::-1], layer.input.shape[::-1], strict=True):
            if len(taken) > 1 and taken.step * stride != run:
                return []
            offset += taken[0] * stride
            stride, run = stride * length, run * len(taken)
        return [(layer.output, Home(layer.input.name, offset))]
    return []
