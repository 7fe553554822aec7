"""Equal runs of bytes at equal steps: the innermost loop of every copy and fill."""

import math
from dataclasses import dataclass, replace

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.lanes.expressions import bracketed
from tvm_cmsis_ext.codegen.kernels.loops import Count, Level, block, merged
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, VECTOR_ACCESS_SUFFIXES, Routine
from tvm_cmsis_ext.machine.core import unaligned_cycles
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Register, at, post
from tvm_cmsis_ext.machine.unit import Unit

_LONGEST_UNROLLED_RUN = 96  # bytes, on Helium


@dataclass(frozen=True)
class Runs:
    count: Count
    size: int
    target_step: int
    source_step: int
    alignment: int  # of every run's address, in both buffers
    fills: bool  # the source is a word to repeat, not an address


def write_runs(unit: Unit, runs: Runs, isa: Isa, target: str, source: str) -> str:
    if isa in (Isa.HOST, Isa.THUMB1):
        unit_size = math.gcd(runs.alignment, runs.size, 4)
        unit.compiled(guesses.RUN, runs.count.amount)
        unit.compiled(guesses.RUN_UNIT, runs.count.amount * (runs.size // unit_size))
        is_loop = runs.count != Count(1)
        target, source = (
            f"((char *)({start}) + run * {step})" if is_loop and is_address else bracketed(start)
            for start, step, is_address in (
                (target, runs.target_step, True),
                (source, runs.source_step, not runs.fills),
            )
        )
        body = render("kernels/movement/runs.c.j2", runs=runs, size=unit_size, target=target, source=source)
        return block(f"for (int run = 0, runs = {runs.count}; run < runs; run++)" * is_loop, body)
    parameters = ("void *target", "uint32_t source" if runs.fills else "const void *source", "int count")
    summary = f"{'Fills' if runs.fills else 'Copies'} runs of {runs.size} bytes."
    code = Routine("fill" if runs.fills else "copy", isa, parameters, summary)
    registers = code.registers(target="r0", source="r1", count="r2")
    (_helium if isa is Isa.HELIUM else _thumb)(code, runs, *registers)
    width = min(runs.size, 16 if isa is Isa.HELIUM else 4)
    accesses = -(-runs.size // width) * (1 if runs.fills else 2) * runs.count.amount
    unit.wait(accesses * unaligned_cycles(width, math.gcd(runs.alignment, runs.size)))
    return unit.call(code, target, source, runs.count, count=runs.count.amount)


def _helium(code: Routine, runs: Runs, target: Register, source: Register, count: Register) -> None:
    data = code.register("data", "q0")
    if runs.fills:
        code.vdup_32(data, source)
    if runs.size in VECTOR_ACCESS_SUFFIXES and runs.alignment % runs.size == 0 and runs.count.most >= 8:
        _helium_elements(code, runs, target, source, count)
        return
    to, from_ = Cursor(code, target), Cursor(code, source)
    steps = advancing({to: runs.target_step} | ({} if runs.fills else {from_: runs.source_step}))
    if runs.size > _LONGEST_UNROLLED_RUN:
        with code.countdown("run", count, times="count"), steps:
            code.load_constant(LR, runs.size)
            with code.tail_predicated_loop("vectors", LR, 8, times=-(-runs.size // 16)):
                if not runs.fills:
                    code.vldrb_u8(data, post(source, 16))
                code.vstrb_8(data, post(target, 16))
            to.position = from_.position = runs.size + -runs.size % 16
        return
    is_masked = runs.size < 16
    if is_masked:
        code.mov(LR, runs.size)
        code.vctp_8(LR)
    with code.hardware_loop("run", count, times="count"), steps:
        for offset in _covering(runs.size, 16):
            if is_masked:
                code.emit("vpst" if runs.fills else "vpstt")
            if not runs.fills:
                code.emit("vldrbt.u8" if is_masked else "vldrb.u8", data, from_.at(offset))
            code.emit("vstrbt.8" if is_masked else "vstrb.8", data, to.at(offset))


def _helium_elements(code: Routine, runs: Runs, target: Register, source: Register, count: Register) -> None:
    """Four runs to a vector, gathered and scattered unless they lie side by side."""
    data, suffix = code.register("data", "q0"), VECTOR_ACCESS_SUFFIXES[runs.size]
    sides = [(f"vstr{suffix}.32", target, runs.target_step, "q1")]
    if not runs.fills:
        sides.insert(0, (f"vldr{suffix}.u32", source, runs.source_step, "q2"))
    offsets = {
        pointer: code.register(f"{pointer}_lanes", vector)
        for _, pointer, step, vector in sides
        if step != runs.size
    }
    for _, pointer, step, _ in sides:
        if pointer in offsets:
            work = code.register("work", "r12")
            code.mov(work, 0)
            code.vidup_u32(offsets[pointer], work, 1)
            code.load_constant(work, step)
            code.vmul_i32(offsets[pointer], offsets[pointer], work)
    with code.tail_predicated_loop("four_runs", count, 32, times=1 / 4), code.repeated("count"):
        for mnemonic, pointer, step, _ in sides:
            if pointer in offsets:
                code.emit(mnemonic, data, at(pointer, offsets[pointer]))
                code.add_constant(pointer, pointer, 4 * step)
            else:
                code.emit(mnemonic, data, post(pointer, 4 * step))


def _thumb(code: Routine, runs: Runs, target: Register, source: Register, count: Register) -> None:
    """Thumb-2 allows unaligned words."""
    to, from_, reach = Cursor(code, target), Cursor(code, source), scalar_reach(code.isa, 4)
    width = max(size for size in ACCESS_SUFFIXES if size <= runs.size)
    load, store = f"ldr{ACCESS_SUFFIXES[width]}", f"str{ACCESS_SUFFIXES[width]}"
    words = code.numbered("word", ("r3", "r12"))

    def move(places: list[tuple[int, int]]) -> None:
        """Each place is an offset in the target, and one in the source."""
        for start in range(0, len(places), len(words)):
            pair = list(zip(words, places[start:], strict=False))
            if not runs.fills:
                for word, (_, offset) in pair:
                    code.emit(load, word, from_.at(offset, reach))
            for word, (offset, _) in pair:
                code.emit(store, source if runs.fills else word, to.at(offset, reach))

    def steps(target_step: int, source_step: int) -> dict[Cursor, int]:
        return {to: target_step} | ({} if runs.fills else {from_: source_step})

    offsets = _covering(runs.size, width)
    most_together = max(8 // len(offsets), 1)
    together = max(n for n in range(1, most_together + 1) if runs.count.factor % n == 0)
    with (
        code.reorderable(),
        code.repeated("count"),
        code.countdown("runs", count, together, times=1 / together),
        advancing(steps(together * runs.target_step, together * runs.source_step)),
    ):
        if (turns := runs.size // 64) > 1:
            with counted(code, "words", turns), advancing(steps(64, 64), turns):
                move([(offset, offset) for offset in offsets[:16]])
            offsets = offsets[16 * turns :]
        starts = [(run * runs.target_step, run * runs.source_step) for run in range(together)]
        move([(written + offset, read + offset) for written, read in starts for offset in offsets])


def _covering(size: int, width: int) -> list[int]:
    """The offsets of accesses of `width` bytes that cover `size`; the last may overlap the one before."""
    return [max(min(offset, size - width), 0) for offset in range(0, size, width)]


def without_run(loops: list[Level]) -> tuple[list[Level], int]:
    """Splits off the fixed length over which both buffers are contiguous. At least one loop is left."""
    length = 1
    if loops and loops[-1].steps == (1, 1):
        length = loops[-1].count.factor
        rest = Level(replace(loops[-1].count, factor=1), (length, length))
        loops = merged([*loops[:-1], rest])
    return loops or [Level(Count(1), (0, 0))], length
