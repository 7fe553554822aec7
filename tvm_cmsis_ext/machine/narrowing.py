"""Most 16-bit encodings of Thumb set the flags. Where nothing reads them, an instruction may take one."""

from collections.abc import Sequence

from tvm_cmsis_ext.machine.effects import FLAGS, effects_of
from tvm_cmsis_ext.machine.instruction import Instruction, Register
from tvm_cmsis_ext.machine.listing import Line

_LOW = frozenset(f"r{number}" for number in range(8))


def narrowed(lines: Sequence[Line]) -> list[Line]:
    """For code in its final order, which has no flags to keep across a label."""
    result, are_live = [], False
    for line in reversed(lines):
        if isinstance(line, Instruction):
            effects = effects_of(line)
            if not are_live and _has_narrow_setter(line):
                line = line._replace(mnemonic=f"{line.mnemonic}s")
            are_live = FLAGS in effects.reads or (are_live and FLAGS not in effects.writes)
        result.append(line)
    return result[::-1]


def _has_narrow_setter(instruction: Instruction) -> bool:
    if not all(isinstance(each, int) or each in _LOW for each in instruction.operands):
        return False
    match instruction:
        case "mov", (_, int(value)):
            return 0 <= value < 256
        case "add" | "sub", (target, source, last):
            return not isinstance(last, int) or 0 <= last < (256 if target == source else 8)
        case "lsl" | "lsr" | "asr", (_, _, int()):
            return True
        case "lsl" | "lsr" | "asr" | "and" | "eor" | "bic" | "mul", (target, source, Register()):
            return target == source
    return False
