"""Butterflies in float32: on the FPU one point at a time, and in Helium two."""

from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import Butterflies
from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.layers.signal.fourier import LARGEST_FAST_RADIX
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at, post
from tvm_cmsis_ext.machine.overlap import aside

POINT_BYTES = 8
_FEWEST_OVERLAPPED = 4  # turns
_EARLY = 3  # instructions
_SWAPPING = [12, 8, 4, 0]  # gathers two points backwards, each with its imaginary part first
_LEG_POINTERS = ("r4", "r5", "r6", "r7")


class _Loop(NamedTuple):
    turns: int
    step: int
    twiddles: int


class FloatButterflies(Butterflies):
    """The rounds. A first round with a gain for each sample takes them after the samples."""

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
        """Part by part."""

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


class FpuButterflies(FloatButterflies):
    """A point is two neighbouring registers, and goes by the first. It rounds exactly as the C does."""

    isa, lanes, machines = Isa.DSP, 1, tuple(f"s{number}" for number in range(0, 26, 2))
    holders = tuple(f"s{number}" for number in range(26, 32))
    longest_step = POINT_BYTES

    def mirror(self) -> np.ndarray:
        """The middle bin is its own opposite, and keeps what is stored last."""
        code, front, back = self.code, self.points, self.spare
        self._face(front, back, POINT_BYTES)
        with self._loop("bins", self.layer.points // 2):
            near, far = self._mirrored(*self._both(self._load(front), self._load(back), ("+*", "-*")))
            code.vstmia(Past(front), self._parts(near))
            code.place(code.new_label("ordered"))
            code.vstmia(back, self._parts(far))
            code.sub(back, back, POINT_BYTES)
        return self.layer.mirror_twiddles

    def powers(self) -> np.ndarray:
        """Two bins a turn, where they pair up, fill the stalls of each other's long chain."""
        code, front, low, bins = self.code, self.points, self.spare, self.layer.points // 2
        (back, high), together = code.registers(back="r3", high="r12"), 2 - bins % 2
        self._face(front, back, POINT_BYTES)
        self._face(low, high, 4)
        with self._loop("bins", bins // together):
            halves = []
            for step in range(together):
                for index, part in enumerate(self._parts(far := self._take("far"))):
                    code.vldr(part, at(back, 4 * index - step * POINT_BYTES))
                halves.append(self._both(self._load(front, moves=True), far, ("+*", "-*")))
            halves = [[even, self._twiddled(gap)] for even, gap in halves]
            values = [value for even, odd in halves for value in self._both(even, odd)]
            for value in values:
                self._multiply(value, value, value)
            for value in values:
                code.vadd_f32(value, *self._parts(value))
            for step in range(together):
                code.vstr(values[2 * step], at(low, 4 * step))
                code.vstr(values[2 * step + 1], at(high, -4 * step))
            for pointer, size in ((low, 4), (high, -4), (back, -POINT_BYTES)):
                code.add_constant(pointer, pointer, size * together)
        return self.layer.mirror_twiddles

    def _face(self, front: Register, back: Register, size: int) -> None:
        """From bin 0 in `front`, points the two at bin 1 and at its opposite."""
        self.code.add_constant(back, front, (self.layer.points - 1) * size)
        self.code.add(front, front, size)

    def _parts(self, value: Register) -> list[Register]:
        return [value, self.code.register(f"{value}_im", f"s{int(value.machine[1:]) + 1}")]

    def _sum(self, name: str, kind: str, a: Register, b: Register) -> Register:
        """Beside the usual kinds, `+*` and `-*` take the conjugate of `b`."""
        result, terms = self._take(name), self._parts(b)[:: -1 if "i" in kind else 1]
        signs = {"+": "++", "-": "--", "+i": "-+", "-i": "+-", "+*": "+-", "-*": "-+"}[kind]
        for sign, *operands in zip(signs, self._parts(result), self._parts(a), terms, strict=True):
            self.code.emit("vadd.f32" if sign == "+" else "vsub.f32", *operands)
        return result

    def _twiddled(self, value: Register) -> Register:
        twiddle, terms = self._load(self.table, moves=True), [self._take("term"), self._take("term")]
        for term, part in zip(terms, self._parts(value), strict=True):
            self._by_one(term, twiddle, part)
        self._release(value, twiddle)
        product = self._sum("product", "+i", *terms)
        self._release(*terms)
        return product

    def _conjugate(self, value: Register) -> Register:
        self.code.vneg_f32(imaginary := self._parts(value)[1], imaginary)
        return value

    def _fill(self, holder: Register, bits: int) -> None:
        self.code.load_constant(word := self.code.register("word", "r12"), bits)
        self.code.vmov(holder, word)

    def _load(self, pointer: Register, moves: bool = False) -> Register:
        self._access("vld", self._parts(value := self._take("point")), pointer, moves)
        return value

    def _load_some(self, pointer: Register, count: int) -> Register:
        if count == 2:
            return self._load(pointer, moves=True)
        parts = self._parts(value := self._take("point"))
        for part in parts[:count]:
            self.code.vldr(part, at(pointer))
        for part in parts[count:]:
            self._fill(part, 0)
        return value

    def _fetch(self, pointer: Register, step: int) -> Register:
        return self._load(pointer)

    def _store(self, value: Register, pointer: Register, step: int) -> None:
        self._access("vst", self._parts(value), pointer, True)
        self._release(value)

    def _access(self, stem: str, parts: Sequence[Register], pointer: Register, moves: bool) -> None:
        self.code.emit(f"{stem}mia", Past(pointer) if moves else pointer, parts)

    def _multiply(self, target: Register, value: Register, factors: Register) -> None:
        for operands in zip(*map(self._parts, (target, value, factors)), strict=True):
            self.code.vmul_f32(*operands)

    def _by_one(self, target: Register, value: Register, factor: Register) -> None:
        for result, part in zip(self._parts(target), self._parts(value), strict=True):
            self.code.vmul_f32(result, part, factor)

    def _scale(self, target: Register, value: Register, factor: float) -> None:
        self._by_one(target, value, self.factors[factor])

    def _weighed(
        self, values: Sequence[Register], factors: np.ndarray, onto: Register | None = None
    ) -> Register:
        total = onto
        for value, factor in zip(values, factors.tolist(), strict=True):
            self._scale(term := self._take("term"), value, factor)
            earlier, total = total, self._sum("sum", "+", total, term) if total else term
            self._release(*{earlier, term} - {None, onto, total})  # type: ignore[arg-type]
        assert total
        return total

    def _scatter(self, legs: Sequence[Register]) -> None:
        code, target, results = self.code, self.code.register("target", "r8"), self._butterfly(legs)
        size = self._first_offsets(len(results)).itemsize
        code.emit("ldrh" if size == 2 else "ldr", target, post(self.table, size))
        code.add(target, target, self.points)
        for result in results:
            self._store(result, target, POINT_BYTES)


class PairingFpuButterflies(FpuButterflies):
    """For a core that issues two loads at once, but a list alone. A pointer moves once, as a turn ends."""

    @cached_property
    def cursors(self) -> Counter[Register]:
        """How far each pointer has yet to move."""
        return Counter()

    @contextmanager
    def _loop(self, stem: str, turns: int) -> Iterator[None]:
        with super()._loop(stem, turns):
            yield
            for pointer, offset in self.cursors.items():
                self.code.add_constant(pointer, pointer, offset)
            self.cursors.clear()

    def _access(self, stem: str, parts: Sequence[Register], pointer: Register, moves: bool) -> None:
        offset = self.cursors[pointer]
        for index, part in enumerate(parts):
            self.code.emit(f"{stem}r", part, at(pointer, offset + 4 * index))
        self.cursors[pointer] += POINT_BYTES * moves


class HeliumFloatButterflies(FloatButterflies):
    isa, lanes, machines = Isa.HELIUM, 2, tuple(f"q{number}" for number in range(8))
    holders = ("r11", "r10", "r9", "r8", "r3")
    longest_step = 508
    early: Sequence[str] = ()  # the registers that a turn writes first
    sums = {"+": ["vadd.f32"], "-": ["vsub.f32"], "+i": ["vcadd.f32", 90], "-i": ["vcadd.f32", 270]}  # noqa: RUF012

    def mirror(self) -> np.ndarray:
        code, front, back = self.code, self.points, self.spare
        swapping, backwards, self.signs = self._constants("swapping", "backwards", "signs")
        self._face(front, back)
        with looped(code, "bins", self.layer.points // 2 // self.lanes):
            near, far = self._mirrored(*self._with_opposites(front, back, swapping))
            self._store(near, front, 16)
            code.vstrw_32(far, at(back, backwards))
            code.sub(back, back, 16)
        return self._table(_SWAPPING, [8, 12, 0, 4], [0, 1 << 31] * 2, twiddles=self.layer.mirror_twiddles)

    def powers(self) -> np.ndarray:
        """With one share conjugated, a sum holds the real part of a bin and the imaginary part of its
        opposite, and the gap holds the other two. So a vector of powers takes no sum across lanes."""
        code, front, back = self.code, self.points, self.code.register("back", "r3")
        swapping, places, steps = self._constants("swapping", "places", "steps")
        self._face(front, back)
        with self._loop("bins", self.layer.points // 2 // self.lanes):
            even, gap = self._with_opposites(front, back, swapping)
            code.sub(back, back, 16)
            crossed, others = self._both(even, self._twiddled(gap, conjugates=True))
            code.vrev64_32(swapped := self._take("swapped"), others)
            self._multiply(crossed, crossed, crossed)
            code.vfma_f32(crossed, swapped, swapped)
            code.vstrw_32(crossed, at(self.spare, places, "uxtw #2"))
            code.vadd_i32(places, places, steps)
        last, conjugates = self.layer.points - 1, self.layer.mirror_twiddles * np.array([1, -1], np.float32)
        return self._table(_SWAPPING, [1, last, 2, last - 1], [2, -2] * 2, twiddles=conjugates)

    def _constants(self, *names: str) -> list[Register]:
        """The vectors that a `_table` starts with."""
        vectors = list(map(self._take, names))
        for vector in vectors:
            self.code.vldrw_u32(vector, post(self.table, 16))
        return vectors

    @staticmethod
    def _table(*vectors: list[int], twiddles: np.ndarray) -> np.ndarray:
        return np.append(np.ravel(vectors).astype(np.uint32), twiddles.view(np.uint32))

    def _face(self, front: Register, back: Register) -> None:
        """From bin 0 in `front`, points the two at bins 1 and 2 and at their opposites."""
        self.code.add_constant(back, front, (self.layer.points - self.lanes) * POINT_BYTES)
        self.code.add(front, front, POINT_BYTES)

    def _with_opposites(self, front: Register, back: Register, swapping: Register) -> list[Register]:
        """Two points plus and less their opposites' conjugates: -i times those, with their parts swapped."""
        self.code.vldrw_u32(far := self._take("far"), at(back, swapping))
        return self._both(self._fetch(front, 16), far, ("-i", "+i"))

    @contextmanager
    def _loop(self, stem: str, turns: int) -> Iterator[None]:
        """A turn starts with two loads and ends with stores, and nothing is multiplied meanwhile. So those
        loads and their product go among the end of the turn before, in registers that it avoids."""
        code = self.code
        if turns < _FEWEST_OVERLAPPED:
            with looped(code, stem, turns):
                yield
            return
        with aside(code) as lines:
            self.early = list(self.free)[:_EARLY]
            yield
        start, rest = lines[:_EARLY], lines[_EARLY:]
        code.lines += start
        with looped(code, stem, turns - 1):
            code.lines += [*rest, *start]
        with code.reorderable():
            code.lines += rest

    def _release(self, *registers: Register) -> None:
        super()._release(*registers)
        self.free = deque(sorted(self.free, key=self.early.__contains__))

    def _twiddled(self, value: Register, conjugates: bool = False) -> Register:
        """If it `conjugates` the product, the table holds the twiddles' conjugates."""
        twiddle, product = self._load(self.table, moves=True), self._take("product")
        self.code.vcmul_f32(product, value, twiddle, 0)
        self.code.vcmla_f32(product, value, twiddle, 270 if conjugates else 90)
        self._release(value, twiddle)
        return product

    def _conjugate(self, value: Register) -> Register:
        self.code.veor(value, value, self.signs)
        return value

    def _fill(self, holder: Register, bits: int) -> None:
        self.code.load_constant(holder, bits)

    def _load(self, pointer: Register, moves: bool = False) -> Register:
        self.code.vldrw_u32(value := self._take("pair"), post(pointer, 16) if moves else at(pointer))
        return value

    def _load_some(self, pointer: Register, count: int) -> Register:
        if count == 2 * self.lanes:
            return self._load(pointer, moves=True)
        code, value = self.code, self._take("pair")
        if count:
            code.mov(present := code.register("present", "r12"), count)
            code.vctp_32(present)
            code.vpst()
            code.vldrwt_u32(value, at(pointer))
        else:
            code.vmov_i32(value, 0)
        return value

    def _fetch(self, pointer: Register, step: int) -> Register:
        self.code.vldrw_u32(value := self._take("leg"), post(pointer, step))
        return value

    def _store(self, value: Register, pointer: Register, step: int) -> None:
        self.code.vstrw_32(value, at(pointer, -step))
        self._release(value)

    def _multiply(self, target: Register, value: Register, factors: Register) -> None:
        self.code.vmul_f32(target, value, factors)

    def _scale(self, target: Register, value: Register, factor: float) -> None:
        self._multiply(target, value, self.factors[factor])

    def _weighed(
        self, values: Sequence[Register], factors: np.ndarray, onto: Register | None = None
    ) -> Register:
        total, terms = self._take("sum"), list(zip(values, factors.tolist(), strict=True))
        if onto:
            self.code.vmov(total, onto)
        else:
            self._scale(total, *terms.pop(0))
        for value, factor in terms:
            self.code.vfma_f32(total, value, self.factors[factor])
        return total

    @cached_property
    def _reflection(self) -> int | None:
        """The sum of two places whose gains are alike, if the window is as symmetric as float32 makes one."""
        gains, size = self.layer.gains, 2 * self.layer.points
        later, bound = np.arange(size // 2, size), 2.0**-21 * abs(gains).max()
        sums = (size, size - 1) if len(gains) == size else ()
        return next((each for each in sums if abs(gains[later] - gains[each - later]).max() <= bound), None)

    def window(self, radix: int) -> np.ndarray:
        """Half of a symmetric window is enough, and takes half the fetches from flash."""
        return self.layer.gains[: self.layer.points + 1] if self._reflection else super().window(radix)

    def _prepare_first(self, radix: int) -> None:
        """An even count of butterflies makes the radix even too, so its pointers leave a holder free."""
        super()._prepare_first(radix)
        code, apart = self.code, 2 * self.layer.points // radix
        self.targets = self._legs("target", self.points, ("r8", "r9", "r10"), radix, 1)
        if self._reflection:
            self.windows = [self.gains, *code.numbered("window", ("r7", "r11", "r12")[: radix - 1])]
            code.mov(start := code.register("start", "r12"), 12)
            self.backwards = self._take("backwards")
            code.vddup_u32(self.backwards, start, 4)
            for leg in range(1, radix):
                first = leg * apart if 2 * leg < radix else self._reflection - leg * apart - 3
                code.add_constant(self.windows[leg], self.gains, 4 * first)

    def _gains_of(self, leg: int) -> Register:
        if not self._reflection:
            return super()._gains_of(leg)
        if 2 * leg < len(self.windows):
            return self._load(self.windows[leg], moves=True)
        self.code.vldrw_u32(gains := self._take("gains"), at(self.windows[leg], self.backwards))
        self.code.sub(self.windows[leg], self.windows[leg], 16)
        return gains

    def _both(self, a: Register, b: Register, kinds: Sequence[str] = ("+", "-")) -> list[Register]:
        """The second result may take the place of `a`, though `vcadd` forbids that of `b`."""
        first = self._sum("sum", kinds[0], a, b)
        self._release(a)
        second = self._sum("gap", kinds[1], a, b)
        self._release(b)
        return [first, second]

    def _scatter(self, legs: Sequence[Register]) -> None:
        offsets, size = self._take("offsets"), self._first_offsets(len(legs)).itemsize
        self.code.emit("vldrh.u32" if size == 2 else "vldrw.u32", offsets, post(self.table, 4 * size))
        for result, target in zip(results := self._butterfly(legs), self.targets, strict=True):
            self.code.vstrw_32(result, at(target, offsets))
        self._release(*results, offsets)

    def _scatter_table(self, radix: int) -> np.ndarray:
        offsets = self._first_offsets(radix)
        return np.stack([offsets, offsets + 4], axis=1)
