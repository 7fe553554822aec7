"""Reads a linked program through the Arm binary tools."""

import re
from pathlib import Path
from typing import NamedTuple

from tvm_cmsis_ext.targets.process import call


class Symbol(NamedTuple):
    name: str
    address: int
    size: int
    kind: str  # nm's letter, in lower case: t for code, r for a constant


class Disassembled(NamedTuple):
    """One instruction, as objdump lists it."""

    address: int
    size: int
    name: str
    operands: str


class Footprint(NamedTuple):
    flash_bytes: int
    static_bytes: int  # of RAM


def symbols(elf: Path) -> list[Symbol]:
    """The symbols that a program defines, in order of address."""
    rows = (line.split() for line in call("arm-none-eabi-nm", "-nP", "--defined-only", elf).splitlines())
    return [
        Symbol(name, int(address, 16), int(size[0], 16) if size else 0, kind.lower())
        for name, kind, address, *size in rows
    ]


def function_at(elf: Path, address: int) -> str:
    holders = (s.name for s in symbols(elf) if s.kind == "t" and s.address <= address < s.address + s.size)
    return next(holders, f"code at {address:#x}")


def disassemble(elf: Path) -> dict[int, Disassembled]:
    """Each instruction, by address."""
    listing = call("arm-none-eabi-objdump", "-d", "-marmv8.1-m.main", elf)
    rows = re.findall(r"^ *([0-9a-f]+):\t([0-9a-f ]+)\t(\S*)\t?([^@;\n]*)", listing, re.MULTILINE)
    return {
        int(address, 16): Disassembled(
            int(address, 16), len(code.replace(" ", "")) // 2, name, operands.strip()
        )
        for address, code, name, operands in rows
    }


def relocations(elf: Path) -> list[tuple[int, str]]:
    """The address and type of each relocation that a link with --emit-relocs has kept."""
    rows = re.findall(r"^([0-9a-f]+) +\w+ (R_\w+)", call("arm-none-eabi-readelf", "-rW", elf), re.MULTILINE)
    return [(int(address, 16), kind) for address, kind in rows]


def footprint(elf: Path) -> Footprint:
    text, data, bss = map(int, call("arm-none-eabi-size", elf).splitlines()[1].split()[:3])
    return Footprint(text + data, data + bss)
