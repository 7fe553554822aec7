"""Lists the ways to run each run of layers as a stage, with their bytes and estimated cycles."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.kernel import Kernel
from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.planning.flow import Flow
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.rows import stepped_rows
from tvm_cmsis_ext.planning.stage import LineBuffer, Overlap, Stage
from tvm_cmsis_ext.planning.stream import Member, Stream
from tvm_cmsis_ext.targets.cpu import Isa

MOST_LAYERS = 20  # in a stage: it keeps planning linear
MOST_STEPS = 128  # of its first layer: it keeps the step tables small
CALL_CYCLES = 24  # to find a call's rows and pointers
TURN_CYCLES = 6  # to see whether a layer has rows in a step


class Option(NamedTuple):
    peak: int  # the arena that it needs if packing wastes nothing
    cycles: float
    start: int
    kernels: tuple[Kernel, ...]
    rows_per_step: int = 0  # 0 for one layer in one call
    stashes: bool = False
    elbow_room: int = 0  # with this much more, it fits wherever earlier stages leave its input

    @property
    def stop(self) -> int:
        return self.start + len(self.kernels)


class _Priced(NamedTuple):
    scratch: int
    cycles: float
    kernel: Kernel


Trade = TypeVar("Trade", Option, _Priced)


def worthwhile(trades: Iterable[Trade]) -> list[Trade]:
    """Those that no other beats in both bytes and cycles, fastest first."""
    kept: list[Trade] = []
    for trade in sorted(trades, key=lambda trade: (trade[1], trade[0])):
        if not kept or trade[0] < kept[-1][0]:
            kept.append(trade)
    return kept


class Options:
    def __init__(self, flow: Flow, isa: Isa) -> None:
        self.flow, self.isa = flow, isa
        self._cycles = cache(lambda kernel, rows: kernel.cycles(rows))
        self.stages = cache(self._stages)
        self._single_calls = [worthwhile(self._in_one_call(index)) for index in range(len(flow.layers))]
        self.ceiling = max((options[0].peak for options in self._single_calls), default=0)

    def starting_at(self, start: int) -> list[Option]:
        by_stop = {start + 1: list(self._single_calls[start])}
        for kernel in self.flow.stepping_kernels[start][:1]:
            for rows_per_step in _step_sizes(stepped_rows(kernel)):
                for option in self._in_steps(start, rows_per_step):
                    by_stop.setdefault(option.stop, []).append(option)
        return [option for options in by_stop.values() for option in worthwhile(options)]

    def _stages(self, option: Option) -> list[Stage]:
        """The option's stage, and the same in upward steps if that lets its output overlap the other way."""
        if not option.rows_per_step:
            (kernel,) = option.kernels
            done = np.array([[0], [stepped_rows(kernel)]])
            return [Stage(option.start, option.kernels, done, self._in_place(option.start, kernel))]
        stages: list[Stage] = []
        for upward in (False, True):
            stream = Stream(self.flow, option.start, option.rows_per_step, upward)
            for _ in option.kernels:
                stream.extend()
            stages.append(stream.stage(option.kernels, option.stashes))
            if stream.folds or not stages[0].overlap:
                break
        return stages

    def _in_one_call(self, index: int) -> Iterator[Option]:
        for kernel in self.flow.kernels[index]:
            scratch = aligned(kernel.scratch_bytes)
            peak = self.flow.whole_bytes(index) + scratch - _saving(self._in_place(index, kernel))
            yield Option(peak, kernel.cycles(stepped_rows(kernel)), index, (kernel,), elbow_room=scratch)

    def _in_place(self, index: int, kernel: Kernel) -> Overlap | None:
        output = self.flow.buffer(kernel.layer.output)
        if kernel.in_place and not output.is_shared:
            for _, tensor, buffer in self.flow.operands(index):
                is_like_output = (tensor.size, tensor.nbytes) == (kernel.layer.output.size, output.nbytes)
                if is_like_output and buffer.dies == index and not buffer.is_shared:
                    return Overlap(buffer, output, 0)
        return None

    def _in_steps(self, start: int, rows_per_step: int) -> Iterator[Option]:
        """Grows a stream layer by layer, for as long as a longer one might be of use."""
        stream, before = Stream(self.flow, start, rows_per_step), self.flow.bytes_before[start]
        prices: list[list[_Priced]] = []
        copying: list[float] = []
        while len(prices) < MOST_LAYERS and stream.extend():
            prices.append(self._prices(stream.members[-1]))
            copying += (self._copy_cycles(stream, line) for line in stream.lines[len(copying) :])
            overlap = stream.overlap()
            whole, lead = stream.whole_bytes() - _saving(overlap), max(overlap.lead, 0) if overlap else 0
            kept = [line.kept_size for line in stream.lines if line.kept_size]
            held = {stashes: _held_bytes(stream, stashes) for stashes in {False, len(kept) > 1}}
            for stashes in sorted(held):
                copies = sum(copying) * (2 if stashes else 1)
                for workspace, cycles, kernels in _thriftier(held[stashes], prices):
                    if (peak := whole + workspace) < self.ceiling:
                        room = workspace + lead
                        yield Option(peak, cycles + copies, start, kernels, rows_per_step, stashes, room)
            # A new stage would be rid of the kept rows, but a fold is cheaper still.
            is_cheaper_to_end = 2 * (whole - before) < sum(kept) and not self.flow.folds(stream.stop)
            if is_cheaper_to_end or before + min(map(max, held.values())) >= self.ceiling:
                return

    def _prices(self, member: Member) -> list[_Priced]:
        calls = Counter((member.done[1:] - member.done[:-1]).tolist())
        turns = calls.total() * TURN_CYCLES / 2  # about half of a stream's steps are real
        return worthwhile(
            _Priced(
                0 if kernel.folds_rows else aligned(kernel.scratch_bytes),
                turns
                + sum(n * (self._cycles(kernel, rows) + CALL_CYCLES) for rows, n in calls.items() if rows),
                kernel,
            )
            for kernel in member.kernels
        )

    def _copy_cycles(self, stream: Stream, line: LineBuffer) -> float:
        """The cost of moving the kept rows once after each step that adds to them."""
        done = stream.members[line.producer].done
        moved = line.kept[1:][done[1:] > done[:-1]]
        return copy_cycles(self.isa, line.tensor.row_bytes, int(moved.sum()), int(np.count_nonzero(moved)))


def _saving(overlap: Overlap | None) -> int:
    return overlap.saving if overlap else 0


def _step_sizes(rows: int) -> list[int]:
    sizes = sorted(base << shift for shift in range(rows.bit_length()) for base in (1, 3))
    usable = [size for size in sizes if size < rows <= size * MOST_STEPS and size != 3]
    return usable[:5] + usable[5::2]


def _held_bytes(stream: Stream, stashes: bool) -> list[int]:
    """The workspace in use while each member runs, apart from scratch that is dead between calls."""
    throughout = aligned(stream.members[-1].kernels[0].scratch_bytes) if stream.folds else 0
    held = [0] * len(stream.members)
    for line in stream.lines:
        lasting, passing = line.claims(stashes)
        throughout += lasting
        for member in range(line.producer, line.readers[-1] + 1):
            held[member] += passing
    return [throughout + size for size in held]


def _thriftier(
    held: list[int], prices: list[list[_Priced]]
) -> Iterator[tuple[int, float, tuple[Kernel, ...]]]:
    """The workspace and cycles with the fastest kernels, then with each swap that shrinks the workspace."""
    kernels, cycles = [priced[0].kernel for priced in prices], sum(priced[0].cycles for priced in prices)
    least = max(size + priced[-1].scratch for size, priced in zip(held, prices, strict=True))
    swaps = [
        (held[member] + faster.scratch, member, leaner.cycles - faster.cycles, leaner.kernel)
        for member, priced in enumerate(prices)
        for faster, leaner in pairwise(priced)
        if held[member] + faster.scratch > least
    ]
    for workspace, member, extra_cycles, kernel in sorted(swaps, key=lambda swap: -swap[0]):
        yield workspace, cycles, tuple(kernels)
        kernels[member], cycles = kernel, cycles + extra_cycles
    yield least, cycles, tuple(kernels)
