"""The loops that visit one piece of a movement layer, in the output and in its source."""

import math
from dataclasses import dataclass, field

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.loops import Count, Level, block, scaled, total
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer, Piece
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.machine.unit import ROWS, Amount, Unit

_LONGEST_NEEDLESS_TABLE = 256  # up to here, a table is worth its flash to spare a division


@dataclass
class Offset:
    """How many values into a buffer a walk starts: C terms, and a constant."""

    constant: int = 0
    terms: list[str] = field(default_factory=list)
    grain: int = 0  # divides every term

    def add(self, variable: str, factor: int) -> None:
        term = scaled(variable, abs(factor))
        self.terms.append(f"-{term}" if factor < 0 else term)
        self.grain = math.gcd(self.grain, factor)

    def __str__(self) -> str:
        return total(*self.terms, self.constant)


class Walk:
    """Each axis becomes strided `loops`, or, where it has no strides, a C loop over a table of offsets."""

    def __init__(self, unit: Unit, layer: CopyingLayer, piece: Piece) -> None:
        self.unit, self.layer, self.piece = unit, layer, piece
        self.target, self.source = Offset(), Offset()
        self.loops: list[Level] = []
        self.turns: Amount = 1  # of the C loops
        self.has_tables = False
        self._declarations = ""
        self._heads: list[str] = []  # of the C blocks around the strided loops
        for axis, stride in enumerate(strides_of(layer.output.shape)):
            targets, offsets = piece.targets[axis], piece.offsets[axis]
            self.target.constant += targets[0] * stride
            self.source.constant += int(offsets[0])
            add_axis = self._add_rows if axis == layer.output.row_axis else self._add_axis
            add_axis(targets, stride, offsets - offsets[0])

    @property
    def grain(self) -> int:
        """Divides both offsets."""
        return math.gcd(self.target.grain, self.target.constant, self.source.grain, self.source.constant)

    def around(self, body: str) -> str:
        for head in reversed(self._heads):
            body = block(head, body)
        return block("", self._declarations + body) if self._declarations else body

    def _add_axis(self, targets: range, stride: int, offsets: np.ndarray) -> None:
        """Tiling, and upscaling by a whole factor, take two loops."""
        count, step = len(targets), targets.step * stride
        if cycle := _as_cycle(offsets):
            period, inner, outer = cycle
            self.loops.append(Level(Count(count // period), (period * step, outer)))
            self.loops.append(Level(Count(period), (step, inner)))
        else:
            self.turns *= count
            self._add_table("0", str(count), step, offsets)

    def _add_table(self, first: str, stop: str, step: int, offsets: np.ndarray) -> None:
        index, grain = f"j{len(self._heads)}", math.gcd(*offsets.tolist())
        self._heads.append(f"for (int {index} = {first}; {index} < {stop}; {index}++)")
        self.has_tables = True
        self.target.add(index, step)
        if len(offsets) > _LONGEST_NEEDLESS_TABLE and (cycle := _as_cycle(offsets)):
            period, inner, outer = cycle
            self.source.add(f"({index} / {period})", outer)
            self.source.add(f"({index} % {period})", inner)
        else:
            table = self.unit.constant("indices", (offsets // grain).astype(np.int32))
            self.source.add(f"{table}[{index}]", grain)

    def _add_rows(self, targets: range, stride: int, offsets: np.ndarray) -> None:
        """Keeps to the rows of the call, whose pointers have already moved to those rows."""
        output, count = self.layer.output, len(targets)
        step = int(offsets[1 % count])
        is_strided = np.array_equal(offsets, np.arange(count) * step)
        reach, source_row = None, 0
        if self.piece.source is not None:
            source = self.layer.inputs[self.piece.source]
            reach, source_row = self.layer.reach(self.piece.source), source.size // source.rows
        if is_strided and count == output.rows:
            self.loops.append(Level(Count.rows_of(output), (stride, step)))
            self.target.grain = math.gcd(self.target.grain, stride, step)
            if reach and reach.stride:
                self.source.constant += reach.before * source_row
            else:
                self.source.add("first_row", step)
            return

        self._clip(targets)
        if is_strided:
            self._heads.append("if (first < stop)")
            rows = Count(1, "(stop - first)", count, count / output.rows) if count > 1 else Count(1)
            self.turns *= 1 if count > 1 else ROWS / output.rows
            self.loops.append(Level(rows, (targets.step * stride, step)))
            self.target.add("first", targets.step * stride)
            self.source.add("first", step)
        else:
            self.turns *= ROWS * count / output.rows
            self._add_table("first", "stop", targets.step * stride, offsets)
        self.target.add("first_row", -stride)
        if reach and reach.stride:
            first_needed = total(scaled("first_row", reach.stride), -reach.before)
            self.source.add(f"maximum({first_needed}, 0)", -source_row)

    def _clip(self, rows: range) -> None:
        """Declares `first` and `stop`, which count those of the piece's rows that the call covers."""

        def count_before(row: str) -> str:
            distance = total(row, rows.step - 1 - rows.start)
            return f"clamp({distance if rows.step == 1 else f'({distance}) / {rows.step}'}, 0, {len(rows)})"

        add_arithmetic(self.unit)
        first, stop = count_before("first_row"), count_before("first_row + rows")
        self._declarations = f"const int first = {first}, stop = {stop};\n"


def _as_cycle(offsets: np.ndarray) -> tuple[int, int, int] | None:
    """The period, the step within one and the step between two, if those give all the offsets."""
    count = len(offsets)
    changes = np.flatnonzero(np.diff(offsets, 2))
    period = int(changes[0]) + 2 if len(changes) else count
    inner, outer = (int(offsets[index % count]) for index in (1, period))
    turns, places = np.divmod(np.arange(count), period)
    is_cycle = count % period == 0 and np.array_equal(offsets, turns * outer + places * inner)
    return (period, inner, outer) if is_cycle else None
