"""Lists the ways to run each run of layers as a stage, with their bytes and estimated cycles."""

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.machine.cost import undominated
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.planning.flow import Buffer, Flow
from tvm_cmsis_ext.planning.packing import aligned
from tvm_cmsis_ext.planning.pricing import CopyCycles, Option, Pricing, best_offers, effort_in_ram
from tvm_cmsis_ext.planning.rows import BATCH_ROWS
from tvm_cmsis_ext.planning.stage import Overlap, Stage
from tvm_cmsis_ext.planning.stream import RowStream
from tvm_cmsis_ext.planning.traffic import refetched_bytes

LONG_STAGE = 20  # layers. Only a stage that starts at a narrow point grows longer: it keeps planning linear
MOST_OUTPUTS = 6  # whole tensors that a stage writes: with more, its layers have little to pass on
MOST_STEPS = 256  # of its first layer: it keeps the step tables small


class FastBank(NamedTuple):
    """The bank that workspaces must fit, and the cycles lost on each byte of a tensor that it cannot hold."""

    bytes: int = sys.maxsize
    stalls_beyond: float = 0
    own_bytes: int = sys.maxsize  # the bank's own, if `bytes` counts on the cache


class StageOptions:
    def __init__(
        self, flow: Flow, copy_cycles: CopyCycles, fast: FastBank | None = None, byte_cycles: float = 0
    ) -> None:
        """With `byte_cycles`, all of the arena lies behind the cache, and a byte takes so long to fetch."""
        self._byte_cycles = byte_cycles
        self.flow, self.copy_cycles, self.fast = flow, copy_cycles, fast or FastBank()
        self._offers = best_offers(flow, byte_cycles)
        self.stages = cache(self._stages)
        self._single_calls = [
            undominated(self._in_one_call(index), Option.cost) for index in range(len(flow.layers))
        ]
        # The peak of the fastest plan. A stage that needs as much is of no use.
        self.ceiling = max((options[0].peak for options in self._single_calls), default=0)

    def starting_at(self, start: int, floor: int = 0) -> list[Option]:
        """No arena is smaller than `floor`, so nothing is gained by getting further below it."""
        floor = 0 if self.fast.stalls_beyond else floor
        by_stop = {start + 1: list(self._single_calls[start])}
        fastest = enumerate((options[0] for options in self._single_calls[start:]), start)
        crowded = next((index for index, option in fastest if option.peak + option.slack > floor), None)
        if crowded is not None and (kernels := self.flow.stepping_kernels[start]):
            later = range(start + 1, min(start + LONG_STAGE, len(self.flow.layers)))
            batched = next(filter(self.flow.takes_batches.__getitem__, later), None)
            for rows in _step_sizes(kernels[0].stepped_rows):
                options = [*self._in_steps(RowStream(self.flow, start, rows), crowded, floor)]
                if batched and rows % BATCH_ROWS == 0:
                    patient = RowStream(self.flow, start, rows, waits=True)
                    options += self._in_steps(patient, max(crowded, batched), floor)
                for option in options:
                    by_stop.setdefault(option.stop, []).append(option)
        return [option for options in by_stop.values() for option in undominated(options, Option.cost)]

    def _stages(self, option: Option) -> list[Stage]:
        """The option's stage, and the same in upward steps if that lets its output overlap the other way."""
        if not option.rows_per_step:
            (kernel,) = option.kernels
            done = np.array([[0], [kernel.stepped_rows]])
            return [Stage(option.start, option.kernels, done, self._in_place(option.start, kernel))]
        stages: list[Stage] = []
        for upward in (False, True):
            stream = RowStream(self.flow, option.start, option.rows_per_step, upward, option.waits)
            for _ in option.kernels:
                stream.extend()
            stages.append(stream.stage(option.kernels, option.stashes))
            reads_input = any(not kernel.layer.inputs for kernel in option.kernels)  # which comes top first
            if stream.accumulates or stream.carried or reads_input or not stages[0].overlap:
                break
        return stages

    def _in_one_call(self, index: int) -> Iterator[Option]:
        kernels, layer = self.flow.kernels[index], self.flow.layers[index]
        most = max(self.fast.bytes, min(kernel.scratch_bytes for kernel in kernels))
        whole = [self.flow.buffer(layer.output), *(buffer for _, _, buffer in self.flow.operands(index))]
        for kernel in (each for each in map(self._suited, kernels) if each.scratch_bytes <= most):
            scratch = aligned(kernel.scratch_bytes) + aligned(kernel.side_bytes)
            peak = self.flow.whole_bytes(index) + scratch - _saving(self._in_place(index, kernel))
            effort = effort_in_ram(kernel, ((kernel.stepped_rows, 1),), self._byte_cycles)
            option = Option(
                peak,
                effort.warm_cycles,
                effort.flash_bytes,
                index,
                (kernel,),
                slack=scratch,
                ram_stalls=effort.ram_stalls,
            )
            yield self._with_stalls(option, whole, scratch)

    def _suited(self, kernel: Kernel) -> Kernel:
        """Scratch that the fast bank cannot hold goes in two parts, if it can then hold one."""
        room = self.fast.own_bytes
        other = kernel.with_side() if kernel.scratch_bytes > room else None
        return other if other and min(other.scratch_bytes, other.side_bytes) <= room else kernel

    def _with_stalls(self, option: Option, whole: Iterable[Buffer], workspace: int) -> Option:
        room, price, own = self.fast
        if not price:
            return option
        steps = -(-option.kernels[0].stepped_rows // (option.rows_per_step or sys.maxsize))
        again = refetched_bytes(self.flow, option.kernels, steps)
        beyond = sum(each.size + again.get(each, 0) for each in whole if each.size + workspace > room)
        first = option.kernels[0]
        lost = first.side_refetches if first.side_bytes > own else 0
        return option._replace(ram_stalls=price * (beyond + lost))

    def _in_place(self, index: int, kernel: Kernel) -> Overlap | None:
        """The output over an input. Each must fill its buffer, which at other times may hold less."""
        written, operands = kernel.layer.output, self.flow.operands(index)
        output = self.flow.buffer(written)
        if kernel.in_place and (output.born, output.nbytes) == (index, written.nbytes):
            for _, _, buffer in operands:
                sizes = {(tensor.size, tensor.nbytes) for _, tensor, home in operands if home is buffer}
                is_like_output = sizes == {(written.size, written.nbytes)} and buffer.nbytes == written.nbytes
                if is_like_output and buffer.dies == index:
                    return Overlap(buffer, output, 0)
        return None

    def _in_steps(self, stream: RowStream, crowded: int, floor: int) -> Iterator[Option]:
        """Grows a stream layer by layer, for as long as a longer one might be of use.

        It is of none until it has the layer `crowded`, the first that is not within `floor` as it is.
        """
        start, before = stream.start, self.flow.bytes_before[stream.start]
        pricing = Pricing(stream, self.copy_cycles, self._offers)
        while stream.extend() and len(stream.outputs) <= MOST_OUTPUTS:
            pricing.update()
            overlap = stream.overlap()
            whole, lead = stream.whole_bytes() - _saving(overlap), max(overlap.lead, 0) if overlap else 0
            room = min(self.ceiling - whole, self.fast.bytes + 1) if stream.stop > crowded else 0
            for option in pricing.options(whole, lead, room, floor):
                yield self._with_stalls(option, stream.whole_buffers(), option.peak - whole)
            # A new stage would be rid of the kept rows, but accumulating them is cheaper still.
            kept = sum(line.kept_size for line in stream.lines)
            is_cheaper_to_end = 2 * (whole - before) < kept and not self.flow.accumulates(stream.stop)
            if is_cheaper_to_end or before + pricing.least_workspace >= self.ceiling:
                return
            if (
                len(stream.members) >= LONG_STAGE
                and min(self.flow.bytes_before[start + 1 : stream.stop]) <= before
            ):
                return


def _saving(overlap: Overlap | None) -> int:
    return overlap.saving if overlap else 0


def _step_sizes(rows: int) -> list[int]:
    """The rows a step to try: of 1, 2, 4, 6, 8, 12, 16 and so on, five that suit, then every other one."""
    sizes = sorted(base << shift for shift in range(rows.bit_length()) for base in (1, 6))
    usable = [size for size in sizes if size < rows <= size * MOST_STEPS]
    return usable[:5] + usable[5::2]
