"""Sorts what the body of a WHILE with a fixed count reads and writes.

What the body gathers by a counter is a sequence that the loop reads. A list that it fills by a counter is a
sequence that the loop writes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite.counting import Known
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo


class Gathered(NamedTuple):
    """Each step takes another part of a tensor that does not change."""

    source: TensorInfo
    axis: int
    places: np.ndarray  # by step


class Filled(NamedTuple):
    """Each step sets another row of a list, until all are set."""

    item: TensorInfo
    places: np.ndarray  # by step


class LoopParts:
    def __init__(self, body: Model, shapes: Sequence[tuple[int, ...]], steps: list[Known]) -> None:
        """`shapes` are those of the values that the loop starts with."""
        self.steps, self.shapes = steps, dict(zip(body.inputs, shapes, strict=True))
        self.makers = {tensor: operator for operator in body.operators for tensor in operator.outputs}
        self.following = dict(zip(body.inputs, body.outputs, strict=True))
        self.constants: dict[TensorInfo, np.ndarray] = {}
        self.sequences: dict[TensorInfo, np.ndarray | Gathered] = {}  # an array has a leading axis of steps
        self.carried: list[TensorInfo] = []
        self._needed: set[OperatorInfo] = set()

        self.changing = [each for each in body.inputs if self.changes(each) and each not in steps[0]]
        self.lists = {each: found for each in self.changing if (found := self._filling(each))}
        items = (item for item, _ in self.lists.values())
        self._need([*items, *(each for each in self.changing if each not in self.lists)])
        if not self.lists.keys().isdisjoint(self.carried):
            raise ModelError("it reads a list while it fills it")
        self.operators = tuple(operator for operator in body.operators if operator in self._needed)

    def changes(self, tensor: TensorInfo) -> bool:
        return self.following[tensor] is not tensor

    def _need(self, tensors: list[TensorInfo]) -> None:
        """Sorts all that `tensors` depend on by how it reaches a step."""
        seen = set()
        for tensor in tensors:
            if tensor in seen:
                continue
            seen.add(tensor)
            if (values := self._counted(tensor)) is not None and tensor in self.steps[0]:
                if (values == values[0]).all():
                    self.constants[tensor] = values[0]
                else:
                    self.sequences[tensor] = values
            elif tensor in self.following:
                self.carried.append(tensor)
                tensors.append(self.following[tensor])
            elif gathered := self._gathered(self.makers.get(tensor)):
                self.sequences[tensor] = gathered
            elif operator := self.makers.get(tensor):
                self._needed.add(operator)
                tensors += filter(None, operator.inputs)

    def _counted(self, tensor: TensorInfo | None) -> np.ndarray | None:
        """A tensor's value at each step, if those are known."""
        if tensor in self.steps[0]:
            return np.stack([known[tensor] for known in self.steps])
        if tensor is None or tensor.data is None or tensor in self.following:
            return None
        return np.broadcast_to(tensor.data, (len(self.steps), *tensor.shape))

    def _gathered(self, operator: OperatorInfo | None) -> Gathered | None:
        if operator is None or operator.name != "GATHER" or "batchDims" in operator.chosen_options:
            return None
        source, indices = operator.inputs
        places = self._counted(indices)
        if source is None or source not in self.following or self.changes(source) or places is None:
            return None
        shape = self.shapes[source]
        axis = range(len(shape))[operator.options("GatherOptions").Axis()]
        is_inside = places.size == len(self.steps) and 0 <= places.min() <= places.max() < shape[axis]
        return Gathered(source, axis, places) if is_inside else None

    def _filling(self, tensor: TensorInfo) -> Filled | None:
        item, places = self._row_set(self.makers.get(self.following[tensor]), tensor)
        shape = self.shapes[tensor]
        if item is None or places is None or item.shape != (1, *shape[1:]):
            return None
        return Filled(item, places[:, 0]) if sorted(places[:, 0]) == list(range(shape[0])) else None

    def _row_set(
        self, operator: OperatorInfo | None, whole: TensorInfo
    ) -> tuple[TensorInfo | None, np.ndarray | None]:
        """The converter's two ways to set a list's item: an update, or a join with what lies around it."""
        if operator is None or len(operator.inputs) != 3:
            return None, None
        before, item, after = operator.inputs
        if operator.name == "DYNAMIC_UPDATE_SLICE" and before is whole:
            return item, self._counted(after)
        if operator.name != "CONCATENATION" or operator.options("ConcatenationOptions").Axis():
            return None, None
        head, tail = self._slice_of(before, whole), self._slice_of(after, whole)
        if not (head and tail) or head[0].any() or tail[0][:, 1:].any():
            return None, None
        takes_the_rest = (head[1][:, 1:] == -1).all() and (tail[1] == -1).all()
        is_around = takes_the_rest and (head[1][:, 0] + 1 == tail[0][:, 0]).all()
        return (item, head[1][:, :1]) if is_around else (None, None)

    def _slice_of(self, part: TensorInfo | None, whole: TensorInfo) -> Sequence[np.ndarray]:
        """The start and size of `part` at each step; nothing if it is no slice of `whole`."""
        cut = self.makers.get(part) if part else None
        if cut is None or cut.name != "SLICE" or cut.inputs[0] is not whole:
            return ()
        start, size = map(self._counted, cut.inputs[1:])
        return () if start is None or size is None else (start, size)
