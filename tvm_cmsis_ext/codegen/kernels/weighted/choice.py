"""Lists the ways to run a weighted layer, and keeps those that no other beats on both price and scratch."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from operator import methodcaller

from tvm_cmsis_ext.codegen.kernels.weighted.band import InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.banded import BandedConvolution, Order
from tvm_cmsis_ext.codegen.kernels.weighted.dsp import tilings as dsp
from tvm_cmsis_ext.codegen.kernels.weighted.floats import tilings as floats
from tvm_cmsis_ext.codegen.kernels.weighted.floats.tiles import Filters
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4, INT8, INT32
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.helium import tilings as helium
from tvm_cmsis_ext.codegen.kernels.weighted.nibbles import LONGEST_BLOCK
from tvm_cmsis_ext.codegen.kernels.weighted.partial_sums import AccumulatingDense, WideDense
from tvm_cmsis_ext.codegen.kernels.weighted.portable import (
    PortableConvolution,
    PortableFloatConvolution,
    PortableToFloat,
)
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.shared import SharedDense
from tvm_cmsis_ext.codegen.kernels.weighted.thumb import tilings as thumb
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.codegen.kernels.weighted.to_float import BandedToFloat, Conversion
from tvm_cmsis_ext.layers import Conv2D, FloatConv2D, FloatFullyConnected, FullyConnected, Layer
from tvm_cmsis_ext.layers.unquantized import Conv2DToFloat, FullyConnectedToFloat
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.cost import CYCLES_PER_FLASH_BYTE, undominated
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.kernel import Kernel

_TILINGS = {Isa.HELIUM: helium, Isa.DSP: dsp, Isa.THUMB2: thumb, Isa.THUMB1: thumb}
_READS_NIBBLES = {Isa.HELIUM: helium.nibbles, Isa.DSP: dsp.nibbles}
_ROWS_PER_CALL = (1, 2, 4, 8, None)  # a kernel is kept if it is worthwhile for any of these
_WORTHWHILE_GAIN = 0.005  # more scratch must save at least this much
_MOST_DEPTHWISE_TAPS = 128  # its tiles are unrolled in full
_MOST_MULTIPLIER = 8  # beyond it, each input channel makes a good convolution of its own
_COPIED_FILTERS = (4, 16)  # sizes of block to try where the weights run from scratch
_UNPACKED_FILTERS = (4, 8, 16, 32)
_FEWEST_NIBBLES, _PACKED_SHARE = 512, 0.9  # short of these, unpacking's code outweighs what it saves


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    if isinstance(layer, FloatConv2D | FloatFullyConnected):
        return worthwhile(every_float_kernel(layer, cpu)) or [PortableFloatConvolution(layer, cpu)]
    if isinstance(layer, Conv2DToFloat | FullyConnectedToFloat):
        return worthwhile(every_kernel_to_float(layer, cpu)) or [PortableToFloat(layer, cpu)]
    if not isinstance(layer, Conv2D | FullyConnected):
        return []
    if isinstance(layer, FullyConnected) and layer.shares_weights and cpu.isa in _TILINGS:
        plan = Requantization.of(layer)
        if plan and SharedDense.suits(layer, plan):
            return [SharedDense(layer, cpu, _TILINGS[cpu.isa].matrix, plan)]
    every = every_banded_kernel(layer, cpu)
    if not every and cpu.isa in _TILINGS and isinstance(layer, FullyConnected) and WideDense.suits(layer):
        return [WideDense(layer, cpu, _TILINGS[cpu.isa].matrix)]
    if not every:
        return [PortableConvolution(layer, cpu)]
    kernels = worthwhile(every)
    if cpu.flash_price > CYCLES_PER_FLASH_BYTE:  # plain C is the smallest, and far too slow otherwise
        plain = PortableConvolution(layer, cpu)
        kernels = [plain] if plain.cost().price < kernels[0].cost().price else kernels
    if (
        isinstance(layer, FullyConnected)
        and AccumulatingDense.suits(layer)
        and not (isinstance(kernels[0], BandedConvolution) and kernels[0].keeps_nibbles)
    ):
        kernels.append(AccumulatingDense(layer, cpu, _TILINGS[cpu.isa].matrix))
    return kernels


def worthwhile(every: list[Kernel]) -> list[Kernel]:
    """The kernels that no other beats on price and scratch, for some number of rows in a call."""
    if not every:
        return []
    layer, first, last = every[0].layer, every[0], every[-1]
    sizes = _ROWS_PER_CALL if layer.reach(0) else (None,)
    traits = tuple((kernel.name, kernel.scratch_bytes, kernel.constant_bytes) for kernel in every)
    places = _choice_among(
        traits, first.cpu.with_cores(1), layer.output.shape, layer.input_zeros, first.cost(), last.cost()
    )
    if not places:
        fronts = (undominated(every, methodcaller("cost", rows), _WORTHWHILE_GAIN) for rows in sizes)
        kept = dict.fromkeys(kernel for front in fronts for kernel in front)
        places += map(every.index, sorted(kept, key=lambda kernel: kernel.cost().price))
    return [every[place] for place in places]


@lru_cache(maxsize=256)
def _choice_among(*likeness: Hashable) -> list[int]:
    """Holds the places of the kernels that were kept. Layers that differ only in their weights share it."""
    return []


def every_banded_kernel(layer: Conv2D | FullyConnected, cpu: Cpu) -> list[Kernel]:
    plan = Requantization.of(layer) if cpu.isa in _TILINGS else None
    if plan is None:
        return []
    geometry, tilings = Geometry.of(layer), _TILINGS[cpu.isa]
    # Scalar depthwise tiles unpack each filter as they load it.
    if _is_depthwise(geometry, plan) and _has_nibbles(plan) and cpu.isa is not Isa.HELIUM:
        return _banded(layer, tilings.depthwise(geometry, replace(plan, encoding=INT4), cpu))
    ways = _every_tiling(geometry, plan, cpu)
    return (ways and _has_nibbles(plan) and _with_nibbles(layer, ways, plan, cpu)) or _banded(layer, ways)


def _is_depthwise(geometry: Geometry, plan: Requantization) -> bool:
    is_small = plan.filters.shape[1] <= _MOST_DEPTHWISE_TAPS and geometry.group_filters <= _MOST_MULTIPLIER
    return geometry.group_channels == 1 and is_small and not plan.needs_saturation


def _every_tiling(geometry: Geometry, plan: Requantization, cpu: Cpu) -> list[Tiles]:
    tilings = _TILINGS[cpu.isa]
    ways = list(tilings.depthwise(geometry, plan, cpu)) if _is_depthwise(geometry, plan) else []
    return ways if ways and geometry.group_filters == 1 else [*ways, *tilings.matrix(geometry, plan, cpu)]


def _has_nibbles(plan: Requantization) -> bool:
    return plan.fits_nibbles and plan.filters.size >= _FEWEST_NIBBLES


def _with_nibbles(layer: FilterLayer, ways: list[Tiles], plan: Requantization, cpu: Cpu) -> list[Kernel]:
    """The kernels that keep 4-bit weights packed in flash. None, if packing would save little."""
    geometry, kernels = ways[0].band.geometry, list[Kernel]()
    if (
        cpu.isa in _READS_NIBBLES
        and geometry.is_one_vector
        and InPlace.suits(geometry)
        and geometry.activation is plan.output is INT8
        and plan.fits(4).all()
    ):
        direct = _READS_NIBBLES[cpu.isa](
            InPlace(geometry, cpu, geometry.channels), replace(plan, encoding=INT4)
        )
        kernels += _banded(layer, direct)
    for whole in ways:
        may_split = whole.reads_any_memory and whole.may_split
        for tiles in _with_splits(whole, _UNPACKED_FILTERS if may_split else ()):
            if (
                tiles.block_bytes <= LONGEST_BLOCK
                and len(tiles.packed_block.contents) < _PACKED_SHARE * tiles.block_bytes
            ):
                kernels += (
                    BandedConvolution(layer, tiles, run, Order.UNPACKED_WEIGHTS) for run in tiles.runs
                )
    return kernels


def every_float_kernel(layer: FloatConv2D | FloatFullyConnected, cpu: Cpu) -> list[Kernel]:
    if not cpu.has_fpu:
        return []
    geometry, plan = Geometry.of(layer), Filters(layer.filters, layer.bias, layer.activation)
    is_depthwise = geometry.filters == geometry.groups == geometry.channels > 1
    is_small = plan.filters.shape[1] <= _MOST_DEPTHWISE_TAPS
    return _banded(
        layer, (floats.depthwise if is_depthwise and is_small else floats.matrix)(geometry, plan, cpu)
    )


def every_kernel_to_float(layer: Conv2DToFloat | FullyConnectedToFloat, cpu: Cpu) -> list[Kernel]:
    if cpu.isa not in _TILINGS:
        return []
    geometry, conversion = replace(Geometry.of(layer), output=INT32), Conversion(layer, cpu)
    ways = _every_tiling(geometry, Requantization.of_raw_sums(layer.filters, layer.input.limits), cpu)
    return [BandedToFloat(conversion, *arrangement) for arrangement in _arrangements(ways)]


def _banded(layer: FilterLayer, ways: Iterable[Tiles]) -> list[Kernel]:
    return [BandedConvolution(layer, *arrangement) for arrangement in _arrangements(ways)]


def _arrangements(ways: Iterable[Tiles]) -> Iterator[tuple[Tiles, int, Order]]:
    return ((tiles, run, order) for whole in ways for tiles, order in _orders(whole) for run in tiles.runs)


def _orders(tiles: Tiles) -> Iterator[tuple[Tiles, Order]]:
    """Weights that the cache cannot hold are worth a loop of their own, unless each is used only once."""
    yield tiles, Order.PIXELS
    geometry, cache = tiles.band.geometry, tiles.band.cpu.part.constants
    is_used_once = geometry.output_height == geometry.output_width == 1
    if is_used_once or cache.holds(tiles.block_bytes * len(tiles.blocks)) or not tiles.reads_any_memory:
        return
    if not tiles.may_split:
        yield tiles, Order.WEIGHTS if cache.holds(tiles.block_bytes) else Order.COPIED_WEIGHTS
        return
    if size := _largest_split(tiles.filters, cache.room * tiles.filters // tiles.block_bytes):
        yield replace(tiles, split=size), Order.WEIGHTS
    if not cache.holds(tiles.block_bytes * max(_COPIED_FILTERS) // tiles.filters):
        yield from ((each, Order.COPIED_WEIGHTS) for each in _with_splits(tiles, _COPIED_FILTERS))


def _with_splits(tiles: Tiles, limits: Iterable[int]) -> list[Tiles]:
    """The tiles as they are, and in smaller blocks of at most each of `limits` filters."""
    sizes = dict.fromkeys(_largest_split(tiles.filters, most) for most in limits)
    return [tiles, *(replace(tiles, split=size) for size in sizes if 0 < size < tiles.filters)]


def _largest_split(filters: int, most: int) -> int:
    """The multiple of four, from half of `most` up to it, whose blocks repeat the fewest filters; or 0."""
    sizes = range(min(most, filters) // 4 * 4, min(most, filters) // 2, -4)
    return min(sizes, key=lambda size: -filters % size, default=0)
