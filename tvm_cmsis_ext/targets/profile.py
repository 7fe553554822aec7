"""Measures what a compiled model costs on QEMU, layer by layer."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.machine.core import Core
from tvm_cmsis_ext.machine.effects import effects_of
from tvm_cmsis_ext.machine.instruction import Instruction
from tvm_cmsis_ext.machine.pipeline import Pending, advance
from tvm_cmsis_ext.targets import elf
from tvm_cmsis_ext.targets.executable import Executable, braced, built, defines
from tvm_cmsis_ext.targets.plugins import build_plugin
from tvm_cmsis_ext.targets.runner import Execution, run_samples
from tvm_cmsis_ext.targets.toolchain import Toolchain

_MARK, _SHARE_MARK = "layer_mark_", "share_mark_"
_BETWEEN_SHARES = 2
_LEAD_IN = 8  # instructions before a block, whose results may still be on their way


class Stalls(NamedTuple):
    """Cycles lost to memory."""

    code: int = 0  # fetched from flash
    constants: int = 0  # read from flash
    unaligned: int = 0
    ram: int = 0  # in banks that have wait states


@dataclass
class ProfiledCost:
    instructions: int = 0
    cycles: int = 0  # estimated, with the stalls
    flash_bytes: int = 0  # code or a constant that layers share counts for the first of them
    stalls: Stalls = field(default_factory=Stalls)
    second_core_cycles: int = 0  # of work that ran beside the first core's, without stalls
    waiting_cycles: int = 0  # in which the first core had done its share, and the second had not


@dataclass(kw_only=True)
class Profile(ProfiledCost):
    """The cost of one whole inference, on the first sample, with caches that start empty."""

    layers: list[ProfiledCost]  # in the order of `Program.schedule`
    rest: ProfiledCost  # what runs between layers, and flash that is no layer's
    static_bytes: int
    stack_bytes: int  # measured, over all samples
    ram_bytes: int  # the arena, the static data, and that stack for each core


class _Edge(NamedTuple):
    """A line of harness/trace.c's output: how often one block of instructions ran after another."""

    layer: int
    previous_address: int
    previous_length: int
    address: int
    length: int
    times: int


def profile(
    program: Program, inputs: Sequence[np.ndarray], toolchain: Toolchain | None = None
) -> tuple[Execution, Profile]:
    """Runs a program and measures it. Not for the host, which has no cycle model."""
    with built(program, toolchain, _marking_hooks(program)) as executable:
        marks = _marks(executable)
        settings = {"MARKS": braced(marks), "BETWEEN_LAYERS": len(program.schedule)}
        settings["SHARE_MARKS"] = braced([(0, 0), *_labelled(executable, _SHARE_MARK)])
        plugin = build_plugin(executable, "trace", settings | _memory_settings(executable))
        execution = run_samples(executable, [values[:1] for values in inputs], plugin)
        edges = sorted(_Edge(*row) for row in executable.table("edges.txt"))
        if (inputs and len(inputs[0]) > 1) or program.cpu.cores > 1:  # unwatched, they run faster and at once
            execution = run_samples(executable, inputs)
        *layers, rest = costs = _price(executable, edges)
        _overlap_shares(executable, costs)
        _attribute_flash(executable, edges, layers)
        flash_bytes, static_bytes = executable.footprint()
    rest.flash_bytes = max(flash_bytes - sum(cost.flash_bytes for cost in layers), 0)
    stack_bytes = execution.stack_bytes or 0
    return execution, Profile(
        instructions=sum(cost.instructions for cost in costs),
        cycles=sum(cost.cycles for cost in costs),
        flash_bytes=flash_bytes,
        stalls=Stalls(*map(sum, zip(*(cost.stalls for cost in costs), strict=True))),
        second_core_cycles=sum(cost.second_core_cycles for cost in layers),
        waiting_cycles=sum(cost.waiting_cycles for cost in layers),
        layers=layers,
        rest=rest,
        static_bytes=static_bytes,
        stack_bytes=stack_bytes,
        ram_bytes=program.arena_bytes + static_bytes + stack_bytes * program.cpu.cores,
    )


def _memory_settings(executable: Executable) -> dict[str, object]:
    assert executable.board
    cpu, flash = executable.program.cpu, executable.board.flash
    banks = zip(executable.program.banks, executable.bank_addresses, strict=True)
    slow = [
        (at.start, len(at), bank.fill_cycles, bank.wait_cycles) for (bank, *_), at in banks if bank.slowness
    ]
    return {
        "SLOW_BANKS": braced([(0, 0, 0, 0), *slow]),  # C has no empty array
        "FLASH_ORIGIN": flash.origin,
        "FLASH_BYTES": flash.size,
        "CODE_CACHE": braced(cpu.part.code),
        "CONSTANT_CACHE": braced(cpu.part.constants),
        "SHARES_CACHE": int(cpu.part.shares_cache),
    }


def _marking_hooks(program: Program) -> str:
    """Each hook leaves a label and no instruction. Symbols alone would not tell layers apart: they
    share routines, and the compiler merges functions that are alike."""
    layer, share = (f'__asm volatile("{label}%c0_%=:" :: "i"({{}}))'.format for label in (_MARK, _SHARE_MARK))
    prefix = program.name.upper()
    return defines(
        {
            f"{prefix}_LAYER_BEGIN(layer)": layer("layer"),
            f"{prefix}_LAYER_END(layer)": layer(len(program.schedule)),
            f"{prefix}_SHARE_BEGIN(share)": share("share"),
            f"{prefix}_SHARE_END(share)": share(_BETWEEN_SHARES),
        }
    )


def _labelled(executable: Executable, label: str) -> list[tuple[int, int]]:
    """The address and the number of each hook of one kind."""
    return [
        (symbol.address, int(symbol.name.removeprefix(label).split("_")[0]))
        for symbol in executable.symbols
        if symbol.name.startswith(label)
    ]


def _marks(executable: Executable) -> list[tuple[int, int]]:
    """Each hook's address and layer, in order. At one address, a beginning follows an end."""
    between_layers = len(executable.program.schedule)
    marks = [*_labelled(executable, _MARK), (executable.address("watch_start"), between_layers)]
    return sorted(marks, key=lambda mark: (mark[0], mark[1] != between_layers, mark[1]))


def _price(executable: Executable, edges: list[_Edge]) -> list[ProfiledCost]:
    """The cost of each layer, then of what runs between them."""
    code, core = elf.disassemble(executable.path), executable.program.cpu.timing

    @cache
    def block(address: int, length: int) -> list[elf.Disassembled]:
        found = [code[address]]
        while len(found) < length:
            found.append(code[found[-1].address + found[-1].size])
        return found

    costs = [ProfiledCost(cycles=sum(row), stalls=Stalls(*row)) for row in executable.table("stalls.txt")]
    for edge in edges:
        previous, this = block(edge.previous_address, edge.previous_length), block(edge.address, edge.length)
        costs[edge.layer].instructions += edge.times * edge.length
        costs[edge.layer].cycles += edge.times * _cycles_after(previous, this, core)
    return costs


def _overlap_shares(executable: Executable, costs: list[ProfiledCost]) -> None:
    """Takes the second core's work off each layer's cycles, and adds the first core's waiting for it.

    The plugin counts both in instructions, which are priced at the layer's average.
    """
    for cost, counts in zip(costs, executable.table("shares.txt"), strict=True):
        each = (cost.cycles - sum(cost.stalls)) / max(cost.instructions, 1)
        cost.second_core_cycles, cost.waiting_cycles = (round(count * each) for count in counts)
        cost.cycles += cost.waiting_cycles - cost.second_core_cycles


def _cycles_after(previous: list[elf.Disassembled], block: list[elf.Disassembled], core: Core) -> int:
    """What `block` costs when it runs straight after `previous`."""
    before, after = (
        tuple(effects_of(Instruction.parse(line.name, line.operands)) for line in lines)
        for lines in (previous[-_LEAD_IN:], block)
    )
    branches = block[0].address != previous[-1].address + previous[-1].size
    lead_in, pending = advance(core, Pending(), before, branches)
    return lead_in - advance(core, Pending(), before, False)[0] + advance(core, pending, after, False)[0]


def _attribute_flash(executable: Executable, edges: list[_Edge], costs: list[ProfiledCost]) -> None:
    """Gives each layer its constants, and the functions that it is the first to run."""
    functions = [symbol for symbol in executable.symbols if symbol.kind == "t" and symbol.size]
    starts = [function.address for function in functions]

    def holder(address: int) -> elf.Symbol:
        return functions[bisect_right(starts, address) - 1]

    callers = [address for address, _ in _marks(executable)]
    in_the_harness = [symbol.address for symbol in functions if symbol.name in ("memcpy", "memset")]
    counted = set(map(holder, callers + in_the_harness))
    for entry, cost in zip(executable.program.schedule, costs, strict=True):
        cost.flash_bytes = entry.constant_bytes
    for edge in edges:
        if edge.layer < len(costs) and (function := holder(edge.address)) not in counted:
            counted.add(function)
            costs[edge.layer].flash_bytes += function.size
