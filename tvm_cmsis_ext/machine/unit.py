"""The definitions that the layers of one model share, each kept once, and the cycles of what is written."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from numpy.polynomial import Polynomial

from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.guesses import Guess

Amount = float | Polynomial  # a number, which may depend on `ROWS`
WEIGHTS = "weights"  # the stem of the constants that may have a copy in RAM; a helper must not name one
ROWS = Polynomial([0, 1])  # of one call of a kernel


class Unit:
    """Collects constants, C helpers and assembly routines while kernels are written.

    It also adds up their cycles, from what `call` and `compiled` are told inside `repeated`.
    """

    def __init__(self, prefix: str, cpu: Cpu, in_ram: Mapping[str, str] | None = None) -> None:
        """`in_ram` gives, for constants that have a copy there, the C that stands for the copy."""
        self.prefix, self.cpu, self.in_ram = prefix, cpu, in_ram or {}
        self.constants: dict[str, np.ndarray] = {}  # each is written aligned to 8 bytes, as flash is read
        self.helpers: list[str] = []
        self.routines: dict[str, Routine] = {}
        self.includes: list[str] = []
        self.init_checks: list[str] = []  # C conditions that must hold for `init` to succeed
        self.cycles = self.worst_surplus = 0 * ROWS
        self.crowding = 0 * ROWS  # the stalls of routines in a loop that fit the cache only one at a time
        self._times: Amount = 1
        self._looped: dict[str, int] = {}  # the bytes of the routines called in the innermost `repeated`
        self._symbols: dict[Hashable, str] = {}
        self._uses = Counter[str]()

    @property
    def uses_floats(self) -> bool:
        """Whether its assembly needs the FPU."""
        return any(routine.uses_floats for routine in self.routines.values())

    def constant(self, stem: str, values: np.ndarray) -> str:
        """The name of a read-only C array of `values`, flattened, in their own type."""
        symbol = self._symbol(f"{self.prefix}_{stem}", (values.dtype.name, values.tobytes()))
        self.constants.setdefault(symbol, values)
        return self.in_ram.get(symbol, symbol) if stem == WEIGHTS else symbol

    def routine(self, routine: Routine) -> str:
        """The name by which C calls `routine`. Layers of one shape share it."""
        symbol = self._symbol(f"{self.prefix}_{routine.stem}", routine.listing("", self.cpu))
        self.routines.setdefault(symbol, routine)
        return symbol

    def call(self, routine: Routine, *arguments: object, **counts: Amount) -> str:
        """The statement that calls `routine`, whose named loops then run `counts` times."""
        self.spend(routine, **counts)
        return f"{self.routine(routine)}({', '.join(map(str, arguments))});\n"

    def spend(self, routine: Routine, **counts: Amount) -> None:
        """Counts a call of `routine`, and an instruction to pass each argument."""
        self.compiled(len(routine.parameters) + 1)
        estimate, cache = routine.estimate(self.cpu), self.cpu.part.code
        self.wait(estimate.cycles(**counts))  # type: ignore[arg-type]
        if cache.holds_loop(estimate.code_bytes):
            self._looped[self.routine(routine)] = estimate.code_bytes
        else:  # each call but the first fetches it again
            self.cycles += (self._times - 1) * cache.stalls(estimate.code_bytes - estimate.charged_bytes)

    def compiled(self, work: Guess | Amount, times: Amount = 1) -> None:
        """Counts C that runs `times` times: a row of guesses.py, or instructions counted from a formula."""
        each = work * self.cpu.compiled(1) if isinstance(work, Polynomial) else self.cpu.compiled(work)
        self.wait(each * times)

    def wait(self, cycles: Amount) -> None:
        self.cycles += self._times * cycles

    def risk(self, cycles: Amount) -> None:
        """Counts cycles that some inputs lose and others do not: half as usual, and all at worst."""
        self.wait(cycles / 2)
        self.worst_surplus += self._times * cycles / 2

    @contextmanager
    def repeated(self, times: Amount) -> Iterator[None]:
        """What is written inside it runs `times` times."""
        usual, self._times = self._times, self._times * times
        earlier, self._looped = self._looped, {}
        yield
        size, cache = sum(self._looped.values()), self.cpu.part.code
        self._times, self._looped = usual, earlier | self._looped
        if not cache.holds_loop(size):
            self.crowding += usual * (times - 1) * cache.stalls(size)

    def helper(self, source: str) -> None:
        """Adds C definitions, all `static`, ahead of the layers and after the helpers added before."""
        if source not in self.helpers:
            self.helpers.append(source)

    def include(self, header: str) -> None:
        """Adds a header beyond <stddef.h>, <stdint.h> and <string.h>, with its brackets or quotes."""
        if header not in self.includes:
            self.includes.append(header)

    def content_of(self, symbol: str) -> Hashable:
        """What a constant or a routine is known by, on any unit."""
        return next(content for content, each in self._symbols.items() if each == symbol)

    def _symbol(self, stem: str, content: Hashable) -> str:
        if content not in self._symbols:
            self._symbols[content] = f"{stem}_{self._uses[stem]}"
            self._uses[stem] += 1
        return self._symbols[content]
