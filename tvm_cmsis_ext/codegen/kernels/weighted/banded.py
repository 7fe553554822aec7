"""The loop structure that all assembly kernels share: for each run of pixels, stage a band and run tiles."""

import math
from copy import copy
from enum import Enum, auto
from functools import cached_property

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.weighted.band import InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4
from tvm_cmsis_ext.codegen.kernels.weighted.nibbles import unpacking_routine
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles
from tvm_cmsis_ext.codegen.row_copy import copy_cycles, copy_function
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers import Window
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.effort import lost_share
from tvm_cmsis_ext.planning.packing import aligned


class Order(Enum):
    """Which loop is outermost."""

    PIXELS = auto()  # each run of pixels meets every block of weights
    WEIGHTS = auto()  # each block meets every pixel, so that it can stay in the cache
    COPIED_WEIGHTS = auto()  # the same, from a copy in scratch
    UNPACKED_WEIGHTS = auto()  # the same, where flash holds them as nibbles


class Halves(Enum):
    """What two cores divide between them. The C then does the half of `core`."""

    CHANNELS = auto()  # they take the blocks in turn
    COLUMNS = auto()  # the first takes the left half of each line


class BandedConvolution(Kernel[FilterLayer]):
    def __init__(
        self,
        layer: FilterLayer,
        tiles: Tiles,
        run: int,
        order: Order = Order.PIXELS,
        halves: Halves | None = None,
    ) -> None:
        """`run` is the most pixels that one band holds."""
        super().__init__(layer, tiles.band.cpu)
        self.tiles, self.band, self.geometry = tiles, tiles.band, tiles.band.geometry
        self.name, self.run, self.order, self.halves = tiles.name, run, order, halves
        self.line_parts = 2 if halves is Halves.COLUMNS else 1
        self.run_lengths = self.geometry.run_lengths(run, self.line_parts)
        # Scratch holds the tiles' workspace, the copy of a block, and the band.
        self.copy_offset = aligned(tiles.workspace_bytes(run))
        self.unpacks = order is Order.UNPACKED_WEIGHTS
        self.copies = self.unpacks or order is Order.COPIED_WEIGHTS
        self.keeps_nibbles = self.unpacks or tiles.plan.encoding is INT4
        self.name += "_s4" * self.keeps_nibbles
        self.band_offset = self.copy_offset + (aligned(tiles.block_bytes) + 16 if self.copies else 0)
        self.scratch_bytes = self.band_offset + self.band.scratch_bytes(run)
        self.overread_bytes = self.band.overread_bytes
        # A pointwise run or a whole image that is staged once has been read before any of it is written.
        is_staged_once = self.scratch_bytes > self.band_offset and len(tiles.blocks) == 1 and not halves
        self.in_place = is_staged_once and (self.geometry.window == Window() or self._is_one_band)

    @property
    def _is_one_band(self) -> bool:
        g = self.geometry
        return g.phases == 1 and self.run >= g.output_width and self.band.lines >= g.output_height

    @cached_property
    def stack_bytes(self) -> int:
        """The routines that stage a band or copy weights need less than its C may."""
        return self.tiles.routine_stack(self.run_lengths)

    @property
    def c_bytes(self) -> int:
        if self.geometry.window.needs_pad or self.band.lines > 1:
            return guesses.PADDED_BYTES
        return guesses.STAGED_BYTES if self.scratch_bytes else guesses.IN_PLACE_BYTES

    @cached_property
    def code_bytes(self) -> int:
        return self.c_bytes + self.band.code_bytes + self._estimate.code_bytes

    @cached_property
    def _estimate(self) -> Estimate:
        return self.tiles.estimate(self.run_lengths)

    @cached_property
    def constant_bytes(self) -> int:
        size = len(self.tiles.packed_block.contents) if self.unpacks else self.tiles.block_bytes
        return size * sum(map(len, self.tiles.blocks)) // self.tiles.filters

    def cycles(self, rows: int) -> float:
        tiles, part = self.tiles, self.cpu.part
        estimate, blocks = self._estimate, len(tiles.blocks)
        block_cycles = bands = weight_reads = 0.0
        for pixels, lines, count in self.geometry.bands(rows, self.run, self.band.lines, self.line_parts):
            in_tiles = estimate.cycles(**tiles.counts(pixels, lines))
            block_cycles += count * (self.band.block_cycles(pixels, lines) + in_tiles)
            weight_reads += count * tiles.weight_reads(pixels, lines)
            bands += count

        in_use = self.constant_bytes if self.order is Order.PIXELS else tiles.block_bytes
        if self.unpacks:
            block_cycles += tiles.packed_block.cycles(self.cpu)
        elif self.copies:
            block_cycles += copy_cycles(self.cpu, tiles.block_bytes, 1, 1)
        rereading = 0 if self.copies else (weight_reads - 1) * part.constants.stalls(self.constant_bytes)
        refetching = (blocks * bands - 1) * part.code.repeated_stalls(self.code_bytes - self.c_bytes // 2)
        stalls = refetching + (min(rereading, 0) if part.constants.holds(in_use) else rereading)
        if part.shares_cache and not self.copies and part.constants.holds(in_use):
            stalls += (weight_reads - 1) * self._clash_stalls(in_use)
        if self.halves is Halves.COLUMNS:
            stalls += self.drift_stalls(rows * self.geometry.row_pixels or self.geometry.output_width)
        own_blocks = -(-blocks // 2) if self.halves is Halves.CHANNELS else blocks
        return self.cpu.compiled(guesses.BANDED_CALL) + own_blocks * block_cycles + stalls

    def _clash_stalls(self, in_use: int) -> float:
        """Weights that fill every way of some sets lose them to the code, each time that they are read."""
        cache, cores = self.cpu.part.constants, 2 if self.halves is Halves.CHANNELS else 1
        blocks, cached = (
            (1, in_use) if self.order is Order.PIXELS else (len(self.tiles.blocks), cores * in_use)
        )
        full_sets = min(max(cached * cache.ways / cache.bytes - cache.ways + 1, 0), 1)
        return blocks * full_sets * cache.stalls((cache.ways + 1) * self._estimate.code_bytes)

    def with_side(self) -> Kernel | None:
        """This kernel with its band at `side`, if it has a band to stage."""
        if self.scratch_bytes == self.band_offset:
            return None
        other = copy(self)
        other.scratch_bytes, other.side_bytes = self.band_offset, self.scratch_bytes - self.band_offset
        bands = sum(count for *_, count in self.geometry.bands(self.stepped_rows, self.run, self.band.lines))
        tiles, cache = self.tiles, self.cpu.part.constants
        weights = tiles.block_bytes * (tiles.reads_any_memory and not self.copies)
        weights *= cache.holds(weights)  # or their fetches are counted already
        outputs = self.run * self.band.lines * min(self.geometry.output_step, cache.line_bytes)
        lost = lost_share(cache, other.side_bytes + weights + max(outputs, cache.bytes // 8))
        each_block = (other.side_bytes + outputs) * tiles.band_passes + weights
        other.side_refetches = lost * bands * len(tiles.blocks) * each_block
        return other

    def refetches(self, rows: int, is_scratch_cached: bool) -> tuple[float, float]:
        """Each block touches a line of every pixel, which the next finds only if the cache holds all."""
        geometry, band, cache = self.geometry, self.band, self.cpu.part.constants
        bands = geometry.bands(rows, self.run, band.lines)
        areas = (
            pixels * lines * (1 if self.order is Order.PIXELS else count) for pixels, lines, count in bands
        )
        outputs = max(areas) if self.order is Order.PIXELS else sum(areas)
        read, written = band.channels * geometry.activation.bytes, self.tiles.filters * geometry.output.bytes
        touched = math.prod(geometry.window.stride) * max(read, cache.line_bytes) + max(
            written, cache.line_bytes
        )
        if cache.holds(outputs * touched + is_scratch_cached * self.scratch_bytes):
            return 0, 0
        blocks, sweeps = len(self.tiles.blocks), self.tiles.band_passes - 1
        if sweeps > 1 and isinstance(band, InPlace) and not cache.holds(bands[0][0] * touched):
            passes = blocks * sweeps  # each goes along the whole run, and writes into a line of each pixel
            return max(passes - 1, 0), max(passes * min(cache.line_bytes / geometry.output_step, 1) - 1, 0)
        readers, writers = (min(max(cache.line_bytes / size, 1), blocks) for size in (read, written))
        return (readers if band.blocks > 1 else blocks) - 1, writers - 1

    def drift_stalls(self, units: int) -> float:
        """What two cores lose if they halve an odd number of `units`, and so drift to different blocks."""
        cache, lag = self.cpu.part.constants, units % 2 * 2 / (units + 1)
        keep_step = not lag or self.order is not Order.WEIGHTS or len(self.tiles.blocks) == 1
        if keep_step or cache.holds(self.tiles.block_bytes + lag * self.constant_bytes):
            return 0
        return cache.stalls(self.constant_bytes) * (1 if cache.holds(2 * self.tiles.block_bytes) else 2)

    @cached_property
    def worst_surplus(self) -> float:
        if not self.tiles.skips_zeros:
            return 0
        usual, worst = (
            BandedConvolution(self.layer, tiles, self.run, self.order, self.halves).cycles(self.stepped_rows)
            for tiles in (self.tiles, self.tiles.without_zeros)
        )
        return worst - usual

    def write(self, unit: Unit) -> str:
        add_arithmetic(unit)
        unit.helper(render("kernels/weighted/span.c.j2"))
        geometry, band, tiles, staging = self.geometry, self.band, self.tiles, self.band.staging()
        arguments = {
            "patches": "band" if staging else "source",
            "output": "results",
            "weights": "weights",
            "pixels": "pixels",
            "channels": "minimum(FILTERS - block * BLOCK_FILTERS, BLOCK_FILTERS)"
            if band.blocks > 1
            else "FILTERS",
            "lines": "lines" if band.lines > 1 else "1",
            "workspace": "scratch",
        }
        if self.unpacks:
            weights, block_words = tiles.add_packed_weights(unit)
            copy_weights = unit.routine(unpacking_routine(tiles.packed_block.code))
        else:
            weights, block_words = tiles.add_weights(unit), tiles.block_bytes // 4
            copy_weights = copy_function(unit, tiles.block_bytes) if self.copies else ""
        return render(
            "kernels/weighted/banded.c.j2",
            kernel=self,
            unit=unit,
            g=geometry,
            band=band,
            blocks=len(tiles.blocks),
            blocks_lead=self.order is not Order.PIXELS,
            takes_turns=self.halves is Halves.CHANNELS,
            is_one_run=geometry.phases == self.line_parts == 1 and self.run >= geometry.output_width,
            element=c_type(self.layer.input.dtype),
            result=c_type(self.layer.output.dtype),
            is_staged=bool(staging),
            copy_weights=copy_weights,
            weights=weights,
            block_words=block_words,
            tiles=tiles.write(unit, self.run_lengths, arguments),
        )
