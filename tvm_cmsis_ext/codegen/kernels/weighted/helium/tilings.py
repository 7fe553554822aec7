"""The Helium tilings that suit a layer."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand, block_sizes, depthwise_bands, plain_band
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.helium.channels import HeliumChannels
from tvm_cmsis_ext.codegen.kernels.weighted.helium.depthwise import HeliumDepthwise
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import parameter_values
from tvm_cmsis_ext.codegen.kernels.weighted.helium.folded import FoldedBand
from tvm_cmsis_ext.codegen.kernels.weighted.helium.lanes import HeliumLanes
from tvm_cmsis_ext.codegen.kernels.weighted.helium.lines import on_line
from tvm_cmsis_ext.codegen.kernels.weighted.helium.matrix import HeliumMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.helium.packed import PackedBand
from tvm_cmsis_ext.codegen.kernels.weighted.helium.pairs import PER_STEP, patch_loads
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.helium.short import HeliumShortPatches
from tvm_cmsis_ext.codegen.kernels.weighted.helium.sliding import BLOCK_CHANNELS, HeliumSliding
from tvm_cmsis_ext.codegen.kernels.weighted.helium.sparse import HeliumSkipping
from tvm_cmsis_ext.codegen.kernels.weighted.helium.streams import StreamedBand
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.cpu import Cpu

_TALLEST_QUADS = 11  # each way of meeting the top or bottom border takes a routine


def matrix(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    looped = HeliumMatrix(StreamedBand.in_place_of(_aligned(plain_band(geometry, cpu))), on_line(plan))
    yield from (replace(looped, unrolling=unrolling) for unrolling in looped.unrollings)
    if HeliumShortPatches.suits(looped.band, looped.plan):
        yield HeliumShortPatches(looped.band, looped.plan)
    if HeliumSkipping.suits(looped.band, plan):
        yield HeliumSkipping(looped.band, plan)


def _aligned(band: Band) -> Band:
    """An unaligned load takes a cycle more, so columns are padded to words if that saves cycles."""
    if not isinstance(band, CellBand) or band.pixel_bytes % 4 == 0:
        return band
    aligned = replace(band, is_aligned=True)
    plain_steps, steps = (-(-len(each.taps()) // band.element.per_vector) for each in (band, aligned))
    unaligned_share = 1 - math.gcd(band.pixel_bytes, 4) / 4
    return aligned if PER_STEP * (steps - plain_steps) < unaligned_share * patch_loads(plain_steps) else band


def depthwise(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    window, plan = geometry.window, on_line(plan)
    if window.kernel[0] == geometry.group_filters == 1:
        yield from (
            HeliumLanes(StreamedBand.in_place_of(band), plan) for band in depthwise_bands(geometry, cpu)
        )
    if HeliumSliding.suits(geometry, plan):
        block = min(geometry.channels, BLOCK_CHANNELS)
        band = (CellBand if window.needs_pad else InPlace)(geometry, cpu, block)
        yield HeliumSliding(StreamedBand.in_place_of(band), plan)
    if window.kernel[0] <= _TALLEST_QUADS:
        for channels in block_sizes(geometry):
            bands = list(_quad_bands(geometry, cpu, channels))
            yield HeliumDepthwise(bands[0], plan)
            if "left" not in parameter_values(plan):  # or the finish would lack a register
                yield from (HeliumChannels(band, plan) for band in bands)
                packed = HeliumChannels(PackedBand(geometry, cpu, channels), plan)
                if PackedBand.suits(geometry) and packed.pixel_multiple == 2:
                    yield packed


def _quad_bands(geometry: Geometry, cpu: Cpu, channels: int) -> Iterator[QuadBand]:
    window, kind = geometry.window, FoldedBand if FoldedBand.suits(geometry) else QuadBand
    yield kind(geometry, cpu, channels)
    if window.stride[0] == window.dilation[0] == 1 < geometry.output_height:
        stacked = kind(geometry, cpu, channels, lines=2)
        shifted = QuadBand(geometry, cpu, channels, is_shifted=True, lines=2)
        # Shifting takes no more flash, and leaves registers for the filters.
        can_shift = geometry.activation is INT8 and len(shifted.gathers) == len(stacked.gathers)
        yield shifted if can_shift else stacked


def nibbles(band: Band, plan: Requantization) -> Iterator[Tiles]:
    """The tilings for one vector that read 4-bit weights where they lie."""
    looped = HeliumMatrix(band, plan)
    return (replace(looped, unrolling=unrolling) for unrolling in looped.unrollings)
