"""Orders the layers of a branching graph so that fewer bytes are alive at once."""

from collections.abc import Iterator
from typing import NamedTuple

from tvm_cmsis_ext.layers import Graph, Layer

BEAM_WIDTH = 12  # partial orders kept, and ready layers tried after each


class _Prefix(NamedTuple):
    """The start of an order."""

    peak: int
    alive: int
    done: int  # one bit a layer
    ready: tuple[int, ...]
    newest: int = -1
    earlier: "_Prefix | None" = None


class _Orders:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        position = {layer: index for index, layer in enumerate(graph.layers)}
        self.readers = {name: [position[r] for r in readers] for name, readers in graph.consumers.items()}
        self.sources = [
            {position[graph.producers[t.name]] for t in layer.inputs if t.name in graph.producers}
            for layer in graph.layers
        ]
        alive = sum(tensor.nbytes for tensor in graph.inputs)
        self.empty = _Prefix(alive, alive, 0, tuple(i for i, needs in enumerate(self.sources) if not needs))

    def extended(self, prefix: _Prefix, index: int) -> _Prefix:
        layer, done = self.graph.layers[index], prefix.done | 1 << index
        freed = sum(
            size
            for name, size in {t.name: t.nbytes for t in layer.inputs if t.data is None}.items()
            if name not in self.graph.output_names and all(done >> r & 1 for r in self.readers[name])
        )
        readers = self.readers.get(layer.output.name, ())
        enabled = [r for r in readers if all(done >> source & 1 for source in self.sources[r])]
        # The newly enabled come first, so that chains stay together and can be streamed.
        ready = (*enabled, *(other for other in prefix.ready if other != index))
        alive = prefix.alive + layer.output.nbytes
        return _Prefix(max(prefix.peak, alive), alive - freed, done, ready, index, prefix)

    def given(self) -> _Prefix:
        prefix = self.empty
        for index in range(len(self.graph.layers)):
            prefix = self.extended(prefix, index)
        return prefix

    def best(self) -> _Prefix:
        beam = [self.empty]
        for _ in self.graph.layers:
            longer = [self.extended(prefix, index) for prefix in beam for index in prefix.ready[:BEAM_WIDTH]]
            distinct: dict[int, _Prefix] = {}
            for prefix in sorted(longer, key=lambda prefix: (prefix.peak, prefix.alive)):
                distinct.setdefault(prefix.done, prefix)
            beam = list(distinct.values())[:BEAM_WIDTH]
        return beam[0]


def _backwards(prefix: _Prefix) -> Iterator[int]:
    while prefix.earlier is not None:
        yield prefix.newest
        prefix = prefix.earlier


def leaner_order(graph: Graph) -> tuple[Layer, ...] | None:
    """An order whose peak of whole tensors is lower than that of the graph's own, if one is found."""
    orders = _Orders(graph)
    best = orders.best()
    if best.peak >= orders.given().peak:
        return None
    return tuple(graph.layers[index] for index in _backwards(best))[::-1]
