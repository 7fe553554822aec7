"""What a stream costs in workspace and in estimated cycles, for each choice of its kernels."""

from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.machine.cost import Cost, undominated
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.effort import Calls, Effort, Evictions, calls_of
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.stage import LineBuffer
from tvm_cmsis_ext.planning.stream import RowStream
from tvm_cmsis_ext.planning.traffic import cached_bytes

CopyCycles = Callable[[int, int, int], float]  # from the bytes of a row, the rows, and the calls


class Offer(NamedTuple):
    """A kernel for one member of a stream."""

    kernel: Kernel
    scratch: int  # that is dead between its calls
    effort: Effort

    def cost(self, evictions: Evictions) -> Cost:
        effort = self.effort
        cycles = effort.cycles(evictions) + effort.ram_stalls
        return Cost(cycles, self.scratch, effort.flash_bytes, self.kernel.cpu.flash_price)


Offers = Callable[[int, Calls, Evictions], list[Offer]]


def effort_in_ram(kernel: Kernel, calls: Calls, byte_cycles: float) -> Effort:
    """`byte_cycles` is the price of each byte that comes from the arena into the cache."""
    effort = Effort.of(kernel, calls)
    return (
        effort._replace(ram_stalls=byte_cycles * cached_bytes(kernel, calls[-1][0]))
        if byte_cycles
        else effort
    )


def best_offers(flow: Flow, byte_cycles: float) -> Offers:
    """The kernels worth having for the layer at an index. Many streams call a layer in the same way."""

    @cache
    def every(index: int, calls: Calls) -> list[Offer]:
        return [
            Offer(
                kernel,
                0 if kernel.accumulates_rows else aligned(kernel.scratch_bytes),
                effort_in_ram(kernel, calls, byte_cycles),
            )
            for kernel in flow.stepping_kernels[index]
        ]

    @cache
    def best(index: int, calls: Calls, evictions: Evictions) -> list[Offer]:
        return undominated(every(index, calls), lambda offer: offer.cost(evictions))

    return best


class Option(NamedTuple):
    """A way to run some layers as a stage."""

    peak: int  # the arena that it needs if packing wastes nothing
    cycles: float
    flash_bytes: int
    start: int
    kernels: tuple[Kernel, ...]
    rows_per_step: int = 0  # 0 for one layer in one call
    stashes: bool = False
    waits: bool = False  # see `RowStream`
    slack: int = 0  # with this much more, it fits wherever earlier stages leave its input
    ram_stalls: float = 0  # a guess at what it loses to a slow bank, until it is placed

    @property
    def stop(self) -> int:
        return self.start + len(self.kernels)

    def cost(self) -> Cost:
        return Cost(
            self.cycles + self.ram_stalls, self.peak, self.flash_bytes, self.kernels[0].cpu.flash_price
        )


class Pricing:
    """Follows a stream as it grows."""

    def __init__(self, stream: RowStream, copy_cycles: CopyCycles, offers: Offers) -> None:
        self.stream, self.copy_cycles, self.offers = stream, copy_cycles, offers
        self._calls: list[Calls] = []  # of each member
        self._line_costs: list[float] = []  # of each line buffer
        self._held: dict[bool, list[int]] = {}  # by whether kept rows are stashed

    def update(self) -> None:
        """Prices what the stream has gained."""
        self._calls += (calls_of(member.done) for member in self.stream.members[len(self._calls) :])
        self._line_costs += map(self._line_cycles, self.stream.lines[len(self._line_costs) :])
        can_share = sum(line.kept_size > 0 for line in self.stream.lines) > 1
        ways = (False, True) if can_share else (False,)
        self._held = {stashes: self._held_bytes(stashes) for stashes in ways}

    @property
    def least_workspace(self) -> int:
        """A lower bound for this stream, and for any that it grows into."""
        return min(map(max, self._held.values()))

    def options(self, whole: int, lead: int, room: int, floor: int) -> Iterator[Option]:
        """Each choice of kernels worth having whose workspace is less than `room`, down to a peak of `floor`.

        `whole` is the bytes of the whole tensors, of which the output must lead the input by `lead`.
        """
        if self.least_workspace >= room:
            return
        stream, part = self.stream, self.stream.members[0].kernels[0].cpu.part
        # Which kernels are fastest depends on what the caches keep, and that depends on the kernels.
        fastest = Effort.total(offers[0].effort for offers in self._members(Evictions()))
        members, table_bytes = self._members(fastest.evictions(part).rounded()), self._table_bytes()
        for stashes, held in self._held.items():
            copying = sum(self._line_costs) * (2 if stashes else 1)  # to the stash, and back
            for workspace, chosen in _shrinking(held, members):
                if workspace < room:
                    kernels, _, efforts = zip(*chosen, strict=True)
                    effort, peak, slack = Effort.total(efforts), whole + workspace, workspace + lead
                    cycles, flash = (
                        effort.cycles(effort.evictions(part)) + copying,
                        effort.flash_bytes + table_bytes,
                    )
                    steps = stream.rows_per_step, stashes, stream.waits
                    yield Option(peak, cycles, flash, stream.start, kernels, *steps, slack, effort.ram_stalls)
                    if peak + slack <= floor:
                        break

    def _table_bytes(self) -> int:
        """The flash of the table of steps. The first member works in nearly every one."""
        columns = len(self._calls) + sum(line.kept_size > 0 for line in self.stream.lines)
        entry = np.min_scalar_type(self.stream.members[0].done[-1]).itemsize
        return entry * columns * (1 + sum(times for _, times in self._calls[0]))

    def _members(self, evictions: Evictions) -> list[list[Offer]]:
        indexed = enumerate(self._calls, self.stream.start)
        return [self.offers(index, calls, evictions) for index, calls in indexed]

    def _line_cycles(self, line: LineBuffer) -> float:
        """The cost of moving the kept rows once after each step that adds to them."""
        done = self.stream.members[line.producer].done
        moved = line.kept[1:][done[1:] > done[:-1]]
        return self.copy_cycles(line.tensor.row_bytes, int(moved.sum()), int(np.count_nonzero(moved)))

    def _held_bytes(self, stashes: bool) -> list[int]:
        """The workspace in use while each member runs, apart from scratch that is dead between calls."""
        stream = self.stream
        throughout = aligned(stream.members[-1].kernels[0].scratch_bytes) if stream.accumulates else 0
        held = [0] * len(stream.members)
        for line in stream.lines:
            lasting, passing = line.claims(stashes)
            throughout += lasting
            for member in range(line.producer, line.readers[-1] + 1):
                held[member] += passing
        return [throughout + size for size in held]


def _shrinking(held: list[int], members: list[list[Offer]]) -> Iterator[tuple[int, list[Offer]]]:
    """The workspace with the fastest kernels, then after each swap that shrinks it."""
    chosen = [offers[0] for offers in members]
    least = max(size + offers[-1].scratch for size, offers in zip(held, members, strict=True))
    swaps = [
        (size + faster.scratch, member, leaner)
        for member, (size, offers) in enumerate(zip(held, members, strict=True))
        for faster, leaner in pairwise(offers)
        if size + faster.scratch > least
    ]
    for workspace, member, leaner in sorted(swaps, key=lambda swap: -swap[0]):
        yield workspace, chosen
        chosen[member] = leaner
    yield least, chosen
