"""The estimated cycles of layers that take turns, and so share the part's caches."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.part import Cache, Part

Calls = tuple[tuple[int, int], ...]  # each number of rows, and the calls that have it


def calls_of(done: np.ndarray) -> Calls:
    """Counts a layer's calls, given the rows that it has finished before each step, and after the last."""
    counts = np.bincount(done[1:] - done[:-1])
    return tuple((rows, int(counts[rows])) for rows in counts.nonzero()[0].tolist() if rows)


class Effort(NamedTuple):
    """The cycles and flash of one layer's calls, or of a whole stage's."""

    warm_cycles: float  # if its code and constants are fetched once
    code_bytes: int
    constant_bytes: int
    code_stalls: float  # on top, if every call fetches its code
    constant_stalls: float  # and if every call fetches its constants
    shared: int  # the layers that run on two cores
    ram_stalls: float = 0  # on top, if its tensors and its scratch lie behind the cache

    @classmethod
    def of(cls, kernel: Kernel, calls: Calls) -> "Effort":
        part, count = kernel.cpu.part, sum(times for _, times in calls)
        pointers, compiled = len(kernel.layer.inputs) + 1, kernel.cpu.compiled
        turn = (count > 1) * (compiled(guesses.STEP_TURN) + pointers * compiled(guesses.STEP_POINTER))
        size = kernel.cpu.instructions(guesses.INSTRUCTION_BYTES)
        code_bytes = kernel.code_bytes + round(size * (pointers + 2 + turn / compiled(1)))
        code, constants = part.code.stalls(code_bytes), part.constants.stalls(kernel.fetched_bytes)
        work = sum(times * kernel.call_cycles(rows) for rows, times in calls)
        warm = work + count * turn + code + constants
        return cls(
            warm,
            code_bytes,
            kernel.constant_bytes,
            (count - 1) * code,
            (count - 1) * constants,
            kernel.takes_mailbox,
        )

    @classmethod
    def total(cls, efforts: Iterable["Effort"]) -> "Effort":
        return cls._make(map(sum, zip(*efforts, strict=True)))

    @property
    def flash_bytes(self) -> int:
        return self.code_bytes + self.constant_bytes

    def evictions(self, part: Part) -> "Evictions":
        """What the caches lose in a stage, whose layers read all their code and constants in turn."""
        if part.shares_cache:
            clashing = _clashing_share(part.code, self.flash_bytes) if self.shared else 0
            return Evictions(lost := max(lost_share(part.code, self.flash_bytes), clashing), lost)
        return Evictions(
            lost_share(part.code, self.code_bytes), lost_share(part.constants, self.constant_bytes)
        )

    def cycles(self, evictions: "Evictions") -> float:
        return (
            self.warm_cycles + evictions.code * self.code_stalls + evictions.constants * self.constant_stalls
        )


class Evictions(NamedTuple):
    """The shares of a layer's bytes that have left the caches by its next turn."""

    code: float = 0
    constants: float = 0

    def rounded(self) -> "Evictions":
        return Evictions(round(self.code * 2) / 2, round(self.constants * 2) / 2)


def lost_share(cache: Cache, size: int) -> float:
    """A set loses all its lines once it has one too many. The sets come to that one by one."""
    all_lost = cache.bytes + cache.bytes // cache.ways
    return 1 if size >= all_lost else max(size - cache.room, 0) / (all_lost - cache.room)


def _clashing_share(cache: Cache, size: int) -> float:
    """The C, the assembly and the weights lie apart, so they may want the same sets though all would fit.

    That is down to the linker. It is priced only for two cores, which both wait for each miss.
    """
    return min(size / (cache.bytes + cache.bytes // cache.ways), 1) ** (cache.ways + 1)


def layer_cycles(kernels: Sequence[Kernel], done: np.ndarray) -> list[float]:
    """The cycles of each layer of a stage. The copying of kept rows belongs to none of them."""
    efforts, evictions = _efforts(kernels, done)
    return [effort.cycles(evictions) for effort in efforts]


def constant_fetches(kernels: Sequence[Kernel], done: np.ndarray) -> list[float]:
    """How often each layer of a stage reads its constants from flash, as far as its calls tell."""
    _, evictions = _efforts(kernels, done)
    return [1 + evictions.constants * (np.count_nonzero(np.diff(column)) - 1) for column in done.T]


def _efforts(kernels: Sequence[Kernel], done: np.ndarray) -> tuple[list[Effort], Evictions]:
    efforts = [Effort.of(kernel, calls_of(column)) for kernel, column in zip(kernels, done.T, strict=True)]
    return efforts, Effort.total(efforts).evictions(kernels[0].cpu.part)
