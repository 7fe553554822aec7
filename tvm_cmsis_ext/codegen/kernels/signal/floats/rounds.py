"""The rounds of a float32 transform, for registers of any number of points."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import Butterflies
from tvm_cmsis_ext.layers.signal.fourier import LARGEST_FAST_RADIX
from tvm_cmsis_ext.machine.instruction import Register

POINT_BYTES = 8
_LEG_POINTERS = ("r4", "r5", "r6", "r7")


class _Loop(NamedTuple):
    turns: int
    step: int
    twiddles: int


class FloatButterflies(Butterflies):
    """Writes float rounds. A first round with a gain for each sample takes them after the samples."""

    holders: ClassVar[Sequence[str]]  # the registers for constant factors
    longest_step: ClassVar[int]  # by which an access can move its pointer

    @classmethod
    def takes(cls, radix: int, run: int) -> bool:
        return radix <= LARGEST_FAST_RADIX and run % cls.lanes == 0

    def window(self, radix: int) -> np.ndarray:
        """The gains of the samples, in the order in which the first round takes them."""
        gains = np.pad(self.layer.gains, (0, 2 * self.layer.points - self.layer.samples))
        return gains.reshape(radix, -1, 2 * self.lanes).swapaxes(0, 1)[self._first_counts(radix) > 0]

    def first_round(self, radix: int) -> np.ndarray:
        gains = self.layer.gains.tolist()
        self._hold(radix, *(gains if len(gains) == 1 else ()))
        sources = self._legs("source", self.spare, _LEG_POINTERS, radix, self.layer.points // radix)
        self._prepare_first(radix)
        for counts in self._first_loops(radix):
            legs = []
            for index, (source, count) in enumerate(zip(sources, counts, strict=True)):
                legs.append(leg := self._load_some(source, count))
                if count and len(gains) > 1:
                    weights = self._gains_of(index)
                    self._release(leg, weights)
                    self._multiply(product := self._take("leg"), leg, weights)
                    legs[-1] = product
                elif count and gains != [1]:
                    self._scale(leg, leg, gains[0])
            self._scatter(legs)
        return self._scatter_table(radix)

    def later_round(self, radix: int, span: int) -> np.ndarray:
        code, groups, places = self.code, self.layer.points // (radix * span), span // self.lanes
        self._hold(radix)
        pointers = self._legs("leg_at", self.points, _LEG_POINTERS, radix, span)
        # Each loop's turns, and the bytes by which a turn moves the legs and the table. The longer is inside.
        vector = self.lanes * POINT_BYTES
        loops = [_Loop(groups, radix * span * POINT_BYTES, 0), _Loop(places, vector, (radix - 1) * vector)]
        outer, inner = loops[:: -1 if groups > places and loops[0].step <= self.longest_step else 1]
        order = sorted(range(1, radix), key=lambda leg: leg % 2)  # the first to be loaded is stored early
        with counted(code, "sweep", outer.turns, code.register("sweeps", "r12")):
            with self._loop("butterflies", inner.turns):
                legs = {leg: self._twiddled(self._fetch(pointers[leg], inner.step)) for leg in order}
                code.add_constant(self.table, self.table, inner.twiddles - (radix - 1) * vector)
                results = self._butterfly(
                    [self._fetch(pointers[0], inner.step), *map(legs.__getitem__, range(1, radix))]
                )
                for result, pointer in zip(results, pointers, strict=True):
                    self._store(result, pointer, inner.step)
            for pointer in pointers if outer.turns > 1 else ():
                code.add_constant(pointer, pointer, outer.step - inner.turns * inner.step)
            code.add_constant(
                self.table, self.table, (outer.twiddles - inner.turns * inner.twiddles) * (outer.turns > 1)
            )
        twiddles = self.layer.twiddles(radix, span)[:, np.subtract(order, 1)]
        return twiddles.reshape(-1, self.lanes, radix - 1, 2).swapaxes(1, 2)

    @abstractmethod
    def powers(self) -> np.ndarray:
        """The mirror step, which then writes only the power of each bin, to `spare`."""

    def _butterfly(self, legs: Sequence[Register]) -> list[Register]:
        """In an odd radix, opposite results share their terms: cosines of sums, and sines of gaps."""
        radix = len(legs)
        if radix % 2 == 0:
            return super()._butterfly(legs)
        turns = range(1, radix // 2 + 1)
        sums, gaps = zip(*(self._both(legs[leg], legs[-leg]) for leg in turns), strict=True)
        total = self._sum("sum", "+", *sums) if len(sums) > 1 else sums[0]
        results = [self._sum("first", "+", legs[0], total)] * radix
        self._release(*{total}.difference(sums))
        roots = [self._roots(radix)[[turn * leg % radix for leg in turns]] for turn in turns]
        middles = [self._weighed(sums, each[:, 0], legs[0]) for each in roots]
        self._release(legs[0], *sums)
        acrosses = [self._weighed(gaps, each[:, 1]) for each in roots]
        self._release(*gaps)
        for turn, middle, across in zip(turns, middles, acrosses, strict=True):
            results[turn], results[-turn] = self._both(middle, across, ("+i", "-i"))
        return results

    def _roots(self, radix: int) -> np.ndarray:
        return self.layer.roots(range(0, self.layer.points, self.layer.points // radix))

    def _hold(self, radix: int, *gains: float) -> None:
        """Puts in registers the gains, and the factors that a butterfly of this radix needs."""
        turns = range(1, radix // 2 + 1) if radix % 2 else ()
        factors = [
            *gains,
            *self._roots(radix)[[a * b % radix for a in turns for b in turns]].ravel().tolist(),
        ]
        self.factors = {}
        for index, value in enumerate(dict.fromkeys(factors)):
            self.factors[value] = self.code.register(f"factor{index}", self.holders[index])
            self._fill(self.factors[value], int(np.float32(value).view(np.uint32)))

    def _mirrored(self, even: Register, gap: Register) -> tuple[Register, Register]:
        """A bin and its opposite, from the sum and the gap of one point and the other's conjugate."""
        front, back = self._both(even, self._twiddled(gap))
        return front, self._conjugate(back)

    @abstractmethod
    def _fill(self, holder: Register, bits: int) -> None: ...

    @abstractmethod
    def _load(self, pointer: Register, moves: bool = False) -> Register: ...

    @abstractmethod
    def _load_some(self, pointer: Register, count: int) -> Register:
        """The next `count` numbers, and then zeros."""

    @abstractmethod
    def _fetch(self, pointer: Register, step: int) -> Register:
        """Loads what `_store` will replace. Between them, they move the pointer by `step`."""

    @abstractmethod
    def _store(self, value: Register, pointer: Register, step: int) -> None:
        """Uses up the value."""

    @abstractmethod
    def _multiply(self, target: Register, value: Register, factors: Register) -> None:
        """Multiplies real parts by real ones, and imaginary by imaginary."""

    @abstractmethod
    def _scale(self, target: Register, value: Register, factor: float) -> None: ...

    @abstractmethod
    def _weighed(
        self, values: Sequence[Register], factors: np.ndarray, onto: Register | None = None
    ) -> Register:
        """A new register with the sum of `onto` and of each value times its factor."""

    def _prepare_first(self, radix: int) -> None:
        self.gains = self.code.register("window", "r2")

    def _gains_of(self, leg: int) -> Register:
        """The part of the window that meets a leg in this turn of the first round."""
        return self._load(self.gains, moves=True)

    @abstractmethod
    def _scatter(self, legs: Sequence[Register]) -> None:
        """Stores a butterfly of the first round where the table says."""

    def _scatter_table(self, radix: int) -> np.ndarray:
        return self._first_offsets(radix)
