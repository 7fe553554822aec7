"""Lays a route out in RAM.

A plan's offsets run through all of its banks, as if they lay end to end. One arena is the case of one bank.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.machine.part import Bank
from tvm_cmsis_ext.planning.banks import ARENA, ONE_ARENA, STATE, UNLIMITED, Banks, distributed
from tvm_cmsis_ext.planning.flow import Buffer, Flow
from tvm_cmsis_ext.planning.mailbox import has_mailbox
from tvm_cmsis_ext.planning.packing import ALIGNMENT, Block, aligned
from tvm_cmsis_ext.planning.routes import Route
from tvm_cmsis_ext.planning.stack import stack_bound
from tvm_cmsis_ext.planning.stage import Stage
from tvm_cmsis_ext.planning.state import STATE_BUFFER
from tvm_cmsis_ext.planning.traffic import stage_stalls


class Placed(NamedTuple):
    offset: int
    first: int  # the layers during which it is alive, both included
    last: int


class PlacedBank(NamedTuple):
    bank: Bank  # with the bytes that the plan was allowed
    start: int
    size: int

    @property
    def name(self) -> str:
        return self.bank.name


@dataclass(frozen=True, eq=False)
class Plan:
    route: Route
    stages: dict[Stage, Buffer]  # in the order that they run, each with the buffer of its workspace
    buffers: dict[Buffer, Placed]  # those that are ever whole
    banks: tuple[PlacedBank, ...]
    state_offset: int  # at the start of a bank
    state_bytes: int
    stack_bytes: int  # of each core
    cycles: float  # a rough estimate

    @property
    def flow(self) -> Flow:
        return self.route.options.flow

    @property
    def arena_bytes(self) -> int:
        return sum(bank.size for bank in self.banks)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.stack_bytes * (1 + has_mailbox(self.flow.graph))

    @property
    def peak_layers(self) -> range:
        peak = max(self.route.stages, key=lambda option: option.peak, default=None)
        return range(peak.start, peak.stop) if peak else range(0)

    @property
    def excess_bytes(self) -> int:
        """By how much its banks outgrow what they were allowed."""
        return sum(max(size - bank.bytes, 0) for bank, _, size in self.banks)

    @property
    def spare_bytes(self) -> int:
        """The room that copies of weights may take. They count as state, so they need it beside that."""
        bank, _, size = self.bank_at(self.state_offset)
        has_none = bank.slowness or bank.name == STATE or bank.bytes == UNLIMITED
        return 0 if has_none else max(bank.bytes - size, 0) // ALIGNMENT * ALIGNMENT

    def offset(self, tensor: Tensor) -> int:
        return self.buffers[self.flow.buffer(tensor)].offset + self.flow.nesting.home(tensor.name).offset

    def bank_at(self, offset: int) -> PlacedBank:
        return [bank for bank in self.banks if bank.start <= offset][-1]

    def with_more_state(self, size: int) -> "Plan":
        """Makes room for `size` bytes behind the state."""

        def moved(offset: int) -> int:
            return offset + size * (offset > self.state_offset)

        return replace(
            self,
            buffers={buffer: at._replace(offset=moved(at.offset)) for buffer, at in self.buffers.items()},
            banks=tuple(
                PlacedBank(bank, moved(start), used + size * (start == self.state_offset))
                for bank, start, used in self.banks
            ),
            state_bytes=self.state_bytes + size,
        )


def place(route: Route, given: Banks = ONE_ARENA) -> Plan:
    flow, banks = route.options.flow, given.banks
    choices = [_directions(route.options.stages(option), route.peak - option.peak) for option in route.stages]
    workspaces = [max(stages, key=lambda stage: stage.workspace.size).scratch for stages in choices]
    blocks = _blocks(flow, [stages[0] for stages in choices], workspaces)
    overlaps = {
        (blocks[overlap.output], blocks[overlap.input]): _distances(stages)
        for stages in choices
        if (overlap := stages[0].overlap)
    }
    uses = [_whole_operands(flow, stages[0], blocks) for stages in choices]
    passing = [each for each in blocks if each.size and each.name != STATE_BUFFER]
    state_bank = _state_bank(banks, flow.state_bytes, max((each.size for each in workspaces), default=0))
    by_speed, heat = given.by_speed, Counter(each for used in uses for each in used)
    if len(by_speed) > 1:  # the fast ones take scratch, then the tensors that most stages use
        passing.sort(
            key=lambda each: (each.is_scratch, each.is_scratch or heat[each], each.size), reverse=True
        )
    overread = max((kernel.overread_bytes for option in route.stages for kernel in option.kernels), default=0)
    rooms = [bank.bytes - overread - flow.state_bytes * (bank == state_bank) for bank in by_speed]
    homes, within = dict.fromkeys(blocks, state_bank), dict.fromkeys(blocks, 0)
    packed = distributed([blocks[each] for each in passing], rooms, overlaps)
    for bank, offsets in zip(by_speed, packed, strict=True):
        for each in (each for each in passing if blocks[each] in offsets):
            homes[each], within[each] = bank, offsets[blocks[each]] + flow.state_bytes * (bank == state_bank)

    def direction(stages: list[Stage]) -> Stage:
        if not (overlap := stages[0].overlap) or homes[overlap.output] != homes[overlap.input]:
            return stages[0]
        is_behind = -overlap.lead < within[overlap.output] - within[overlap.input] < overlap.input.size
        return stages[1] if is_behind else stages[0]

    stages = dict(zip(map(direction, choices), workspaces, strict=True))
    sizes = dict.fromkeys(banks, ALIGNMENT)
    for each, reach in (*((each, each.size) for each in blocks), *_reaches(flow, stages, blocks)):
        sizes[homes[each]] = max(sizes[homes[each]], aligned(within[each] + reach))
    starts = dict(zip(banks, accumulate(sizes.values(), initial=0), strict=False))
    prices = {bank: _priced(bank, sizes[bank], flow) for bank in banks}
    stalls = sum(
        stage_stalls(flow, stage, option.cycles, prices[homes[own]], {at: prices[homes[at]] for at in used})
        for stage, option, own, used in zip(stages, route.stages, workspaces, uses, strict=True)
    )
    return Plan(
        route,
        stages,
        {each: Placed(starts[homes[each]] + within[each], at.first, at.last) for each, at in blocks.items()},
        tuple(PlacedBank(prices[bank], starts[bank], sizes[bank]) for bank in banks),
        starts[state_bank],
        sizes[state_bank] if state_bank.name == STATE else flow.state_bytes,
        stack_bound(stages),
        route.cycles + stalls,
    )


def _state_bank(banks: Sequence[Bank], size: int, workspace: int) -> Bank:
    """The state's own bank, or the fastest that holds it without pushing the largest workspace out."""
    by_speed = sorted(banks, key=lambda bank: (bank.name != STATE, bank.slowness))
    roomy = (bank for bank in by_speed if bank.name == STATE or size + workspace <= bank.bytes)
    return next(roomy, max(banks, key=lambda bank: bank.bytes))


def _priced(bank: Bank, size: int, flow: Flow) -> Bank:
    if bank.name not in (ARENA, STATE) or not flow.kernels:
        return bank
    return flow.kernels[0][0].cpu.part.bank_for(size)._replace(name=bank.name, bytes=bank.bytes)


def _whole_operands(flow: Flow, stage: Stage, blocks: dict[Buffer, Block]) -> list[Buffer]:
    tensors = (each for kernel in stage.kernels for each in (*kernel.layer.inputs, *kernel.layer.outputs))
    buffers = dict.fromkeys(flow.buffer(tensor) for tensor in tensors if tensor.data is None)
    return [buffer for buffer in (*buffers, stage.side) if buffer in blocks]


def _directions(stages: list[Stage], spare_bytes: int) -> list[Stage]:
    """The stage, and the same in upward steps if that overlaps the same buffers and is hardly larger."""
    down, up = stages[0], stages[-1]
    if up is down or not (down.overlap and up.overlap) or up.overlap.input is not down.overlap.input:
        return [down]
    return stages if up.workspace.size <= down.workspace.size + spare_bytes else [down]


def _blocks(flow: Flow, stages: list[Stage], workspaces: list[Buffer]) -> dict[Buffer, Block]:
    """A buffer that is alive during any layer of a stage is alive during all of it."""
    spans = [(stage.start, stage.stop - 1) for stage in stages for _ in stage.kernels] or [(0, 0)]
    streamed = {flow.buffer(line.tensor) for stage in stages for line in stage.lines}
    return {
        buffer: Block(buffer.size, spans[max(buffer.born, 0)][0], spans[min(buffer.dies, len(spans) - 1)][1])
        for buffer in (*workspaces, *flow.buffers.values(), *(stage.side for stage in stages if stage.side))
        if buffer not in streamed
    }


def _distances(stages: list[Stage]) -> tuple[int, int]:
    """The output may start at most the first distance after the input, or at least the second."""
    down, up = stages[0].overlap, stages[-1].overlap
    assert down and up
    behind = aligned(up.input.nbytes - up.output.nbytes + up.lead) if len(stages) > 1 else down.input.size
    return -down.lead, min(behind, down.input.size)


def _reaches(
    flow: Flow, stages: dict[Stage, Buffer], whole: Container[Buffer]
) -> Iterator[tuple[Buffer, int]]:
    """How far into a buffer each kernel reads. Even past its input, that must stay inside the bank."""
    for stage, workspace in stages.items():
        line_ends = {line.tensor.name: at + line.size for line, at in stage.workspace.lines.items()}
        for index, kernel in enumerate(stage.kernels, stage.start):
            for _, _, buffer in flow.operands(index):
                home, end = (
                    (buffer, buffer.nbytes) if buffer in whole else (workspace, line_ends[buffer.name])
                )
                yield home, end + kernel.overread_bytes
