"""Helium tiles for convolution and fully connected layers: two pixels by four channels.

Each `vmladava` multiplies 16 bytes of a patch by 16 weights into a core register, and hides the load
that follows it. Two pixels sweep their patches forwards for channels 0 and 2, then back for 1 and 3:

                 weights0   weights1
    patch0         sum0       sum1   --vmov-->  result0: four channels of pixel 0
    patch1         sum2       sum3   --vmov-->  result1: four channels of pixel 1

A single pixel runs both sweeps at once. Vectors left over hold the end of the patches for all channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import cycle, product

import numpy as np

from tvm_cmsis_ext.codegen.assembly import LR, Lane, Register, Routine
from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, unroll
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import (
    LANES,
    VectorFinish,
    packed_parameters,
    parameter_values,
)
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import (
    Tiles,
    begin_routine,
    grouped,
    pixel_loops,
    side_by_side,
)
from tvm_cmsis_ext.codegen.pipeline import overlapped
from tvm_cmsis_ext.targets.cpu import Isa

_SWEEPS = ((0, 2), (1, 3))  # the lanes that one vmov fills
_MOST_UNROLLED_STEPS = 18
_MOST_STEPS_IN_LINE = 16  # with no more in all groups together, there is no loop over channels


@dataclass(frozen=True)
class _Shape:
    name: str
    steps: int  # vectors in a patch
    filters: int
    pixel_bytes: int
    output_step: int
    has_pairs: bool
    finish: VectorFinish
    shared: tuple[tuple[str, int], ...]  # parameters that all channels share, kept in core registers

    @property
    def groups(self) -> int:
        return -(-self.filters // LANES)

    @property
    def weight_bytes(self) -> int:
        return 16 // self.finish.itemsize

    @property
    def streamed(self) -> list[str]:
        return [name for name in self.finish.parameters if name not in dict(self.shared)]

    @property
    def group_bytes(self) -> int:
        return LANES * self.steps * self.weight_bytes + 16 * len(self.streamed)

    def weight_offset(self, sweep: int, step: int) -> int:
        """Weights lie in the order that a pair reads them or, if there are no pairs, a single pixel."""
        in_pair = 2 * self.steps - 1 - step if sweep else step
        return 2 * self.weight_bytes * (in_pair if self.has_pairs else 2 * step + sweep)


class HeliumMatrix(Tiles):
    stack_bytes = 108

    @property
    def name(self) -> str:
        return f"helium_conv_s{8 * self.band.itemsize}"

    @property
    def _has_pairs(self) -> bool:
        return self.band.geometry.output_width > 1 and not self.requantization.needs_saturation

    @cached_property
    def _shape(self) -> _Shape:
        band, plan = self.band, self.requantization
        finish = VectorFinish.of(plan)
        shares = plan.is_uniform and not self._has_pairs and not finish.saturates
        values = parameter_values(plan)
        names = ("multiplier", "divisor") if shares and "divisor" in values else ()
        shared = tuple((name, int(values[name][0])) for name in names if not np.ptp(values[name]))
        steps = -(-len(band.taps()) * band.itemsize // 16)
        return _Shape(
            self.name, steps, band.filters, band.pixel_bytes, band.geometry.output_step,
            self._has_pairs, finish, shared,
        )  # fmt: skip

    def cycles(self, pixels: int, lines: int) -> float:
        shape = self._shape
        pairs, singles = divmod(pixels, 2) if self._has_pairs else (0, pixels)
        pair = 16 * shape.steps + shape.finish.cycles(2) - 2
        single = 8 * shape.steps + 2 * max(shape.steps - 6, 0) + shape.finish.cycles(1)
        return 60 + pairs * (10 + shape.groups * pair) + singles * (15 + shape.groups * single)

    def pack(self, channels: range) -> bytes:
        shape = self._shape
        weights = grouped(self._patch_weights(channels, shape.weight_bytes), LANES)
        vectors = weights.reshape(len(weights), LANES, shape.steps, -1).swapaxes(1, 2)
        order = sorted(product(range(2), range(shape.steps)), key=lambda place: shape.weight_offset(*place))
        parts = [vectors[:, step, _SWEEPS[sweep]] for sweep, step in order]
        return side_by_side([*parts, packed_parameters(self.requantization, shape.streamed, channels)])

    def routine(self, run_lengths: frozenset[int]) -> Routine:
        return _routine(self._shape, run_lengths)


@cache
def _routine(shape: _Shape, run_lengths: frozenset[int]) -> Routine:
    summary = f"{shape.filters} channels of each pixel, from patches of {16 * shape.steps} bytes."
    code = begin_routine(shape.name, Isa.HELIUM, Tiles.arguments, summary)
    with overlapped(code):
        if not shape.finish.saturates:  # which takes every register, and has zero point 0
            code.load_constant(code.register("zero_point", "r4"), shape.finish.zero_point)
        code.mov(count := code.register("count", "r9"), code.register("pixels", "r3"))
        pair = _PairTile(code, shape) if shape.has_pairs and max(run_lengths) > 1 else None
        for pixels in pixel_loops(code, count, run_lengths, shape.has_pairs, spills=shape.finish.saturates):
            (pair if pair and pixels == 2 else _SingleTile(code, shape)).emit()
    return code


class _Tile(ABC):
    """Emits every channel of one or two pixels, and moves the pointers on to the next ones."""

    def __init__(self, code: Routine, shape: _Shape, pixels: int, free: list[str]) -> None:
        """`free` are the vectors that are not for results or weights."""
        self.code, self.shape, self.finish = code, shape, shape.finish
        self.patches = [Cursor(code, each) for each in code.numbered("patch", ("r0", "r5")[:pixels])]
        self.outputs = [Cursor(code, each) for each in code.numbered("output", ("r1", "r3")[:pixels])]
        self.stream = Cursor(code, code.register("weights", "r2"))
        if self.finish.saturates:
            self.sums = code.numbered("sum", ("r4", "r6", "r8", "r10"))
            self.highs = code.numbered("high", ("r5", "r7", "r9", "r11"))
        else:
            self.sums, self.highs = code.numbered("sum", ("r6", "r8", "r10", "r12")), []
        self.started: set[Register] = set()  # the sums that hold something
        self.channels_left = code.register("channels_left", "r12" if self.highs else "r7")
        self.shared = {
            name: code.register(f"shared_{name}", each)
            for (name, _), each in zip(shape.shared, ("r5", "r11"), strict=False)
        }
        self.results = code.numbered("result", ("q0", "q1")[:pixels])

        holds_all = pixels == 2 and shape.steps <= 2 and not self.finish.fixes_ties
        self.first_held = 0 if holds_all else max(shape.steps - (len(free) - 1) // pixels, 0)
        self.held = {
            (pixel, step): code.register(f"held{pixel}_{step}", free.pop())
            for step in range(self.first_held, shape.steps)
            for pixel in range(pixels)
        }
        self.spares = code.numbered("values", free[:3])  # for patches, and then for parameters

    def emit(self) -> None:
        code, shape, pixels = self.code, self.shape, len(self.results)
        for name, value in shape.shared:
            code.load_constant(self.shared[name], value)
        for (pixel, step), vector in self.held.items():
            self._load_patch(vector, self.patches[pixel], step)
        self._prefetch(0)
        if shape.groups * shape.steps <= _MOST_STEPS_IN_LINE or shape.groups == 1:
            for group in range(shape.groups):
                self._group(group * shape.group_bytes, is_last=group == shape.groups - 1)
                if (left := shape.filters - LANES * group) < LANES:
                    code.mov(self.channels_left, left)
                self._store(is_partial=left < LANES)
        else:
            self._loop_over_groups()
        self.stream.move_to(0)
        for patch, output in zip(self.patches, self.outputs, strict=True):
            patch.move_to(pixels * shape.pixel_bytes)
            output.move_to(pixels * shape.output_step)

    def _loop_over_groups(self) -> None:
        code, shape = self.code, self.shape
        is_partial, loops_inside = shape.filters % LANES > 0, self.first_held > _MOST_UNROLLED_STEPS
        for patch in self.patches if self.first_held else ():
            patch.move_to(0)
        if is_partial or loops_inside:
            code.load_constant(self.channels_left, shape.filters)
        if not loops_inside:
            code.load_constant(LR, shape.groups)
            code.dls(LR, LR)
        steps = {self.stream: shape.group_bytes} | dict.fromkeys(self.patches, 0)
        steps |= dict.fromkeys(self.outputs, LANES * self.finish.itemsize)
        if len(self.results) == 1:  # where the last load of a group leaves it
            self.stream.move_to(-16)
        top = code.place(code.new_label("group"))
        with advancing(steps, shape.groups):
            self._group(0, is_last=False)
            self._store(is_partial)
        if is_partial or loops_inside:
            code.subs(self.channels_left, self.channels_left, LANES)
        code.emit(*(("bgt", top) if loops_inside else ("le", LR, top)))

    @abstractmethod
    def _group(self, base: int, is_last: bool) -> None:
        """Computes the four channels whose weights start at `base`, into `results`."""

    @abstractmethod
    def _prefetch(self, base: int) -> None:
        """Prepares for the group at `base`."""

    def _requantize(self, base: int, temporaries: list[Register], spare: Register) -> None:
        code, shape, slots = self.code, self.shape, cycle(temporaries)

        def fetch(name: str) -> Register:
            if name == "multiplier" and name in self.shared:
                return self.shared[name]  # its instruction takes a core register too
            vector = next(slots)
            if name in self.shared:
                code.vdup_32(vector, self.shared[name])
            else:
                offset = shape.group_bytes - 16 * (len(shape.streamed) - shape.streamed.index(name))
                code.vldrw_u32(vector, self.stream.walk_to(base + offset))
            return vector

        zero_point = code.register("zero_point", "r4")
        if self.highs:
            code.mov(zero_point, 0)
        self.finish.requantize(code, self.results, fetch, zero_point, spare)
        self.finish.clamp(code, self.results, next(slots), self.sums[1])

    def _store(self, is_partial: bool) -> None:
        size = LANES * self.finish.itemsize
        stores = [
            (vector, output.step(size)) for vector, output in zip(self.results, self.outputs, strict=True)
        ]
        if is_partial:
            self.code.vctp_32(self.channels_left)
        self.finish.store(self.code, stores, is_partial)

    @contextmanager
    def _loop(self, moves: dict[Cursor, int], times: int, body: int) -> Iterator[None]:
        self.code.load_constant(LR, times)
        steps = {cursor: move * body for cursor, move in moves.items()}
        with self.code.hardware_loop("steps", LR), advancing(steps, times):
            yield

    def _values(self, pixel: int, step: int) -> Register:
        if (pixel, step) in self.held:
            return self.held[pixel, step]
        vector = self.spares[pixel % len(self.spares)]
        self._load_patch(vector, self.patches[pixel], step)
        return vector

    def _load_patch(self, vector: Register, patch: Cursor, step: int) -> None:
        self.code.emit(("vldrb.s8", "vldrh.s16")[self.finish.itemsize - 1], vector, patch.walk_to(16 * step))

    def _load_weights(self, vector: Register, cursor: Cursor, offset: int) -> None:
        self.code.emit(f"vldrb.s{8 * self.finish.itemsize}", vector, cursor.walk_to(offset))

    def _multiply(self, index: int, values: Register, weights: Register) -> None:
        total = self.sums[index]
        stem, registers = ("vmlaldav", (total, self.highs[index])) if self.highs else ("vmladav", (total,))
        mnemonic = f"{stem}{'a' * (total in self.started)}.s{8 * self.finish.itemsize}"
        self.code.emit(mnemonic, *registers, values, weights)
        self.started.add(total)

    def _gather(self, result: Register, lanes: Sequence[int], sums: Sequence[Register]) -> None:
        self.code.vmov(Lane(result, lanes[1]), Lane(result, lanes[0]), sums[0], sums[1])


class _PairTile(_Tile):
    """The first weights of each step are loaded during the step before."""

    def __init__(self, code: Routine, shape: _Shape) -> None:
        super().__init__(code, shape, pixels=2, free=["q4", "q5", "q6", "q7"])
        self.weights = code.numbered("weights", ("q2", "q3"))
        code.add_constant(self.patches[1].register, self.patches[0].register, shape.pixel_bytes)
        code.add_constant(self.outputs[1].register, self.outputs[0].register, shape.output_step)

    def _prefetch(self, base: int) -> None:
        self._load_weights(self.weights[0], self.stream, base)

    def _group(self, base: int, is_last: bool) -> None:
        shape = self.shape
        for sweep in range(2):
            self.started.clear()
            steps = range(shape.steps)[:: -1 if sweep else 1]
            held = shape.steps - self.first_held
            looped = steps[held:-1] if sweep else steps[: self.first_held]
            moves = {self.stream: 2 * shape.weight_bytes} | dict.fromkeys(self.patches, 16 * steps.step)
            for step in steps[: min(held, shape.steps - 1)] if sweep else ():
                self._step(base + shape.weight_offset(sweep, step), step)
            for positions in unroll(len(looped), _MOST_UNROLLED_STEPS, partial(self._loop, moves)):
                for step in looped[positions.start : positions.stop]:
                    self._step(base + shape.weight_offset(sweep, step), step)
            for step in () if sweep else steps[self.first_held :]:
                self._step(base + shape.weight_offset(sweep, step), step)
            if sweep:
                self._step(base + shape.weight_offset(sweep, 0), 0, prefetches=False)
            for pixel, result in enumerate(self.results):
                self._gather(result, _SWEEPS[sweep], self.sums[2 * pixel : 2 * pixel + 2])
        temporaries = [*self.spares, self.weights[1]]
        self._requantize(base, temporaries[self.finish.fixes_ties :], temporaries[0])
        if not is_last:
            self._prefetch(base + shape.group_bytes)

    def _step(self, offset: int, step: int, prefetches: bool = True) -> None:
        first, second = self.weights
        values = self._values(0, step)
        self._multiply(0, values, first)
        self._load_weights(second, self.stream, offset + self.shape.weight_bytes)
        self._multiply(1, values, second)
        values = self._values(1, step)
        self._multiply(2, values, first)
        if prefetches:
            self._prefetch(offset + 2 * self.shape.weight_bytes)
        self._multiply(3, values, second)


class _SingleTile(_Tile):
    """Loads bound its speed, so it holds as much of the patch as it can."""

    def __init__(self, code: Routine, shape: _Shape) -> None:
        vectors = [f"q{number}" for number in range(8)]
        self.weights = code.register("weights0", vectors[shape.finish.fixes_ties])
        super().__init__(code, shape, pixels=1, free=vectors[1 + shape.finish.fixes_ties :])

    def _prefetch(self, base: int) -> None:
        self.first_values = self._values(0, 0)

    def _group(self, base: int, is_last: bool) -> None:
        code, shape = self.code, self.shape
        forwards = self.stream.copy(code.register("forwards", "r3")) if shape.has_pairs else self.stream
        self.started.clear()

        def step(index: int) -> None:
            values = self._values(0, index) if index else self.first_values
            for sweep, cursor in enumerate((forwards, self.stream)):
                for half, lane in enumerate(_SWEEPS[sweep]):
                    offset = base + shape.weight_offset(sweep, index) + half * shape.weight_bytes
                    self._load_weights(self.weights, cursor, offset)
                    self._multiply(lane, values, self.weights)

        moves = {self.patches[0]: 16} | {
            cursor: shape.weight_offset(sweep, 1) - shape.weight_offset(sweep, 0)
            for sweep, cursor in enumerate((forwards, self.stream))
        }
        for steps in unroll(self.first_held, _MOST_UNROLLED_STEPS, partial(self._loop, moves)):
            for index in steps:
                step(index)
        for index in range(self.first_held, shape.steps):
            step(index)
        for low, high in zip(self.sums, self.highs, strict=False):
            code.sqshll(low, high, 32)  # leaves the sum, saturated, in the high word
        for lanes in _SWEEPS:
            self._gather(self.results[0], lanes, [(self.highs or self.sums)[lane] for lane in lanes])
        self._requantize(base, self.spares, self.weights)
        if not is_last:
            self._prefetch(base + shape.group_bytes)
