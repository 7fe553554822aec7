"""DSP tiles for a dense layer on one vector that a ReLU has thinned: eight channels, from two inputs a step.

Such a layer waits on flash, and the weights of an input at its zero point need not be fetched. The others
are listed first. Weights lie by tap, two channels to a halfword (halfwords.py), so `pkhbt` and `pkhtb`
can pair any two taps for `smlad`.

    r0 list    r2 weights    r1, r3, r4, r5 inputs and weights, then constants    r6 to r12, lr sums
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted, loop_until
from tvm_cmsis_ext.codegen.kernels.weighted.band import Band, InPlace
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.halfwords import (
    may_share_halfwords,
    part_shared_sums,
    shared_finishes,
    with_shared_halfwords,
)
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT8, Layout
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import SparseDense, grouped, words
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.instruction import Past, Register, at, post

_GROUP = 8
_MOST_TAPS = 1000  # so that one pointer reaches all three columns of the list
_END = 3  # entries of zeros: one to complete a pair, and a pair that ends the loop
_UNROLLS = (1, 4)


@dataclass(frozen=True, eq=False)
class DspSkipping(SparseDense):
    span: int  # channels whose weights for one tap lie together: what the cache fills at once
    unrolled: int

    @classmethod
    def variants(cls, band: Band, plan: Requantization) -> Iterator["DspSkipping"]:
        geometry, span = band.geometry, max(band.cpu.part.constants.fill_bytes, _GROUP)
        is_thinned = geometry.zeros and geometry.activation is plan.output is plan.encoding is INT8
        suits = isinstance(band, InPlace) and geometry.is_one_vector and is_thinned
        if suits and len(band.taps()) <= _MOST_TAPS and may_share_halfwords(plan, slice(1, None, 2)):
            spans = [size for size in (32, 16, _GROUP) if size <= span and geometry.filters % size == 0]
            yield from (cls(band, plan, size, unrolled) for size in spans[:1] for unrolled in _UNROLLS)

    @property
    def column_bytes(self) -> int:
        """The list has a column of values, one of their weights' offsets, and one of those plus 4."""
        return (self.taps + _END + 1) // 2 * 4

    def workspace_bytes(self, run: int) -> int:
        return 3 * self.column_bytes

    def weight_reads(self, pixels: int, lines: int) -> float:
        cache = self.band.cpu.part.constants
        weights = self.taps * self.filters / self.block_bytes
        return 1 - weights * self.band.geometry.zeros ** max(cache.fill_bytes // self.span, 1)

    @cached_property
    def finishes(self) -> tuple[ScalarFinish, ScalarFinish]:
        return shared_finishes(self.plan)

    @property
    def layout(self) -> Layout:
        return Layout(self.plan.encoding, {"channel": self.span}, {"tap": self.taps}, "tap channel")

    def pack(self, channels: range) -> bytes:
        """All the weights, and then for each tile its biases and the constants of each channel's finish."""
        plan = self.plan
        unfolded = plan.bias + self.band.geometry.zero_point * plan.filters.sum(axis=1)
        bias, weights = with_shared_halfwords(grouped(unfolded, 2), grouped(plan.filters, 2))
        constants = [
            values[lane::_GROUP, None]
            for lane in range(_GROUP)
            for values in self.finishes[lane % 2].parameters().values()
            if not plan.is_uniform
        ]
        by_span = self.layout.pack(weights.reshape(-1, self.span, self.taps))
        return by_span.tobytes() + words(np.hstack([bias.reshape(-1, _GROUP), *constants])).tobytes()

    def _routine(self, run_lengths: frozenset[int]) -> Routine:
        code = self._begin(f"{self.filters} channels, from those of {self.taps} inputs that are not zero.")
        _SkippingLoops(code, self).emit()
        return code


class _SkippingLoops:
    def __init__(self, code: Routine, tiles: DspSkipping) -> None:
        self.code, self.tiles = code, tiles
        self.entries, self.output, self.weights = code.registers(entries="r0", output="r1", weights="r2")
        self.sums = code.numbered("sum", CORE_REGISTERS[6:])
        self.next_output, self.next_constants = code.slot(), code.slot()

    def emit(self) -> None:
        code, tiles, weights = self.code, self.tiles, self.weights
        spans, span_bytes, constants = (
            tiles.filters // tiles.span,
            tiles.layout.bytes,
            code.register("constants", "r3"),
        )
        code.emit("str", self.output, self.next_output)
        code.add_constant(constants, weights, spans * span_bytes)
        code.emit("str", constants, self.next_constants)
        self._list_inputs()
        with loop_until(code, weights, spans * span_bytes, code.slot(), "span", spans):
            with loop_until(code, weights, tiles.span, code.slot(), "tile", tiles.span // _GROUP):
                self._sum()
                with code.reorderable():
                    self._finish()
                code.add(weights, weights, _GROUP)
            code.add_constant(weights, weights, span_bytes - tiles.span)

    def _list_inputs(self) -> None:
        """Every input is stored, and the next goes over it unless it is not zero."""
        code, tiles, column = self.code, self.tiles, self.tiles.column_bytes
        patch, entry, value, offset, further, left = code.registers(
            patch="r0", entry="r1", value="r3", offset="r4", further="r5", left="r6"
        )
        code.ldr(entry, code.stack_argument(4))
        code.movs(offset, 0)
        with counted(code, "input", tiles.taps, left):
            code.ldrsb(value, post(patch, 1))
            code.strh(offset, at(entry, column))
            code.adds(further, offset, 4)
            code.strh(further, at(entry, 2 * column))
            code.adds(offset, tiles.span)
            zero_point = tiles.band.geometry.zero_point
            code.emit("subs" if zero_point > 0 else "adds", value, abs(zero_point))
            code.it("ne")
            code.strhne(value, post(entry, 2))
        for place in (column * each + 2 * index for each in range(3) for index in range(_END)):
            code.strh(left, at(entry, place))

    def _sum(self) -> None:
        code, tiles, constants = self.code, self.tiles, self.code.register("constants", "r3")
        code.ldr(constants, self.next_constants)
        code.ldr(self.entries, code.stack_argument(4))
        code.ldmia(Past(constants), self.sums)
        code.emit("str", constants, self.next_constants)
        top, done, values = code.new_label("entries"), code.new_label("done"), code.register("values", "r1")
        with (
            code.repeated(tiles.taps * (1 - tiles.band.geometry.zeros) / 2 / tiles.unrolled),
            code.reorderable(),
        ):
            code.place(top)
            for step in range(tiles.unrolled):
                code.ldr(values, at(self.entries, 4 * step))
                self._load_taps(step, half=0)
                code.cmp(values, 0)
                code.beq(done)
                self._multiply(self.sums[:4])
                self._load_taps(step, half=1)
                self._multiply(self.sums[4:])
            code.add(self.entries, self.entries, 4 * tiles.unrolled)
            code.b(top)
        code.place(done)

    def _load_taps(self, step: int, half: int) -> None:
        """Four channels' weights, for each of two inputs."""
        taps = self.code.registers(first="r3", second="r4")
        for index, register in enumerate(taps):
            self.code.ldrh(
                register, at(self.entries, (1 + half) * self.tiles.column_bytes + 4 * step + 2 * index)
            )
        for register in taps:
            self.code.ldr(register, at(self.weights, register))

    def _multiply(self, sums: list[Register]) -> None:
        code = self.code
        values, first, second, low, high = code.registers(
            values="r1", first="r3", second="r4", low="r5", high="r4"
        )
        code.pkhbt(low, first, second, "lsl #16")
        code.pkhtb(high, second, first, "asr #16")
        for taps, upper in ((low, sums[1]), (high, sums[3])):
            code.smlad(upper, values, taps, upper)
        for taps, lower in ((low, sums[0]), (high, sums[2])):
            code.sxtb16(taps, taps)
            code.smlad(lower, values, taps, lower)

    def _finish(self) -> None:
        code, tiles, stream = self.code, self.tiles, self.code.register("constants", "r0")
        is_uniform = tiles.plan.is_uniform
        part_shared_sums(code, self.sums, tiles.finishes[1])
        code.ldr(self.output, self.next_output)
        code.ldr(stream, self.next_constants)
        for channel in (0, 2, 4, 6, 1, 3, 5, 7) if is_uniform else range(_GROUP):
            finish = tiles.finishes[channel % 2]
            constants = list(map(code.register, finish.parameters(), ("r3", "r4", "r5")))
            for constant, values in zip(constants, finish.parameters().values(), strict=True):
                if not is_uniform:
                    code.ldr(constant, post(stream, 4))
                elif channel < 2:
                    code.load_constant(constant, values[0])
            finish.apply(code, self.sums[channel], constants)
            code.strb(self.sums[channel], at(self.output, channel))
        code.add(self.output, self.output, _GROUP)
        code.emit("str", self.output, self.next_output)
        code.emit("str", stream, self.next_constants)
