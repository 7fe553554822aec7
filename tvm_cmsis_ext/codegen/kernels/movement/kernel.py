"""Copies and fills the pieces of a movement layer."""

import math
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.loops import (
    Count,
    Loop,
    block,
    merged,
    nested,
    scaled,
    stepped,
    strides,
    total,
)
from tvm_cmsis_ext.codegen.kernels.movement.pieces import CopyingLayer, Piece, pieces_of
from tvm_cmsis_ext.codegen.kernels.movement.runs import Runs, write_runs
from tvm_cmsis_ext.codegen.kernels.tuned import TunedKernel
from tvm_cmsis_ext.codegen.unit import Unit
from tvm_cmsis_ext.layers import Pad


class Copy(TunedKernel[CopyingLayer]):
    cycles_per_value = 0.5, 1.2, 4

    def write(self, unit: Unit) -> str:
        return "".join(_PieceWriter(self, unit, piece).text() for piece in pieces_of(self.layer))


class _PieceWriter:
    """Turns each axis into strided loops, or where it has no strides into a loop over a table of offsets."""

    def __init__(self, kernel: Copy, unit: Unit, piece: Piece) -> None:
        self.layer, self.isa, self.unit, self.piece = kernel.layer, kernel.isa, unit, piece
        self.declarations = ""
        self.heads: list[str] = []  # of the blocks around the strided loops
        self.loops: list[Loop] = []
        self.starts = [0, 0]  # in the output and the source, as all pairs here
        self.terms: tuple[list[str], list[str]] = ([], [])
        self.grain = 0  # divides whatever the terms add
        output = self.layer.output
        for axis, stride in enumerate(strides(output.shape)):
            targets, offsets = piece.targets[axis], piece.offsets[axis]
            offsets = offsets if piece.source is not None else np.arange(len(targets)) * stride
            self.starts[0] += targets[0] * stride
            self.starts[1] += int(offsets[0])
            add_axis = self._add_rows if axis == output.row_axis else self._add_axis
            add_axis(targets, stride, offsets - offsets[0])

    def text(self) -> str:
        loops, itemsize = merged(self.loops), self.layer.output.itemsize
        length = 1
        if loops and loops[-1].steps == (1, 1):
            inner = loops.pop()
            length = inner.count.factor
            if inner.count.variable:
                loops.append(Loop(replace(inner.count, factor=1), (length, length)))
        steps = [step for loop in loops for step in loop.steps]
        alignment = itemsize * math.gcd(self.grain, *self.starts, *steps)
        # The longest loop goes innermost. A streaming call has only a few rows.
        longest = max(
            loops,
            key=lambda loop: loop.count.factor * min(loop.count.limit, 4),
            default=Loop(Count(1), (0, 0)),
        )
        outer = [loop for loop in loops if loop is not longest]
        fills = self.piece.source is None
        runs = Runs(
            longest.count,
            length * itemsize,
            longest.steps[0] * itemsize,
            longest.steps[1] * itemsize,
            alignment,
            fills,
        )
        offsets = [total(*terms, start) for terms, start in zip(self.terms, self.starts, strict=True)]
        target, source = map(_address, ("output", f"input{self.piece.source}"), stepped(outer, offsets))
        body = nested(
            outer, write_runs(self.unit, runs, self.isa, target, self._padding() if fills else source)
        )
        for head in reversed(self.heads):
            body = block(head, body)
        return block("", self.declarations + body) if self.declarations else body

    def _padding(self) -> str:
        assert isinstance(self.layer, Pad)
        word = np.full(4, self.layer.value, self.layer.output.dtype).view("<u4")[0]
        return f"0x{word:08X}u"

    def _add_axis(self, targets: range, stride: int, offsets: np.ndarray) -> None:
        """Tiling and upscaling by a whole factor take two loops."""
        count, step = len(targets), targets.step * stride
        for period in (n for n in range(count, 0, -1) if count % n == 0):
            inner, outer = (int(offsets[index]) if index < count else 0 for index in (1, period))
            if np.array_equal(
                offsets, (np.arange(count // period)[:, None] * outer + np.arange(period) * inner).ravel()
            ):
                self.loops += [
                    Loop(Count(count // period), (period * step, outer)),
                    Loop(Count(period), (step, inner)),
                ]
                return
        self._add_table("0", str(count), step, offsets)

    def _add_table(self, first: str, stop: str, step: int, offsets: np.ndarray) -> None:
        index = f"j{len(self.heads)}"
        self.heads.append(f"for (int {index} = {first}; {index} < {stop}; {index}++)")
        self.terms[0].append(scaled(index, step))
        self.terms[1].append(f"{self.unit.constant('offsets', offsets.astype(np.int32))}[{index}]")
        self.grain = math.gcd(self.grain, step, *offsets.tolist())

    def _add_rows(self, targets: range, stride: int, offsets: np.ndarray) -> None:
        """Clips the piece to the rows of the call, and allows for where the pointers of the call point."""
        layer, source, count = self.layer, self.piece.source, len(targets)
        step = int(offsets[1]) if count > 1 else 0
        is_strided = np.array_equal(offsets, np.arange(count) * step)
        reach = None if source is None else layer.reach(source)
        source_row = 0 if source is None else layer.inputs[source].size // layer.inputs[source].rows
        self.grain = math.gcd(self.grain, stride, step, source_row if reach and reach.stride else 0)
        if is_strided and count == layer.output.rows:
            self.loops.append(Loop(Count.rows_of(layer.output), (stride, step)))
            if reach and reach.stride:
                self.starts[1] += reach.before * source_row
            else:
                self.terms[1].append(scaled("first_row", step))
            return

        def index_of(row: str) -> str:
            shifted = total(row, targets.step - 1 - targets.start)
            return f"clamp({shifted if targets.step == 1 else f'({shifted}) / {targets.step}'}, 0, {count})"

        add_arithmetic(self.unit)
        self.declarations = (
            f"const int first = {index_of('first_row')}, stop = {index_of('first_row + rows')};\n"
        )
        self.terms[0].append("-" + scaled("first_row", stride))
        if reach and reach.stride:
            self.terms[1].append(
                "-"
                + scaled(f"maximum({total(scaled('first_row', reach.stride), -reach.before)}, 0)", source_row)
            )
        if not is_strided:
            self._add_table("first", "stop", targets.step * stride, offsets)
            return
        self.heads.append("if (first < stop)")
        self.loops.append(
            Loop(Count(1, "(stop - first)", count) if count > 1 else Count(1), (targets.step * stride, step))
        )
        self.terms[0].insert(0, scaled("first", targets.step * stride))
        self.terms[1].insert(0, scaled("first", step))


def _address(pointer: str, offset: str) -> str:
    """The offset is summed first, as its parts alone may leave the buffer."""
    offset = offset.removeprefix("0 + ")
    return pointer if offset == "0" else f"{pointer} + {offset if offset.isdigit() else f'({offset})'}"
