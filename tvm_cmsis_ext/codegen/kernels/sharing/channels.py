"""Splits a weighted layer's channels between two cores, for calls that have one row or an odd number."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Order
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.kernel import Kernel

_MULTIPLES = (2, 8)  # of the filters in a block: the least that keeps pairs together, and the widest tile


def by_channels(kernels: Sequence[Kernel]) -> Iterator[BandedConvolution]:
    """Subclasses are left out: they go over their output again, the other core's channels included."""
    halves = cache(_in_even_blocks)  # kernels that share tiles go on sharing their routines
    for kernel in kernels:
        if type(kernel) is not BandedConvolution:
            continue
        if len(kernel.tiles.blocks) > 1:
            yield BandedConvolution(kernel.layer, kernel.tiles, kernel.run, kernel.order, cores=2)
        order = Order.WEIGHTS if kernel.order is Order.PIXELS and kernel.tiles.may_split else kernel.order
        if order is not Order.UNPACKED_WEIGHTS:
            for tiles in halves(kernel.tiles):
                yield BandedConvolution(kernel.layer, tiles, kernel.run, order, cores=2)


def _in_even_blocks(tiles: Tiles) -> list[Tiles]:
    """The tiles in two blocks, and in as many more as let the one cache hold a block for each core."""
    if not (tiles.may_split and tiles.reads_any_memory):
        return []
    filters, part = tiles.band.geometry.filters, tiles.band.cpu.part
    half = tiles.block_bytes * filters / tiles.filters / 2
    turns = {1, next((each for each in range(1, filters) if part.holds_blocks(half / each, 2)), 1)}
    sizes = {-(-filters // (2 * each * multiple)) * multiple for each in turns for multiple in _MULTIPLES}
    return [replace(tiles, split=size) for size in sorted(sizes) if size < filters and size != tiles.split]
