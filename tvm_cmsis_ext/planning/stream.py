"""Works out the steps of a stage, one layer at a time.

The first layer sets the pace, and each later one computes every row whose inputs exist. Rows are counted
in the direction of the steps, so an upward stream is a downward one over mirrored layers.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.layers import Reach, Tensor
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.flow import Buffer, Flow
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.rows import BATCH_ROWS, reach_of
from tvm_cmsis_ext.planning.stage import LineBuffer, Overlap, Stage


@dataclass(frozen=True, eq=False)
class Member:
    """A layer of a stream. The arrays have an entry before each step, and one after the last."""

    kernels: list[Kernel]
    # The rows that would be finished if the image had no borders. Readers follow this, not `done`: at the
    # bottom border they would otherwise finish all their rows at once, and need larger line buffers for it.
    pace: np.ndarray
    done: np.ndarray  # the rows that are finished: `pace`, cut off at the borders


class _Read(NamedTuple):
    member: int
    passed: np.ndarray  # before each step, the bytes of the buffer that the member needs no more


class RowStream:
    def __init__(
        self, flow: Flow, start: int, rows_per_step: int, upward: bool = False, waits: bool = False
    ) -> None:
        """If it `waits`, a layer that takes several rows for the price of one is called on no fewer."""
        self.waits = waits
        self.flow, self.start, self.rows_per_step, self.upward = flow, start, rows_per_step, upward
        self.members: list[Member] = []
        self.lines: list[LineBuffer] = []
        self.outputs: dict[Buffer, int] = {}  # what outlives the stream, and the member that writes it
        self.carried: dict[str, Buffer] = {}  # further outputs, which are final only after the last row
        self._reads: dict[Buffer, list[_Read]] = defaultdict(list)
        self._first_rows = flow.stepping_kernels[start][0].stepped_rows
        steps = 2 * -(-self._first_rows // rows_per_step) + 4  # the later layers lag; the last step ends all
        self._clock = np.arange(steps + 1) * rows_per_step

    @property
    def stop(self) -> int:
        return self.start + len(self.members)

    @property
    def accumulates(self) -> bool:
        return bool(self.members) and self.flow.accumulates(self.stop - 1)

    def whole_buffers(self) -> Iterator[Buffer]:
        """What it reads or writes outside its line buffers."""
        yield from self._reads.keys() | self.outputs.keys()

    def extend(self) -> bool:
        """Takes in the next layer, if it can work on rows as they come."""
        if self.accumulates or self.stop == len(self.flow.layers):
            return False
        kernels, operands = self.flow.stepping_kernels[self.stop], self.flow.operands(self.stop)
        if not kernels or any(tensor.name in self.carried for _, tensor, _ in operands):
            return False
        reaches = [self._reach(kernels[0], position, tensor) for position, tensor, _ in operands]
        paces = []
        for (_, tensor, buffer), reach in zip(operands, reaches, strict=True):
            if buffer in self.outputs:
                source = self.members[self.outputs[buffer]]
                if reach is None or buffer.is_shared or tensor.rows != source.kernels[0].layer.output.rows:
                    return False
                paces.append((source.pace + (reach.before - reach.extent)) // reach.stride + 1)
        if len(operands) == len(paces) == 1 and reaches[0]:
            paces += self._shortcut_paces(operands[0][1], reaches[0])
        member, index = self._member(kernels, paces), len(self.members)
        self.outputs[self.flow.buffer(kernels[0].layer.output)] = index
        self.carried |= {tensor.name: self.flow.buffer(tensor) for tensor in kernels[0].layer.more_outputs}
        self.members.append(member)
        for (_, tensor, buffer), reach in zip(operands, reaches, strict=True):
            self._reads[buffer].append(_Read(index, _passed_rows(member, tensor, reach) * tensor.row_bytes))
        for buffer in dict.fromkeys(buffer for _, _, buffer in operands):
            if buffer in self.outputs and buffer.dies < self.stop:
                self.lines.append(self._line_buffer(self.outputs.pop(buffer), self._reads.pop(buffer)))
        return True

    def whole_bytes(self) -> int:
        """The tensors that are whole during the stream, before any overlap."""
        born = sum(
            buffer.size for buffer in {*self.outputs, *self.carried.values()} if buffer.born >= self.start
        )
        return self.flow.bytes_before[self.start] + born

    def overlap(self) -> Overlap | None:
        """The best way to write the largest output over an input that dies here."""
        output = max(self.outputs, key=lambda buffer: buffer.size)
        writer = self.outputs[output]
        member = self.members[writer]
        if output.is_shared or member.kernels[0].accumulates_rows:
            return None
        written = member.done[1:] * member.kernels[0].layer.output.row_bytes
        overlaps = []
        for buffer, reads in self._reads.items():
            if buffer.dies < self.stop and not buffer.is_shared:
                # Within a step, only the members before the writer have finished with their rows.
                passed = _least([r.passed[1:] if r.member < writer else r.passed[:-1] for r in reads])
                leads = (written - passed)[(written > 0) & (passed < buffer.nbytes)]
                overlaps.append(Overlap(buffer, output, aligned(int(leads.max(initial=-buffer.nbytes)))))
        return max(overlaps, key=lambda overlap: overlap.saving, default=None)

    def stage(self, kernels: Sequence[Kernel], stashes: bool) -> Stage:
        """The finished stage, without the steps in which nothing happens."""
        done = np.stack([member.done for member in self.members], axis=1)
        busy = np.append(np.diff(done, axis=0).any(axis=1), True)
        lines = tuple(replace(line, kept=line.kept[busy]) for line in self.lines)
        return Stage(self.start, tuple(kernels), done[busy], self.overlap(), lines, stashes, self.upward)

    def _reach(self, kernel: Kernel, position: int, tensor: Tensor) -> Reach | None:
        reach = reach_of(kernel, position)
        if reach is None or not self.upward:
            return reach
        after = (kernel.stepped_rows - 1) * reach.stride + reach.extent - reach.before - tensor.rows
        return reach._replace(before=after)

    def _shortcut_paces(self, source: Tensor, reach: Reach) -> list[np.ndarray]:
        """A shortcut's rows would wait for the main branch. They can be put off while that keeps `source`."""
        output, reads = self.flow.layers[self.stop].output, self._reads.get(self.flow.buffer(source))
        if not reads or self.stop + 1 == len(self.flow.layers):
            return []
        joined = [buffer for _, _, buffer in self.flow.operands(self.stop + 1)]
        branches = [self.members[self.outputs[buffer]] for buffer in joined if buffer in self.outputs]
        if self.flow.buffer(output) not in joined or not branches:
            return []
        dropped = _least([read.passed for read in reads]) // source.row_bytes
        return [np.maximum(-(-(dropped + reach.before) // reach.stride), branches[0].pace)]

    def _member(self, kernels: list[Kernel], paces: list[np.ndarray]) -> Member:
        rows = kernels[0].stepped_rows
        pace = _least(paces) if paces else self._clock * rows // self._first_rows
        if self.waits and self.flow.takes_batches[self.stop] and pace[-1] - pace[-2] >= BATCH_ROWS:
            pace = pace // BATCH_ROWS * BATCH_ROWS
        done = np.minimum(np.maximum(pace, 0), rows)
        done[0], done[-1] = 0, rows
        return Member(kernels, pace, done)

    def _line_buffer(self, producer: int, reads: list[_Read]) -> LineBuffer:
        member = self.members[producer]
        tensor = member.kernels[0].layer.output
        oldest = np.minimum(_least([read.passed for read in reads]) // tensor.row_bytes, member.done)
        kept = member.done - oldest
        size = aligned(int((member.done[1:] - oldest[:-1]).max()) * tensor.row_bytes)
        kept_size = aligned(int(kept.max()) * tensor.row_bytes)
        readers = tuple(dict.fromkeys(read.member for read in reads))
        return LineBuffer(tensor, producer, readers, kept, size, kept_size)


def _least(arrays: list[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.minimum.reduce(arrays)


def _passed_rows(member: Member, tensor: Tensor, reach: Reach | None) -> np.ndarray:
    is_finished = member.done == member.done[-1]
    if reach is None:
        return is_finished * tensor.rows
    passed = np.minimum(np.maximum(member.done * reach.stride - reach.before, 0), tensor.rows)
    passed[is_finished] = tensor.rows
    return passed
