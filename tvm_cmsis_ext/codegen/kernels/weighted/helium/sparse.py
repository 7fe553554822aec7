"""Helium tiles for a dense layer on one vector that a ReLU has thinned: four channels, eight inputs a step.

Such a layer waits on flash, so a line of it holds one input's weights for 32 channels, and only the lines of
the inputs that are not zero are read. Those are listed first. A gather then brings two channels' weights
for each of eight, and a `vmladava` picks either channel by where the inputs lie in their halfwords:

    weights   a0 b0 | a1 b1 | ...
    low       x0  0 | x1  0 | ...    gives channel a
    high       0 x0 |  0 x1 | ...    gives channel b

Inputs run from 0 to 255, so the products are unsigned: each weight is stored 128 too large, and each sum
starts from -128 times the inputs' total.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle, product

from tvm_cmsis_ext.codegen.kernels.counted import counted, unrolled
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import (
    LANES,
    VectorFinish,
    packed_parameters,
    parameter_values,
)
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import SparseDense, grouped
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.instruction import Lane, Register, at, post
from tvm_cmsis_ext.machine.part import LINE_BYTES

_STEP = 8  # inputs
_MOST_TAPS = 2**16 // LINE_BYTES  # a gather's offsets are halfwords


@dataclass(frozen=True, eq=False)
class HeliumSkipping(SparseDense):
    @staticmethod
    def suits(band: Band, plan: Requantization) -> bool:
        geometry = band.geometry
        is_one_vector = geometry.output_height == geometry.output_width == geometry.groups == 1
        is_thinned = geometry.zeros > 0 and geometry.activation is INT8 and geometry.zero_point == -128
        fits = len(band.taps()) <= _MOST_TAPS and geometry.filters % LANES == 0 and not plan.is_raw
        return isinstance(band, InPlace) and is_one_vector and is_thinned and fits

    @property
    def expected(self) -> float:
        """How many inputs are not zero."""
        return self.taps * (1 - self.band.geometry.zeros)

    @property
    def list_length(self) -> int:
        """A step reads the next one's offsets. The list has those, and then a byte for each value."""
        return self.taps + -self.taps % _STEP + _STEP

    def workspace_bytes(self, run: int) -> int:
        return 3 * self.list_length

    def weight_reads(self, pixels: int, lines: int) -> float:
        return 1 - self.band.geometry.zeros * self.taps * self.filters / self.block_bytes

    @cached_property
    def finish(self) -> VectorFinish:
        return VectorFinish.of(self.requantization)

    @cached_property
    def streamed(self) -> list[str]:
        """The parameters that differ between channels. The others stay in registers."""
        return [
            name for name in self.finish.parameters if name == "bias" or not self.requantization.is_uniform
        ]

    @property
    def layout(self) -> Layout:
        return Layout(INT8, {"channel": LINE_BYTES}, {"tap": self.taps}, "tap channel")

    def pack(self, channels: range) -> bytes:
        """All the weights, and then each group's parameters."""
        plan = self.requantization
        plan = replace(plan, bias=plan.bias + self.band.geometry.zero_point * plan.filters.sum(axis=1))
        weights = self.layout.pack(grouped(plan.filters + 128, LINE_BYTES))
        return weights.tobytes() + packed_parameters(plan, self.streamed, channels).tobytes()

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels, from those of {self.taps} inputs that are not zero.")
        with code.reorderable():
            _SkippingLoops(code, self).emit()
        return code


class _SkippingLoops:
    def __init__(self, code: Routine, tiles: HeliumSkipping) -> None:
        self.code, self.tiles = code, tiles
        self.output, self.weights, self.parameters = code.registers(
            output="r1", weights="r2", parameters="r3"
        )
        self.offsets, self.values = code.registers(offsets="r5", values="r7")  # where the list is read
        self.listed, self.excess = code.registers(listed="r9", excess="r4")
        self.sums = code.numbered("sum", ("r6", "r8", "r10", "r12"))

    def emit(self) -> None:
        code, tiles = self.code, self.tiles
        self._list_inputs()
        self._total_inputs()
        self.held = {
            name: code.register(name, machine)
            for name, machine in zip(tiles.finish.parameters[1:], ("q5", "q6", "q7"), strict=False)
            if name not in tiles.streamed
        }
        for name, vector in self.held.items():
            code.load_constant(self.sums[0], parameter_values(tiles.requantization)[name][0])
            code.vdup_32(vector, self.sums[0])
        spans = -(-tiles.filters // LINE_BYTES)
        code.add_constant(self.parameters, self.weights, spans * tiles.layout.bytes)
        self._start_sums()
        whole, rest = divmod(tiles.filters, LINE_BYTES)
        if whole:
            code.load_constant(left := code.register("spans_left", "r0"), whole)
            with code.repeated(whole):
                top = code.place(code.new_label("span"))
                code.emit("str", left, slot := code.slot())
                self._span(LINE_BYTES)
                code.add_constant(self.weights, self.weights, tiles.layout.bytes - LINE_BYTES)
                code.ldr(left, slot)
                code.subs(left, left, 1)
                code.bne(top)
        if rest:
            self._span(rest)

    def _list_inputs(self) -> None:
        code, tiles = self.code, self.tiles
        patch, offset, value = code.registers(patch="r0", offset="r3", value="r4")
        code.ldr(self.offsets, code.stack_argument(4))
        code.add_constant(self.values, self.offsets, 2 * tiles.list_length)
        code.mov(self.listed, self.values)
        code.movs(offset, 0)
        for taps in unrolled(code, "input", tiles.taps, 2):
            for _ in taps:
                code.ldrsb(value, post(patch, 1))
                code.strh(offset, at(self.offsets))
                code.adds(offset, LINE_BYTES)
                code.adds(value, 128)
                code.itt("ne")
                code.strbne(value, post(self.values, 1))
                code.addne(self.offsets, 2)
        code.sub(self.listed, self.values, self.listed)

    def _total_inputs(self) -> None:
        code, values = self.code, self.code.register("low", "q0")
        code.sub(self.values, self.values, self.listed)
        code.mov(self.excess, 0)
        with code.tail_predicated_loop("total", self.listed, 8, True, self.tiles.expected / 16):
            code.vldrb_u8(values, post(self.values, 16))
            code.vaddva_u8(self.excess, values)
        code.lsl(self.excess, self.excess, 7)
        code.neg(self.excess, self.excess)

    def _span(self, channels: int) -> None:
        with counted(self.code, "group", channels // LANES, self.code.register("groups_left", "r11")):
            self._sum()
            self._finish()
            self._start_sums()  # while the finish waits for its results
            self.code.add(self.weights, self.weights, LANES)

    def _start_sums(self) -> None:
        code = self.code
        code.ldr(self.offsets, code.stack_argument(4))
        code.add_constant(self.values, self.offsets, 2 * self.tiles.list_length)
        code.vldrh_u16(code.register("places", "q2"), post(self.offsets, 2 * _STEP))
        for total in self.sums:
            code.mov(total, self.excess)

    def _sum(self) -> None:
        code, tiles = self.code, self.tiles
        low, high, offsets = code.registers(low="q0", high="q1", places="q2")
        pairs, bases = code.numbered("pair", ("q3", "q4")), (self.weights, code.register("next_pair", "r0"))
        code.add(bases[1], self.weights, 2)
        with code.tail_predicated_loop("step", self.listed, 16, True, tiles.expected / _STEP + 0.5):
            code.vldrb_u16(low, post(self.values, _STEP))
            code.vshl_i16(high, low, 8)
            for pair, base in zip(pairs, bases, strict=True):
                code.vldrh_u16(pair, at(base, offsets))
            code.vldrh_u16(offsets, post(self.offsets, 2 * _STEP))
            for total, (pair, values) in zip(self.sums, product(pairs, (low, high)), strict=True):
                code.vmladava_u8(total, pair, values)

    def _finish(self) -> None:
        code, finish, zero_point = self.code, self.tiles.finish, self.code.register("zero_point", "r0")
        result, spare, slots = (
            *code.registers(result="q0", spare="q1"),
            cycle(code.numbered("pair", ("q3", "q4"))),
        )

        def fetch(name: str) -> Register:
            if name in self.held:
                return self.held[name]
            code.vldrw_u32(vector := next(slots), post(self.parameters, 16))
            return vector

        for lane in range(2):
            code.vmov(Lane(result, lane + 2), Lane(result, lane), *self.sums[lane::2])
        code.load_constant(zero_point, finish.zero_point)
        finish.requantize(code, [result], fetch, zero_point, spare)
        finish.clamp(code, [result], spare, self.sums[0])
        finish.store(code, [result], [post(self.output, LANES * finish.output.bytes)], is_partial=False)
