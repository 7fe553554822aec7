"""The steps of a Fourier transform in assembly, on registers of complex points."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.codegen.writers.literals import c_type
from tvm_cmsis_ext.layers.signal.fourier import Fourier
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Operand, Register

POINT_BYTES = 4  # in int16
ONE = 32767  # as a fraction


class Butterflies(ABC):
    """Writes one routine. Each of its three steps returns the table that the routine then takes last."""

    isa: ClassVar[Isa]
    lanes: ClassVar[int]  # the points in a register
    machines: ClassVar[Sequence[str]]  # the registers for points
    # The mnemonic and last operands of a + b, a - b, a + ib, a - ib, (a + b) / 2 and (a - b) / 2.
    sums: ClassVar[dict[str, Sequence[Operand]]]

    def __init__(self, layer: Fourier, stem: str, summary: str, *others: str) -> None:
        """The routine takes the points, any `others`, which are C declarations of pointers, and the table."""
        parameters = f"{c_type(layer.input.dtype)} *points", *others, "const void *table"
        code = self.code = Routine(stem, self.isa, parameters, summary)
        self.layer, self.points = layer, code.register("points", "r0")
        self.table, self.spare = code.numbered("pointer", (f"r{len(others) + 1}", "r1" if others else "r2"))
        self.free = deque(self.machines)

    @classmethod
    def takes(cls, radix: int, run: int) -> bool:
        """Whether it can write a step of this radix, in which `run` neighbouring points take the same way."""
        return True

    @abstractmethod
    def first_round(self, radix: int) -> np.ndarray:
        """Reads the samples in their own order from `spare`, and writes each butterfly to its place."""

    @abstractmethod
    def later_round(self, radix: int, span: int) -> np.ndarray: ...

    @abstractmethod
    def mirror(self) -> np.ndarray: ...

    @abstractmethod
    def _twiddled(self, value: Register) -> Register:
        """The product of `value`, which is used up, and the table's next entry."""

    @abstractmethod
    def _conjugate(self, value: Register) -> Register: ...

    def _take(self, name: str) -> Register:
        return self.code.register(name, self.free.popleft())

    def _release(self, *registers: Register) -> None:
        self.free.extend(register.machine for register in registers)

    def _sum(self, name: str, kind: str, a: Register, b: Register) -> Register:
        mnemonic, *more = self.sums[kind]
        self.code.emit(str(mnemonic), result := self._take(name), a, b, *more)
        return result

    def _both(self, a: Register, b: Register, kinds: Sequence[str] = ("+", "-")) -> list[Register]:
        results = [self._sum(name, kind, a, b) for name, kind in zip(("sum", "gap"), kinds, strict=True)]
        self._release(a, b)
        return results

    def _butterfly(self, legs: Sequence[Register]) -> list[Register]:
        if len(legs) == 2:
            return self._both(legs[0], legs[1])
        (even, middle), (odd, across) = self._both(legs[0], legs[2]), self._both(legs[1], legs[3])
        first, third = self._both(even, odd)
        second, fourth = self._both(middle, across, ("+i", "-i") if self.layer.is_inverse else ("-i", "+i"))
        return [first, second, third, fourth]

    def _legs(
        self, stem: str, first: Register, machines: Sequence[str], radix: int, apart: int
    ) -> list[Register]:
        """A pointer for each leg of a butterfly, `apart` points from one to the next."""
        pointers = [first, *self.code.numbered(stem, machines[: radix - 1])]
        for leg in range(1, radix):
            self.code.add_constant(pointers[leg], first, leg * apart * 2 * self.layer.input.itemsize)
        return pointers

    def _face(self, front: Register, back: Register, size: int) -> None:
        """From bin 0 in `front`, points the two at the next bins, of `size` bytes, and at their opposites."""
        self.code.add_constant(back, front, (self.layer.points - self.lanes) * size)
        self.code.add(front, front, size)

    def _loop(self, stem: str, turns: int) -> AbstractContextManager[None]:
        return looped(self.code, stem, turns)

    def _first_counts(self, radix: int) -> np.ndarray:
        """How many samples each leg has, in each turn of the first round. The rest is padding."""
        starts = np.arange(0, 2 * self.layer.points, 2 * self.lanes).reshape(radix, -1).T
        return (self.layer.samples - starts).clip(0, 2 * self.lanes)

    def _first_loops(self, radix: int) -> Iterator[Sequence[int]]:
        """Opens a loop for each run of turns with the same `_first_counts`, and yields those inside it."""
        for counts, turns in itertools.groupby(self._first_counts(radix).tolist()):
            with self._loop("butterflies", len(list(turns))):
                yield counts

    def _first_offsets(self, radix: int) -> np.ndarray:
        """Where each butterfly of the first round stores its results, in bytes."""
        offsets = 2 * self.layer.input.itemsize * self.layer.places[: self.layer.points // radix]
        return offsets.astype(np.uint16 if offsets.max() < 2**16 else np.uint32)


class IntegerButterflies(Butterflies):
    """Steps in int16, for powers of two. Each divides by its radix, so that its sums stay in range."""

    @abstractmethod
    def _share(self, value: Register) -> Register:
        """Divides a register of points by the radix, in place."""

    @abstractmethod
    def _merged(self, real: Register, imaginary: Register) -> Register:
        """The real parts of one, with the imaginary parts of the other. Both are used up."""

    def _mirrored(self, near: Register, far: Register) -> tuple[Register, Register]:
        even, gap = self._both(self._share(near), self._share(self._conjugate(far)))
        odd = self._wrapping_twiddled(gap)
        if self.layer.is_inverse:
            front, back = self._both(even, odd)
            return front, self._conjugate(back)
        front = self._sum("near", "+/2", even, odd)
        real, imaginary = self._sum("far", "-/2", even, odd), self._sum("far", "-/2", odd, even)
        self._release(even, odd)
        return front, self._merged(real, imaginary)

    def _wrapping_twiddled(self, value: Register) -> Register:
        """A value times the table's next entry, where the product may overflow and must then wrap."""
        return self._twiddled(value)
