"""The cycles of a whole run, without running it. The planner prices each stage as if it were alone."""

from collections.abc import Hashable, Iterable, Mapping

from tvm_cmsis_ext.codegen.writers.seal import hashed_words
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Cache
from tvm_cmsis_ext.planning.effort import calls_of
from tvm_cmsis_ext.planning.placement import Plan


def run_cycles(plan: Plan, cpu: Cpu) -> int:
    """The stages' cycles and those of `run` itself, with one account of what they all fetch."""
    code, constants = cpu.part.code, cpu.part.constants
    words = hashed_words(plan) if plan.flow.graph.states else 0
    own = cpu.compiled(guesses.RUN_FRAME) + words * cpu.compiled(guesses.SEALED_WORD)
    own += code.stalls(guesses.SEALED_RUN_BYTES if words else guesses.RUN_BYTES)
    own += guesses.STRADDLED_FILLS * code.fill_cycles
    own += constants.fill_cycles  # the caller fetches the arena's address
    layers = [(kernel, stage.steps == 1) for stage in plan.stages for kernel in stage.kernels]
    own += code.stalls(
        _missed(code, (kernel.code_pieces(is_whole) for kernel, is_whole in layers))
        - sum(kernel.code_bytes for kernel, _ in layers)
    )
    pieces = [kernel.constant_pieces for kernel, _ in layers]
    own += constants.stalls(_missed(constants, pieces) - sum(sum(each.values()) for each in pieces))
    for stage in plan.stages:
        for kernel, done in zip(stage.kernels, stage.done.T, strict=True):
            own += sum(times * float(kernel.trial.crowding(rows)) for rows, times in calls_of(done))
    return round(plan.cycles + own)


def _missed(cache: Cache, layers: Iterable[Mapping[Hashable, float]]) -> float:
    """The bytes that layers fetch in turn, less the pieces that an earlier one left in the cache."""
    held: dict[Hashable, float] = {}  # the least recently used first
    missed = 0.0
    for pieces in layers:
        for piece, size in pieces.items():
            missed += max(size - held.pop(piece, 0), 0)
            held[piece] = size
        while not cache.holds(sum(held.values())):
            del held[next(iter(held))]
    return missed
