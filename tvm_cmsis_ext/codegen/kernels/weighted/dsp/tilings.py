"""The DSP tilings that suit a layer."""

from collections.abc import Iterator

from tvm_cmsis_ext.codegen.kernels.weighted.band import Band
from tvm_cmsis_ext.codegen.kernels.weighted.cells import CellBand, plain_band
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.depthwise import DspDepthwise
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.matrix import DspMatrix
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.nibbles import UNROLLS, DspNibbles
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import band_heights
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.sparse import DspSkipping
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.tall import TallBand
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.triples import DspTriples
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd import DspWinograd
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.machine.cpu import Cpu


def matrix(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    bands = [plain_band(geometry, cpu)]
    if geometry.activation is INT8:
        bands.append(CellBand(geometry, cpu, geometry.group_channels, widens=True))
    for band in bands:
        yield from DspMatrix.variants(band, plan)
    if geometry.window.kernel[0] > 1:
        for lines in band_heights(geometry)[1:]:
            tall = TallBand(geometry, cpu, geometry.group_channels, geometry.activation is INT8, lines=lines)
            yield from DspMatrix.variants(tall, plan)
    yield from DspSkipping.variants(bands[0], plan)
    yield from DspTriples.variants(geometry, plan, cpu)
    yield from DspWinograd.variants(geometry, plan, cpu)


def depthwise(geometry: Geometry, plan: Requantization, cpu: Cpu) -> Iterator[Tiles]:
    return DspDepthwise.variants(geometry, plan, cpu)


def nibbles(band: Band, plan: Requantization) -> Iterator[Tiles]:
    """The tilings for one vector that read 4-bit weights where they lie."""
    return (DspNibbles(band, plan, steps) for steps in UNROLLS)
