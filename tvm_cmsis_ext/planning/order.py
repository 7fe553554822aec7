"""Orders the layers of a branching graph so that fewer bytes are alive at once."""

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import NamedTuple

from tvm_cmsis_ext.layers import Graph, Layer

BEAM_WIDTH = 12  # partial orders kept, and ready layers tried after each
_WORTHWHILE_SHARE = 0.98  # a second order doubles the time that planning takes


class _Prefix(NamedTuple):
    """The start of an order."""

    peak: int
    alive: int
    total: int  # of the bytes that are alive during each layer: the less, the more room for scratch
    done: int  # one bit a layer
    newest: int = -1
    earlier: "_Prefix | None" = None


class _Orders:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        position = {layer: index for index, layer in enumerate(graph.layers)}
        readers = {name: sorted({position[r] for r in layers}) for name, layers in graph.consumers.items()}
        masks = {name: _mask(indices) for name, indices in readers.items() if name not in graph.output_names}
        self.readers = [
            sorted({r for t in layer.outputs for r in readers.get(t.name, [])}) for layer in graph.layers
        ]
        self.sources = [
            _mask({position[graph.producers[t.name]] for t in layer.inputs if t.name in graph.producers})
            for layer in graph.layers
        ]
        self.operands = [  # of each layer: the readers and the bytes of each input that it may free
            list(
                {
                    t.name: (masks[t.name], t.nbytes)
                    for t in layer.inputs
                    if t.data is None and t.name in masks
                }.values()
            )
            for layer in graph.layers
        ]
        self.sizes = [sum(tensor.nbytes for tensor in layer.outputs) for layer in graph.layers]
        alive = sum(tensor.nbytes for tensor in graph.whole_inputs)
        self.empty = _Prefix(alive, alive, 0, 0)

    def extended(self, prefix: _Prefix, index: int) -> _Prefix:
        done, alive = prefix.done | 1 << index, prefix.alive + self.sizes[index]
        freed = sum(size for readers, size in self.operands[index] if done & readers == readers)
        return _Prefix(max(prefix.peak, alive), alive - freed, prefix.total + alive, done, index, prefix)

    def given(self) -> _Prefix:
        return reduce(self.extended, range(len(self.graph.layers)), self.empty)

    def best(self) -> _Prefix:
        beam, ready = [self.empty], {0: [index for index, needs in enumerate(self.sources) if not needs]}
        for _ in self.graph.layers:
            longer = [
                self.extended(prefix, index) for prefix in beam for index in ready[prefix.done][:BEAM_WIDTH]
            ]
            distinct: dict[int, _Prefix] = {}
            for prefix in sorted(longer, key=lambda prefix: prefix[:3]):
                distinct.setdefault(prefix.done, prefix)
            beam = list(distinct.values())[:BEAM_WIDTH]
            ready = {new.done: self._ready(new, ready[new.done ^ 1 << new.newest]) for new in beam}
        return beam[0]

    def _ready(self, prefix: _Prefix, before: list[int]) -> list[int]:
        """The newly enabled come first, so that chains stay together and can be streamed."""
        enabled = [r for r in self.readers[prefix.newest] if prefix.done & self.sources[r] == self.sources[r]]
        place = before.index(prefix.newest)
        return enabled + before[:place] + before[place + 1 :]


def _mask(indices: Iterable[int]) -> int:
    return sum(1 << index for index in indices)


def _backwards(prefix: _Prefix) -> Iterator[int]:
    while prefix.earlier is not None:
        yield prefix.newest
        prefix = prefix.earlier


def whole_peak(graph: Graph) -> int:
    """The most bytes that are alive at once in the graph's own order, if every tensor is whole."""
    return _Orders(graph).given().peak


def leaner_order(graph: Graph) -> tuple[Layer, ...] | None:
    """An order that keeps fewer bytes of whole tensors alive than the graph's own, if one is found."""
    orders = _Orders(graph)
    best, given = orders.best(), orders.given()
    if best.peak >= given.peak and (best.peak > given.peak or best.total > _WORTHWHILE_SHARE * given.total):
        return None
    return tuple(graph.layers[index] for index in _backwards(best))[::-1]
