"""Nests of counted loops that step through several buffers at once."""

import math
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tvm_cmsis_ext.layers import Tensor
from tvm_cmsis_ext.layers.tensor import strides_of
from tvm_cmsis_ext.machine.unit import ROWS, Amount


@dataclass(frozen=True)
class Count:
    """`factor`, times the C variable `variable` if there is one. That is at most `limit`."""

    factor: int
    variable: str = ""
    limit: int = 1
    share: float = 1  # of a call's rows, that the variable counts on average
    usual: float = 0  # its average, if that does not depend on the rows

    @staticmethod
    def rows_of(tensor: Tensor) -> "Count":
        return Count(1, "rows", tensor.rows) if tensor.rows > 1 else Count(1)

    @property
    def most(self) -> int:
        return self.factor * self.limit

    @classmethod
    def vectors_of(cls, tensor: Tensor) -> "Count":
        """The vectors along the last axis, in a call's rows."""
        return cls.rows_of(tensor) * (tensor.size // tensor.rows // tensor.channels)

    @property
    def amount(self) -> Amount:
        return self.factor * (self.usual or self.share * ROWS) if self.variable else self.factor

    def __mul__(self, factor: int) -> "Count":
        return replace(self, factor=self.factor * factor)

    def __str__(self) -> str:
        return scaled(self.variable, self.factor) if self.variable else str(self.factor)


@dataclass(frozen=True)
class Level:
    """One loop of a nest."""

    count: Count
    steps: tuple[int, ...]  # one for each buffer


def merged(loops: Iterable[Level]) -> list[Level]:
    """The same walk, outermost loop first, in as few loops as it takes."""
    result: list[Level] = []
    for loop in loops:
        if loop.count == Count(1):
            continue
        spans = tuple(step * loop.count.factor for step in loop.steps)
        if result and result[-1].steps == spans:
            result[-1] = Level(result[-1].count * loop.count.factor, loop.steps)
        else:
            result.append(loop)
    return result


def turns(loops: Iterable[Level]) -> Amount:
    """How often the body of a nest runs."""
    return math.prod(loop.count.amount for loop in loops)


def broadcast_loops(counts: Iterable[Count], output: Tensor, operands: Iterable[Tensor]) -> list[Level]:
    """Loops over the first axes of `output`, one for each count, that step through it and each operand."""
    strides = (_broadcast_strides(tensor.shape, len(output.shape)) for tensor in (output, *operands))
    return merged(map(Level, counts, zip(*strides, strict=True)))


def _broadcast_strides(shape: Sequence[int], rank: int) -> list[int]:
    """The strides of an operand that is broadcast to `rank` axes."""
    aligned = (1,) * (rank - len(shape)) + tuple(shape)
    return [stride * (length > 1) for stride, length in zip(strides_of(aligned), aligned, strict=True)]


def scaled(term: str, factor: int) -> str:
    return {0: "", 1: term}.get(factor, f"{term} * {factor}")


def total(*terms: str | int) -> str:
    """A C sum, without its empty terms."""
    return " + ".join(str(term) for term in terms if term).replace("+ -", "- ") or "0"


def stepped(loops: Sequence[Level], pointers: Sequence[str]) -> list[str]:
    """Where the pointers have got to inside `nested(loops, ...)`."""
    return [
        total(pointer, *(scaled(f"i{depth}", loop.steps[index]) for depth, loop in enumerate(loops)))
        for index, pointer in enumerate(pointers)
    ]


def block(head: str, body: str) -> str:
    return f"{head} {{\n{textwrap.indent(body.strip(), '    ')}\n}}\n".lstrip()


def nested(loops: Sequence[Level], body: str) -> str:
    for depth, loop in reversed(list(enumerate(loops))):
        body = block(f"for (int i{depth} = 0; i{depth} < {loop.count}; i{depth}++)", body)
    return body
