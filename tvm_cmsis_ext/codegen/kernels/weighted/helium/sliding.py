"""Helium tiles for long depthwise filters of one row: four pixels of a channel, a pixel in each lane.

The band is first turned into words of four columns, so that one gather brings 16 columns of a channel. They
serve four pixels, since the filter slides along them: it is loaded from among zeros, at four addresses.

    window    a b c d e f g h . .
    filter0   1 2 3 4 5 0 0 0 0 0  --vmladav-->  sum0
    filter1   0 1 2 3 4 5 0 0 0 0  --vmladav-->  sum1 ...
"""

import math
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import (
    LANES,
    VectorFinish,
    channel_parameters,
    parameter_values,
)
from tvm_cmsis_ext.codegen.kernels.weighted.helium.quads import store_interleaved
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import ARGUMENTS, Tiles, begin_routine, side_by_side, words
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Lane, at, post, pre
from tvm_cmsis_ext.machine.overlap import Turn, aside, overlap_counts, overlapped_turns

BLOCK_CHANNELS = 16  # what one interleaving store turns
_QUAD_BYTES = 4 * BLOCK_CHANNELS  # four columns of the workspace
_LONGEST_WINDOW = 48  # in columns: a gather moves its addresses by at most 508 bytes


@dataclass(frozen=True)
class _SlidingShape:
    """All that the sliding routine's code depends on."""

    name: str
    taps: int
    stride: int  # in columns
    column_bytes: int
    output_step: int
    finish: VectorFinish

    @property
    def steps(self) -> int:
        """The vectors that four pixels read."""
        return -(-(self.taps + (LANES - 1) * self.stride) // 16)

    @property
    def leading_zeros(self) -> int:
        return LANES * self.stride

    @property
    def filter_bytes(self) -> int:
        return self.leading_zeros + 16 * self.steps


class HeliumSliding(Tiles):
    operator = "depthwise"
    arguments = (*ARGUMENTS, "channels", "workspace")
    may_split = False
    rereads_weights = False

    @staticmethod
    def suits(geometry: Geometry, plan: Requantization) -> bool:
        is_plain = geometry.activation is INT8 and geometry.group_filters == 1
        (height, taps), stride = geometry.window.kernel, geometry.pixel_step
        reads_all = height == 1 and stride <= taps  # or columns would be turned in vain
        is_in_reach = taps + (LANES - 1) * stride <= _LONGEST_WINDOW
        return is_plain and reads_all and is_in_reach and "right" not in parameter_values(plan)

    @cached_property
    def _shape(self) -> _SlidingShape:
        geometry, finish = self.band.geometry, VectorFinish.of(self.plan)
        taps, stride = geometry.window.kernel[1], geometry.pixel_step
        return _SlidingShape(self.name, taps, stride, self.band.column_bytes, geometry.output_step, finish)

    @property
    def pixel_multiple(self) -> int:
        return LANES

    def workspace_bytes(self, run: int) -> int:
        return ((math.ceil(run / LANES) - 1) * self._shape.stride + 4 * self._shape.steps) * _QUAD_BYTES

    def counts(self, pixels: int, lines: int) -> dict[str, float]:
        quads, channels = (
            self.band.geometry.columns(pixels) // 4,
            self.band.geometry.channels / self.band.blocks,
        )
        return {"quads": quads, "channels": channels} | overlap_counts("tiles", math.ceil(pixels / LANES))

    def pack(self, channels: range) -> bytes:
        """For each channel: its constants, then its filter among zeros."""
        shape, plan = self._shape, self.plan
        constants = channel_parameters(plan, shape.finish.parameters, channels)
        zeros = shape.leading_zeros, 16 * shape.steps - shape.taps
        return side_by_side([words(constants), np.pad(plan.filters[channels], ((0, 0), zeros))])

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        return _routine(self._shape)


@cache
def _routine(shape: _SlidingShape) -> Routine:
    summary = f"Depthwise 1x{shape.taps}, four pixels of a channel at a time."
    code = begin_routine(shape.name, Isa.HELIUM, HeliumSliding.arguments, summary)
    with code.reorderable():
        _interleave(code, shape)
        _Channels(code, shape).emit()
    return code


def _interleave(code: Routine, shape: _SlidingShape) -> None:
    """Fills the workspace from the band. What lies past the last column meets zeros, or is not stored."""
    pixels, quads, columns = code.registers(pixels="r3", quads="r4", columns="r5")
    source, vectors = (
        Cursor(code, code.register("patches", "r0")),
        code.numbered("column", ("q0", "q1", "q2", "q3")),
    )

    code.ldr(quads, code.stack_argument(5))
    code.load_constant(columns, shape.stride)
    code.mul(columns, columns, pixels)
    code.add_constant(columns, columns, shape.taps - shape.stride)
    code.lsr(LR, columns, 2)
    with (
        code.hardware_loop("quad", LR, may_be_zero=True, times="quads"),
        advancing({source: 4 * shape.column_bytes}),
    ):
        for index, vector in enumerate(vectors):
            code.vldrb_u8(vector, source.walk_to(index * shape.column_bytes))
        store_interleaved(Cursor(code, quads), 0, vectors)
    source.position, loaded, end = 0, code.new_label("loaded"), code.new_label("interleaved")
    code.ands(columns, columns, 3)
    code.beq(end)
    for index, vector in enumerate(vectors[:3]):
        if index:
            code.cmp(columns, index)
            code.beq(loaded)
        code.vldrb_u8(vector, source.walk_to(index * shape.column_bytes))
    code.place(loaded)
    store_interleaved(Cursor(code, quads), 0, vectors)
    code.place(end)


class _Channels:
    def __init__(self, code: Routine, shape: _SlidingShape) -> None:
        self.code, self.shape = code, shape
        self.output, self.weights, self.tile_output = code.registers(
            output="r1", weights="r2", tile_output="r3"
        )
        self.zero_point, self.tiles = code.registers(zero_point="r4", tiles="r11")
        homes = zip(shape.finish.parameters, ("r5", "r7", "r9"), strict=False)
        self.parameters = {name: code.register(name, machine) for name, machine in homes}
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))
        self.result, self.window, self.words, self.places = code.registers(
            result="q0", window="q1", words="q2", places="q3"
        )
        self.filters = code.numbered("filter", ("q4", "q5", "q6", "q7"))
        self.tile_bytes = shape.stride * _QUAD_BYTES
        self.to_next_channel = code.slot()

    def emit(self) -> None:
        code, shape = self.code, self.shape
        self._set_up()
        code.ldr(channels_left := code.register("channels_left", "r0"), code.stack_argument(4))
        with aside(code) as start:
            self._sum()
        with aside(code) as end:
            self._finish(is_last=False)
        with code.countdown("channel", channels_left, times="channels"):
            code.dls(LR, self.tiles)
            code.mov(self.tile_output, self.output)
            for parameter in self.parameters.values():
                code.ldr(parameter, post(self.weights, 4))
            if shape.steps == 1:
                for lane in range(LANES):
                    self._load_filter(lane, 0)
            code.lines += start
            overlapped_turns(code, "tiles", None, Turn(start, [], end), lambda top: code.le(LR, top))
            code.add(self.output, self.output, shape.finish.output.bytes)
            code.add_constant(self.weights, self.weights, shape.filter_bytes)
            self._finish(is_last=True)

    def _set_up(self) -> None:
        code, shape, (index, size, base, _) = self.code, self.shape, self.sums
        pixels = code.register("pixels", "r3")
        code.add(self.tiles, pixels, LANES - 1)
        code.lsr(self.tiles, self.tiles, 2)
        code.sub(size, pixels, 1)
        code.and_(size, size, LANES - 1)
        code.add(size, size, 1)
        code.vctp_32(size)  # the pixels of the last tile
        shape.finish.load_zero_point(code, self.zero_point)
        code.mov(index, 0)
        code.vidup_u32(self.places, index, 1)
        code.ldr(base, code.stack_argument(5))
        code.add_constant(base, base, self._window_offset(shape.steps - 1) - self.tile_bytes)
        code.vshl_i32(self.words, self.places, _QUAD_BYTES.bit_length() - 1)
        code.vadd_i32(self.words, self.words, base)
        code.load_constant(size, shape.output_step)
        code.vmul_i32(self.places, self.places, size)
        code.load_constant(base, self.tile_bytes)
        code.mul(base, base, self.tiles)
        code.rsb(base, base, 4)
        code.emit("str", base, self.to_next_channel)

    @staticmethod
    def _window_offset(step: int) -> int:
        return 4 * _QUAD_BYTES * step

    def _load_filter(self, lane: int, step: int) -> None:
        offset = self.shape.leading_zeros + 16 * step - lane * self.shape.stride
        self.code.vldrb_s8(self.filters[lane], at(self.weights, offset))

    def _sum(self) -> None:
        """Each gather moves `words` on from the one before."""
        code, steps = self.code, self.shape.steps
        position = self._window_offset(steps - 1) - self.tile_bytes
        for step in range(steps):
            code.vldrw_u32(self.window, pre(self.words, self._window_offset(step) - position))
            position = self._window_offset(step)
            for lane in (0, 2, 1, 3):
                if steps > 1:
                    self._load_filter(lane, step)
                code.emit(
                    "vmladava.s8" if step else "vmladav.s8", self.sums[lane], self.window, self.filters[lane]
                )

    def _finish(self, is_last: bool) -> None:
        code, finish, result, spare = self.code, self.shape.finish, self.result, self.sums[0]
        for lane in range(2):
            code.vmov(Lane(result, lane + 2), Lane(result, lane), *self.sums[lane::2])
        finish.requantize(code, [result], self.parameters.__getitem__, self.zero_point, self.window)
        finish.clamp(code, [result], self.window, spare)
        if is_last:
            code.ldr(spare, self.to_next_channel)
            code.vadd_i32(self.words, self.words, spare)
        finish.store(code, [result], [at(self.tile_output, self.places)], is_partial=is_last)
        if not is_last:
            code.add_constant(self.tile_output, self.tile_output, LANES * self.shape.output_step)
