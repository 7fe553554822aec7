"""Finds, for every size of arena, the fastest way to cut the layers into stages."""

from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.planning.options import Option, Options

MOST_BUDGETS = 512


class Route(NamedTuple):
    """Stages that run every layer once."""

    options: Options
    stages: tuple[Option, ...]
    peak: int
    cycles: float


def best_routes(options: Options) -> list[Route]:
    """The routes that no other beats in both peak and cycles: shortest paths, for many budgets at once."""
    layers = len(options.flow.layers)
    edges = [option for start in range(layers) for option in options.starting_at(start)]
    budgets = _budgets(edges, layers)
    cycles = np.full((layers + 1, len(budgets)), np.inf)
    cycles[0] = 0
    last_edge = np.zeros(cycles.shape, int)
    for number, edge in enumerate(edges):
        through = cycles[edge.start] + edge.cycles
        is_better = (through < cycles[edge.stop]) & (budgets >= edge.peak)
        np.copyto(cycles[edge.stop], through, where=is_better)
        np.copyto(last_edge[edge.stop], number, where=is_better)

    routes: list[Route] = []
    for budget, total in enumerate(cycles[layers].tolist()):
        if not routes or total < routes[-1].cycles:
            stages, stop = [], layers
            while stop:
                stages.append(edges[last_edge[stop, budget]])
                stop = stages[-1].start
            peak = max((stage.peak for stage in stages), default=0)
            routes.append(Route(options, tuple(stages[::-1]), peak, total))
    return routes


def _budgets(edges: list[Option], layers: int) -> np.ndarray:
    """The peaks worth trying, from the least that any route has."""
    least = [0] + [2**62] * layers
    for edge in edges:
        least[edge.stop] = min(least[edge.stop], max(least[edge.start], edge.peak))
    peaks = np.unique([least[layers], *(edge.peak for edge in edges if edge.peak > least[layers])])
    return peaks[np.linspace(0, len(peaks) - 1, min(len(peaks), MOST_BUDGETS)).round().astype(int)]
