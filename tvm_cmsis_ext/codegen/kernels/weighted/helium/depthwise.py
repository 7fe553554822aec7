"""Helium tiles for depthwise layers: two pixels by four channels, one dot product for each output.

A gather collects one channel's window from a `QuadBand`, and `vmladav` multiplies it by the filter.
The two pixels are one above the other in a stacked band, and side by side otherwise. A filter that fits
one vector stays in a register along the run.
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import cycle

from tvm_cmsis_ext.codegen.assembly import Address, Lane, Register, Routine, at, post, pre
from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, Cursor
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES, VectorFinish, packed_parameters
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import QuadBand
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Tiles, begin_routine, grouped, side_by_side
from tvm_cmsis_ext.codegen.pipeline import overlapped
from tvm_cmsis_ext.targets.cpu import Isa

_GATHER_REACH = range(-508, 509)


@dataclass(frozen=True)
class _Shape:
    name: str
    steps: int  # vectors in a filter
    multiplier: int
    word_step: int
    pixel_bytes: int
    output_step: int
    line_step: int  # from an output to the one below it, in a stacked band; otherwise 0
    has_partial_group: bool
    finish: VectorFinish

    @property
    def weight_bytes(self) -> int:
        return 16 // self.finish.itemsize

    @property
    def filter_bytes(self) -> int:
        return LANES * self.steps * self.weight_bytes

    @property
    def holds_filters(self) -> bool:
        return self.steps == 1 and not self.finish.fixes_ties

    @property
    def period(self) -> int:
        """After this many groups of outputs, the lanes meet their input channels in the same way again."""
        return self.multiplier // math.gcd(self.multiplier, LANES)


@dataclass(frozen=True, eq=False)
class HeliumDepthwise(Tiles):
    band: QuadBand

    arguments = (*Tiles.arguments, "channels", "lines")
    stack_bytes = 116

    @property
    def name(self) -> str:
        return f"helium_depthwise_s{8 * self.band.itemsize}"

    @property
    def pixel_multiple(self) -> int:
        return 1 if self.band.is_stacked else 2

    @cached_property
    def _shape(self) -> _Shape:
        band, geometry = self.band, self.band.geometry
        return _Shape(
            name=self.name,
            steps=-(-len(band.taps()) * band.itemsize // 16),
            multiplier=geometry.group_filters,
            word_step=band.word_step,
            pixel_bytes=band.pixel_bytes,
            output_step=geometry.output_step,
            line_step=band.is_stacked * geometry.output_width * geometry.output_step // geometry.phases,
            has_partial_group=geometry.filters % LANES > 0,
            finish=VectorFinish.of(self.requantization),
        )

    def cycles(self, pixels: int, lines: int) -> float:
        shape = self._shape
        pairs, singles = divmod(pixels * lines, 2) if lines == self.band.lines else (0, pixels)
        pair = (16 if shape.holds_filters else 20 if self.band.is_stacked else 24) * shape.steps
        single = (8 if shape.holds_filters else 16) * shape.steps
        tiles = pairs * (pair + shape.finish.cycles(2) + 2) + singles * (single + shape.finish.cycles(1))
        groups = -(-self.band.geometry.filters // LANES) / self.band.blocks
        return 75 + groups * (22 + tiles)

    def pack(self, channels: range) -> bytes:
        shape = self._shape
        weights = grouped(self._patch_weights(channels, shape.weight_bytes), LANES)
        parameters = packed_parameters(self.requantization, shape.finish.parameters, channels)
        return side_by_side([weights[:, (0, 2, 1, 3)], parameters])

    def routine(self, run_lengths: frozenset[int]) -> Routine:
        return _routine(self._shape)


@cache
def _routine(shape: _Shape) -> Routine:
    summary = f"Depthwise: filters of {shape.steps} vector(s), {shape.multiplier} for each input channel."
    code = begin_routine(shape.name, Isa.HELIUM, HeliumDepthwise.arguments, summary)
    with overlapped(code):
        _Groups(code, shape).emit()
    return code


class _Groups:
    """Emits the loop over groups of four channels, and inside it the loops along the run."""

    def __init__(self, code: Routine, shape: _Shape) -> None:
        self.code, self.shape, self.finish = code, shape, shape.finish
        self.patches, self.output, self.stream = code.registers(patches="r0", output="r1", weights="r2")
        self.outputs = code.numbered("output", ("r3", "r5"))
        self.channels_left, self.zero_point = code.registers(channels_left="r7", zero_point="r4")
        self.word_step, self.spare = code.registers(word_step="r9", spare="r11")
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))
        self.results = code.numbered("result", ("q0", "q1"))
        self.window, self.words = code.registers(window="q2", words="q3")
        self.filters = code.numbered("filter", ("q4", "q5", "q6", "q7"))
        self.pairs, self.singles = code.slot(), code.slot()
        self.tile_pixels = 1 if shape.line_step else 2  # along the run
        self.position = 0  # of `words`, from the tile's first patch

    def emit(self) -> None:
        code, shape = self.code, self.shape
        self._count_tiles()
        code.ldr(self.channels_left, code.stack_argument(4))
        code.load_constant(self.zero_point, self.finish.zero_point)
        code.load_constant(self.word_step, shape.word_step)
        # A tile's first gather moves on from the tile before, so start one tile short.
        code.add_constant(self.patches, self.patches, -self.tile_pixels * shape.pixel_bytes)
        top, end = code.place(code.new_label("group")), code.new_label("end")
        for group in range(shape.period):
            self._group([(LANES * group + lane) // shape.multiplier for lane in range(LANES)])
            code.subs(self.channels_left, self.channels_left, LANES)
            if group < shape.period - 1:
                code.ble(end)
        code.add(self.patches, self.patches, 4 * LANES * shape.period // shape.multiplier)
        code.bgt(top)
        code.place(end)

    def _count_tiles(self) -> None:
        code, pixels, (pairs, singles) = self.code, self.code.register("pixels", "r3"), self.sums[:2]
        if self.shape.line_step:
            code.ldr(pairs, code.stack_argument(5))
            code.sub(pairs, pairs, 1)
            code.mul(pairs, pairs, pixels)
            code.sub(singles, pixels, pairs)
        else:
            code.lsr(pairs, pixels, 1)
            code.and_(singles, pixels, 1)
        code.strd(pairs, singles, self.pairs)

    def _group(self, channels: list[int]) -> None:
        """`channels` are the lanes' input channels."""
        code, shape, counter = self.code, self.shape, self.sums[0]
        code.mov(counter, 0)
        code.vidup_u32(self.words, counter, 1)
        code.vmul_i32(self.words, self.words, self.word_step)
        code.vadd_i32(self.words, self.words, self.patches)
        if shape.holds_filters:
            for slot, vector in enumerate(self.filters):
                self._load_filter(vector, at(self.stream, slot * shape.weight_bytes))
        code.mov(self.outputs[0], self.output)
        code.add_constant(self.outputs[1], self.output, shape.line_step or shape.output_step)
        code.add(self.output, self.output, LANES * self.finish.itemsize)
        code.ldr(counter, self.pairs)
        if shape.has_partial_group:
            code.vctp_32(self.channels_left)
        with code.hardware_loop("pair", counter, may_be_zero=True):
            self._tile(channels, pixels=2)
        code.ldr(counter, self.singles)
        with code.hardware_loop("single", counter, may_be_zero=True):
            self._tile(channels, pixels=1)
        code.add_constant(self.stream, self.stream, shape.filter_bytes + 16 * len(self.finish.parameters))

    def _tile(self, channels: list[int], pixels: int) -> None:
        code, shape = self.code, self.shape
        results, stream = self.results[:pixels], Cursor(code, self.stream)
        self.position = -self.tile_pixels * shape.pixel_bytes
        for half in range(2):
            for column in range(2):
                sums = self.sums[column::2][:pixels]
                self._channel(channels[half + 2 * column], 2 * half + column, sums, stream)
            for pixel, result in enumerate(results):
                code.vmov(Lane(result, half + 2), Lane(result, half), *self.sums[2 * pixel : 2 * pixel + 2])
        self._move_words(0)
        slots = cycle([self.window] if shape.holds_filters else [self.window, *self.filters[1:]])

        def fetch(name: str) -> Register:
            offset = shape.filter_bytes + 16 * self.finish.parameters.index(name)
            code.vldrw_u32(vector := next(slots), stream.at(offset))
            return vector

        self.finish.requantize(code, results, fetch, self.zero_point, self.filters[0])
        self.finish.clamp(code, results, next(slots), self.spare)
        stream.move_to(0)
        step, outputs = self.tile_pixels * shape.output_step, self.outputs[:pixels]
        if step in VECTOR_REACH:
            self.finish.store(code, results, [post(each, step) for each in outputs], shape.has_partial_group)
            return
        self.finish.store(code, results, [at(each) for each in outputs], shape.has_partial_group)
        for output in outputs:
            code.add_constant(output, output, step)

    def _channel(self, channel: int, slot: int, sums: list[Register], stream: Cursor) -> None:
        """The dot products of one filter, for each pixel of the tile."""
        code, shape = self.code, self.shape
        for step in range(shape.steps):
            weights = self.filters[slot if shape.holds_filters else step % 2]
            if not shape.holds_filters:
                self._load_filter(weights, stream.at((slot * shape.steps + step) * shape.weight_bytes))
            for pixel, total in enumerate(sums):
                if pixel and shape.line_step:
                    code.vshr_u32(self.window, self.window, 8)
                else:
                    self._gather(4 * channel + 4 * step * shape.word_step + pixel * shape.pixel_bytes)
                code.emit(
                    f"vmladav{'a' * bool(step)}.s{8 * self.finish.itemsize}", total, self.window, weights
                )

    def _gather(self, offset: int) -> None:
        if offset - self.position not in _GATHER_REACH:
            self._move_words(offset)
        address = at(self.words, offset - self.position)
        if offset == 0 and self.position < 0:  # moves on from the tile before, for free
            address, self.position = pre(self.words, -self.position), 0
        self.code.vldrw_u32(self.window, address)

    def _move_words(self, offset: int) -> None:
        if step := offset - self.position:
            self.code.load_constant(self.spare, abs(step))
            self.code.emit("vadd.i32" if step > 0 else "vsub.i32", self.words, self.words, self.spare)
        self.position = offset

    def _load_filter(self, vector: Register, address: Address) -> None:
        self.code.emit(f"vldrb.s{8 * self.finish.itemsize}", vector, address)
