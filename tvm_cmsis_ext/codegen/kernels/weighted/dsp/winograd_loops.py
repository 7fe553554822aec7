"""The DSP loops for Winograd's F(4, 3): four outputs of a three-tap filter from six products, not twelve.

Six inputs d and three taps g are each taken to six points, as sums and differences that fit a halfword:

    point   input                     weight              24 * output
      0     4 d0 - 5 d2 + d4          g0                  y0 = 6 m0 - 4 (m1 + m2) +   (m3 + m4)
      1     (d4 - 4 d2) + (d3 - 4 d1) g0 + g1 + g2        y1 =      - 4 (m1 - m2) + 2 (m3 - m4)
     -1     (d4 - 4 d2) - (d3 - 4 d1) g0 - g1 + g2        y2 =      - 4 (m1 + m2) + 4 (m3 + m4)
      2     (d4 - d2) + 2 (d3 - d1)   g0 + 2 g1 + 4 g2    y3 =      - 4 (m1 - m2) + 8 (m3 - m4) + 24 m5
     -2     (d4 - d2) - 2 (d3 - d1)   g0 - 2 g1 + 4 g2
    inf     4 d1 - 5 d3 + d5          g2

Each m sums a point's products over all channels and kernel rows. The sums may wrap: 3 has an inverse modulo
2^32, so multiplying by it leaves exactly 8 times the output.

Transformed values lie in *cells* of six words, a word for each point and two channels in a word. A *quad* is
four neighbouring output pixels.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.matrix_loops import loop_until
from tvm_cmsis_ext.codegen.row_copy import copy_words
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at, post

POINTS, TAPS, QUAD = 6, 3, 4
CELL_BYTES = 4 * POINTS
SUMS = 8  # of a tile, one for each of its quads and filters
SCALE = 3  # the outputs arrive shifted left by this
_REACH = scalar_reach(Isa.DSP, 4)
_THIRD = pow(3, -1, 2**32)
_HALVES = ((), ("ror #8",))  # sxtb16 takes channels 0 and 2 of a word, then 1 and 3


@lru_cache(maxsize=64)
def input_transform(column_bytes: int, words: int, pieces: int, quad_bytes: int) -> Routine:
    """Each piece of a wide filter, three taps further on, has cells of its own."""
    parameters = ("void *cells", "const void *row", "int quads")
    code = Routine("winograd_inputs", Isa.DSP, parameters, f"Transform one row of {4 * words} channels.")
    cells, row = (Cursor(code, each) for each in code.registers(cells="r0", row="r1"))
    quads, words_left, pieces_left = code.registers(quads="r2", words_left="r12", pieces_left="lr")
    piece_moves = {row: TAPS * column_bytes, cells: 2 * words * CELL_BYTES}
    with (
        code.countdown("quad", quads, times="quads"),
        advancing({row: QUAD * column_bytes, cells: quad_bytes}),
        _counted(code, "piece", pieces_left, pieces, piece_moves),
        _counted(code, "word", words_left, words, {row: 4, cells: 2 * CELL_BYTES}),
        code.reorderable(),
    ):
        for rotation in _HALVES:
            values = code.numbered("value", CORE_REGISTERS[3:9])
            for column, value in enumerate(values):
                code.ldr(value, row.at(column * column_bytes, _REACH))
            for value in values:
                code.sxtb16(value, value, *rotation)
            _transform_values(code, values)
            code.stmia(Past(cells.register), values)
            cells.position += CELL_BYTES
    return code


def _transform_values(code: Routine, values: Sequence[Register]) -> None:
    """Takes six inputs to the six points, in place."""
    d0, d1, d2, d3, d4, d5 = values
    even, odd = code.registers(even="r9", odd="r10")
    code.ssub16(even, d4, d2)
    code.ssub16(odd, d3, d1)
    code.ssub16(d0, d0, d2)
    code.ssub16(d5, d5, d3)
    code.sadd16(odd, odd, odd)
    for value in (d0, d1, d2) * 2:
        code.sadd16(value, value, value)
    code.sadd16(d0, d0, even)
    code.ssub16(d5, d5, odd)
    code.ssub16(d5, d5, odd)
    code.ssub16(d3, d3, d1)
    code.ssub16(d4, d4, d2)
    code.sadd16(d1, d4, d3)
    code.ssub16(d2, d4, d3)
    code.sadd16(d3, even, odd)
    code.ssub16(d4, even, odd)


@lru_cache(maxsize=64)
def weight_transform(words: int, filters: int, constants: int) -> Routine:
    """Cells lie by pair of channels and then by filter. The filters' `constants` are copied after them."""
    summary = f"Transform {filters} filters of {4 * words} channels."
    code = Routine("winograd_weights", Isa.DSP, ("void *cells", "const void *weights"), summary)
    low, stream, high, words_left = code.registers(
        cells="r0", weights="r1", upper_cells="r2", words_left="lr"
    )
    packed, points = code.numbered("taps", ("r9", "r10", "r11")), code.numbered("point", CORE_REGISTERS[3:9])
    with counted(code, "word", words, words_left), code.reorderable():
        code.add(high, low, filters * CELL_BYTES)
        for _ in range(filters):
            code.ldmia(Past(stream), packed)
            for cells, rotation in zip((low, high), _HALVES, strict=True):
                for point, taps in zip((points[0], points[4], points[5]), packed, strict=True):
                    code.sxtb16(point, taps, *rotation)
                _transform_taps(code, points)
                code.stmia(Past(cells), points)
        code.mov(low, high)
    copy_words(code, low, stream, constants, [*points, *packed], words_left)
    return code


def _transform_taps(code: Routine, points: Sequence[Register]) -> None:
    """The taps come in the first point and the last two."""
    g0, plus_one, minus_one, plus_two, minus_two, g2 = points
    g1 = minus_two
    code.sadd16(minus_one, g0, g2)
    code.sadd16(plus_one, minus_one, g1)
    code.ssub16(minus_one, minus_one, g1)
    for near, far in ((plus_one, plus_two), (minus_one, minus_two)):
        code.sadd16(far, near, g2)
        code.sadd16(far, far, far)
        code.ssub16(far, far, g0)


@contextmanager
def _counted(
    code: Routine, stem: str, counter: Register, times: int, steps: dict[Cursor, int]
) -> Iterator[None]:
    if times == 1:
        yield
        return
    with counted(code, stem, times, counter), advancing(steps, times):
        yield


@dataclass(frozen=True)
class WinogradShape:
    quads: int  # of a tile
    steps: int  # the cells of a quad's patch
    most_steps: int  # in a loop's body
    patch_step: int  # the bytes between the patches of two quads
    output_step: int  # and between their outputs
    pixel_step: int  # between the outputs of two pixels
    is_stacked: bool  # its quads lie one above the other, and not side by side
    has_short_quads: bool
    finish: ScalarFinish

    @property
    def filters(self) -> int:
        return SUMS // self.quads

    @property
    def constants(self) -> int:
        """The words beside a tile's weights: for each filter, its bias and the constants of its finish."""
        return self.filters * (1 + len(self.finish.parameters()))

    @property
    def cells_bytes(self) -> int:
        return self.steps * self.filters * CELL_BYTES

    @property
    def weight_bytes(self) -> int:
        """The size of the transformed weights, the constants, and the sums that follow them."""
        return self.cells_bytes + 4 * self.constants + SUMS * CELL_BYTES


@lru_cache(maxsize=64)
def tile_routine(shape: WinogradShape) -> Routine:
    parameters = ("const void *patches", "void *output", "void *weights", "int pixels", "int quads")
    summary = (
        f"{shape.filters} channels of {shape.quads} times 4 pixels, from {2 * shape.steps} values a point."
    )
    code = Routine("dsp_winograd_s8", Isa.DSP, parameters, summary)
    with code.reorderable():
        _WinogradTile(code, shape).emit()
    return code


class _WinogradTile:
    """r0 patches, r2 weights, r1 and r3 to r5 their words, r6 to r12 and lr the sums of one point."""

    def __init__(self, code: Routine, shape: WinogradShape) -> None:
        self.code, self.shape = code, shape
        self.patches, self.weights = (
            Cursor(code, each) for each in code.registers(patches="r0", weights="r2")
        )
        self.sums = code.numbered("sum", CORE_REGISTERS[6:])
        self.started: set[Register] = set()

    def emit(self) -> None:
        code, shape, weights = self.code, self.shape, self.weights.register
        output, pixels, place = code.registers(output="r1", pixels="r3", place="r4")
        arguments, next_place, last_point, self.last_step = (
            code.slot(8),
            code.slot(),
            code.slot(),
            code.slot(),
        )
        code.strd(output, pixels, arguments)
        code.add_constant(place, weights, shape.cells_bytes + 4 * shape.constants)
        code.emit("str", place, next_place)
        with loop_until(code, weights, CELL_BYTES, last_point, "point", POINTS):
            with advancing({self.patches: 4, self.weights: 4}, POINTS):
                for steps in unroll(shape.steps, shape.most_steps, self._loop):
                    for step in steps:
                        self._step(step)
            code.ldr(place, next_place)
            code.stmia(Past(place), self.sums)
            code.emit("str", place, next_place)
        self.weights.move_to(shape.cells_bytes)
        code.ldrd(output, pixels, arguments)
        self._finish(output, pixels)

    @contextmanager
    def _loop(self, times: int, body: int) -> Iterator[None]:
        for total in self.sums:
            if total not in self.started:
                self.code.mov(total, 0)
        self.started.update(self.sums)
        moves = {self.patches: body * CELL_BYTES, self.weights: body * self.shape.filters * CELL_BYTES}
        with (
            loop_until(
                self.code, self.patches.register, moves[self.patches] * times, self.last_step, "steps", times
            ),
            advancing(moves, times),
        ):
            yield

    def _step(self, step: int) -> None:
        """Two words are held while four pass by. Each rests for a multiply before its next load."""
        code, shape = self.code, self.shape
        values = [(self.patches, step * CELL_BYTES + quad * shape.patch_step) for quad in range(shape.quads)]
        taps = [(self.weights, (step * shape.filters + each) * CELL_BYTES) for each in range(shape.filters)]
        holds_values = shape.quads == 2
        held_words, passing_words = (values, taps) if holds_values else (taps, values)
        held, passing = code.numbered("held", ("r1", "r3")), code.numbered("passing", ("r4", "r5"))

        def load(register: Register, word: tuple[Cursor, int]) -> None:
            code.ldr(register, word[0].at(word[1], _REACH))

        def multiply(kept: int, passed: int) -> None:
            quad, channel = (kept, passed) if holds_values else (passed, kept)
            total, factors = self.sums[quad * shape.filters + channel], (held[kept], passing[passed % 2])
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

    def _finish(self, output: Register, pixels: Register) -> None:
        code, shape, constants = self.code, self.shape, self.weights.register
        sums, third, filters_left, quads_left = code.registers(
            sums="r0", third="r11", filters_left="r12", quads_left="lr"
        )
        code.add(sums, constants, 4 * shape.constants)
        code.load_constant(third, _THIRD)
        code.ldr(quads_left, code.stack_argument(4))
        with code.countdown("quad", quads_left, times=shape.quads):
            code.mov(filters_left, shape.filters)
            with code.countdown("filter", filters_left, times=shape.filters):
                outputs, free = self._outputs(sums, constants, third)
                parameters = list(map(code.register, shape.finish.parameters(), free))
                for parameter in parameters:
                    code.ldr(parameter, post(constants, 4))
                for value in outputs:
                    if not isinstance(shape.finish, ScaledFinish):
                        code.asr(value, value, SCALE)
                    shape.finish.apply(code, value, parameters)
                self._store(outputs, Cursor(code, output), pixels)
                code.add(sums, sums, 4)
            code.sub(constants, constants, 4 * shape.constants)
            code.add_constant(
                output, output, shape.output_step - shape.filters * shape.finish.plan.output.bytes
            )
            if not shape.is_stacked:
                code.sub(pixels, pixels, QUAD)

    def _outputs(
        self, sums: Register, constants: Register, third: Register
    ) -> tuple[list[Register], list[str]]:
        """Eight times each output's sum, bias included, and the registers that are left."""
        code = self.code
        m0, m1, m2, m3, m4, m5, spare = code.numbered("m", CORE_REGISTERS[4:11])
        for point, total in enumerate((m0, m1, m2, m3, m4, m5)):
            code.ldr(total, at(sums, 4 * SUMS * point))
        near_sum, near_gap, far_sum, far_gap = spare, m1, m2, m3
        code.add(near_sum, m1, m2)
        code.sub(near_gap, m1, m2)
        code.add(far_sum, m3, m4)
        code.sub(far_gap, m3, m4)
        y0, y1, y2, y3, bias = m4, m2, spare, m3, m1
        code.sub(y0, far_sum, near_sum, "lsl #2")
        code.sub(y2, far_sum, near_sum)
        code.lsl(near_gap, near_gap, 2)
        code.lsl(y2, y2, 2)
        code.rsb(y1, near_gap, far_gap, "lsl #1")
        code.rsb(y3, near_gap, far_gap, "lsl #3")
        code.ldr(bias, post(constants, 4))
        for value in (y0, y3, y1, y2):
            code.mla(value, value, third, bias)
        code.add(y0, y0, m0, "lsl #1")
        code.add(y3, y3, m5, "lsl #3")
        return [y0, y1, y2, y3], [each.machine for each in (bias, m0, m5)]

    def _store(self, outputs: Sequence[Register], results: Cursor, pixels: Register) -> None:
        output = self.shape.finish.plan.output
        for pixel, value in enumerate(outputs):
            address = results.at(pixel * self.shape.pixel_step, _REACH)
            if pixel and self.shape.has_short_quads:
                self.code.cmp(pixels, pixel)
                self.code.it("gt")
                self.code.emit(f"str{output.suffix}gt", value, address)
            else:
                self.code.emit(f"str{output.suffix}", value, address)
        results.move_to(output.bytes)
