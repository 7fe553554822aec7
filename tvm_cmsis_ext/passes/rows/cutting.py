"""Replaces each layer with the pieces of it that a run computes."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from tvm_cmsis_ext.layers import Concatenate, Graph, Layer, Slice, State, Tensor
from tvm_cmsis_ext.layers.rows import Axis
from tvm_cmsis_ext.layers.stream import LatestFrames
from tvm_cmsis_ext.passes.rows.axes import places
from tvm_cmsis_ext.passes.rows.demand import Cut, Want, cuts_of, wants_of
from tvm_cmsis_ext.passes.rows.silence import Silence
from tvm_cmsis_ext.passes.views import remove_reshapes


def remove_unread_rows(graph: Graph) -> Graph:
    """Pushes each slice up through the layers that make its input."""
    return with_cuts(graph, cuts_of(graph, {}, 0))


def with_cuts(graph: Graph, cuts: Mapping[Layer, Cut | None], moving: Collection[str] = ()) -> Graph:
    cutter = _Cutter(Silence(graph, moving))
    for layer in graph.layers:
        if layer in cuts:
            cutter.add(layer, cuts[layer])
    outputs = tuple(cutter.fetched(Want(tensor)) for tensor in graph.outputs)
    states = [replace(state, next=cutter.fetched(Want(state.next))) for state in graph.states]
    cut = replace(graph, layers=tuple(cutter.layers), outputs=outputs, states=(*states, *cutter.states))
    return remove_reshapes(cut)


class _Piece(NamedTuple):
    rows: range
    tensor: Tensor


class _Cutter:
    def __init__(self, silence: Silence) -> None:
        self.layers: list[Layer] = []
        self.states: list[State] = []
        self._silence = silence
        self._pieces: dict[str, tuple[Axis, list[_Piece]]] = {}  # of each buffer that is no longer whole

    def add(self, layer: Layer, cut: Cut | None) -> None:
        if cut is None or self._changes_nothing(layer, cut):
            self.layers.append(replace(layer, inputs=tuple(self.fetched(Want(t)) for t in layer.inputs)))
            return
        pieces = [_Piece(rows, self._computed(layer, cut.axis, rows)) for rows in cut.computed]
        self._pieces[layer.output.name] = cut.axis, pieces
        if cut.kept:
            pieces.append(_Piece(cut.kept, self._history(layer, cut)))

    def fetched(self, want: Want) -> Tensor:
        """A tensor of just the wanted rows, in the reader's view."""
        view, axis, rows = want
        if view.name not in self._pieces:
            return self._sliced(axis, rows) if axis else view
        own, _ = self._pieces[view.name]
        holding = want.within(own)
        gathered = self._gathered(own, holding)
        if axis is None:
            return replace(view, name=gathered.name, data=gathered.reshaped(view.shape).data)
        if (axis.outer, axis.inner) == (own.outer, own.inner):
            return replace(axis.resized(len(rows), "view"), name=gathered.name)
        count = gathered.size // (axis.outer * axis.inner)
        first = holding.start * own.inner // axis.inner
        part = Axis(replace(axis.resized(count, "view"), name=gathered.name), axis.number)
        return self._sliced(part, places(rows, range(first, first + count)))

    def _changes_nothing(self, layer: Layer, cut: Cut) -> bool:
        is_whole = cut.computed == [cut.axis.rows] and not isinstance(layer, LatestFrames)
        return is_whole and not any(tensor.name in self._pieces for tensor in layer.inputs)

    def _computed(self, layer: Layer, axis: Axis, rows: range) -> Tensor:
        if isinstance(layer, LatestFrames):
            return layer.input
        inputs = tuple(map(self.fetched, wants_of(layer, axis.number, rows)))
        return self._emit(layer.piece(axis.number, rows, inputs, axis.resized(len(rows), "piece")))

    def _history(self, layer: Layer, cut: Cut) -> Tensor:
        axis, old = cut.axis, cut.kept[: -len(cut.new)]
        state = axis.resized(len(old), "before")
        rows = self._joined(axis, [state, self._gathered(axis, cut.new)], len(cut.kept))
        later = self._sliced(Axis(rows, axis.number), range(len(cut.new), len(cut.kept)))
        self.states.append(
            State(state, later, self._silence.of(layer.output).take(old, axis.number), layer.label)
        )
        return rows

    def _gathered(self, axis: Axis, rows: range) -> Tensor:
        _, pieces = self._pieces[axis.tensor.name]
        parts = []
        for piece, run in _runs(rows, pieces):
            parts.append(self._sliced(Axis(piece.tensor, axis.number), places(run, piece.rows)))
        tensor = self._joined(axis, parts, len(rows)) if len(parts) > 1 else parts[0]
        pieces.append(_Piece(rows, tensor))  # for the next reader
        return tensor

    def _sliced(self, axis: Axis, rows: range) -> Tensor:
        if rows == axis.rows:
            return axis.tensor
        output = axis.resized(len(rows), "rows")
        if axis.tensor.data is not None:
            return replace(output, data=axis.tensor.data.reshape(axis.tensor.shape).take(rows, axis.number))
        return self._emit(Slice(inputs=(axis.tensor,), output=output, ranges=axis.ranges(rows)))

    def _joined(self, axis: Axis, parts: list[Tensor], count: int) -> Tensor:
        return self._emit(
            Concatenate(inputs=tuple(parts), output=axis.resized(count, "joined"), axis=axis.number)
        )

    def _emit(self, layer: Layer) -> Tensor:
        self.layers.append(layer)
        return layer.output


def _runs(rows: range, pieces: list[_Piece]) -> Iterator[tuple[_Piece, range]]:
    """Takes `rows` in order, each time from the piece that has the most of the next ones, and no others."""
    while rows:
        runs = [rows[: len(list(takewhile(piece.rows.__contains__, rows)))] for piece in pieces]
        piece, run = max(zip(pieces, runs, strict=True), key=lambda pair: (len(pair[1]), -len(pair[0].rows)))
        yield piece, run
        rows = rows[len(run) :]
