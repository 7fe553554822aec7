"""What one instruction does to the machine: its opcode's row, applied to its operands."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from tvm_cmsis_ext.machine.instruction import SP, Address, Instruction, Lane, Operand, Past, Register
from tvm_cmsis_ext.machine.opcodes import Kind, Memory, Opcode, opcode_of

FLAGS, FRAME = "flags", "frame"  # they order instructions as registers do
_LOW_REGISTERS = frozenset(f"r{number}" for number in range(8))
_SCALAR_KINDS = {  # of a Helium opcode, when no operand is a vector
    Kind.VECTOR_MOVE: Kind.FLOAT_MOVE,
    Kind.VECTOR_INTEGER: Kind.FLOAT,
    Kind.VECTOR_FLOAT: Kind.FLOAT,
    Kind.VECTOR_MULTIPLY: Kind.FLOAT,
    Kind.VECTOR_FUSED: Kind.FLOAT_MULTIPLY_ADD,
}
_ACCUMULATING = (Kind.LONG_MULTIPLY, Kind.VECTOR_MULTIPLY, Kind.VECTOR_FUSED, Kind.INTERLEAVING_LOAD)
_UNKNOWN = Opcode(Kind.ARITHMETIC, results=0, is_barrier=True)


@dataclass(frozen=True, eq=False)
class Effects:
    """Registers go by their machine names. Instructions with the same effects share one object."""

    kind: Kind
    sources: tuple[str, ...]
    early: tuple[str, ...]  # sources that form an address or pass the shifter
    late: tuple[str, ...]  # addends, and what a store stores
    results: tuple[str, ...]
    moved: tuple[str, ...]  # a base that the access moves on
    units: int  # the words of a list, or the lanes of a gather
    size: int  # of its encoding
    is_barrier: bool
    governs: int
    is_light: bool  # a 16-bit move, extension, branch or addition of a constant

    @property
    def reads(self) -> tuple[str, ...]:
        return self.sources + self.early + self.late

    @property
    def writes(self) -> tuple[str, ...]:
        return self.results + self.moved


_shared = cache(Effects)


@lru_cache(maxsize=1 << 16)
def effects_of(instruction: Instruction) -> Effects:
    """An instruction that the table lacks moves nowhere, and is timed as an addition."""
    opcode, operands = opcode_of(instruction.mnemonic) or _UNKNOWN, instruction.operands
    kind, first_source = _kind(opcode, instruction), _result_count(opcode, instruction)
    if kind is Kind.LIST_ACCESS and len(operands) == 1:
        operands = (Past(SP), *operands)
    places = [each for each in operands if isinstance(each, Address | Past)]
    values = [each for each in operands if not isinstance(each, Address | Past)]
    early = [name for place in places for name in _names(place)]
    if kind is Kind.LIST_ACCESS and not places:
        early += _names(values.pop(0))
    results = [name for each in values[:first_source] for name in _names(each)]
    sources = [name for each in values[first_source:] for name in _names(each)]

    late: list[str] = []
    if opcode.memory is Memory.WRITES:
        late, sources = sources, []
    elif opcode.adds_last:
        late.append(sources.pop())
    elif sources and (kind in (Kind.SATURATE, Kind.BIT_FIELD) or kind is Kind.SHIFT is not opcode.kind):
        early.append(sources.pop())
    is_in_place = opcode.is_binary and sum(not _is_shift(each) for each in operands) == 2
    if opcode.keeps or is_in_place or (operands and isinstance(operands[0], Lane)):
        (late if kind in _ACCUMULATING else sources).extend(results)

    if any(place.base == SP for place in places):
        (results if opcode.memory is Memory.WRITES else sources).append(FRAME)
    sources += [FLAGS] * opcode.reads_flags
    results += [FLAGS] * opcode.sets_flags
    moved = [place.base.machine for place in places if isinstance(place, Past) or place.moves]
    groups = (tuple(dict.fromkeys(names)) for names in (sources, early, late, results, moved))
    size = 2 if opcode.narrow_form and _fits_16_bits(instruction) else 4
    is_barrier = opcode.is_barrier or "pc" in results
    is_light = size == 2 and _is_light(kind, instruction)
    return _shared(kind, *groups, _units(kind, instruction), size, is_barrier, opcode.governs, is_light)


def _kind(opcode: Opcode, instruction: Instruction) -> Kind:
    kind, operands = opcode.kind, instruction.operands
    if kind is Kind.ARITHMETIC and any(map(_is_shift, operands)):
        return Kind.SHIFT
    if kind in (Kind.VECTOR_LOAD, Kind.VECTOR_STORE):
        return Kind.GATHER if any(name[0] == "q" for name in _names(operands[-1])) else kind
    if kind not in _SCALAR_KINDS:
        return kind
    if not any(name[0] == "q" for operand in operands for name in _names(operand)):
        return Kind.FLOAT_MULTIPLY_ADD if instruction.mnemonic.startswith("vmla") else _SCALAR_KINDS[kind]
    if kind is Kind.VECTOR_MOVE and not any(isinstance(operand, Lane) for operand in operands):
        return Kind.VECTOR_INTEGER
    stem, _, element = instruction.mnemonic.partition(".")
    if kind is Kind.VECTOR_INTEGER and element.startswith("f"):
        return Kind.VECTOR_FLOAT if stem.startswith(("vabs", "vneg")) else Kind.VECTOR_FLOAT_ADD
    return (
        Kind.VECTOR_FLOAT_MULTIPLY if stem.startswith(("vmul", "vcmul")) and element.startswith("f") else kind
    )


def _result_count(opcode: Opcode, instruction: Instruction) -> int:
    """`vmov` moves one value or two, so its operands say how many it writes."""
    operands = instruction.operands
    if opcode.kind is not Kind.VECTOR_MOVE or len(operands) < 3:
        return opcode.results
    return 1 if next(_names(operands[0])).startswith("d") else 2


def _names(operand: Operand) -> Iterator[str]:
    if isinstance(operand, Register):
        yield operand.machine
    elif isinstance(operand, Lane):
        yield operand.vector.machine
    elif isinstance(operand, Past | Address):
        yield operand.base.machine
        if isinstance(operand, Address):
            yield from _names(operand.offset)
    elif isinstance(operand, tuple):
        yield from (register.machine for register in operand)


def _is_shift(operand: Operand) -> bool:
    return isinstance(operand, str) and operand[:4] in ("lsl ", "lsr ", "asr ", "ror ")


def _is_light(kind: Kind, instruction: Instruction) -> bool:
    adds_constant = instruction.mnemonic in ("adds", "subs") and isinstance(instruction.operands[-1], int)
    return adds_constant or kind in (Kind.MOVE, Kind.EXTEND, Kind.BRANCH)


def _units(kind: Kind, instruction: Instruction) -> int:
    if kind is Kind.LIST_ACCESS:
        return sum(2 if name[0] == "d" else 1 for name in _names(instruction.operands[-1]))
    return (
        128 // int(instruction.mnemonic.partition(".")[2].lstrip("suif") or 32) if kind is Kind.GATHER else 0
    )


def _fits_16_bits(instruction: Instruction) -> bool:
    mnemonic, operands = instruction.mnemonic, instruction.operands
    names = {name for operand in operands for name in _names(operand)}
    if mnemonic in ("mov", "cmp") and all(isinstance(operand, Register) for operand in operands):
        return True
    if mnemonic in ("push", "pop"):
        return names <= _LOW_REGISTERS | {"lr", "pc"}
    if operands and isinstance(address := operands[-1], Address):
        size = {"ldr": 4, "str": 4, "ldrh": 2, "strh": 2, "ldrb": 1, "strb": 1}.get(mnemonic, 0)
        reach = (256 if address.base == SP and size == 4 else 32) * size
        is_near = not isinstance(address.offset, int) or address.offset in range(0, reach, size or 1)
        return is_near and not (address.moves or address.shift) and names <= _LOW_REGISTERS | {"sp"}
    is_small = all(0 <= operand < 256 for operand in operands if isinstance(operand, int))
    return mnemonic != "mov" and is_small and names <= _LOW_REGISTERS and not any(map(_is_shift, operands))
