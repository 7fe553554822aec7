"""Finds, for every size of arena, the fastest way to cut the layers into stages."""

import sys
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.planning.options import StageOptions
from tvm_cmsis_ext.planning.pricing import Option

MOST_BUDGETS = 512


class Route(NamedTuple):
    """Stages that run every layer once."""

    options: StageOptions
    stages: tuple[Option, ...]
    peak: int
    cycles: float

    @property
    def flash_bytes(self) -> int:
        """The flash of the stages, if no layers shared a routine or a constant."""
        return sum(stage.flash_bytes for stage in self.stages)


def best_routes(options: StageOptions) -> list[Route]:
    """The fastest route for each size of arena."""
    layers = len(options.flow.layers)
    edges, least = list[Option](), [0] + [sys.maxsize] * layers  # the lowest peak up to each layer
    for start in range(layers):
        for edge in options.starting_at(start, floor=min(least[start:])):
            least[edge.stop] = min(least[edge.stop], max(least[start], edge.peak))
            edges.append(edge)
    # Stages that are all as large as the arena may not pack, since each fixes where the next one's input
    # lies. So beside the routes that are best if packing wastes nothing come ones with slack.
    tight, loose = [edge.peak for edge in edges], [edge.peak + edge.slack for edge in edges]
    paths = dict.fromkeys(path for needs in (tight, loose) for path in _shortest_paths(edges, needs, layers))
    return [
        Route(options, path, max((edge.peak for edge in path), default=0), sum(edge.cycles for edge in path))
        for path in paths
    ]


def _shortest_paths(edges: list[Option], needs: list[int], layers: int) -> Iterator[tuple[Option, ...]]:
    """For many budgets at once, the path of lowest price among the edges whose need is within it."""
    budgets = _budgets(edges, needs, layers)
    prices = np.full((layers + 1, len(budgets)), np.inf)
    prices[0] = 0
    last_edge = np.zeros(prices.shape, int)
    for (start, stop), group in groupby(range(len(edges)), lambda at: (edges[at].start, edges[at].stop)):
        numbers = list(group)
        own = np.array([(needs[number], edges[number].cost().price) for number in numbers])
        through = prices[start] + np.where(own[:, :1] <= budgets, own[:, 1:], np.inf)
        is_better = (lowest := through.min(axis=0)) < prices[stop]
        np.copyto(prices[stop], lowest, where=is_better)
        np.copyto(last_edge[stop], numbers[0] + through.argmin(axis=0), where=is_better)

    is_cheaper_than_the_last = np.diff(prices[layers], prepend=np.inf) != 0
    for budget in np.flatnonzero(is_cheaper_than_the_last):
        path, stop = [], layers
        while stop:
            path.append(edges[last_edge[stop, budget]])
            stop = path[-1].start
        yield tuple(path[::-1])


def _budgets(edges: list[Option], needs: list[int], layers: int) -> np.ndarray:
    """The budgets worth trying, from the least that any path is within."""
    least = [0] + [sys.maxsize] * layers
    for edge, need in zip(edges, needs, strict=True):
        least[edge.stop] = min(least[edge.stop], max(least[edge.start], need))
    budgets = np.unique([least[layers], *(need for need in needs if need > least[layers])])
    return budgets[np.linspace(0, len(budgets) - 1, min(len(budgets), MOST_BUDGETS)).round().astype(int)]
