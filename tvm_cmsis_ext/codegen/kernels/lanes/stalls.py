"""What a sweep loses to memory, which its instructions do not show."""

import math
from collections.abc import Sequence

from tvm_cmsis_ext.codegen.kernels.lanes.sweep import Sweep
from tvm_cmsis_ext.machine.core import unaligned_cycles
from tvm_cmsis_ext.machine.part import Cache
from tvm_cmsis_ext.machine.unit import Amount, Unit


def count_flash_stalls(unit: Unit, sweep: Sweep) -> None:
    """Where its tables and constant operands outgrow the cache, after each has been fetched once."""
    cache, runs = unit.cpu.part.constants, sweep.runs.amount
    streamed = (each.itemsize for each in sweep.operands if each.is_constant and each.step > each.run_step)
    unit.wait((runs - 1) * cache.repeated_stalls(sum(streamed) * sweep.length.most))
    for step in sweep.passes:
        tables = {id(node.table): node.table.nbytes for node in step.nodes if node.table is not None}
        misses = len(tables) * _missed_share(cache, sum(tables.values()))
        unit.risk(misses * cache.fill_cycles * runs * sweep.length.amount)


def _missed_share(cache: Cache, size: int) -> float:
    """Of reads at random among `size` bytes. A read whose line is there may still be its part's first."""
    if size <= cache.bytes:
        return 0
    held, elsewhere = cache.bytes / size, 1 - cache.fill_bytes / cache.line_bytes
    return (1 - held) / (1 - held * elsewhere)


def alignment_stalls(sweep: Sweep, lanes: Sequence[int]) -> Amount:
    """Where runs or cells start within a word, and its passes take so many `lanes` at once."""

    def of_stream(width: int, index: int) -> Amount:
        stream, window = sweep.streams[index], sweep.window if index == len(sweep.outputs) else ()
        starts = stream.run_step * sweep.has_runs, *(axis.step for axis in window)
        each = unaligned_cycles(width * stream.itemsize, math.gcd(*starts) * stream.itemsize)
        turns = -(-sweep.length.most // width) / sweep.length.most * sweep.length.amount
        return each * turns * math.prod(axis.length.amount for axis in window)

    return sweep.runs.amount * sum(
        of_stream(width, index)
        for step, width in zip(sweep.passes, lanes, strict=True)
        for index in (*step.loads.values(), *(place for _, place in step.stores))
    )
