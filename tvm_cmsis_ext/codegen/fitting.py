"""Finds how a model best fits a part's RAM and flash, and whether it then meets a deadline."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from tvm_cmsis_ext.codegen.program import Program
from tvm_cmsis_ext.errors import TooLarge
from tvm_cmsis_ext.layers.weighted import FilterLayer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.part import Part
from tvm_cmsis_ext.planning.banks import ARENA


@dataclass(frozen=True)
class Fit:
    """A model on one part. The sizes are the model's alone: the rest of the firmware needs room too."""

    cpu: Cpu
    estimated_cycles: int
    worst_cycles: int
    ram_bytes: int
    flash_bytes: int
    banked_bytes: int  # of that RAM, in banks that the user named
    deadline_ms: float | None = None
    ram: int | None = None  # the budgets that it was compiled with, where the default would not do
    flash: int | None = None
    _compile: Callable[[], Program] | None = field(default=None, repr=False)

    @classmethod
    def of(
        cls, program: Program, ms: float | None = None, ram: int | None = None, flash: int | None = None
    ) -> "Fit":
        cycles = program.estimated_cycles, program.worst_cycles
        banked = sum(bank.size for bank in program.banks if bank.name != ARENA)
        return cls(program.cpu, *cycles, program.ram_bytes, program.flash_bytes, banked, ms, ram, flash)

    @cached_property
    def program(self) -> Program:
        """Compiled on first use, since the figures may have come from another process."""
        assert self._compile
        return self._compile()

    @property
    def part(self) -> Part:
        return self.cpu.part

    @property
    def estimated_ms(self) -> float:
        return self._in_ms(self.estimated_cycles)

    @property
    def worst_ms(self) -> float:
        """The estimate for the input that takes longest, by which a deadline is judged."""
        return self._in_ms(self.worst_cycles)

    @property
    def excesses(self) -> dict[str, tuple[int, int]]:
        """For each memory that is too small, the bytes needed and the bytes that there are."""
        needs = (
            ("RAM", self.ram_bytes - self.banked_bytes, self.part.ram_bytes),
            ("flash", self.flash_bytes, self.part.flash_bytes),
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


def fit_part(generate: Callable[[int | None, int | None, Program | None], Program], ms: float | None) -> Fit:
    """`generate` takes the budgets of RAM and flash, and a program for the same part to start from."""
    usual = generate(None, None, None)
    fit, part = Fit.of(usual, ms), usual.cpu.part
    if {"RAM", "time"} & set(fit.lacks) and part.ram_bytes:
        ram = max(part.ram_bytes, usual.front[0].ram_bytes)
        if (fastest := generate(ram, None, usual)).ram_bytes != usual.ram_bytes:
            fit = Fit.of(fastest, ms, ram)
    if "flash" in fit.lacks and _weight_bytes(usual) < (part.flash_bytes or 0):
        with suppress(TooLarge):
            fit = Fit.of(generate(fit.ram, part.flash_bytes, usual), ms, fit.ram, part.flash_bytes)
    return fit


def _weight_bytes(program: Program) -> int:
    """The flash that no budget would free: each layer's weights, as they are now or as they came."""
    return sum(
        min(entry.constant_bytes, entry.layer.weights.nbytes)
        for entry in program.schedule
        if isinstance(entry.layer, FilterLayer)
    )
