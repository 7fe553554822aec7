"""The banks of RAM that a user gives a model, and which blocks go into which."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.packing import ALIGNMENT, Block, Offsets, Overlaps, extent, least_extent, pack

ARENA, STATE = "arena", "state"  # banks that no part has: each is taken to lie in the fastest that holds it
UNLIMITED = sys.maxsize


@dataclass(frozen=True)
class Banks:
    """The banks that a plan may use, in the order that the C functions take them."""

    banks: tuple[Bank, ...]

    @property
    def by_speed(self) -> list[Bank]:
        """The banks other than the state's own, the fastest first."""
        return sorted((bank for bank in self.banks if bank.name != STATE), key=lambda bank: bank.slowness)

    @property
    def has_state_apart(self) -> bool:
        return any(bank.name == STATE for bank in self.banks)

    @classmethod
    def of(cls, sizes: Mapping[str, int], cpu: Cpu) -> "Banks":
        """Prices each bank. On a part that lists none, all but the first count as being as slow as flash."""
        part, banks = cpu.part, list[Bank]()
        own = {bank.name: bank for bank in part.banks}
        for name, size in sizes.items():
            if name in (ARENA, STATE):
                banks.append(Bank(name, size))
            elif not own:
                is_slow = cpu.has_data_cache and any(bank.name != STATE for bank in banks)
                banks.append(Bank(name, size, is_slow * part.constants.stalls(part.constants.line_bytes)))
            elif name not in own:
                raise Error(f"the part {part.name} has no bank {name!r}: its banks are {', '.join(own)}")
            elif size > own[name].bytes:
                raise Error(f"the {name} of the {part.name} has {own[name].bytes} bytes, not {size}")
            else:
                banks.append(own[name]._replace(bytes=size))
        return cls(tuple(banks))


ONE_ARENA = Banks((Bank(ARENA, UNLIMITED),))


def distributed(blocks: Sequence[Block], rooms: Sequence[int], overlaps: Overlaps) -> Iterator[Offsets]:
    """Fills each room in turn with the first of `blocks` that fit. The last takes the rest, fit or not."""
    for room in rooms[:-1]:
        taken = _fitting(blocks, room // ALIGNMENT * ALIGNMENT, overlaps)
        blocks = [block for block in blocks if block not in taken]
        yield taken
    yield pack(blocks, overlaps)


def _fitting(blocks: Sequence[Block], room: int, overlaps: Overlaps) -> Offsets:
    taken: list[Block] = []
    for block in blocks:
        if least_extent([*taken, block], overlaps) <= room:
            taken.append(block)
    while extent(offsets := pack(taken, overlaps)) > room:
        top = max(taken, key=lambda block: offsets[block] + block.size)
        taken.remove([block for block in taken if block.first <= top.last and top.first <= block.last][-1])
    return offsets
