"""A part: a core, its clock and memories, and the caches in front of its flash."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from tvm_cmsis_ext.errors import Error

LINE_BYTES = 32
_SURE_SHARE = 0.85  # of a cache: lines are partly used, and sets fill unevenly


class Cache(NamedTuple):
    """Least recently used. A line is filled `fill_bytes` at a time, and the core waits for each fill."""

    bytes: int
    ways: int
    fill_bytes: int
    fill_cycles: float
    line_bytes: int = LINE_BYTES

    def stalls(self, size: float) -> float:
        """The cycles lost in reading `size` bytes that it does not hold."""
        return size * self.fill_cycles / self.fill_bytes

    @property
    def room(self) -> int:
        """The most bytes that a loop can use and find there again."""
        return int(self.bytes * _SURE_SHARE)

    def holds(self, size: float) -> bool:
        return size <= self.room or not self.fill_cycles

    def holds_loop(self, size: float) -> bool:
        """Code that lies in one piece fills whole lines, but for its two ends, and every set alike."""
        return size <= self.bytes - 2 * self.line_bytes or self.holds(size)

    def repeated_stalls(self, size: float) -> float:
        """What each turn but the first loses, in a loop that reads `size` bytes."""
        return 0 if self.holds(size) else self.stalls(size)


class Bank(NamedTuple):
    """A block of RAM, and what using it costs. By default it has no wait states."""

    name: str
    bytes: int
    fill_cycles: float = 0  # for each line that misses the cache of constants, if it lies behind that
    wait_cycles: float = 0  # for each word or less, if it does not

    @property
    def slowness(self) -> float:
        """The cycles that it adds to reading a word of a long array."""
        return self.wait_cycles + 4 * self.fill_cycles / LINE_BYTES


def check_bank_name(name: str, *reserved: str) -> None:
    """The name becomes part of a C macro, beside those for the stack and the tensors."""
    if not re.fullmatch(r"[a-z][a-z0-9]*", name) or name in ("stack", *reserved):
        raise Error(
            f"{name!r} cannot name a bank of RAM: give small letters and digits, such as dtcm or sram2"
        )


@dataclass(frozen=True)
class Part:
    """The typical parts and `TCM` stand for many, so they have caches and nothing more."""

    name: str
    code: Cache
    constants: Cache
    shares_cache: bool = False  # those two are one
    cpu: str | None = None
    clock_mhz: float | None = None
    ram_bytes: int | None = None  # the most that one arena can have
    flash_bytes: int | None = None
    cores: int = 1  # that are alike, and share RAM and the caches of flash
    banks: tuple[Bank, ...] = ()  # with none, its RAM has no wait states

    def bank_for(self, size: int) -> Bank:
        """Where one arena is taken to lie: in the fastest bank that holds it, or else in the largest."""
        holding = [bank for bank in self.banks if size <= bank.bytes]
        largest = max(self.banks, key=lambda bank: bank.bytes, default=Bank("ram", size))
        return min(holding, key=lambda bank: bank.slowness, default=largest)

    def clock(self, asked_mhz: float | None) -> float | None:
        """A part's wait states hold for its own clock alone."""
        if asked_mhz and self.clock_mhz and asked_mhz != self.clock_mhz:
            raise Error(
                f"the part {self.name} runs at {self.clock_mhz:g} MHz, not {asked_mhz:g}: "
                "leave the clock out, or describe your part and its wait states in a .toml file"
            )
        return asked_mhz or self.clock_mhz


_NO_WAIT = Cache(LINE_BYTES, 1, LINE_BYTES, 0)
TCM = Part("tcm", _NO_WAIT, _NO_WAIT)

_ACCELERATED_FLASH = Part("typical", Cache(1024, 32, 8, 4), Cache(256, 8, 8, 5))  # as on an STM32L4R5
_CACHED_FLASH = Part("typical", Cache(16384, 2, 32, 16), Cache(16384, 4, 32, 16))  # as on an STM32H7
_CACHED_MRAM = Part("typical", Cache(32768, 2, 32, 16), Cache(32768, 4, 32, 16))
_SERIAL_FLASH = Part("typical", Cache(16384, 2, 8, 48), Cache(16384, 2, 8, 48))  # as on an RP2040
TYPICAL = {
    **dict.fromkeys(("cortex-m0", "cortex-m0plus", "cortex-m23"), _SERIAL_FLASH),
    **dict.fromkeys(("cortex-m3", "cortex-m4", "cortex-m33", "cortex-m35p"), _ACCELERATED_FLASH),
    **dict.fromkeys(("cortex-m7", "cortex-m85"), _CACHED_FLASH),
    **dict.fromkeys(("cortex-m52", "cortex-m55"), _CACHED_MRAM),
    "host": TCM,
}
