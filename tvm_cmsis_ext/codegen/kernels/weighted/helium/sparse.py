"""Helium tiles for a dense layer on one vector that a ReLU has thinned: eight channels, eight inputs a step.

Such a layer waits on flash, so a line of it holds one input's weights for 32 channels, and only the lines of
the inputs that are not zero are read. Those are listed first. A gather then brings two channels' weights
for each of eight, and a `vmladava` picks either channel by where the inputs lie in their halfwords:

    weights   a0 b0 | a1 b1 | ...
    low       x0  0 | x1  0 | ...    gives channel a
    high       0 x0 |  0 x1 | ...    gives channel b

Inputs run from 0 to 255, so the products are unsigned: each weight is stored 128 too large, and each sum
starts from -128 times the inputs' total.

The sums take all eight even registers, lr too, so one pointer must read the whole list. For each step that
has eight offsets of weights, as halfwords, and then the eight inputs, as bytes.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted, loop_until
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import LANES, VectorFinish, parameter_values
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import SparseDense, grouped, overlapping_blocks, words
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.instruction import LR, Address, Lane, Register, at, post
from tvm_cmsis_ext.machine.part import LINE_BYTES

_STEP = 8  # inputs
_STEP_BYTES = 3 * _STEP  # of the list
_GROUP = 8  # channels
_MOST_TAPS = 2**16 // LINE_BYTES  # a gather's offsets are halfwords


@dataclass(frozen=True, eq=False)
class HeliumSkipping(SparseDense):
    @staticmethod
    def suits(band: Band, plan: Requantization) -> bool:
        geometry = band.geometry
        is_thinned = geometry.zeros > 0 and geometry.activation is INT8 and geometry.zero_point == -128
        fits = len(band.taps()) <= _MOST_TAPS and geometry.filters >= _GROUP and not plan.is_raw
        return isinstance(band, InPlace) and geometry.is_one_vector and is_thinned and fits

    @property
    def expected(self) -> float:
        """How many inputs are not zero."""
        return self.taps * (1 - self.band.geometry.zeros)

    @cached_property
    def channels(self) -> np.ndarray:
        """The output channels of each group in turn."""
        return np.concatenate(overlapping_blocks(self.filters, _GROUP))

    def workspace_bytes(self, run: int) -> int:
        """The list has room for a spare step, which the last one loads."""
        return _STEP_BYTES * (-(-self.taps // _STEP) + 1)

    def weight_reads(self, pixels: int, lines: int) -> float:
        return 1 - self.band.geometry.zeros * self.taps * self.filters / self.block_bytes

    @cached_property
    def finish(self) -> VectorFinish:
        return VectorFinish.of(self.plan)

    @cached_property
    def shared(self) -> dict[str, int]:
        """The parameters that all channels have. They are data too, so that layers can share a routine."""
        values = parameter_values(self.plan) if self.plan.is_uniform else {}
        return {name: values[name][0] for name in values if name != "bias"}

    @cached_property
    def streamed(self) -> dict[str, np.ndarray]:
        """The parameters that differ between channels, as they are stored."""
        plan = self.plan
        bias = plan.bias + self.band.geometry.zero_point * plan.filters.sum(axis=1)
        values = parameter_values(plan) | {"bias": bias}
        stored = {name: values[name].astype("<i4") for name in values if name not in self.shared}
        return stored | ({"bias": bias.astype("<i2")} if abs(bias).max() < 2**15 else {})

    @property
    def layout(self) -> Layout:
        return Layout(INT8, {"channel": LINE_BYTES}, {"tap": self.taps}, "tap channel")

    def pack(self, channels: range) -> bytes:
        """All the weights, the shared parameters, and then the others for each four channels."""
        weights = self.layout.pack(grouped(self.plan.filters[self.channels] + 128, LINE_BYTES))
        vectors = [
            values[self.channels].reshape(-1, LANES).view(np.uint8) for values in self.streamed.values()
        ]
        return weights.tobytes() + words(list(self.shared.values())).tobytes() + np.hstack(vectors).tobytes()

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels, from those of {self.taps} inputs that are not zero.")
        _SkippingLoops(code, self).emit()
        return code


class _Listing:
    """The order of the list is free, so each lane fills a stretch of its own, and counts its inputs first."""

    def __init__(self, code: Routine, tiles: HeliumSkipping) -> None:
        self.code, self.tiles = code, tiles
        self.patch, self.entries, self.zero_point = code.registers(patch="r0", entries="r1", zero_point="r7")
        self.listed, self.total, self.one = code.registers(listed="r4", total="r6", one="r8")
        self.inputs, self.ranks, self.indices = code.registers(inputs="q0", ranks="q1", indices="q2")

    def emit(self, end: Address, excess: Address) -> None:
        """Leaves where the list ends, and what each sum starts from."""
        code, listed, total = self.code, self.listed, self.total
        code.ldr(self.entries, code.stack_argument(4))
        code.load_constant(self.zero_point, -128)
        code.mov(self.one, 1)
        self._count()
        self._list()
        self._lay_out()
        code.add(listed, listed, listed, "lsl #1")
        code.add(listed, listed, self.entries)
        code.emit("str", listed, end)
        code.mul(total, total, self.zero_point)
        code.emit("str", total, excess)

    @contextmanager
    def _each_vector(self, stem: str) -> Iterator[None]:
        code, taps, cursor = self.code, self.tiles.taps, self.code.register("cursor", "r3")
        code.mov(cursor, self.patch)
        code.load_constant(LR, taps)
        with code.tail_predicated_loop(stem, LR, 16, times=-(-taps // _STEP)):
            code.vldrb_s16(self.inputs, post(cursor, _STEP))
            yield

    def _count(self) -> None:
        """Each lane's first rank in the list is the sum of the counts in the lanes below."""
        code, (counts, carry) = self.code, self.code.registers(counts="q3", carry="r3")
        code.vmov_i16(counts, 0)
        with self._each_vector("count"):
            code.vpt_i16("ne", self.inputs, self.zero_point)
            code.vaddt_i16(counts, counts, self.one)
        code.vaddv_u16(self.listed, counts)
        code.vmov_i16(self.ranks, 0)
        with counted(code, "lane", _STEP - 1):
            code.movs(carry, 0)
            code.vshlc(counts, carry, 16)
            code.vadd_i16(self.ranks, self.ranks, counts)

    def _list(self) -> None:
        """Only the indices of the inputs that are not zero, where the steps will not overtake them."""
        code, (index, self.found) = self.code, self.code.registers(index="r10", found="r5")
        code.add_constant(self.found, self.entries, self.tiles.workspace_bytes(1) // 3)
        code.mov(index, 0)
        with self._each_vector("list"):
            code.vidup_u16(self.indices, index, 1)
            code.vptt_i16("ne", self.inputs, self.zero_point)
            code.vstrht_16(self.indices, at(self.found, self.ranks, "uxtw #1"))
            code.vaddt_i16(self.ranks, self.ranks, self.one)

    def _lay_out(self) -> None:
        """Idle lanes of the last step take the first input's weights, which are in the cache anyway."""
        code, (first, left, step) = self.code, self.code.registers(first="r10", left="r9", step="r3")
        offsets, filler = code.registers(offsets="q3", filler="q4")
        code.ldrh(first, at(self.found))
        code.cmp(self.listed, 0)
        code.csel(first, first, "zr", "ne")
        code.vdup_16(filler, first)
        code.mov(left, self.listed)
        code.mov(step, self.entries)
        code.mov(self.total, 0)
        with code.repeated(self.tiles.expected / _STEP + 0.5):
            top = code.place(code.new_label("lay_out"))
            code.vldrh_u16(self.indices, post(self.found, 2 * _STEP))
            code.vctp_16(left)
            code.vpsel(self.indices, self.indices, filler)
            code.vpstt()
            code.vldrbt_s16(self.inputs, at(self.patch, self.indices))
            code.vsubt_i16(self.inputs, self.inputs, self.zero_point)
            code.subs(left, left, _STEP)
            code.vshl_i16(offsets, self.indices, LINE_BYTES.bit_length() - 1)
            code.vstrb_16(self.inputs, at(step, 2 * _STEP))
            code.vaddva_u16(self.total, self.inputs)
            code.vstrh_16(offsets, post(step, _STEP_BYTES))
            code.bgt(top)


class _SkippingLoops:
    def __init__(self, code: Routine, tiles: HeliumSkipping) -> None:
        self.code, self.tiles = code, tiles
        self.entries, self.end = code.registers(entries="r1", end="r3")
        self.bases = code.numbered("weights", ("r11", "r5", "r7", "r9"))  # one for each pair of channels
        self.sums = code.numbered("sum", (*CORE_REGISTERS[::2], "lr"))
        self.low, self.high, self.offsets = code.registers(low="q0", high="q1", offsets="q2")
        self.pairs = code.numbered("pair", ("q3", "q4"))
        self.progress, self.list_end, self.excess = code.slot(8), code.slot(), code.slot()
        self.multiplier = code.slot()  # its instruction takes a core register
        self.last_output = code.slot() if tiles.filters % _GROUP else None
        in_vectors = [name for name in tiles.shared if name != "multiplier"]
        self.held = dict(zip(in_vectors, map(code.register, in_vectors, ("q5", "q6")), strict=True))

    def emit(self) -> None:
        code, tiles, (weights, spare) = self.code, self.tiles, self.bases[:2]
        with code.reorderable():
            self._begin()
            _Listing(code, tiles).emit(self.list_end, self.excess)
        self._start_sums()
        whole, rest = divmod(len(tiles.channels), LINE_BYTES)
        span_end = code.slot()
        if whole:
            with loop_until(code, weights, whole * tiles.layout.bytes, code.slot(), "span", whole, spare):
                self._span(LINE_BYTES, span_end)
                code.add_constant(weights, weights, tiles.layout.bytes - LINE_BYTES)
        if rest:
            self._span(rest, span_end)

    def _begin(self) -> None:
        code, tiles = self.code, self.tiles
        output, weights, parameters, value = code.registers(
            output="r1", weights="r2", parameters="r3", value="r4"
        )
        code.mov(self.bases[0], weights)
        code.add_constant(parameters, weights, -(-tiles.filters // LINE_BYTES) * tiles.layout.bytes)
        for name in tiles.shared:
            code.ldr(value, post(parameters, 4))
            if name in self.held:
                code.vdup_32(self.held[name], value)
            else:
                code.emit("str", value, self.multiplier)
        code.strd(output, parameters, self.progress)
        if self.last_output:
            code.add_constant(output, output, (tiles.filters - _GROUP) * tiles.finish.output.bytes)
            code.emit("str", output, self.last_output)

    def _span(self, channels: int, end: Address) -> None:
        code, (weights, spare) = self.code, self.bases[:2]
        with loop_until(code, weights, channels, end, "group", channels // _GROUP, spare):
            for pair, base in enumerate(self.bases[1:], 1):
                code.add(base, weights, 2 * pair)
            self._steps()
            with code.reorderable():
                self._multiply(5)
                self._multiply(7)
                self._finish()
                self._start_sums()  # while the finish waits for its results
                code.add(weights, weights, _GROUP)

    def _start_sums(self) -> None:
        code = self.code
        code.ldr(self.entries, code.stack_argument(4))
        code.ldrd(self.end, self.sums[0], self.list_end)  # and the excess
        code.vldrh_u16(self.offsets, post(self.entries, 2 * _STEP))
        code.vmov_i16(self.high, 0)
        code.vldrb_u16(self.low, post(self.entries, _STEP))
        for total in self.sums[1:]:
            code.mov(total, self.sums[0])

    def _steps(self) -> None:
        """Two multiplies wait for the next step, so that something can issue between any two."""
        code = self.code
        with code.repeated(self.tiles.expected / _STEP + 0.5):
            top, end = code.place(code.new_label("step")), code.new_label("summed")
            self._multiply(5)
            self._gather(0)
            self._multiply(7)
            code.vshl_i16(self.high, self.low, 8)
            self._multiply(0)
            self._gather(1)
            self._multiply(1)
            code.cmp(self.entries, self.end)
            self._multiply(2)
            self._gather(2)
            self._multiply(3)
            self._gather(3)
            self._multiply(4)
            code.vldrh_u16(self.offsets, post(self.entries, 2 * _STEP))
            self._multiply(6)
            code.vldrb_u16(self.low, post(self.entries, _STEP))
            code.bhs(end)
            code.le(top)  # with no count it leaves lr alone, and still costs nothing to repeat
        code.place(end)

    def _gather(self, pair: int) -> None:
        self.code.vldrh_u16(self.pairs[pair % 2], at(self.bases[pair], self.offsets))

    def _multiply(self, channel: int) -> None:
        pair, half = divmod(channel, 2)
        self.code.vmladava_u8(self.sums[channel], self.pairs[pair % 2], (self.low, self.high)[half])

    def _finish(self) -> None:
        code, finish, streamed = self.code, self.tiles.finish, self.tiles.streamed
        output, parameters, zero_point, multiplier = code.registers(
            output="r1", parameters="r3", zero_point="r7", multiplier="r9"
        )
        results, spare = code.numbered("result", ("q0", "q1")), self.offsets
        slots = cycle(self.pairs)

        def fetch(name: str) -> Register:
            if name in self.held:
                return self.held[name]
            if name not in streamed:
                return multiplier
            size, vector = streamed[name].itemsize, next(slots)
            code.emit("vldrw.u32" if size == 4 else "vldrh.s32", vector, post(parameters, LANES * size))
            return vector

        code.ldrd(output, parameters, self.progress)
        if "multiplier" in self.tiles.shared:
            code.ldr(multiplier, self.multiplier)
        code.load_constant(zero_point, finish.zero_point)
        for result, sums in zip(results, (self.sums[:LANES], self.sums[LANES:]), strict=True):
            for lane in range(2):
                code.vmov(Lane(result, lane + 2), Lane(result, lane), *sums[lane::2])
            finish.requantize(code, [result], fetch, zero_point, spare)
        finish.clamp(code, results, spare, self.sums[0])
        finish.store(code, results, [post(output, LANES * finish.output.bytes)] * 2, is_partial=False)
        if self.last_output:  # the last group goes back over the one before
            code.ldr(last := code.register("last_output", "r9"), self.last_output)
            code.cmp(output, last)
            code.csel(output, output, last, "lo")
        code.strd(output, parameters, self.progress)
