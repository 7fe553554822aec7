"""Lays a route out in the arena."""

from dataclasses import dataclass
from typing import NamedTuple

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.planning.flow import Buffer, Flow
from tvm_cmsis_ext.planning.packing import ALIGNMENT, Block, aligned, extent, pack
from tvm_cmsis_ext.planning.routes import Route
from tvm_cmsis_ext.planning.stack import stack_bound
from tvm_cmsis_ext.planning.stage import Stage
from tvm_cmsis_ext.planning.state import STATE_BUFFER


class Placed(NamedTuple):
    offset: int
    first: int  # the layers during which it is alive, both included
    last: int


@dataclass(frozen=True, eq=False)
class Plan:
    flow: Flow
    stages: dict[Stage, int]  # in the order that they run, each with the offset of its workspace
    buffers: dict[Buffer, Placed]  # those that are ever whole
    arena_bytes: int
    stack_bytes: int  # of each core
    cycles: float  # a rough estimate
    peak_layers: range
    cores: int

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.stack_bytes * self.cores

    def offset(self, tensor: Tensor) -> int:
        return self.buffers[self.flow.buffer(tensor)].offset + self.flow.nesting.home(tensor.name).offset


def place(route: Route) -> Plan:
    flow = route.options.flow
    choices = [_directions(route.options.stages(option), route.peak - option.peak) for option in route.stages]
    blocks = _buffer_blocks(flow, [stages[0] for stages in choices])
    workspaces = [
        Block(max(stage.workspace.size for stage in stages), stages[0].start, stages[0].stop - 1)
        for stages in choices
    ]
    overlaps = {
        (blocks[overlap.output], blocks[overlap.input]): _distances(stages)
        for stages in choices
        if (overlap := stages[0].overlap)
    }
    state = [block for buffer, block in blocks.items() if buffer.name == STATE_BUFFER]
    passing = [block for block in (*workspaces, *blocks.values()) if block.size and block not in state]
    packed = pack(passing, route.peak - flow.state_bytes, overlaps)
    offsets = dict.fromkeys(blocks.values(), 0) | {
        block: flow.state_bytes + packed[block] for block in packed
    }

    buffers = {buffer: Placed(offsets[block], block.first, block.last) for buffer, block in blocks.items()}
    stages = {
        _direction(choice, buffers): offsets.get(workspace, 0)
        for choice, workspace in zip(choices, workspaces, strict=True)
    }
    arena_bytes = aligned(max(extent(offsets), _furthest_read(flow, stages, buffers), ALIGNMENT))
    peak = max(route.stages, key=lambda option: option.peak, default=None)
    peak_layers = range(peak.start, peak.stop) if peak else range(0)
    cores = max((ways[0].cpu.cores for ways in flow.kernels), default=1)
    return Plan(flow, stages, buffers, arena_bytes, stack_bound(stages), route.cycles, peak_layers, cores)


def _directions(stages: list[Stage], spare_bytes: int) -> list[Stage]:
    """The stage, and the same in upward steps if that overlaps the same buffers and is hardly larger."""
    down, up = stages[0], stages[-1]
    if up is down or not (down.overlap and up.overlap) or up.overlap.input is not down.overlap.input:
        return [down]
    return stages if up.workspace.size <= down.workspace.size + spare_bytes else [down]


def _buffer_blocks(flow: Flow, stages: list[Stage]) -> dict[Buffer, Block]:
    """A buffer that is alive during any layer of a stage is alive during all of it."""
    spans = [(stage.start, stage.stop - 1) for stage in stages for _ in stage.kernels] or [(0, 0)]
    streamed = {line.tensor.name for stage in stages for line in stage.lines}
    return {
        buffer: Block(buffer.size, spans[max(buffer.born, 0)][0], spans[min(buffer.dies, len(spans) - 1)][1])
        for buffer in flow.buffers.values()
        if buffer.name not in streamed
    }


def _distances(stages: list[Stage]) -> tuple[int, int]:
    """The output may start at most the first distance after the input, or at least the second."""
    down, up = stages[0].overlap, stages[-1].overlap
    assert down and up
    behind = aligned(up.input.nbytes - up.output.nbytes + up.lead) if len(stages) > 1 else down.input.size
    return -down.lead, min(behind, down.input.size)


def _direction(stages: list[Stage], buffers: dict[Buffer, Placed]) -> Stage:
    if overlap := stages[0].overlap:
        distance = buffers[overlap.output].offset - buffers[overlap.input].offset
        if -overlap.lead < distance < overlap.input.size:
            return stages[1]
    return stages[0]


def _furthest_read(flow: Flow, stages: dict[Stage, int], buffers: dict[Buffer, Placed]) -> int:
    """Kernels may read a little past their inputs, and even that must stay inside the arena."""
    furthest = 0
    for stage, workspace in stages.items():
        line_ends = {
            line.tensor.name: workspace + at + line.size for line, at in stage.workspace.lines.items()
        }
        for index, kernel in enumerate(stage.kernels, stage.start):
            for _, _, buffer in flow.operands(index):
                end = buffers[buffer].offset + buffer.nbytes if buffer in buffers else line_ends[buffer.name]
                furthest = max(furthest, end + kernel.overread_bytes)
    return furthest
