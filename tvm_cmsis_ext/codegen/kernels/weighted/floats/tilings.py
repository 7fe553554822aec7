"""The float tilings that suit a layer."""

import math
from collections.abc import Iterator
from itertools import product

from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand, depthwise_bands, plain_band
from tvm_cmsis_ext.codegen.kernels.weighted.floats.depthwise import FloatDepthwise
from tvm_cmsis_ext.codegen.kernels.weighted.floats.matrix import FloatMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.floats.multiplies import ChannelVectors, RegisterLists, TapVectors
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import Filters
from tvm_cmsis_ext.codegen.kernels.weighted.floats.units import Singles, Vectors, unit_of
from tvm_cmsis_ext.codegen.kernels.weighted.formats import FLOAT32
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.machine.cost import Cost
from tvm_cmsis_ext.machine.cpu import Cpu

# The shapes of tiles, as (pixels, output channels), leave just the registers that their loads need.
_SHAPES: dict[type[FloatMatrix], tuple[tuple[int, int], ...]] = {
    ChannelVectors: ((6, 4), (4, 4), (3, 8), (2, 8), (2, 12), (1, 16), (1, 24)),
    TapVectors: ((4, 1), (2, 2), (1, 3), (1, 5)),
    RegisterLists: ((6, 4), (5, 4), (4, 4), (3, 4), (2, 8), (1, 8)),
}
_MOST_TAPS = {ChannelVectors: (4, 12), TapVectors: (8, 32), RegisterLists: (2, 4, 8)}
_DEPTHWISE_WIDTHS = {Vectors: (2, 3, 4), Singles: (2, 4, 6, 8)}
_MOST_DEPTHWISE_PRODUCTS = 128
_DEPTHWISE_LINES = (2, 4)


def matrix(geometry: Geometry, plan: Filters, cpu: Cpu) -> Iterator[FloatMatrix]:
    unit, band = unit_of(cpu), plain_band(geometry, cpu)
    kinds: list[type[FloatMatrix]] = [ChannelVectors if unit is Vectors else RegisterLists]
    leaves_lanes_idle = band.filters % unit.lanes or band.filters == unit.lanes > 1 == geometry.output_width
    if leaves_lanes_idle and plan.bias is not None and plan.filters.shape[1] >= unit.lanes:
        kinds.append(TapVectors)
    narrowest = 2 if geometry.widest_run > 3 else 1  # a single pixel shares no weights
    for kind in kinds:
        shapes = (
            (width, min(height, band.filters))
            for width, height in _SHAPES[kind]
            if narrowest <= width <= geometry.widest_run
        )
        for (width, height), most_taps in product(dict.fromkeys(shapes), _MOST_TAPS[kind]):
            yield kind(band, plan, unit, width, height, most_taps)


def depthwise(geometry: Geometry, plan: Filters, cpu: Cpu) -> Iterator[FloatDepthwise]:
    unit, window, bands = unit_of(cpu), geometry.window, depthwise_bands(geometry, cpu)
    if window.stride[0] == window.dilation[0] == 1 < window.kernel[0]:
        heights = [lines for lines in _DEPTHWISE_LINES if lines <= geometry.output_height]
        bands += [CellBand(geometry, cpu, band.channels, lines=lines) for band in bands for lines in heights]
    widths = {min(width, geometry.output_width) for width in _DEPTHWISE_WIDTHS[unit]}
    if unit is Vectors:  # a full tile and a shorter one must lie within the reach of its loop's branch
        widths = {
            min(width, max(_MOST_DEPTHWISE_PRODUCTS // math.prod(window.kernel), 1)) for width in widths
        }
    for band, width in product(bands, sorted(widths)):
        yield FloatDepthwise(band, plan, unit, width)


def fastest(plan: Filters, filters: int, vectors: int, calls: float, cpu: Cpu) -> FloatMatrix:
    """For a kernel that multiplies `vectors` contiguous vectors by `filters` filters, `calls` times a run."""
    geometry = Geometry(1, vectors, plan.filters.shape[1], filters, 1, FLOAT32, FLOAT32, Window(), "whole")

    def price(tiles: FloatMatrix) -> float:
        estimate = tiles.estimate(frozenset([vectors]))
        return Cost(calls * estimate.cycles(**tiles.counts(vectors, 1)), 0, estimate.code_bytes).price

    return min(matrix(geometry, plan, cpu), key=price)
