"""What a kernel promises to the planner and the C writer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import cached_property
from typing import Generic

from tvm_cmsis_ext.layers.layer import AnyLayer
from tvm_cmsis_ext.machine import c_size, c_time, guesses
from tvm_cmsis_ext.machine.cost import Cost
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.unit import Unit


class Kernel(ABC, Generic[AnyLayer]):
    """One way to compute one layer.

    `write` returns the statements of this function, whose pointers have their tensors' types:

        static void layer(const T *input0, ..., T *output, void *scratch, int first_row, int rows)

    It computes output rows [first_row, first_row + rows), for any non-empty range. `output` points at
    row `first_row`. An input with a reach (`Layer.reach`) points at the first row that the range needs
    (`Reach.needed`), and any other input at its start. Buffers start at a multiple of 4 bytes (8 for
    int64), so a row is only as aligned as its size allows; `scratch` starts at a multiple of 16.

    A call may read its input rows and write its output rows in any order, and writes nothing else
    but scratch. If no input has a reach, the kernel is called once, for all rows.

    A layer's `more_outputs` follow `output` as `output1` and so on, and each points at its start. An
    output that `Layer.overwrites` an input may be that same pointer, or may lie apart from it.
    """

    name: str  # <instruction set>_<operator>_<type>[_<variant>], such as helium_conv_s8_3x2
    scratch_bytes = 0  # dead between calls
    side_bytes = 0  # more of the same, which may lie in another bank: `side` then follows `scratch`
    side_refetches = 0.0  # the bytes that a call on all rows fetches again, if that lies behind a cache
    c_stack_bytes = 0  # of arrays in its C, and of a library's own frames
    call_depth = 1  # C frames when nothing is inlined, its own included; at least 2 if it declares arrays
    takes_row_ranges = True  # if not, it is called once, for all rows
    returns_status = False  # if so, the function returns an int, and any but 0 ends the run
    overread_bytes = 0  # how far past its input rows it may read; what it finds there has no effect
    in_place = False  # the output may start at or before an input of the same size, and overlap it

    # An accumulating kernel reduces the rows of its one input. `first_row` and `rows` then count input
    # rows, which it is given in order, and `input0` points at the first of them. Its scratch lives
    # from the first call to the last, and the last writes the whole output.
    accumulates_rows = False

    # The function of a shared kernel is `layer(job, core)`, and runs on two cores at once. Its statements see
    # the same names, with the whole call's values, and do the share of `core`, 0 or 1.
    is_shared = False
    takes_mailbox = (
        False  # it or a kernel inside it is shared; the second kind has `mailbox` as a last argument
    )

    note = ""  # for the report: why this is not the kernel that the user asked for

    def __init__(self, layer: AnyLayer, cpu: Cpu) -> None:
        self.layer, self.cpu = layer, cpu
        self._call_cycles: dict[int, float] = {}

    @classmethod
    def ways(cls, layer: AnyLayer, cpu: Cpu) -> list["Kernel"]:
        """The kernels that it offers for a layer: itself, unless it has variants or does not suit."""
        return [cls(layer, cpu)]

    @property
    def stepped_rows(self) -> int:
        """The rows that its calls share out."""
        return (self.layer.input if self.accumulates_rows else self.layer.output).rows

    @property
    def trial(self) -> Unit:
        """What it would add to a model that had nothing else."""
        return self._written[0]

    @cached_property
    def _written(self) -> tuple[Unit, str]:
        return (unit := Unit("trial", self.cpu)), self.write(unit)

    @cached_property
    def stack_bytes(self) -> int:
        """What it needs beyond the C frames that planning/stack.py allows for."""
        routines = (routine.stack_bytes for routine in self.trial.routines.values())
        return self.c_stack_bytes + max(routines, default=0)

    @cached_property
    def code_bytes(self) -> int:
        """Without libgcc's arithmetic, which most layers share, and with a part of memset, which some do."""
        shares: dict[Hashable, float] = {"memset": guesses.LIBRARY_SHARE}
        pieces = (each for each in self.code_pieces(False).items() if each[0] not in guesses.LIBRARY_BYTES)
        return round(sum(size * shares.get(key, 1) for key, size in pieces))

    def code_pieces(self, is_whole: bool) -> dict[Hashable, float]:
        """The bytes that it runs of its C, its routines and the library's, each under a key for its content.

        The rows of a layer that `is_whole`, in one call, are constants, and much of its C folds away.
        """
        unit, cpu = self.trial, self.cpu
        rows = (("first_row", "0"), ("rows", str(self.stepped_rows))) * (is_whole and not self.is_shared)
        source = self._written[1], "\n".join(unit.helpers), cpu, rows
        pieces: dict[Hashable, float] = {self: c_size.c_bytes(*source)}
        for symbol, routine in unit.routines.items():
            pieces[unit.content_of(symbol)] = routine.estimate(cpu).code_bytes
        for name, size in c_size.library_routines(*source).items():
            pieces[name] = guesses.LIBRARY_SHARE * size
        if c_size.constructs(*source)["memset"]:
            pieces["memset"] = guesses.MEMSET_BYTES
        return pieces

    @cached_property
    def constant_pieces(self) -> dict[Hashable, float]:
        """The bytes that a run reads of each of its arrays, by their content."""
        share = self.fetched_bytes / max(self.constant_bytes, 1)
        return {self.trial.content_of(s): share * values.nbytes for s, values in self.trial.constants.items()}

    @cached_property
    def constant_bytes(self) -> int:
        operands = sum(tensor.nbytes for tensor in self.layer.inputs if tensor.data is not None)
        return operands + sum(values.nbytes for values in self.trial.constants.values())

    @cached_property
    def fetched_bytes(self) -> float:
        """The bytes of its constants that a run reads. A few lookups leave most of a table in flash."""
        if self.layer.macs or not self.constant_bytes:
            return self.constant_bytes
        values = max(each.size for each in (*self.layer.inputs, self.layer.output))
        reach, tables = values * self.cpu.part.constants.fill_bytes, self.trial.constants.values()
        unread = sum(table.nbytes * math.exp(-reach / table.nbytes) for table in tables if table.size)
        return max(self.constant_bytes - unread, 0)

    def priced(self, unit: Unit, statements: str) -> str:
        """Counts plain C on `unit` from its text, and returns it."""
        floats = (
            f"float *input{at};" for at, each in enumerate(self.layer.inputs) if each.dtype == "float32"
        )
        code = c_size.Function(False, "".join(floats), statements)
        unit.wait(c_time.cycles(code, "\n".join(unit.helpers), self.cpu))
        return statements

    def cost(self, rows_per_call: int | None = None) -> Cost:
        """What all its rows cost, if each call finds nothing of its own in the caches."""
        rows, part = min(rows_per_call or self.stepped_rows, self.stepped_rows), self.cpu.part
        fetching = part.code.stalls(self.code_bytes) + part.constants.stalls(self.constant_bytes)
        cycles = (self.call_cycles(rows) + fetching) * self.stepped_rows / rows
        return Cost(cycles, self.scratch_bytes, self.code_bytes + self.constant_bytes, self.cpu.flash_price)

    def cycles(self, rows: int) -> float:
        """The cycles of one call on `rows` rows, without the first fetch of its code and constants.

        Unless a kernel knows better, it is what `write` has counted on its unit.
        """
        return self.cpu.compiled(guesses.LAYER_FRAME) + float(self.trial.cycles(rows))

    def call_cycles(self, rows: int) -> float:
        """`cycles`, worked out once for each number of rows."""
        if rows not in self._call_cycles:
            self._call_cycles[rows] = self.cycles(rows)
        return self._call_cycles[rows]

    def with_side(self) -> "Kernel | None":
        """The same with a large part of its scratch at `side`, if it has such a part."""
        return None

    def refetches(self, rows: int, is_scratch_cached: bool) -> tuple[float, float]:
        """How many times more than once a call brings its first input, and its output, into a data cache."""
        return 0, 0

    @property
    def worst_surplus(self) -> float:
        """The cycles that the worst input adds to all its calls, if its time depends on the data."""
        return 0

    @abstractmethod
    def write(self, unit: Unit) -> str:
        """Adds the constants and routines that it needs to `unit`; returns the function's statements."""
