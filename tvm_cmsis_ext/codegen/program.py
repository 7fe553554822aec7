"""A compiled model: its source files, and the facts that reports and targets need."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Literal

from tvm_cmsis_ext.codegen.budget import Draft, Drafter
from tvm_cmsis_ext.codegen.cycles import run_cycles
from tvm_cmsis_ext.codegen.kernels import kernels_for
from tvm_cmsis_ext.codegen.row_copy import copy_cycles
from tvm_cmsis_ext.codegen.writers.folder import Files, write_folder
from tvm_cmsis_ext.codegen.writers.names import check_name
from tvm_cmsis_ext.codegen.writers.seal import with_seal
from tvm_cmsis_ext.codegen.writers.self_test import Example, build_id
from tvm_cmsis_ext.codegen.writers.sources import Sources
from tvm_cmsis_ext.layers import Graph, Layer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.passes.input_rows import read_inputs_by_rows
from tvm_cmsis_ext.planning.banks import Banks
from tvm_cmsis_ext.planning.effort import layer_cycles
from tvm_cmsis_ext.planning.mailbox import with_mailbox
from tvm_cmsis_ext.planning.placement import PlacedBank, Plan
from tvm_cmsis_ext.planning.planner import Planner, Ram
from tvm_cmsis_ext.planning.state import STATE_BUFFER, with_safe_updates


@dataclass(frozen=True)
class ScheduledLayer:
    """One layer as it runs. Its place in `Program.schedule` is the index that the hooks are given."""

    layer: Layer
    kernel: Kernel
    function: str  # its C function
    constant_bytes: int  # a constant that layers share counts for the first of them
    stage: int  # layers of one stage take turns, a few rows at a time
    calls: int
    estimated_cycles: int  # of all its calls on the part, from the machine model: nothing is run


@dataclass(frozen=True)
class Tradeoff:
    """A plan on the front of RAM against cycles. `ram=ram_bytes` compiles it."""

    ram_bytes: int  # the arena, and the bound of the stack
    estimated_cycles: int
    is_default: bool
    worst_cycles: int  # estimated, for the input that takes longest


@dataclass(frozen=True)
class Region:
    """Bytes of the arena, in use from layer `first` to layer `last` of the schedule."""

    kind: Literal["input", "output", "state", "tensor", "workspace"]
    label: str  # untrusted text
    offset: int
    size: int
    first: int
    last: int


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    cpu: Cpu
    graph: Graph
    files: dict[str, str]  # by path within the output folder
    schedule: tuple[ScheduledLayer, ...]
    regions: tuple[Region, ...]
    banks: tuple[PlacedBank, ...]  # one, unless `ram` named several. Offsets run through them all, in turn
    stack_bytes: int  # an upper bound, for each core
    estimated_cycles: int  # the layers', and the copying between them
    flash_bytes: int  # constants and code; the size of the C is an estimate
    _draft: Draft = field(repr=False)
    state_bytes: int = 0  # at the start of a bank
    state_offset: int = 0
    build_id: str = ""  # as its self-test prints it
    worst_surplus: int = 0  # the cycles that the worst input adds to the estimate
    needs_fpu: bool = False  # its assembly does, under any float ABI
    package: Files | None = None  # what `write` writes in place of `files`, in a format other than the folder

    @property
    def arena_bytes(self) -> int:
        """The size of all its banks together."""
        return sum(bank.size for bank in self.banks)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + self.stack_bytes * self.cpu.cores

    @property
    def worst_cycles(self) -> int:
        """Estimated for the input that takes longest: one with no zero to skip, and no box to pass over."""
        return self.estimated_cycles + self.worst_surplus

    @cached_property
    def front(self) -> tuple[Tradeoff, ...]:
        """What more or less RAM would give, from the smallest plan to the fastest."""
        default, plans = self._draft.planner.plan(), self._draft.planner.front()
        return tuple(
            Tradeoff(
                plan.ram_bytes,
                cycles := run_cycles(plan, self.cpu),
                plan is default,
                cycles + _worst_surplus(plan),
            )
            for plan in plans
        )

    @property
    def constant_bytes(self) -> int:
        return sum(entry.constant_bytes for entry in self.schedule)

    @property
    def sources(self) -> list[str]:
        """The files that a build compiles."""
        return [name for name in self.files if name.endswith((".c", ".S"))]

    def write(self, folder: str | Path) -> None:
        """Replaces an earlier output in `folder` with this one: wholly, or not at all."""
        write_folder(Path(folder), self.package or self.files)


def generate(
    graph: Graph,
    cpu: Cpu,
    name: str = "model",
    kernels: str = "generated",
    ram: Ram = None,
    example: Example | None = None,
    flash: int | None = None,
    input_rows: bool = False,
    flash_bound: Callable[[Program, int], int] = lambda program, budget: program.flash_bytes,
    like: Program | None = None,
    has_files: bool = True,
) -> Program:
    """Plans an optimised graph and writes its sources. `flash` is a limit in bytes; `ram` too, or "min".

    With an `example` of its inputs and outputs, the sources include a self-test. `flash_bound` says how much
    flash a program is sure to fit in. `like` is an earlier program with the same `kernels` and `input_rows`,
    whose choices of kernel need not be made again. Without its files, a program is only for its figures.
    """
    check_name(name)
    graph = graph if like and graph is like.graph else with_safe_updates(graph)

    def planner_for(tuned: Cpu) -> Planner:
        known = like if like and tuned == like._draft.sources.cpu else None
        if known and graph is known.graph and not isinstance(ram, Banks):
            return known._draft.planner
        whole = read_inputs_by_rows(graph) if input_rows else graph
        may_have_copies = isinstance(ram, Banks) and not ram.has_state_apart
        whole = with_mailbox(with_seal(whole, may_have_copies), cpu.cores)
        chosen = known._draft.planner._kernels if known else {}
        ways = {layer: chosen.get(layer) or kernels_for(layer, tuned, kernels) for layer in whole.layers}
        return Planner(whole, ways, partial(copy_cycles, tuned))

    @cache
    def program(draft: Draft, has_files: bool) -> Program:
        sources, plan = draft.sources, draft.sources.plan
        return Program(
            name=name,
            cpu=cpu,
            graph=graph,
            files=sources.files(example) if has_files else {},
            schedule=tuple(_schedule(sources)),
            regions=tuple(_regions(sources)),
            banks=plan.banks,
            stack_bytes=plan.stack_bytes,
            estimated_cycles=run_cycles(plan, cpu),
            worst_surplus=_worst_surplus(plan),
            flash_bytes=draft.flash_bytes,
            _draft=draft,
            state_bytes=plan.state_bytes,
            state_offset=plan.state_offset,
            build_id=build_id(plan),
            needs_fpu=sources.unit.uses_floats,
        )

    drafter = Drafter(planner_for, partial(Sources, name=name, library=kernels), ram)
    if flash is None:
        return program(drafter.usual(cpu), has_files)
    bound = cache(lambda draft, budget: flash_bound(program(draft, True), budget))
    return program(drafter.within(cpu, flash, bound), has_files)


def _worst_surplus(plan: Plan) -> int:
    return round(sum(kernel.worst_surplus for stage in plan.stages for kernel in stage.kernels))


def _schedule(sources: Sources) -> Iterator[ScheduledLayer]:
    for number, stage in enumerate(sources.plan.stages):
        for member, cycles in enumerate(layer_cycles(stage.kernels, stage.done)):
            f, calls = sources.functions[stage.start + member], stage.calls(member)
            yield ScheduledLayer(
                f.kernel.layer, f.kernel, f.name, f.constant_bytes, number, calls, round(cycles)
            )


def _regions(sources: Sources) -> Iterator[Region]:
    plan, graph = sources.plan, sources.plan.flow.graph
    labels = {layer.output.name: layer.label for layer in graph.layers}
    labels.update(zip((tensor.name for tensor in graph.inputs), graph.input_labels, strict=False))
    inputs = {plan.flow.buffer(tensor).name for tensor in graph.inputs}
    for buffer, (offset, first, last) in plan.buffers.items():
        kind: Literal["input", "output", "state", "tensor"]
        kind = (
            "input" if buffer.name in inputs else "output" if buffer.dies == len(graph.layers) else "tensor"
        )
        kind = "state" if buffer.name == STATE_BUFFER else kind
        if not buffer.is_scratch:
            yield Region(kind, labels.get(buffer.name, ""), offset, buffer.nbytes, first, last)
        elif buffer.nbytes:
            yield Region("workspace", buffer.name, offset, buffer.nbytes, first, last)
    for copy in sources.copies:
        start = plan.state_offset + copy.offset
        yield Region("state", f"a copy of {copy.symbol}", start, copy.values.nbytes, 0, len(graph.layers) - 1)
