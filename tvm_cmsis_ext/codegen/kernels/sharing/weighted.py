"""The ways to halve a weighted layer other than by rows, which suit calls of one row or an odd number."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Halves, Order
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.depthwise import DspDepthwise
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel

_MULTIPLES = (2, 8)  # of the filters in a block: the least that keeps pairs together, and the widest tile


def halved(kernels: Sequence[Kernel]) -> Iterator[BandedConvolution]:
    """Subclasses are left out: they go over their output again, the other core's half included."""
    in_even_blocks = cache(_in_even_blocks)  # kernels that share tiles go on sharing their routines
    for kernel in kernels:
        if type(kernel) is not BandedConvolution:
            continue
        layer, tiles, run, order = kernel.layer, kernel.tiles, kernel.run, kernel.order
        if kernel.geometry.output_width > 1 and not isinstance(tiles, DspDepthwise):  # laid out for one run
            widest = -(-kernel.geometry.widest_run // 2)
            yield BandedConvolution(layer, tiles, min(run, widest), order, Halves.COLUMNS)
        if tiles.may_split and order in (Order.PIXELS, Order.WEIGHTS):
            for split in in_even_blocks(tiles):
                yield BandedConvolution(layer, split, run, Order.WEIGHTS, Halves.CHANNELS)
        elif len(tiles.blocks) > 1:
            yield BandedConvolution(layer, tiles, run, order, Halves.CHANNELS)


def _in_even_blocks(tiles: Tiles) -> list[Tiles]:
    """The tiles in two blocks, and in as many more as let the one cache hold a block for each core."""
    band = replace(tiles.band, cpu=_with_share_of_cache(tiles.band.cpu))
    filters, cache = band.geometry.filters, band.cpu.part.constants
    half = tiles.block_bytes * filters / tiles.filters / 2
    turns = {1, math.ceil(half / cache.room) if tiles.reads_any_memory and not cache.holds(half) else 1}
    sizes = {-(-filters // (2 * each * multiple)) * multiple for each in turns for multiple in _MULTIPLES}
    return [replace(tiles, band=band, split=size) for size in sorted(sizes) if size < filters]


def _with_share_of_cache(cpu: Cpu) -> Cpu:
    """A line of each core's block and one of the code may want the same set, so the code is left a way."""
    part, cache = cpu.part, cpu.part.constants
    for_code = cache.bytes // max(cache.ways, 2) * part.shares_cache
    return replace(cpu, part=replace(part, constants=cache._replace(bytes=(cache.bytes - for_code) // 2)))
