"""The C expressions with which a stage calls its layers. steps.c.j2 puts them in order."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.row_copy import copy_function
from tvm_cmsis_ext.codegen.writers.banks import address
from tvm_cmsis_ext.codegen.writers.literals import LINE_WIDTH, c_type, wrapped
from tvm_cmsis_ext.layers import Reach, Tensor
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit
from tvm_cmsis_ext.planning.mailbox import JOB_INPUTS
from tvm_cmsis_ext.planning.placement import Plan
from tvm_cmsis_ext.planning.rows import reach_of
from tvm_cmsis_ext.planning.stage import Stage


@dataclass(frozen=True)
class LayerFunction:
    index: int
    name: str
    kernel: Kernel
    body: str
    constants: dict[int, str]  # the symbol of each constant input, by position
    added: tuple[str, ...]  # the constants that no layer before it has
    constant_bytes: int
    prefix: str  # of the model's C names

    @classmethod
    def written(cls, index: int, kernel: Kernel, unit: Unit) -> "LayerFunction":
        """Adds what the kernel needs to `unit`."""
        known = len(unit.constants)
        body = kernel.write(unit)
        constants = {
            position: unit.constant("operand", _padded(tensor.data, kernel.overread_bytes))
            for position, tensor in enumerate(kernel.layer.inputs)
            if tensor.data is not None
        }
        added = tuple(islice(reversed(unit.constants), len(unit.constants) - known))[::-1]
        size = sum(unit.constants[symbol].nbytes for symbol in added)
        return cls(index, f"{unit.prefix}_layer_{index}", kernel, body, constants, added, size, unit.prefix)

    @property
    def copies(self) -> str:
        """The pointer to the copies of weights, if it needs that."""
        pointer = copies_pointer(self.prefix)
        return pointer if re.search(rf"\b{pointer}\b", self.body) else ""


def copies_pointer(prefix: str) -> str:
    return f"{prefix}_copies"


def _padded(values: np.ndarray, extra_bytes: int) -> np.ndarray:
    return np.pad(values.ravel(), (0, -(-extra_bytes // values.itemsize)))


class Call(NamedTuple):
    function: LayerFunction
    callee: str
    arguments: list[str]
    written: list[str]  # for the output hook: data, offset and bytes
    completes: str  # the condition on which anything was written, if there is one


class PlacedLine(NamedTuple):
    """A line buffer, as the C sees it."""

    top: str  # the variable that holds the number of its first row
    producer: int
    users: tuple[int, ...]  # the producer, then the readers
    row_bytes: int
    start: str
    stash: str | None
    column: int | None  # in the table's `kept`, if it keeps rows
    copy: str


class Steps:
    """A stage, as the C sees it."""

    def __init__(self, plan: Plan, stage: Stage, functions: Sequence[LayerFunction], unit: Unit) -> None:
        self.plan, self.stage, self.prefix = plan, stage, unit.prefix
        self.is_loop = stage.steps > 1
        self.returns_status = any(kernel.returns_status for kernel in stage.kernels)
        self.takes_mailbox = any(kernel.takes_mailbox for kernel in stage.kernels)
        base, workspace = plan.buffers[plan.stages[stage]].offset, stage.workspace
        self.keeping = [line for line in stage.lines if line.kept_size]
        self.lines = {
            line.tensor.name: PlacedLine(
                top=f"top_{stage.start + line.producer}",
                producer=line.producer,
                users=(line.producer, *line.readers),
                row_bytes=line.tensor.row_bytes,
                start=address(plan, base, workspace.lines[line]),
                stash=address(plan, base, workspace.stashes[line]) if line in workspace.stashes else None,
                column=self.keeping.index(line) if line.kept_size else None,
                copy=copy_function(unit, line.tensor.row_bytes) if line.kept_size else "",
            )
            for line in stage.lines
        }
        self.calls = [
            self._call(function, address(plan, base, scratch) if function.kernel.scratch_bytes else "NULL")
            for function, scratch in zip(functions[stage.start : stage.stop], workspace.scratch, strict=True)
        ]

    @property
    def copies(self) -> str:
        """The pointer to the copies of weights, if a call passes that."""
        return max(call.function.copies * (not call.function.kernel.is_shared) for call in self.calls)

    @property
    def table_text(self) -> str:
        """The table of steps: where each layer's finished rows end, and how many each line buffer keeps."""
        done = self.stage.done
        fields = [done[-1] - done if self.stage.upward else done]
        if self.keeping:
            fields.append(np.stack([line.kept for line in self.keeping], axis=1))
        steps = [str(list(step)) for step in zip(*(field.tolist() for field in fields), strict=True)]
        return wrapped(steps, LINE_WIDTH - 8).translate(str.maketrans("[]", "{}"))

    @property
    def table_bytes(self) -> int:
        entries = self.stage.done.size + len(self.keeping) * len(self.stage.done)
        return entries * np.min_scalar_type(self.stage.done.max()).itemsize

    @property
    def table_type(self) -> str:
        return c_type(np.min_scalar_type(self.stage.done.max()).name).replace("uint32", "int32")

    def _call(self, function: LayerFunction, scratch: str) -> Call:
        kernel = function.kernel
        output, total = kernel.layer.output, kernel.stepped_rows
        inputs = [self._input(function, position) for position in range(len(kernel.layer.inputs))]
        if self.is_loop and not kernel.accumulates_rows:
            target = self._pointer(output, "first")
            written = [target, f"{output.row_bytes} * first", f"{output.row_bytes} * rows"]
        else:
            target = self._pointer(output, 0)
            written = [target, "0", str(output.nbytes)]
        rows = ["first", "rows"] if self.is_loop else ["0", str(total)]
        completes = f"first + rows == {total}" if self.is_loop and kernel.accumulates_rows else ""
        more = [self._pointer(tensor, 0) for tensor in kernel.layer.more_outputs]
        side = [address(self.plan, self.plan.buffers[self.stage.side].offset)] if self.stage.side else []
        arguments = [*inputs, target, *more, scratch, *side, *rows]
        if kernel.is_shared:
            arguments[len(inputs) : len(inputs)] = ["NULL"] * (JOB_INPUTS - len(inputs))
            return Call(
                function, f"{self.prefix}_share", ["mailbox", function.name, *arguments], written, completes
            )
        arguments += filter(None, ("mailbox" * kernel.takes_mailbox, function.copies))
        return Call(function, function.name, arguments, written, completes)

    def _first_row(self, kernel: Kernel, position: int) -> int | str:
        """The first row of an input that a call reads."""
        reach, rows = reach_of(kernel, position), kernel.layer.inputs[position].rows
        if reach is None or not self.is_loop:
            return reach.needed(range(1), rows).start if reach else 0
        if reach == Reach(extent=reach.extent) and kernel.stepped_rows <= rows:
            return "first"
        row = f"first * {reach.stride}" if reach.stride > 1 else "first"
        if reach.before:
            row += f" {'-' if reach.before > 0 else '+'} {abs(reach.before)}"
        return f"{self.prefix}_row_within({row}, {rows})"

    def _input(self, function: LayerFunction, position: int) -> str:
        tensor, row = function.kernel.layer.inputs[position], self._first_row(function.kernel, position)
        if constant := function.constants.get(position):
            return f"{constant} + {tensor.size // tensor.rows} * {row}" if row else constant
        return self._pointer(tensor, row, "const ")

    def _pointer(self, tensor: Tensor, row: int | str, const: str = "") -> str:
        if line := self.lines.get(tensor.name):
            place = f"{line.start} + {line.row_bytes} * ({row} - {line.top})"
        elif isinstance(row, int):
            place = address(self.plan, self.plan.offset(tensor), tensor.row_bytes * row)
        else:
            place = f"{address(self.plan, self.plan.offset(tensor))} + {tensor.row_bytes} * {row}"
        return f"({const}{c_type(tensor.dtype)} *)({place})"
