"""A run of layers that take turns, each computing a few rows a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.flow import Buffer
from tvm_cmsis_ext.planning.packing import Block, aligned, extent, pack


@dataclass(frozen=True, eq=False)
class LineBuffer:
    """The rows in use of a tensor that is born and dies within a stage, and so is never whole."""

    tensor: Tensor
    producer: int  # layers count from the stage's first
    readers: tuple[int, ...]
    kept: np.ndarray  # before each step, the rows from earlier steps that are still needed
    size: int  # holds them and the step's new rows
    kept_size: int

    def claims(self, stashes: bool) -> tuple[int, int]:
        """The bytes that it holds throughout the stage, and those that only its own layers need.

        Kept rows either stay in the buffer, or are stashed between steps so that others can use its bytes.
        """
        return (self.kept_size, self.size) if stashes or not self.kept_size else (self.size, 0)


class Overlap(NamedTuple):
    """`output` may be written over `input` if it starts `lead` bytes ahead, in the direction of the steps."""

    input: Buffer
    output: Buffer
    lead: int

    @property
    def saving(self) -> int:
        return self.input.size + self.output.size - max(self.input.size + max(self.lead, 0), self.output.size)


class Workspace(NamedTuple):
    """A stage's own bytes. Offsets count from their start."""

    size: int
    lines: dict[LineBuffer, int]
    stashes: dict[LineBuffer, int]
    scratch: list[int]  # for each layer


@dataclass(frozen=True, eq=False)
class Stage:
    start: int  # the index of its first layer
    kernels: tuple[Kernel, ...]
    done: np.ndarray  # [step, layer]: the rows finished before each step, and after the last
    overlap: Overlap | None = None
    lines: tuple[LineBuffer, ...] = ()
    stashes: bool = False
    upward: bool = False  # the steps begin with the last rows

    @property
    def stop(self) -> int:
        return self.start + len(self.kernels)

    @property
    def steps(self) -> int:
        return len(self.done) - 1

    def calls(self, member: int) -> int:
        return int(np.count_nonzero(np.diff(self.done[:, member])))

    @property
    def scratch(self) -> Buffer:
        purpose = "line buffers and scratch" if self.lines else "scratch"
        return Buffer(purpose, self.workspace.size, self.start, self.start, is_scratch=True)

    @cached_property
    def side(self) -> Buffer | None:
        """The side scratch of a layer that runs in one call. It is placed as a tensor is."""
        size = self.kernels[0].side_bytes
        return Buffer("more scratch", size, self.start, self.start, is_scratch=True) if size else None

    @cached_property
    def workspace(self) -> Workspace:
        last = len(self.kernels) - 1
        scratch = [
            Block(aligned(kernel.scratch_bytes), 0 if kernel.accumulates_rows else member, member)
            for member, kernel in enumerate(self.kernels)
        ]
        lines, stashes = {}, {}
        for line in self.lines:
            lasting, passing = line.claims(self.stashes)
            lines[line] = (
                Block(passing, line.producer, line.readers[-1]) if passing else Block(lasting, 0, last)
            )
            if lasting and passing:
                stashes[line] = Block(lasting, 0, last)
        blocks = [*stashes.values(), *lines.values(), *scratch]
        offsets = _pack_lasting_first(blocks, last)
        return Workspace(
            extent(offsets),
            {line: offsets[block] for line, block in lines.items()},
            {line: offsets[block] for line, block in stashes.items()},
            [offsets[block] for block in scratch],
        )


def _pack_lasting_first(blocks: Sequence[Block], last: int) -> dict[Block, int]:
    """Stacks the blocks that last throughout, which leaves the search only the few that come and go."""
    offsets, base, passing = {}, 0, []
    for block in blocks:
        if not block.size:
            offsets[block] = 0
        elif (block.first, block.last) == (0, last):
            offsets[block], base = base, base + block.size
        else:
            passing.append(block)
    return offsets | {block: base + offset for block, offset in pack(passing, {}).items()}
