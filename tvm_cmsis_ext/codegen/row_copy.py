"""Copies the rows that a line buffer keeps from one step to the next, and weights that run from RAM."""

import math
from functools import cache

from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.assembly import ACCESS_SUFFIXES, CORE_REGISTERS, Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, post
from tvm_cmsis_ext.machine.unit import Unit

_PARAMETERS = ("void *target", "const void *source", "size_t bytes")
_SUMMARY = "Copies forwards, so the target may overlap the source from below."
_MOST_LISTS = 4  # in the body of a loop


def copy_function(unit: Unit, row_bytes: int) -> str:
    """The name of a function like memmove, for whole rows, and a target that is not above its source."""
    routine = _routine(unit.cpu.isa, row_bytes % 4 == 0)
    return unit.routine(routine) if routine else "memmove"


def counted_copy(unit: Unit, row_bytes: int, rows: int = 1, calls: int = 1) -> str:
    """Names the function that copies rows, and counts `calls` calls that copy `rows` between them."""
    unit.wait(copy_cycles(unit.cpu, row_bytes, rows, calls))
    return copy_function(unit, row_bytes)


def copy_cycles(cpu: Cpu, row_bytes: int, rows: int, calls: int) -> float:
    """The cycles of `calls` calls that copy `rows` rows between them."""
    routine, size = _routine(cpu.isa, row_bytes % 4 == 0), rows * row_bytes / max(calls, 1)
    if routine is None:
        return calls * (cpu.compiled(guesses.COPY_CALL) + size * cpu.compiled(guesses.MEMMOVE_BYTE))
    counts = {
        "vectors": math.ceil(size / 16),
        "by_64": size // 64,
        "by_16": (size if row_bytes % 4 else size % 64) // 16,
        "by_4": size % 16 / 4,
        "by_1": size % 4,
    }
    return calls * (cpu.compiled(guesses.COPY_CALL) + routine.estimate(cpu).cycles(**counts))


def copy_words(
    code: Routine, target: Register, source: Register, words: int, carriers: list[Register], counter: Register
) -> None:
    """Emits a copy of a fixed size in Thumb-2, which moves both pointers past it."""
    lists = [carriers] * (words // len(carriers))
    times = len(lists) // _MOST_LISTS if len(lists) >= 2 * _MOST_LISTS else 0
    if times:
        code.load_constant(counter, times)
        with code.countdown("copy", counter, times=times):
            _move(code, target, source, lists[:_MOST_LISTS])
    _move(code, target, source, [*lists[times * _MOST_LISTS :], carriers[: words % len(carriers)]])


def _move(code: Routine, target: Register, source: Register, lists: list[list[Register]]) -> None:
    for registers in filter(None, lists):
        code.ldmia(Past(source), registers)
        code.stmia(Past(target), registers)


@cache
def _routine(isa: Isa, is_whole_words: bool) -> Routine | None:
    if isa is Isa.HELIUM:
        return _copy_vectors()
    if isa is Isa.HOST or (isa is Isa.THUMB1 and not is_whole_words):
        return None
    return _copy_words(isa) if is_whole_words else _copy_unaligned(isa)


def _copy_vectors() -> Routine:
    code = Routine("copy_rows", Isa.HELIUM, _PARAMETERS, _SUMMARY)
    target, source, left, vector = code.registers(target="r0", source="r1", left="r2", vector="q0")
    with code.tail_predicated_loop("vectors", left, 8, may_be_zero=True, times="vectors"):
        code.vldrb_u8(vector, post(source, 16))
        code.vstrb_8(vector, post(target, 16))
    return code


def _copy_words(isa: Isa) -> Routine:
    code = Routine("copy_rows", isa, _PARAMETERS, _SUMMARY)
    target, source, left = code.registers(target="r0", source="r1", left="r2")
    words = code.numbered("word", CORE_REGISTERS[3:7] if isa is Isa.THUMB1 else CORE_REGISTERS[3:11])
    for size in (64, 16, 4):
        group = words[: size // 4]
        with code.while_left(left, size):
            _move(code, target, source, [group] * (size // 4 // len(group)))
    return code


def _copy_unaligned(isa: Isa) -> Routine:
    """Thumb-2 allows single words at any address."""
    code = Routine("copy_odd_rows", isa, _PARAMETERS, _SUMMARY)
    target, source, left = code.registers(target="r0", source="r1", left="r2")
    words = code.numbered("word", CORE_REGISTERS[3:7])
    for size, width in ((16, 4), (4, 4), (1, 1)):
        with code.while_left(left, size):
            for verb, pointer in (("ldr", source), ("str", target)):
                for word in words[: size // width]:
                    code.emit(verb + ACCESS_SUFFIXES[width], word, post(pointer, width))
    return code
