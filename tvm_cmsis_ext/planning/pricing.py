"""What a stream costs in workspace and in estimated cycles, for each choice of its kernels."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.stage import LineBuffer
from tvm_cmsis_ext.planning.stream import Member, Stream
from tvm_cmsis_ext.targets.cpu import Isa

CALL_CYCLES = 24  # to find a call's rows and pointers
TURN_CYCLES = 6  # to see whether a layer has rows in a step


class _Costly(Protocol):
    @property
    def peak(self) -> int: ...
    @property
    def cycles(self) -> float: ...


Costly = TypeVar("Costly", bound=_Costly)


def worthwhile(choices: Iterable[Costly]) -> list[Costly]:
    """Those that no other beats in both bytes and cycles, fastest first."""
    kept: list[Costly] = []
    for choice in sorted(choices, key=attrgetter("cycles", "peak")):
        if not kept or choice.peak < kept[-1].peak:
            kept.append(choice)
    return kept


class Price(NamedTuple):
    """Of a kernel for each of a stream's members, or for one of them."""

    peak: int  # of the workspace
    cycles: float
    kernels: tuple[Kernel, ...]
    stashes: bool = False


class Pricing:
    """Follows a stream as it grows."""

    def __init__(self, stream: Stream, isa: Isa, call_cycles: Callable[[Kernel, int], float]) -> None:
        self.stream, self.isa, self.call_cycles = stream, isa, call_cycles
        self._members: list[list[Price]] = []  # the worthwhile kernels of each
        self._copy_cycles: list[float] = []  # of each line buffer
        self._held: dict[bool, list[int]] = {}  # by whether kept rows are stashed

    def update(self) -> None:
        """Prices what the stream has gained."""
        self._members += map(self._member_prices, self.stream.members[len(self._members) :])
        self._copy_cycles += map(self._line_cycles, self.stream.lines[len(self._copy_cycles) :])
        can_share = sum(line.kept_size > 0 for line in self.stream.lines) > 1
        ways = (False, True) if can_share else (False,)
        self._held = {stashes: self._held_bytes(stashes) for stashes in ways}

    @property
    def least_workspace(self) -> int:
        """A lower bound for this stream, and for any that it grows into."""
        return min(map(max, self._held.values()))

    def prices(self) -> Iterator[Price]:
        """The price with the fastest kernels, then after each swap that shrinks the workspace."""
        for stashes, held in self._held.items():
            members = list(zip(held, self._members, strict=True))
            kernels = [prices[0].kernels[0] for prices in self._members]
            copying = sum(self._copy_cycles) * (2 if stashes else 1)  # to the stash, and back
            cycles = sum(prices[0].cycles for prices in self._members)
            least = max(size + prices[-1].peak for size, prices in members)
            swaps = [
                (size + faster.peak, member, leaner.kernels[0], leaner.cycles - faster.cycles)
                for member, (size, prices) in enumerate(members)
                for faster, leaner in pairwise(prices)
                if size + faster.peak > least
            ]
            for peak, member, kernel, extra_cycles in sorted(swaps, key=lambda swap: -swap[0]):
                yield Price(peak, cycles + copying, tuple(kernels), stashes)
                kernels[member], cycles = kernel, cycles + extra_cycles
            yield Price(least, cycles + copying, tuple(kernels), stashes)

    def _member_prices(self, member: Member) -> list[Price]:
        calls = Counter((member.done[1:] - member.done[:-1]).tolist())  # by their number of rows
        turns = calls.total() * TURN_CYCLES / 2  # about half of a stream's steps are real

        def price(kernel: Kernel) -> Price:
            cycles = sum(
                n * (self.call_cycles(kernel, rows) + CALL_CYCLES) for rows, n in calls.items() if rows
            )
            return Price(0 if kernel.folds_rows else aligned(kernel.scratch_bytes), turns + cycles, (kernel,))

        return worthwhile(map(price, member.kernels))

    def _line_cycles(self, line: LineBuffer) -> float:
        """The cost of moving the kept rows once after each step that adds to them."""
        done = self.stream.members[line.producer].done
        moved = line.kept[1:][done[1:] > done[:-1]]
        return copy_cycles(self.isa, line.tensor.row_bytes, int(moved.sum()), int(np.count_nonzero(moved)))

    def _held_bytes(self, stashes: bool) -> list[int]:
        """The workspace in use while each member runs, apart from scratch that is dead between calls."""
        stream = self.stream
        throughout = aligned(stream.members[-1].kernels[0].scratch_bytes) if stream.folds else 0
        held = [0] * len(stream.members)
        for line in stream.lines:
            lasting, passing = line.claims(stashes)
            throughout += lasting
            for member in range(line.producer, line.readers[-1] + 1):
                held[member] += passing
        return [throughout + size for size in held]
