"""The boards that QEMU emulates, and which of them runs each CPU's code."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_cmsis_ext.machine.cpu import Cpu

MEGABYTE = 1 << 20


class AddressRange(NamedTuple):
    origin: int
    size: int


@dataclass(frozen=True)
class Board:
    machine: str  # as QEMU names it
    title: str
    core: str
    vectors: int  # the address that it boots from
    flash: AddressRange  # where code and constants go: the board's largest RAM
    ram: AddressRange
    options: tuple[str, ...] = ()  # for QEMU


_AN385 = Board(
    "mps2-an385",
    "MPS2 AN385",
    "cortex-m3",
    vectors=0,
    flash=AddressRange(0x21000000, 16 * MEGABYTE),
    ram=AddressRange(0x20000000, 4 * MEGABYTE),
)
_AN386 = replace(_AN385, machine="mps2-an386", title="MPS2 AN386", core="cortex-m4")
_AN500 = replace(
    _AN385,
    machine="mps2-an500",
    title="MPS2 AN500",
    core="cortex-m7",
    flash=AddressRange(0x60000000, 16 * MEGABYTE),
)
_AN505 = Board(
    "mps2-an505",
    "MPS2 AN505",
    "cortex-m33",
    vectors=0x10000000,
    flash=AddressRange(0x80000000, 16 * MEGABYTE),
    ram=AddressRange(0x38000000, 4 * MEGABYTE),
)
_AN521 = replace(
    _AN505,
    machine="mps2-an521",
    title="MPS2 AN521",
    options=("-global", "sse-200.CPU0_FPU=on", "-global", "sse-200.CPU0_DSP=on"),  # as its second core has
)
_AN547 = Board(
    "mps3-an547",
    "Corstone-300",
    "cortex-m55",
    vectors=0,
    flash=AddressRange(0x60000000, 256 * MEGABYTE),
    ram=AddressRange(0x21000000, 4 * MEGABYTE),
)

BOARDS = {
    "cortex-m0": _AN385,
    "cortex-m0plus": _AN385,
    "cortex-m3": _AN385,
    "cortex-m4": _AN386,
    "cortex-m7": _AN500,
    "cortex-m23": _AN505,
    "cortex-m33": _AN505,
    "cortex-m35p": _AN505,
    "cortex-m52": _AN547,
    "cortex-m55": _AN547,
    "cortex-m85": _AN547,
}


def board_for(cpu: Cpu) -> Board | None:
    """The board that runs a CPU's code; None for the host."""
    return _AN521 if cpu.cores > 1 else BOARDS.get(cpu.core)


def describe_target(cpu: Cpu) -> str:
    """Where a CPU's code runs, in words."""
    if not (board := board_for(cpu)):
        return "this machine"
    stand_in = "" if board.core == cpu.core else f", whose {board.core} stands in for the {cpu.core}"
    return f"{board.title} (QEMU {board.machine}){stand_in}"
