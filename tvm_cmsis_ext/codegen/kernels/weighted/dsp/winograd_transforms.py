"""The transforms of Winograd's F(4, 3): four outputs of a three-tap filter from six products, not twelve.

Six inputs d and three taps g are each taken to six points, as sums and differences that fit a halfword:

    point   input                     weight              24 * output
      0     4 d0 - 5 d2 + d4          g0                  y0 = 6 m0 - 4 (m1 + m2) +   (m3 + m4)
      1     (d4 - 4 d2) + (d3 - 4 d1) g0 + g1 + g2        y1 =      - 4 (m1 - m2) + 2 (m3 - m4)
     -1     (d4 - 4 d2) - (d3 - 4 d1) g0 - g1 + g2        y2 =      - 4 (m1 + m2) + 4 (m3 + m4)
      2     (d4 - d2) + 2 (d3 - d1)   g0 + 2 g1 + 4 g2    y3 =      - 4 (m1 - m2) + 8 (m3 - m4) + 24 m5
     -2     (d4 - d2) - 2 (d3 - d1)   g0 - 2 g1 + 4 g2
    inf     4 d1 - 5 d3 + d5          g2

Each m sums a point's products over all channels. The same down the columns makes 16 outputs from 36 points,
whose values are at most 100 times an int8 and still fit. Each point has a *plane*, with two channels in a
word. The same points serve four or five taps: a *quad* of neighbouring outputs then has only three or two.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.rows import SPREAD_PARAMETERS
from tvm_cmsis_ext.machine.assembly import CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Operand, Past, Register, post

POINTS, TAPS, QUAD = 6, 3, 4
_REACH = scalar_reach(Isa.DSP, 4)
_HALVES = ((), ("ror #8",))  # sxtb16 takes channels 0 and 2 of a word, then 1 and 3
_VALUES = CORE_REGISTERS[3:9]
Transform = Callable[[Routine, Sequence[Register]], Sequence[Register]]


class Planes:
    """Six arrays at even distances from `first`. It takes as many `spare` pointers as it needs."""

    def __init__(self, code: Routine, first: Register, distance: int, spare: Sequence[str]) -> None:
        self.distance = distance
        self.share = max((_REACH.stop - 64) // distance + 1, -(-POINTS // (1 + len(spare))))
        later = code.numbered("later_planes", spare[: (POINTS - 1) // self.share])
        for index, register in enumerate(later, 1):
            code.add_constant(register, first, index * self.share * distance)
        self.cursors = [Cursor(code, register) for register in (first, *later)]

    def at(self, plane: int, offset: int) -> Address:
        return self.cursors[plane // self.share].at(plane % self.share * self.distance + offset, _REACH)

    def steps(self, size: int) -> dict[Cursor, int]:
        return dict.fromkeys(self.cursors, size)


def _to_input_points(code: Routine, values: Sequence[Register]) -> Sequence[Register]:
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
    return values


def _to_weight_points(code: Routine, values: Sequence[Register]) -> Sequence[Register]:
    """The taps come in the first three."""
    g0, g1, g2, plus_one, minus_one, plus_two = values
    code.sadd16(minus_one, g0, g2)
    code.sadd16(plus_one, minus_one, g1)
    code.ssub16(minus_one, minus_one, g1)
    for near, far in ((plus_one, plus_two), (minus_one, g1)):
        code.sadd16(far, near, g2)
        code.sadd16(far, far, far)
        code.ssub16(far, far, g0)
    return g0, plus_one, minus_one, plus_two, g1, g2


def _more_taps_to_points(code: Routine, values: Sequence[Register], taps: int) -> Sequence[Register]:
    """For four or five taps. The even and the odd ones are each summed for point 1 (near) and 2 (far)."""
    g0, g1, g2, g3, g4, near_odd = values
    far_odd, far_even = values[8 - taps], g1

    def by_fours(total: Register, highest: Register, *lower: Register) -> None:
        for tap in lower:
            code.sadd16(total, highest, highest)
            code.sadd16(total, total, total)
            code.sadd16(highest := total, total, tap)

    code.sadd16(near_odd, g1, g3)
    by_fours(far_odd, g3, g1)
    code.sadd16(far_odd, far_odd, far_odd)
    by_fours(far_even, *values[:taps:2][::-1])
    for tap in (g0, g4)[: taps - 3]:
        code.sadd16(g2, g2, tap)
    for even, odd in ((g2, near_odd), (far_even, far_odd)):
        code.sadd16(even, even, odd)
        code.sadd16(odd, odd, odd)
        code.ssub16(odd, even, odd)
    return g0, g2, near_odd, far_even, far_odd, values[taps - 1]


def to_outputs(code: Routine, values: Sequence[Register], count: int = QUAD) -> Sequence[Register]:
    """24 times each output, modulo 2^32."""
    y0, near, near_gap, y2, y1, y3 = values
    for total, gap in ((near, near_gap), (y2, y1)):
        code.add(total, total, gap)
        code.sub(gap, total, gap, "lsl #1")
    for value in (y0, y3):
        code.add(value, value, value, "lsl #1")
    code.lsl(near_gap, near_gap, 2)
    code.add(y0, y2, y0, "lsl #1")
    if count == QUAD:
        code.add(y3, y3, y1)
    code.rsb(y1, near_gap, y1, "lsl #1")
    code.sub(y0, y0, near, "lsl #2")
    if count > 2:
        code.sub(y2, y2, near)
        code.lsl(y2, y2, 2)
    outputs = (y0, y1, y2, y3)[:count]
    code.emit("rsb" if count == QUAD else "add", outputs[-1], (y1, y2, near_gap)[count - 2], y3, "lsl #3")
    return outputs


def down_columns(
    code: Routine, first: Register, distance: int, transform: Transform, reads: int = POINTS, size: int = 0
) -> None:
    """Transforms six arrays that follow one another, or `size` bytes of each, word by word and in place."""
    planes, values = (
        Planes(code, first, distance, ("r1", "r2", "r11", "r12")),
        code.numbered("value", _VALUES),
    )
    body = 1 if transform is to_outputs else 2
    turns = (size or distance) // (4 * body)
    with _counted(code, "column", code.register("columns", "lr"), turns, planes.steps(4 * body)):
        for offset in range(0, 4 * body, 4):
            for plane, value in enumerate(values[:reads]):
                code.ldr(value, planes.at(plane, offset))
            for plane, value in enumerate(transform(code, values)):
                if plane or reads == POINTS:  # a filter's first tap is its first point
                    code.emit("str", value, planes.at(plane, offset))


@lru_cache(maxsize=256)
def input_rows(
    column_bytes: int, words: int, pieces: int, taps: int, quad_bytes: int, plane_bytes: int
) -> Routine:
    """Each piece of a wide filter, so many `taps` further on, has words of its own."""
    code = Routine("winograd_rows", Isa.DSP, SPREAD_PARAMETERS, f"Transform one row of {4 * words} channels.")
    band, source, quads = code.registers(band="r0", row="r1", quads="r2")
    words_left, pieces_left = code.registers(words_left="r12", pieces_left="lr")
    row, planes = Cursor(code, source), Planes(code, band, plane_bytes, ("r11", "lr")[: 1 + (pieces == 1)])
    with (
        code.countdown("quad", quads, times="groups"),
        advancing({row: (POINTS + 1 - taps) * column_bytes, **planes.steps(quad_bytes)}),
        _counted(code, "piece", pieces_left, pieces, {row: taps * column_bytes, **planes.steps(8 * words)}),
        _counted(code, "word", words_left, words, {row: 4, **planes.steps(8)}),
        code.reorderable(),
    ):
        for half, rotation in enumerate(_HALVES):
            values = code.numbered("value", _VALUES)
            for column, value in enumerate(values):
                code.ldr(value, row.at(column * column_bytes, _REACH))
            for value in values:
                code.sxtb16(value, value, *rotation)
            for point, value in enumerate(_to_input_points(code, values)):
                code.emit("str", value, planes.at(point, 4 * half))
    return code


@lru_cache(maxsize=256)
def input_columns(row_bytes: int, size: int) -> Routine:
    code = Routine("winograd_columns", Isa.DSP, ("void *band",), "Transform six transformed rows downwards.")
    with code.reorderable():
        down_columns(code, code.register("band", "r0"), row_bytes, _to_input_points, size=size)
    return code


@lru_cache(maxsize=64)
def weights(words: int, taps: int, filters: int, is_square: bool) -> Routine:
    """A plane holds them by pair of channels, then by filter."""
    summary = f"Transform {filters} filters of {4 * words} channels."
    code = Routine("winograd_weights", Isa.DSP, ("void *workspace", "const void *weights"), summary)
    target, stream, rows_left, words_left = code.registers(target="r0", weights="r1", rows="r12", words="lr")
    packed, values = code.numbered("taps", ("r9", "r10", "r11")), code.numbered("value", _VALUES)
    plane_bytes, rows = 8 * words * filters, TAPS if is_square else 1
    planes = Planes(code, target, plane_bytes, ("r2", "r12")[: 2 - is_square])
    with code.reorderable():
        with (
            _counted(code, "row", rows_left, rows, planes.steps(POINTS * plane_bytes)),
            _counted(code, "word", words_left, words, planes.steps(8 * filters)),
        ):
            for index in range(filters):
                pairs = _unpacked(code, stream, packed, taps)
                for half in range(2):
                    for value, pair in zip(values[:taps], pairs, strict=False):
                        code.sxtb16(value, *pair)
                    if taps == TAPS:
                        points = _to_weight_points(code, values)
                    else:
                        points = _more_taps_to_points(code, values, taps)
                    for point, value in enumerate(points):
                        code.emit("str", value, planes.at(point, 4 * (half * filters + index)))
        if is_square:
            planes.cursors[0].move_to(0)
            down_columns(code, target, POINTS * plane_bytes, _to_weight_points, reads=TAPS)
    return code


def _unpacked(
    code: Routine, stream: Register, packed: Sequence[Register], words: int
) -> Iterator[tuple[Operand, ...]]:
    """Loads words as they are needed, and yields what `sxtb16` takes for each of their two pairs."""
    for start in range(0, words, len(packed)):
        loaded = list(packed[: words - start])
        code.ldmia(Past(stream), loaded) if loaded[1:] else code.ldr(loaded[0], post(stream, 4))
        yield from ((word, *rotation) for word in loaded for rotation in _HALVES)


@contextmanager
def _counted(
    code: Routine, stem: str, counter: Register, times: int, steps: dict[Cursor, int]
) -> Iterator[None]:
    if times == 1:
        yield
        return
    with counted(code, stem, times, counter), advancing(steps, times):
        yield
