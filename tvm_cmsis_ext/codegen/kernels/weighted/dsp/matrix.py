"""DSP tiles for convolution and fully connected layers: two pixels by four channels.

A word of weights holds two taps of two channels, and `smlad` multiplies it by two 16-bit inputs:

    halfword = 256 * upper + lower        smlad on its sxtb16  ->  sum of the lower channel
                                          smlad on the word    ->  256 * upper sum + lower sum

One subtraction at the end parts the sums. Where they could overflow, a second `sxtb16` parts the weights.
A single pixel can also be read as int8 where it lies, and widened in registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from tvm_cmsis_ext.codegen.assembly import CORE_REGISTERS, Address, Operand, Register, Routine, at, post
from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    Tiles,
    begin_routine,
    grouped,
    pixel_loops,
    side_by_side,
    words,
)
from tvm_cmsis_ext.targets.cpu import Isa

_REACH = scalar_reach(Isa.DSP, 4)
_LONG_UNROLL, _SHORT_UNROLL = 36, 8  # steps; a step of the full tile is 56 bytes of code
_MANY_WEIGHTS, _MANY_MACS = 8_000, 100_000  # below both, flash counts for more than the loop's overhead


@dataclass(frozen=True, eq=False)
class DspMatrix(Tiles):
    stack_bytes = 80

    @property
    def name(self) -> str:
        return f"dsp_conv_s{8 * self.band.geometry.itemsize}"

    @property
    def step_taps(self) -> int:
        """The taps in a word of the patch."""
        return 4 // self.band.itemsize

    @cached_property
    def steps(self) -> int:
        return -(-len(self.band.taps()) // self.step_taps)

    @property
    def group(self) -> int:
        """The channels of a tile. A 64-bit sum takes two registers."""
        return 2 if self.requantization.needs_saturation else 4

    @cached_property
    def shares_halfwords(self) -> bool:
        """No halfword and no upper sum can overflow, whatever the input."""
        plan = self.requantization
        is_upper = np.arange(len(plan.bias)) % self.band.filters % 2 == 1
        return (
            bool(plan.fits(8)[is_upper].all() and (plan.filters[is_upper] > -128).all()) and self.group == 4
        )

    @cached_property
    def finishes(self) -> tuple[ScalarFinish, ScalarFinish]:
        """For the lower and the upper channel of a word."""
        general = ScalarFinish(self.requantization)
        scaled = ScaledFinish.of(self.requantization, 8) if self.shares_halfwords else None
        return general, scaled or general

    @cached_property
    def shared(self) -> dict[tuple[int, str], int]:
        """By half of the word and name, the constants of a dense layer whose channels share them."""
        if not self.requantization.is_uniform or self.has_pairs:
            return {}
        halves = enumerate(finish.parameters() for finish in self.finishes)
        return {(half, name): int(values[0]) for half, each in halves for name, values in each.items()}

    @property
    def has_pairs(self) -> bool:
        geometry = self.band.geometry
        reaches_both = self.band.pixel_bytes + 8 * _LONG_UNROLL in _REACH and geometry.output_step in _REACH
        return geometry.output_width > 1 and reaches_both and self.step_taps == 2

    def cycles(self, pixels: int, lines: int) -> float:
        pairs, singles = divmod(pixels, 2) if self.has_pairs else (0, pixels)
        finish, step = self.finishes[0].cycles + 1, 3.8 if self.shares_halfwords else 4.6
        lone_step = 0.64 * step if self.step_taps == 2 else 1.34 * step
        pair, single = step * self.steps + 2 * finish + 4, lone_step * self.steps + finish + 5
        return 35 + 10 * (pairs + singles) + self.band.filters * (pairs * pair + singles * single)

    def pack(self, channels: range) -> bytes:
        return b"".join(self._pack_tiles(part, size) for part, size in self._tiles_of(channels, self.group))

    def _pack_tiles(self, channels: range, size: int) -> bytes:
        """For each tile: the biases, a word for each step and pair of channels, and the constants."""

        def in_pairs(values: np.ndarray) -> np.ndarray:  # [tile][pair][half]...
            return np.stack([grouped(tile, 2) for tile in grouped(values, size)])

        bias, weights = (
            in_pairs(self.requantization.bias[channels]),
            in_pairs(self._patch_weights(channels, self.step_taps)),
        )
        if self.shares_halfwords:
            bias[:, :, 1] = 256 * bias[:, :, 1] + bias[:, :, 0]
            weights[:, :, 1] -= weights[:, :, 0] < 0  # the lower byte borrows
        # Of four taps, sxtb16 pairs the first with the third.
        steps = weights.reshape(*weights.shape[:3], self.steps, 2, -1).transpose(0, 3, 5, 1, 4, 2)
        constants = [
            words(values[channels][lane::size, None])
            for lane in range(size)
            for values in self.finishes[lane % 2].parameters().values()
            if not self.shared
        ]
        return side_by_side([words(bias.reshape(len(bias), -1)[:, :size]), steps, *constants])

    def routine(self, run_lengths: frozenset[int]) -> Routine:
        summary = f"{self.band.filters} channels of each pixel, from patches of {self.step_taps * self.steps} values."
        code = begin_routine(self.name, Isa.DSP, self.arguments, summary)
        weights, geometry = self.requantization.filters.size, self.band.geometry
        is_large = (
            weights > _MANY_WEIGHTS or weights * geometry.output_height * geometry.output_width > _MANY_MACS
        )
        loops, most_steps = _Pixels(code, self), _LONG_UNROLL if is_large else _SHORT_UNROLL
        for pixels in pixel_loops(code, code.register("count", "r3"), run_lengths, self.has_pairs):
            loops.emit(pixels, most_steps)
            most_steps = min(most_steps, _LONG_UNROLL // 2)  # an odd pixel is the rarer case
        return code


class _Pixels:
    """Emits the loop over channels. A tile takes all 14 registers, so the rest lives in the frame."""

    def __init__(self, code: Routine, tiles: DspMatrix) -> None:
        self.code, self.tiles, self.geometry = code, tiles, tiles.band.geometry
        self.patch, self.stream = code.registers(patch="r0", weights="r2")
        self.temporaries = code.numbered("temporary", ("r1", "r3", "r4", "r5"))
        self.output, self.first_weights, self.last_tile, self.last_step = (code.slot() for _ in range(4))
        self.shared = {key: code.slot() for key in tiles.shared}
        self.itemsize = self.geometry.itemsize

        output, _, spare, _ = self.temporaries
        code.emit("str", output, self.output)
        code.emit("str", self.stream, self.first_weights)
        whole = tiles.band.filters // tiles.group * tiles.group
        code.add_constant(spare, self.stream, len(tiles.pack(range(whole))))
        code.emit("str", spare, self.last_tile)
        for key, value in tiles.shared.items():
            code.load_constant(spare, value)
            code.emit("str", spare, self.shared[key])

    def emit(self, pixels: int, most_steps: int) -> None:
        """Every channel of one or two pixels; then moves on to the next."""
        code, tiles, (output, end, *_) = self.code, self.tiles, self.temporaries
        whole, rest = divmod(tiles.band.filters, tiles.group)
        if whole:
            top = code.place(code.new_label("tile"))
            self._tile(pixels, tiles.group, most_steps)
            code.ldr(end, self.last_tile)
            code.cmp(self.stream, end)
            code.bne(top)
        if rest:
            self._tile(pixels, rest, _SHORT_UNROLL)
        code.add_constant(
            output, output, pixels * self.geometry.output_step - tiles.band.filters * self.itemsize
        )
        code.add_constant(self.patch, self.patch, pixels * tiles.band.pixel_bytes)
        code.emit("str", output, self.output)
        code.ldr(self.stream, self.first_weights)

    def _tile(self, pixels: int, channels: int, most_steps: int) -> None:
        code, tiles = self.code, self.tiles
        free = list(CORE_REGISTERS[6:])
        self.sums = [
            code.numbered(f"sum{pixel}_", [free.pop(0) for _ in range(channels)]) for pixel in range(pixels)
        ]
        self.highs = {
            total: code.register(f"high_{total}", free.pop(0))
            for row in self.sums
            for total in row
            if tiles.requantization.needs_saturation
        }
        self.unused = code.numbered("extra", free)
        self.starts = {
            total: first for row in self.sums[1:] for total, first in zip(row, self.sums[0], strict=True)
        }
        for total in self.sums[0]:
            code.ldr(total, post(self.stream, 4))
        for total, high in self.highs.items():
            if total in self.starts:
                code.mov(total, self.starts.pop(total))
            code.asr(high, total, 31)

        patch = Cursor(code, self.patch)
        has_room = pixels == 1 and tiles.step_taps == 2 and len(self.unused) >= 3
        batch = 2 if has_room else 1  # steps whose loads go together
        for steps in unroll(tiles.steps, 2 * most_steps // tiles.step_taps, partial(self._loop, patch)):
            for start in range(0, len(steps), batch):
                self._steps(steps[start : start + batch], patch)
        patch.move_to(0)
        self._finish()

    @contextmanager
    def _loop(self, patch: Cursor, times: int, body: int) -> Iterator[None]:
        code, end = self.code, self.temporaries[0]
        code.add_constant(end, patch.register, 4 * body * times)
        code.emit("str", end, self.last_step)
        top = code.place(code.new_label("steps"))
        with advancing({patch: 4 * body}, times):
            yield
        code.ldr(end, self.last_step)
        code.cmp(patch.register, end)
        code.bne(top)

    def _steps(self, steps: range, patch: Cursor) -> None:
        """Loads first, since a load costs half as much straight after another."""
        code, channels = self.code, len(self.sums[0])
        free = [*self.temporaries, *self.unused]
        spare = None if self.tiles.shares_halfwords else free.pop()
        operands = []  # each has a word of 16-bit values for each pixel
        widenings: list[tuple[Operand, ...]] = []
        for step in steps:
            offsets = (4 * step + pixel * self.tiles.band.pixel_bytes for pixel in range(len(self.sums)))
            values = [self._load(free.pop(0), "values", patch.at(offset, _REACH)) for offset in offsets]
            operands.append(values)
            if self.tiles.step_taps == 4:
                operands.append([code.register("odd_values", free.pop(0).machine)])
                widenings += [(*operands[-1], *values, "ror #8"), (*values, *values)]
        work = [
            (values, lower, self._load(free.pop(0), "taps", post(self.stream, 4)) if free else None)
            for values in operands
            for lower in range(0, channels, 2)
        ]
        for widening in widenings:
            code.sxtb16(*widening)
        word = self.temporaries[0]
        for values, lower, loaded in work:
            word = loaded or self._load(word, "taps", post(self.stream, 4))  # no register was free for it
            if lower + 1 < channels:
                if spare:
                    code.sxtb16(spare, word, "ror #8")
                self._multiply(lower + 1, values, spare or word)
            code.sxtb16(word, word)
            self._multiply(lower, values, word)

    def _load(self, register: Register, name: str, address: Address) -> Register:
        named = self.code.register(name, register.machine)
        self.code.ldr(named, address)
        return named

    def _multiply(self, channel: int, values: Sequence[Register], taps: Register) -> None:
        for row, pair in reversed(list(zip(self.sums, values, strict=True))):  # pixel 0 holds the bias last
            total = row[channel]
            if total in self.highs:
                self.code.smlald(total, self.highs[total], pair, taps)
            else:
                self.code.smlad(total, pair, taps, self.starts.pop(total, total))

    def _finish(self) -> None:
        code, tiles, (output, *constants) = self.code, self.tiles, self.temporaries
        for total, high in self.highs.items():
            code.cmp(high, total, "asr #31")
            code.itt("ne")
            code.mvnne(total, 2**31)
            code.eorne(total, total, high, "asr #31")
        for row in self.sums if tiles.shares_halfwords else ():
            for lower, upper in zip(row[::2], row[1::2], strict=False):
                code.sub(upper, upper, lower)
                if not isinstance(tiles.finishes[1], ScaledFinish):
                    code.asr(upper, upper, 8)
        output = self._load(output, "output", self.output)
        store = "strb" if self.itemsize == 1 else "strh"
        for channel, totals in enumerate(zip(*self.sums, strict=True)):
            finish = tiles.finishes[channel % 2]
            loaded = [
                self._load(register, name, self.shared.get((channel % 2, name), post(self.stream, 4)))
                for register, name in zip(constants, finish.parameters(), strict=False)
            ]
            for total in totals:
                finish.apply(code, total, loaded)
            for total in totals[1:]:
                code.emit(store, total, at(output, self.geometry.output_step))
            code.emit(store, totals[0], post(output, self.itemsize))
        code.emit("str", output, self.output)
