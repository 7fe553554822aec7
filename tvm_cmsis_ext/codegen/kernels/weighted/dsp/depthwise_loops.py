"""The loops around a DSP depthwise tile: for each channel, for each line, for each tile."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.weighted.dsp.depthwise_tile import (
    FREE_REGISTERS,
    Channel,
    DepthwiseTile,
    Strategy,
    Strides,
    TileWriter,
    best_strategy,
)
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.pairs import PairBand, subtracted_point
from tvm_cmsis_ext.codegen.kernels.weighted.formats import INT4, INT16
from tvm_cmsis_ext.codegen.kernels.weighted.geometry import Geometry
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Spilled, begin_routine, padded, words
from tvm_cmsis_ext.machine.allocation import emit_allocated
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.estimate import Estimate
from tvm_cmsis_ext.machine.instruction import Address, Past, Register, at, post

_MOST_PRODUCTS = 150  # of a tile: it is unrolled in full


@dataclass(frozen=True, eq=False)
class DepthwiseLoops:
    geometry: Geometry
    cpu: Cpu
    finish: ScalarFinish
    tile: DepthwiseTile

    @property
    def width(self) -> int:
        return len(self.tile.pixels)

    @property
    def is_whole(self) -> bool:
        """One tile makes a line."""
        return self.tile.inside is not None

    @property
    def arguments(self) -> tuple[str, ...]:
        return ("patches", "output", "weights", "channels", "lines", "pixels")[
            : -1 if self.is_whole else None
        ]

    @cached_property
    def channel(self) -> Channel:
        return Channel.of(self.tile, self.finish)

    @cached_property
    def strategy(self) -> Strategy | None:
        return best_strategy(self.tile, self.channel, self.cpu.timing)

    @property
    def is_feasible(self) -> bool:
        return len(self.tile.products) <= _MOST_PRODUCTS and self.strategy is not None

    @cached_property
    def rests(self) -> set[int]:
        """The numbers of pixels that full tiles can leave over."""
        return {length % self.width for length in self.geometry.run_lengths(self.width)} - {0}

    @cached_property
    def estimate(self) -> Estimate:
        """The band's shape changes only offsets."""
        band = PairBand(self.geometry, self.cpu, 4, self.width, self.tile.inside)
        return self.routine(band).estimate(self.cpu)

    def routine(self, band: PairBand) -> Routine:
        return _DepthwiseLoops(self, band).code

    @cached_property
    def weights(self) -> np.ndarray:
        """For each filter: the constants that go to the frame, and then those for registers."""
        assert self.strategy
        plan, finish, multiplier = self.finish.plan, self.finish, self.geometry.group_filters
        scale = finish.scale if isinstance(finish, ScaledFinish) else np.zeros(len(plan.filters), int)
        bias = plan.bias + subtracted_point(self.geometry) * plan.filters.sum(axis=1)
        constants = {name: words(each[:, None]) for name, each in finish.parameters().items()}
        constants["bias"] = words((bias << scale)[:, None])
        taps = {f"taps{index}": plan.filters[:, each] for index, each in enumerate(self.channel.words)}
        names = (*self.strategy.framed, *self.strategy.held)
        if plan.encoding is INT4:  # a byte for each word of taps comes first
            nibbles = np.hstack(list(taps.values()))
            parts = [INT4.encode(padded(nibbles, INT4.per_word))]
            parts += [constants[name] for name in names if name not in taps]
        else:
            constants |= {name: INT16.encode(pair << scale[:, None]) for name, pair in taps.items()}
            parts = [constants[name] for name in names]
        if multiplier > 1:  # the band's pointer moves on only after an input's last filter
            parts.append(words(4 * (np.arange(1, len(bias) + 1)[:, None] % multiplier == 0)))
        return np.hstack(parts).view("<u4")


class _DepthwiseLoops:
    """A tile takes every register, so counts and pointers wait in the frame."""

    def __init__(self, loops: DepthwiseLoops, band: PairBand) -> None:
        assert loops.strategy
        self.loops, self.band, self.strategy, geometry = loops, band, loops.strategy, loops.geometry
        summary = "Depthwise {}x{}, a filter at a time.".format(*geometry.window.kernel)
        code = self.code = begin_routine(
            f"dsp_depthwise_{geometry.activation}", Isa.DSP, loops.arguments, summary
        )
        self.pointers = source, output = code.registers(band="r0", output="r1")
        self.count = code.register("count", "r2")
        weights, filters = code.registers(weights="r2", filters="r3")
        self.homes: dict[str, Register | Address] = {}

        with code.countdown("filter", filters, times="filters"):
            if loops.finish.plan.encoding is INT4:
                self._unpack_constants(weights)
            else:
                self._load_constants(weights)
            with Spilled(code, source, output, weights, filters):
                self._lines()
            if geometry.group_filters > 1:
                code.ldr(step := code.register("step", "r4"), post(weights, 4))
                code.add(source, source, step)
            else:
                code.adds(source, 4)
            code.adds(output, geometry.output.bytes)

    def _held_registers(self) -> dict[str, Register]:
        homes = zip(self.strategy.held, FREE_REGISTERS[self.strategy.room :], strict=True)
        return {name: self.code.register(name, machine) for name, machine in homes}

    def _load_constants(self, weights: Register) -> None:
        code, framed = self.code, self.strategy.framed
        machines = FREE_REGISTERS[2:]
        for start in range(0, len(framed), len(machines)):
            names = framed[start : start + len(machines)]
            code.ldmia(Past(weights), carriers := code.numbered("constant", machines[: len(names)]))
            for name, carrier in zip(names, carriers, strict=True):
                self.homes[name] = code.slot()
                code.emit("str", carrier, self.homes[name])
        if held := self._held_registers():
            code.ldmia(Past(weights), list(held.values()))
            self.homes.update(held)

    def _unpack_constants(self, weights: Register) -> None:
        """Loads a filter's constants, and makes each word of taps from a byte of two nibbles."""
        code, strategy, finish = self.code, self.strategy, self.loops.finish
        scale = int(finish.scale[0]) if isinstance(finish, ScaledFinish) else 0
        low, carrier = code.registers(low="r4", constant="r5")
        held = self._held_registers()
        offsets = itertools.count(len(self.loops.channel.words) + -len(self.loops.channel.words) % 4, 4)
        for name in (*strategy.framed, *held):
            target = held.get(name, carrier)
            if name.startswith("taps"):
                code.ldrsb(target, at(weights, int(name.removeprefix("taps"))))
                code.sbfx(low, target, 0, 4)
                code.asr(target, target, 4)
                code.lsl(low, low, scale)
                code.pkhbt(target, low, target, f"lsl #{16 + scale}")
            else:
                code.ldr(target, at(weights, next(offsets)))
            self.homes[name] = held.get(name) or code.slot()
            if name not in held:
                code.emit("str", target, self.homes[name])
        code.add(weights, weights, next(offsets))

    def _lines(self) -> None:
        code, geometry = self.code, self.loops.geometry
        steps = geometry.window.stride[0] * self.band.row_bytes, geometry.output_line_bytes
        if geometry.output_height == 1:
            self._tile(self.loops.tile, 0, 0) if self.loops.is_whole else self._line()
            return
        code.ldr(self.count, code.stack_argument(4))
        with code.countdown("line", self.count, times="lines"):
            if self.loops.is_whole:
                with Spilled(code, self.count):
                    self._tile(self.loops.tile, *steps)
                return
            with Spilled(code, *self.pointers, self.count):
                self._line()
            for pointer, step in zip(self.pointers, steps, strict=True):
                code.add_constant(pointer, pointer, step)

    def _line(self) -> None:
        """Full tiles, and then the rest: as one tile if it is always the same, or else pixel by pixel."""
        code, count, width, rests = self.code, self.count, self.loops.width, self.loops.rests
        top, rest, end = map(code.new_label, ("tile", "rest", "end"))
        code.ldr(count, code.stack_argument(5))
        code.subs(count, width)
        if rests:
            code.blt(rest)
        with code.repeated("tiles"):
            code.place(top)
            with Spilled(code, count):
                self._pixels(range(width), passed=width)
            code.subs(count, width)
            code.bge(top)
        if not rests:
            return
        code.place(rest)
        code.adds(count, width)
        code.beq(end)
        if len(rests) == 1:
            with code.repeated("rest"), code.repeated(1 / max(rests)):
                self._pixels(range(max(rests)), passed=0)
        else:
            with code.repeated("rest"), code.countdown("two", count, times=1 / 2):
                with Spilled(code, count):
                    self._pixels(range(1), passed=0)
                code.subs(count, 1)
                code.beq(end)
                with Spilled(code, count):
                    self._pixels(range(1, 2), passed=2)
        code.place(end)

    def _pixels(self, pixels: range, passed: int) -> None:
        geometry = self.loops.geometry
        band_step = passed * geometry.pixel_step // 2 * self.band.pair_bytes
        self._tile(replace(self.loops.tile, pixels=pixels), band_step, passed * geometry.output_step)

    def _tile(self, tile: DepthwiseTile, band_step: int, output_step: int) -> None:
        band, room = self.band, self.strategy.room
        steps = Strides(band.row_bytes, band.pair_bytes, band.geometry.output_step, band_step, output_step)
        draft = TileWriter(self.loops.channel, self.homes, steps).draft(tile, self.strategy.order)
        emit_allocated(self.code, draft.scheduled(room, band.cpu.timing), FREE_REGISTERS[:room])
