"""Finds the nearest-neighbour resizing that Keras's UpSampling2D spells as two TILEs."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Graph, Layer, ResizeNearest, Tile
from tvm_cmsis_ext.passes.rewriting import each_layer


@each_layer
def merge_tiles(second: Layer, graph: Graph) -> Iterator[Layer]:
    """Copies each value once, and spares the tensor between the two. The first tile is left unread."""
    first = graph.producers.get(second.input.name) if isinstance(second, Tile) else None
    if not isinstance(first, Tile) or first.input.data is not None:
        return
    (down, row), (across, channels) = _repetition(first), _repetition(second)
    if not (down and across) or row % channels:
        return
    height, width = first.input.size // row, row // channels
    resize = ResizeNearest(
        inputs=(replace(first.input, shape=(1, height, width, channels)),),
        output=replace(second.output, shape=(1, height * down, width * across, channels)),
        label=second.label,
    )
    is_same = all(  # in float32, a large factor may round otherwise
        np.array_equal(resize.sources(axis), np.arange(resize.output.shape[axis]) // factor)
        for axis, factor in ((1, down), (2, across))
    )
    if is_same:
        yield resize


def _repetition(tile: Layer) -> tuple[int, int]:
    """How often a tile repeats each run of values, and the run's length; zeros unless one axis grows."""
    source, target = tile.input.shape, tile.output.shape
    axes = [axis for axis, length in enumerate(source) if length != target[axis]]
    if len(axes) != 1:
        return 0, 0
    return target[axes[0]] // source[axes[0]], math.prod(source[axes[0] :])
