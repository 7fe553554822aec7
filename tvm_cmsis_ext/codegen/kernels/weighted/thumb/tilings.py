"""The Thumb-1 tilings that suit a layer."""

from collections.abc import Iterator
from itertools import product

from tvm_cmsis_ext.codegen.kernels.weighted.cells import depthwise_bands, plain_band
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.depthwise import ThumbDepthwise
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.matrix import GROUP, ThumbMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.pairs import ThumbPairs
from tvm_cmsis_ext.codegen.kernels.weighted.thumb.sparse import ThumbListing, ThumbSkipping
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.cpu import Cpu

_TILE_WIDTHS = (4, 5, 6)  # pixels, each with a register for its sum
_UNROLLED_TAPS = (8, 2)
_UNROLLED_ENTRIES = (4, 1)
_UNROLLED_STEPS = (2, 6)
_WIDEST_SPAN = 8  # a loop's body has a step for each column


def matrix(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    if plan.needs_saturation:
        return
    band = plain_band(geometry, cpu)
    for taps in _UNROLLED_TAPS:
        yield ThumbMatrix(band, plan, taps)
    if geometry.zeros and ThumbSkipping.suits(geometry):
        yield from (ThumbSkipping(band, plan, taps) for taps in _UNROLLED_TAPS)
        if geometry.group_filters > GROUP:
            yield from (ThumbListing(band, plan, entries) for entries in _UNROLLED_ENTRIES)
    if geometry.activation is INT8 and geometry.output_width > 1:
        columns = geometry.window.kernel[1]
        spans = {1, columns} if geometry.pixel_step == 1 and columns <= _WIDEST_SPAN else {1}
        widths = {min(width, geometry.output_width) for width in _TILE_WIDTHS}
        shapes = {
            (width, span, -(-steps // span)) for width, span, steps in product(widths, spans, _UNROLLED_STEPS)
        }
        ways = (ThumbPairs(band, plan, *shape) for shape in sorted(shapes))
        yield from (tiles for tiles in ways if tiles.fits_halves)


def depthwise(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    for band, width in product(depthwise_bands(geometry, cpu), _TILE_WIDTHS):
        yield ThumbDepthwise(band, plan, width)
