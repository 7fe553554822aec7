"""An instruction and its operands, as generators build them and as a listing spells them.

A large model looks a million of them up, so they are tuples and strings, which hash quickly.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Register(str):
    """A machine register under the name that the listing gives it. It compares as the machine's name."""

    machine: str
    name: str

    def __new__(cls, machine: str, name: str = "") -> "Register":
        register = str.__new__(cls, machine)
        register.machine, register.name = machine, name
        return register

    def __str__(self) -> str:
        return self.name or self.machine


SP, LR = Register("sp"), Register("lr")


class Address(NamedTuple):
    """[base, offset], [base, offset]! or [base], offset."""

    base: Register
    offset: int | Register | str = 0
    shift: str = ""
    moves: str = ""  # "before" or "after" the access, if the base moves by the offset

    def __str__(self) -> str:
        if self.moves == "after" and not self.offset:  # an interleaving access moves it by its own size
            return f"[{self.base}]!"
        offset = _spelled(self.offset)
        if self.moves == "after":
            return f"[{self.base}], {offset}"
        if self.moves == "before":
            return f"[{self.base}, {offset}]!"
        parts = [str(self.base), offset if self.offset else "", self.shift]
        return f"[{', '.join(filter(None, parts))}]"


def at(base: Register, offset: int | Register = 0, shift: str = "") -> Address:
    return Address(base, offset, shift)


def post(base: Register, step: int) -> Address:
    """Accesses `base`, then moves it."""
    return Address(base, step, moves="after")


def pre(base: Register, step: int) -> Address:
    """Moves `base`, then accesses it."""
    return Address(base, step, moves="before")


@dataclass(frozen=True)
class Past:
    """The base of `ldm` or `stm`, which moves past the words."""

    base: Register

    def __str__(self) -> str:
        return f"{self.base}!"


@dataclass(frozen=True)
class Lane:
    vector: Register
    index: int

    def __str__(self) -> str:
        return f"{self.vector}[{self.index}]"


Operand = Register | Lane | Address | Past | int | str | Sequence[Register]
_SELF_SPELLED = str | Address | Lane | Past


def _spelled(operand: Operand) -> str:
    if isinstance(operand, _SELF_SPELLED):
        return str(operand)
    if isinstance(operand, tuple | list):
        return "{" + ", ".join(map(str, operand)) + "}"
    return f"#{int(operand)}"  # type: ignore[arg-type]


class Instruction(NamedTuple):
    mnemonic: str
    operands: tuple[Operand, ...] = ()

    def __str__(self) -> str:
        return f"    {self.mnemonic:<13} {', '.join(map(_spelled, self.operands))}".rstrip()

    @classmethod
    def parse(cls, mnemonic: str, operands: str) -> "Instruction":
        """From a disassembler's text. Constants stay text, since no effect depends on them."""
        return cls(mnemonic, tuple(map(_operand, _OPERAND.findall(operands))))


_NAME = r"(?:[rsdq]\d+|sp|lr|pc|ip|fp|sl)\b"
_OPERAND = re.compile(r"\[[^\]]*\](?:!|, #-?\d+)?|\{[^}]*\}|[^,\s][^,]*")
_ALIASES = {"sl": "r10", "fp": "r11", "ip": "r12"}


def _operand(text: str) -> Operand:
    if text.startswith("{"):
        spans = re.findall(rf"([rsdq])(\d+)-\w(\d+)|({_NAME})", text)
        spelled_out = (
            [single] if single else [f"{bank}{number}" for number in range(int(first), int(last) + 1)]
            for bank, first, last, single in spans
        )
        return tuple(_register(name) for names in spelled_out for name in names)
    registers = [_register(name) for name in re.findall(rf"\b{_NAME}", text)]
    if text.startswith("[") and registers:
        moves = "" if text.endswith("]") else "after"
        return Address(registers[0], registers[1] if registers[1:] else 0, moves=moves)
    if not re.fullmatch(rf"{_NAME}(!|\[\d+\])?", text):
        return text
    if text.endswith("!"):
        return Past(registers[0])
    return Lane(registers[0], 0) if text.endswith("]") else registers[0]


def _register(name: str) -> Register:
    return Register(_ALIASES.get(name, name))
