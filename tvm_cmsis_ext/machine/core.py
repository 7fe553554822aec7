"""The cores as data: how many instructions they issue, on which units, and with what latencies.

The M0, M3 and M4 follow the timing tables of Arm's reference manuals, and the M7, the M55 and the M85's
Helium follow LLVM's scheduling models. The others are assumed to be like the nearest of those.
scripts/timings.py sets loops on these cores beside the sources' figures.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from statistics import mean
from typing import NamedTuple

from tvm_cmsis_ext.machine.opcodes import Kind


class Slot(Enum):
    """Where an instruction may stand in a pair that issues together."""

    EITHER = auto()
    FIRST = auto()
    ALONE = auto()


class Timing(NamedTuple):
    issue: int = 1  # cycles until the next instruction, or pair, can issue
    latency: int = 1  # until its result can be used
    unit: str = ""  # one that the core has only one of
    busy: int = 1  # how long it holds that unit
    each: float = 0  # more cycles for each word of a list, or lane of a gather
    slot: Slot = Slot.EITHER
    lead: int = 0  # how much sooner it needs a vector of addresses
    lag: int = 0  # how much later it needs an addend, or what it stores, if not by the core's stagger


@dataclass(frozen=True, eq=False)
class Core:
    timings: Mapping[Kind, Timing]
    taken_branch: int  # cycles on top of the branch's own
    is_dual_issue: bool = False
    pairs_narrow: bool = False  # two 16-bit instructions issue together, if one of them is light
    # A load straight after a load takes a cycle less. So does a store with an index, which is otherwise a
    # cycle longer than other stores. An access loses a cycle if the instruction before it writes its address.
    chains_loads: bool = False
    completes_in_order: bool = False  # a result waits for those before it, as llvm-mca assumes
    stagger: int = 0  # addresses and shifted operands are needed this much sooner, and addends later

    def compiled(self, instructions: float) -> float:
        """The cycles of so many instructions from a C compiler. Of 16, 4 load, 2 store and 1 branches."""
        load, store = self.timings[Kind.LOAD].issue, self.timings[Kind.STORE].issue
        return instructions * (4 * load + 2 * store + 10 + self.taken_branch) / (16 + 8 * self.is_dual_issue)

    def with_timings(self, timings: Mapping[Kind, Timing]) -> "Core":
        return replace(self, timings={**self.timings, **timings})


def unaligned_cycles(size: int, grain: int) -> float:
    """What an access of `size` bytes loses on average, at a multiple of `grain`. It is split into aligned
    ones: a word at an odd address into three, and anything else into two.
    """
    addresses = range(0, 4, math.gcd(grain, 4))
    return mean(1 + (size == 4 and address % 2) if address % min(size, 4) else 0 for address in addresses)


def _same(timing: Timing, *kinds: Kind) -> dict[Kind, Timing]:
    return dict.fromkeys(kinds, timing)


_SIMPLE = _same(Timing(), *Kind)
_MULTIPLIES = Kind.MULTIPLY, Kind.MULTIPLY_ADD, Kind.LONG_MULTIPLY

_M0 = Core(
    _SIMPLE | _same(Timing(2), Kind.LOAD, Kind.NARROW_LOAD, Kind.STORE) | {Kind.LIST_ACCESS: Timing(each=1)},
    taken_branch=2,
).with_timings({Kind.PAIR_ACCESS: Timing(3), Kind.DIVIDE: Timing(17)})

_M4 = replace(_M0, chains_loads=True).with_timings(
    {
        Kind.STORE: Timing(),
        Kind.DIVIDE: Timing(7),
        Kind.FLOAT_ACCESS: Timing(2),
        Kind.FLOAT_MULTIPLY_ADD: Timing(3),
        Kind.FLOAT_DIVIDE: Timing(14),
    }
)

_M7 = Core(
    _SIMPLE
    | _same(Timing(latency=2, unit="multiply"), *_MULTIPLIES)
    | _same(Timing(slot=Slot.FIRST), Kind.EXTEND, Kind.PACKED)
    | _same(Timing(latency=3, unit="float"), Kind.FLOAT, Kind.FLOAT_MOVE)
    | {
        Kind.SHIFT: Timing(unit="shift"),
        Kind.BIT_FIELD: Timing(unit="shift", slot=Slot.FIRST),
        Kind.SATURATE: Timing(latency=2, unit="shift", slot=Slot.FIRST),
        Kind.DIVIDE: Timing(7, slot=Slot.ALONE),
        Kind.NARROW_LOAD: Timing(latency=2),
        Kind.STORE: Timing(unit="store"),
        Kind.PAIR_ACCESS: Timing(slot=Slot.ALONE),
        Kind.LIST_ACCESS: Timing(0, each=0.5, slot=Slot.ALONE),
        Kind.IF_THEN: Timing(0),
        Kind.BRANCH: Timing(unit="branch"),
        Kind.FLOAT_MULTIPLY_ADD: Timing(latency=3, unit="float"),
        Kind.FLOAT_DIVIDE: Timing(latency=16, unit="float", busy=13),
    },
    taken_branch=0,
    is_dual_issue=True,
    completes_in_order=True,
    stagger=1,
)


def _helium(beats: int) -> dict[Kind, Timing]:
    """A vector instruction holds one of three pipes for `beats` cycles, and overlaps with the other two."""

    def on(pipe: str, latency: int) -> Timing:
        return Timing(latency=latency, unit=pipe, busy=beats, slot=Slot.FIRST)

    return {
        **_same(on("memory", 1), Kind.VECTOR_LOAD, Kind.INTERLEAVING_LOAD),
        Kind.VECTOR_STORE: on("memory", 1),
        Kind.GATHER: on("memory", 2)._replace(busy=0, each=beats / 4, lead=4),
        Kind.VECTOR_MOVE: on("integer", 1),
        Kind.VECTOR_INTEGER: on("integer", 1),
        Kind.VECTOR_ROUND: on("integer", 2),
        Kind.VECTOR_NARROW: on("integer", 3),
        **_same(on("vector multiply", 1), Kind.VECTOR_FLOAT, Kind.VECTOR_FLOAT_ADD),
        **_same(
            on("vector multiply", 2), Kind.VECTOR_MULTIPLY, Kind.VECTOR_FLOAT_MULTIPLY, Kind.VECTOR_FUSED
        ),
        Kind.LOOP_END: Timing(0),
    }


_M55 = Core(
    _SIMPLE
    | _same(Timing(latency=2), *_MULTIPLIES, Kind.PACKED, Kind.BIT_FIELD, Kind.SATURATE)
    | _same(Timing(latency=2), Kind.FLOAT, Kind.FLOAT_MULTIPLY_ADD, Kind.FLOAT_ACCESS)
    | _same(Timing(latency=2), Kind.LOAD, Kind.NARROW_LOAD)
    | {
        Kind.DIVIDE: Timing(7),
        Kind.PAIR_ACCESS: Timing(latency=2, unit="memory", busy=2),
        Kind.LIST_ACCESS: Timing(0, each=0.5),
        Kind.IF_THEN: Timing(0),
        Kind.FLOAT_DIVIDE: Timing(latency=16),
    }
    | _helium(beats=2),
    taken_branch=1,
    pairs_narrow=True,
    completes_in_order=True,
)


def _m85_helium() -> dict[Kind, Timing]:
    usual = _helium(beats=2)
    return usual | {
        Kind.INTERLEAVING_LOAD: usual[Kind.VECTOR_LOAD]._replace(latency=4, lag=2),
        Kind.VECTOR_STORE: usual[Kind.VECTOR_STORE]._replace(lag=2),
        Kind.VECTOR_FLOAT_ADD: usual[Kind.VECTOR_INTEGER]._replace(latency=2),
        Kind.VECTOR_FLOAT_MULTIPLY: usual[Kind.VECTOR_MULTIPLY]._replace(latency=3),
        Kind.VECTOR_FUSED: usual[Kind.VECTOR_MULTIPLY]._replace(latency=4, lag=2),
    }


CORES = {
    "cortex-m0": _M0,
    "cortex-m0plus": replace(_M0, taken_branch=1),
    "cortex-m23": replace(_M0, taken_branch=1),
    "cortex-m3": _M4.with_timings({Kind.MULTIPLY_ADD: Timing(2), Kind.LONG_MULTIPLY: Timing(5)}),
    "cortex-m4": _M4,
    "cortex-m33": _M4,
    "cortex-m35p": _M4,
    "cortex-m7": _M7,
    "cortex-m52": _M55.with_timings(_helium(beats=4)),
    "cortex-m55": _M55,
    "cortex-m85": replace(_M7, completes_in_order=False).with_timings(_m85_helium()),
    "host": _M7,  # only to compare plans
}
