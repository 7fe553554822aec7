"""A WHILE with a fixed count, as one loop over its body.

What the body gathers by a counter becomes a sequence that the loop reads. A list that it fills by a counter
becomes a sequence that the loop writes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from tvm import relax
from tvm.relax import op

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.tflite import counting
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, TensorInfo
from tvm_cmsis_ext.importers.tflite.node import Node
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.relax.expressions import array_of, constant, shape_of
from tvm_cmsis_ext.relax.loops import Values, emit_loop

Convert = Callable[[Model, Values], Values]  # a graph's outputs, from its inputs


def while_loop(node: Node, model: Model, convert: Convert) -> list[relax.Expr]:
    options = node.operator.options("WhileOptions")
    condition, body = model.called(options.CondSubgraphIndex()), model.called(options.BodySubgraphIndex())
    first = [node.input(position) for position in range(len(node.operator.inputs))]
    if {len(first)} != set(map(len, (condition.inputs, body.inputs, body.outputs, node.operator.outputs))):
        raise ModelError("its subgraphs do not take and give the values that it carries")
    if any(each.name in ("VAR_HANDLE", "CALL_ONCE") for each in (*condition.operators, *body.operators)):
        raise ModelError("it uses variables; read them before the loop, and assign them after it")
    *steps, last = counting.count(condition, body, list(map(array_of, first)))
    if not steps:
        return first
    results = _Body(body, dict(zip(body.inputs, first, strict=True)), steps).emit(convert)
    return [constant(last[each]) if each in last else results[each] for each in body.inputs]


class _Body:
    def __init__(
        self, graph: Model, first: dict[TensorInfo, relax.Expr], steps: list[counting.Known]
    ) -> None:
        self.graph, self.first, self.steps = graph, first, steps
        self.makers = {tensor: operator for operator in graph.operators for tensor in operator.outputs}
        self.following = dict(zip(graph.inputs, graph.outputs, strict=True))
        self.constants: dict[TensorInfo, relax.Expr] = {}
        self.sequences: dict[TensorInfo, relax.Expr] = {}
        self.carried: list[TensorInfo] = []
        self.operators: set[OperatorInfo] = set()

    def emit(self, convert: Convert) -> dict[TensorInfo, relax.Expr]:
        """The last value of each input that is no counter."""
        changing = [each for each in self.graph.inputs if self._changes(each) and each not in self.steps[0]]
        lists = {each: found for each in changing if (found := self._filling(each))}
        self._need([*(item for item, _ in lists.values()), *(each for each in changing if each not in lists)])
        if not changing:
            return self.first
        if not lists.keys().isdisjoint(self.carried):
            raise ModelError("it reads a list while it fills it")
        reduced = replace(
            self.graph,
            inputs=(*self.sequences, *self.carried, *self.constants),
            outputs=(*(item for item, _ in lists.values()), *(self.following[each] for each in self.carried)),
            operators=tuple(operator for operator in self.graph.operators if operator in self.operators),
        )

        def step(elements: Values, states: Values) -> tuple[Values, Values]:
            outputs = convert(reduced, [*elements, *states, *self.constants.values()])
            return outputs[: len(lists)], outputs[len(lists) :]

        sequences, carried = list(self.sequences.values()), [self.first[each] for each in self.carried]
        written, finals = emit_loop(step, len(self.steps), sequences, carried, Rounding.TFLM)
        filled = {
            each: _taken(op.reshape(items, shape_of(self.first[each])), np.argsort(places), 0)
            for (each, (_, places)), items in zip(lists.items(), written, strict=True)
        }
        return self.first | dict(zip(self.carried, finals, strict=True)) | filled

    def _changes(self, tensor: TensorInfo) -> bool:
        return self.following[tensor] is not tensor

    def _need(self, tensors: list[TensorInfo]) -> None:
        """Sorts all that `tensors` depend on by how it reaches a step."""
        seen = set()
        for tensor in tensors:
            if tensor in seen:
                continue
            seen.add(tensor)
            if tensor in self.following and not self._changes(tensor) and tensor in self.steps[0]:
                self.constants[tensor] = self.first[tensor]
            elif (values := self._counted(tensor)) is not None and tensor in self.steps[0]:
                if (values == values[0]).all():
                    self.constants[tensor] = constant(values[0])
                else:
                    self.sequences[tensor] = constant(values)
            elif tensor in self.following:
                self.carried.append(tensor)
                tensors.append(self.following[tensor])
            elif (sequence := self._gathered(self.makers.get(tensor))) is not None:
                self.sequences[tensor] = sequence
            elif operator := self.makers.get(tensor):
                self.operators.add(operator)
                tensors += filter(None, operator.inputs)

    def _counted(self, tensor: TensorInfo | None) -> np.ndarray | None:
        """Its value at each step, if those are known."""
        if tensor in self.steps[0]:
            return np.stack([known[tensor] for known in self.steps])
        if tensor is None or tensor.data is None or tensor in self.following:
            return None
        return np.broadcast_to(tensor.data, (len(self.steps), *tensor.shape))

    def _gathered(self, operator: OperatorInfo | None) -> relax.Expr | None:
        """All that a GATHER by a counter takes, one step after another."""
        if operator is None or operator.name != "GATHER" or "batchDims" in operator.chosen_options:
            return None
        source, indices = operator.inputs
        places = self._counted(indices)
        if source is None or source not in self.following or self._changes(source) or places is None:
            return None
        whole, shape = self.first[source], shape_of(self.first[source])
        axis = range(len(shape))[operator.options("GatherOptions").Axis()]
        if places.size != len(self.steps) or not 0 <= places.min() <= places.max() < shape[axis]:
            return None
        taken = _taken(whole, places.ravel(), axis)
        if np.prod(shape[:axis]) > 1:
            taken = op.permute_dims(taken, [axis, *(other for other in range(len(shape)) if other != axis)])
        return op.reshape(taken, (len(places), *shape[:axis], *places.shape[1:], *shape[axis + 1 :]))

    def _filling(self, tensor: TensorInfo) -> tuple[TensorInfo, np.ndarray] | None:
        """If each step sets another row of it, until all are set: what they are set to, and in what order."""
        item, places = self._row_set(self.makers.get(self.following[tensor]), tensor)
        shape = shape_of(self.first[tensor])
        if item is None or places is None or places[:, 1:].any() or np.prod(item.shape) != np.prod(shape[1:]):
            return None
        return (item, places[:, 0]) if sorted(places[:, 0]) == list(range(shape[0])) else None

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
        """Its start and size at each step; nothing if it is no such slice."""
        cut = self.makers.get(part) if part else None
        if cut is None or cut.name != "SLICE" or cut.inputs[0] is not whole:
            return ()
        start, size = map(self._counted, cut.inputs[1:])
        return () if start is None or size is None else (start, size)


def _taken(whole: relax.Expr, places: np.ndarray, axis: int) -> relax.Expr:
    """As `take`, but by a slice where the places are evenly spaced."""
    whole = relax.BlockBuilder.current().normalize(whole)
    if (values := array_of(whole)) is not None:
        return constant(values.take(places, axis))
    length, start, gaps = shape_of(whole)[axis], int(places[0]), set(np.diff(places).tolist()) or {1}
    if len(gaps) > 1 or not (gap := gaps.pop()):
        return op.take(whole, constant(places.astype(np.int32)), axis)
    if (gap, len(places)) == (1, length):
        return whole
    stop = int(places[-1]) + int(np.sign(gap))
    return op.strided_slice(whole, [axis], [start], [stop if stop >= 0 else -length - 1], [gap])
