"""Finds how a model best fits a part's RAM and flash, and whether it then meets a deadline."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.errors import TooLarge
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.part import Part
from tvm_cmsis_ext.planning.banks import ARENA


@dataclass(frozen=True)
class Fit:
    """A model on one part. The sizes are the model's alone: the rest of the firmware needs room too."""

    part: Part
    program: Program
    deadline_ms: float | None = None
    ram: int | None = None  # the budgets that it was compiled with, where the default would not do
    flash: int | None = None

    @property
    def estimated_ms(self) -> float:
        return self._in_ms(self.program.estimated_cycles)

    @property
    def worst_ms(self) -> float:
        """The estimate for the input that takes longest, by which a deadline is judged."""
        return self._in_ms(self.program.worst_cycles)

    @property
    def excesses(self) -> dict[str, tuple[int, int]]:
        """For each memory that is too small, the bytes needed and the bytes that there are."""
        in_one_arena = sum(bank.size for bank in self.program.banks if bank.name == ARENA)
        needs = (
            ("RAM", self.program.ram_bytes - self.program.arena_bytes + in_one_arena, self.part.ram_bytes),
            ("flash", self.program.flash_bytes, self.part.flash_bytes),
        )
        return {memory: (needed, size) for memory, needed, size in needs if size and needed > size}

    @property
    def lacks(self) -> list[str]:
        """Any of "RAM", "flash" and "time"; empty if it fits."""
        is_late = self.deadline_ms is not None and self.worst_ms > self.deadline_ms
        return [*self.excesses, *["time"] * is_late]

    def _in_ms(self, cycles: int) -> float:
        assert self.part.clock_mhz
        return cycles / self.part.clock_mhz / 1000


def fit_part(
    part: Part, generate: Callable[[int | None, int | None, Program | None], Program], ms: float | None
) -> Fit:
    """`generate` takes the budgets of RAM and flash, and a program for the same part to start from."""
    fit = Fit(part, usual := generate(None, None, None), ms)
    if {"RAM", "time"} & set(fit.lacks) and part.ram_bytes:
        ram = max(part.ram_bytes, usual.front[0].ram_bytes)
        if (fastest := generate(ram, None, usual)).ram_bytes != usual.ram_bytes:
            fit = replace(fit, program=fastest, ram=ram)
    if "flash" in fit.lacks and _weight_bytes(usual) < (part.flash_bytes or 0):
        with suppress(TooLarge):
            fit = replace(fit, program=generate(fit.ram, part.flash_bytes, usual), flash=part.flash_bytes)
    return fit


def _weight_bytes(program: Program) -> int:
    """The flash that no budget would free: each layer's weights, as they are now or as they came."""
    return sum(
        min(entry.constant_bytes, entry.layer.weights.nbytes)
        for entry in program.schedule
        if isinstance(entry.layer, FilterLayer)
    )
