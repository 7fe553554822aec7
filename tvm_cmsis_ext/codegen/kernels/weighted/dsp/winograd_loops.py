"""The DSP loops that multiply at each of Winograd's points, and that finish the sums.

A *patch* gives one quad of outputs, or four quads one above the other. A tile has eight sums at a point, one
for each of its patches and filters. The sums may wrap: 3 has an inverse modulo 2^32, so multiplying by it
takes 24 times an output to exactly 8 times.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.counted import loop_until
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.winograd_transforms import POINTS, down_columns, to_outputs
from tvm_cmsis_ext.codegen.kernels.weighted.tiles import Spilled
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at

SUMS = 8
ROW_BYTES = 4 * SUMS * POINTS  # of sums
_REACH = scalar_reach(Isa.DSP, 4)


class Products(NamedTuple):
    patches: int  # of a tile
    points: int
    steps: int  # the words of a patch at one point
    most_steps: int  # in a loop's body
    patch_bytes: int  # from one patch to the next
    plane_bytes: int  # of the band
    continues: bool  # it adds to the sums that it finds

    @property
    def filters(self) -> int:
        return SUMS // self.patches

    @property
    def weight_bytes(self) -> int:
        return 4 * self.points * self.steps * self.filters


@lru_cache(maxsize=256)
def multiply_routine(shape: Products) -> Routine:
    parameters = ("const void *patches", "void *sums", "const void *weights")
    summary = (
        f"{shape.filters} filters by {shape.patches} patches, of {2 * shape.steps} values at each point."
    )
    code = Routine("dsp_winograd_s8", Isa.DSP, parameters, summary)
    with code.reorderable():
        _Tile(code, shape).emit()
    return code


class _Tile:
    """r0 patches, r2 weights, r1 and r3 to r5 their words, r6 to r12 and lr the sums of one point."""

    def __init__(self, code: Routine, shape: Products) -> None:
        self.code, self.shape = code, shape
        self.patches, self.weights = (
            Cursor(code, each) for each in code.registers(patches="r0", weights="r2")
        )
        self.sums = code.numbered("sum", CORE_REGISTERS[6:])
        self.started: set[Register] = set()
        self.last_step = code.slot()

    def emit(self) -> None:
        code, shape = self.code, self.shape
        (place, end), next_place, last_place = code.registers(place="r1", end="r4"), code.slot(), code.slot()
        code.add(end, place, 4 * SUMS * shape.points)
        code.emit("str", end, last_place)
        with code.repeated(shape.points):
            top = code.place(code.new_label("point"))
            code.emit("str", place, next_place)
            if shape.continues:
                code.ldmia(place, self.sums)
                self.started.update(self.sums)
            with advancing({self.patches: shape.plane_bytes, self.weights: 4 * shape.steps * shape.filters}):
                for steps in unroll(shape.steps, shape.most_steps, self._loop):
                    for step in steps:
                        self._step(step)
            code.ldr(place, next_place)
            code.ldr(end, last_place)
            code.stmia(Past(place), self.sums)
            code.cmp(place, end)
            code.bne(top)
        if shape.points > POINTS:
            code.sub(self.patches.register, place, POINTS * ROW_BYTES)
            down_columns(code, self.patches.register, ROW_BYTES, to_outputs)

    @contextmanager
    def _loop(self, times: int, body: int) -> Iterator[None]:
        for total in self.sums:
            if total not in self.started:
                self.code.mov(total, 0)
        self.started.update(self.sums)
        moves = {self.patches: 4 * body, self.weights: 4 * body * self.shape.filters}
        for cursor in moves:  # so that the body's offsets are short
            cursor.move_to(cursor.position + self.shape.steps % body * moves[cursor] // body)
        with (
            loop_until(self.code, self.patches.register, 4 * body * times, self.last_step, "steps", times),
            advancing(moves, times),
        ):
            yield

    def _step(self, step: int) -> None:
        """Two words are held while four pass by. Each rests for a multiply before its next load."""
        code, shape = self.code, self.shape
        values = [(self.patches, 4 * step + patch * shape.patch_bytes) for patch in range(shape.patches)]
        taps = [(self.weights, 4 * (step * shape.filters + each)) for each in range(shape.filters)]
        holds_values = shape.patches == 2
        held_words, passing_words = (values, taps) if holds_values else (taps, values)
        held, passing = code.numbered("held", ("r1", "r3")), code.numbered("passing", ("r4", "r5"))

        def load(register: Register, word: tuple[Cursor, int]) -> None:
            code.ldr(register, word[0].at(word[1], _REACH))

        def multiply(kept: int, passed: int) -> None:
            patch, channel = (kept, passed) if holds_values else (passed, kept)
            total, factors = self.sums[patch * shape.filters + channel], (held[kept], passing[passed % 2])
            if total in self.started:
                code.smlad(total, *factors, total)
            else:
                code.smuad(total, *factors)
            self.started.add(total)

        for index in range(2):
            load(held[index], held_words[index])
            load(passing[index], passing_words[index])
        for kept, passed in ((0, 0), (1, 0), (0, 1), (1, 1)):
            multiply(kept, passed)
        for register, word in zip(passing, passing_words[2:], strict=True):
            load(register, word)
        for kept, passed in ((0, 2), (0, 3), (1, 2), (1, 3)):
            multiply(kept, passed)


class Quads(NamedTuple):
    """The quads that one call finishes."""

    filters: int
    pixels: int  # of each
    sums_step: int  # the bytes from one to the next
    output_step: int
    pixel_step: int  # between the outputs of two pixels
    is_stacked: bool  # they lie one above the other, and not side by side
    may_be_short: bool
    scale: int  # the outputs arrive shifted left by this
    finish: ScalarFinish


@lru_cache(maxsize=64)
def finish_routine(shape: Quads) -> Routine:
    """A filter's constants are the inverse of 3 or 9, its bias, and those of the finish."""
    parameters = ("const void *sums", "void *output", "const void *constants", "int pixels", "int quads")
    code = Routine("winograd_outputs", Isa.DSP, parameters, f"Finish {shape.filters} channels of some quads.")
    sums, output, stream, pixels = code.registers(sums="r0", output="r1", constants="r2", pixels="r3")
    filters, quads = code.registers(filters="r4", quads="r2")
    values, finish = code.numbered("value", CORE_REGISTERS[4:10]), shape.finish
    names = ("inverse", "bias", *finish.parameters())
    inverse, bias, *constants = held = list(map(code.register, names, CORE_REGISTERS[10:]))
    code.mov(filters, shape.filters)
    with code.reorderable(), code.countdown("filter", filters, times=shape.filters):
        code.ldmia(Past(stream), held)
        with Spilled(code, sums, output, stream, pixels, filters):
            code.ldr(quads, code.stack_argument(4))
            with code.countdown("quad", quads, times="quads"):
                for point, value in enumerate(values):
                    code.ldr(value, at(sums, 4 * SUMS * point))
                code.add(sums, sums, shape.sums_step)
                outputs = to_outputs(code, values, shape.pixels)
                for value in outputs:
                    code.mla(value, value, inverse, bias)
                    if not isinstance(finish, ScaledFinish):
                        code.asr(value, value, shape.scale)
                    finish.apply(code, value, constants)
                _store(code, shape, outputs, Cursor(code, output), pixels)
        code.add(sums, sums, 4)
        code.add(output, output, finish.plan.output.bytes)
    return code


def _store(
    code: Routine, shape: Quads, outputs: Sequence[Register], results: Cursor, pixels: Register
) -> None:
    for pixel, value in enumerate(outputs):
        address = results.at(pixel * shape.pixel_step, _REACH)
        condition = ("", "gt", "ge", "gt")[pixel] if shape.may_be_short else ""
        if condition and pixel < 3:
            code.cmp(pixels, 2 * pixel - 1)
        if condition:
            code.it(condition)
        code.emit(f"str{shape.finish.plan.output.suffix}{condition}", value, address)
    results.move_to(shape.output_step)
    if shape.may_be_short and not shape.is_stacked:
        code.sub(pixels, pixels, shape.pixels)
