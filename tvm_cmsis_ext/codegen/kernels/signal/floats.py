"""Butterflies in float32: on the FPU one point at a time, and in Helium two."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import Butterflies
from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.layers.signal.fourier import LARGEST_FAST_RADIX
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at, post

POINT_BYTES = 8
_LEG_POINTERS = ("r4", "r5", "r6", "r7")


class FloatButterflies(Butterflies):
    """The rounds. A first round with a gain for each sample takes them after the samples."""

    holders: ClassVar[Sequence[str]]  # the registers for constant factors

    @classmethod
    def takes(cls, radix: int, run: int) -> bool:
        return radix <= LARGEST_FAST_RADIX and run % cls.lanes == 0

    def window(self, radix: int) -> np.ndarray:
        """The gains of the samples, in the order in which the first round takes them."""
        gains = np.pad(self.layer.gains, (0, 2 * self.layer.points - self.layer.samples))
        return gains.reshape(radix, -1, 2 * self.lanes).swapaxes(0, 1)[self._first_counts(radix) > 0]

    def first_round(self, radix: int) -> np.ndarray:
        code, gains = self.code, self.layer.gains.tolist()
        window = code.register("window", "r2")
        self._hold(radix, *(gains if len(gains) == 1 else ()))
        sources = self._legs("source", self.spare, _LEG_POINTERS, radix, self.layer.points // radix)
        self._prepare_scatter(radix)
        for counts in self._first_loops(radix):
            legs = [self._load_some(source, count) for source, count in zip(sources, counts, strict=True)]
            for leg in (leg for leg, count in zip(legs, counts, strict=True) if count):
                if len(gains) > 1:
                    self._multiply(leg, leg, weights := self._load(window, moves=True))
                    self._release(weights)
                elif gains != [1]:
                    self._scale(leg, leg, gains[0])
            self._scatter(self._butterfly(legs))
        return self._scatter_table(radix)

    def later_round(self, radix: int, span: int) -> np.ndarray:
        code, groups = self.code, self.layer.points // (radix * span)
        self._hold(radix)
        pointers = self._legs("leg_at", self.points, _LEG_POINTERS, radix, span)
        code.mov(self.spare, self.table)
        with counted(code, "group", groups, code.register("groups", "r12")):
            with looped(code, "butterflies", span // self.lanes):
                legs = [self._load(pointers[0]), *(self._twiddled(self._load(each)) for each in pointers[1:])]
                for result, pointer in zip(self._butterfly(legs), pointers, strict=True):
                    self._store(result, pointer)
            code.mov(self.table, self.spare)
            for pointer in pointers if groups > 1 else ():
                code.add_constant(pointer, pointer, (radix - 1) * span * POINT_BYTES)
        return self.layer.twiddles(radix, span).reshape(-1, self.lanes, radix - 1, 2).swapaxes(1, 2)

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

    def _halves(self, near: Register, far: Register) -> tuple[Register, Register]:
        """The shares that the even and the odd samples have in a bin and its opposite."""
        even, gap = self._both(near, self._conjugate(far))
        return even, self._twiddled(gap)

    def _mirrored(self, near: Register, far: Register) -> tuple[Register, Register]:
        front, back = self._both(*self._halves(near, far))
        return front, self._conjugate(back)

    @abstractmethod
    def _fill(self, holder: Register, bits: int) -> None: ...

    @abstractmethod
    def _load(self, pointer: Register, moves: bool = False) -> Register: ...

    @abstractmethod
    def _load_some(self, pointer: Register, count: int) -> Register:
        """The next `count` numbers, and then zeros."""

    @abstractmethod
    def _store(self, value: Register, pointer: Register) -> None:
        """Uses up the value, and moves the pointer on."""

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

    def _prepare_scatter(self, radix: int) -> None:
        pass

    @abstractmethod
    def _scatter(self, results: Sequence[Register]) -> None:
        """Stores a butterfly of the first round where the table says."""

    def _scatter_table(self, radix: int) -> np.ndarray:
        return self._first_offsets(radix)


class FpuButterflies(FloatButterflies):
    """A point is two neighbouring registers, and goes by the first. It rounds exactly as the C does."""

    isa, lanes, machines = Isa.DSP, 1, tuple(f"s{number}" for number in range(0, 26, 2))
    holders = tuple(f"s{number}" for number in range(26, 32))

    def mirror(self) -> np.ndarray:
        code, front, back = self.code, self.points, self.spare
        self._face(front, back, POINT_BYTES)
        with counted(code, "bins", self.layer.points // 2):
            with code.reorderable():
                near, far = self._mirrored(self._load(front), self._load(back))
                self._store(near, front)
            code.comment("The middle bin is its own opposite, and keeps what is stored last.")
            code.vstmia(back, self._parts(far))
            code.sub(back, back, POINT_BYTES)
        return self.layer.mirror_twiddles

    def powers(self) -> np.ndarray:
        code, front, low = self.code, self.points, self.spare
        back, high = code.registers(back="r3", high="r12")
        self._face(front, back, POINT_BYTES)
        self._face(low, high, 4)
        with looped(code, "bins", self.layer.points // 2):
            bins = self._both(*self._halves(self._load(front, moves=True), self._load(back)))
            for value, target, step in zip(bins, (low, high), (4, -4), strict=True):
                self._multiply(value, value, value)
                code.vadd_f32(value, *self._parts(value))
                code.vstr(value, at(target))
                code.add_constant(target, target, step)
            code.sub(back, back, POINT_BYTES)
        return self.layer.mirror_twiddles

    def _face(self, front: Register, back: Register, size: int) -> None:
        """From bin 0 in `front`, points the two at bin 1 and at its opposite."""
        self.code.add_constant(back, front, (self.layer.points - 1) * size)
        self.code.add(front, front, size)

    def _parts(self, value: Register) -> list[Register]:
        return [value, self.code.register(f"{value}_im", f"s{int(value.machine[1:]) + 1}")]

    def _sum(self, name: str, kind: str, a: Register, b: Register) -> Register:
        result, terms = self._take(name), self._parts(b)[:: -1 if "i" in kind else 1]
        signs = {"+": "++", "-": "--", "+i": "-+", "-i": "+-"}[kind]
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

    def _store(self, value: Register, pointer: Register) -> None:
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

    def _scatter(self, results: Sequence[Register]) -> None:
        code, target = self.code, self.code.register("target", "r8")
        size = self._first_offsets(len(results)).itemsize
        code.emit("ldrh" if size == 2 else "ldr", target, post(self.table, size))
        code.add(target, target, self.points)
        for result in results:
            self._store(result, target)


class PairingFpuButterflies(FpuButterflies):
    """For a core that issues a load or a store beside an operation, but a list of them alone."""

    def _access(self, stem: str, parts: Sequence[Register], pointer: Register, moves: bool) -> None:
        for index, part in enumerate(parts):
            self.code.emit(f"{stem}r", part, at(pointer, 4 * index))
        if moves:
            self.code.add(pointer, pointer, POINT_BYTES)


class HeliumFloatButterflies(FloatButterflies):
    isa, lanes, machines = Isa.HELIUM, 2, tuple(f"q{number}" for number in range(8))
    holders = ("r11", "r10", "r9", "r8", "r3")
    sums = {"+": ["vadd.f32"], "-": ["vsub.f32"], "+i": ["vcadd.f32", 90], "-i": ["vcadd.f32", 270]}  # noqa: RUF012

    def mirror(self) -> np.ndarray:
        code, front, back = self.code, self.points, self.spare
        backwards = self._face(front, back)
        with looped(code, "bins", self.layer.points // 2 // self.lanes):
            near, far = self._mirrored(self._load(front), self._gathered(back, backwards))
            self._store(near, front)
            code.vstrw_32(far, at(back, backwards))
            code.sub(back, back, 16)
        return self._after([0, 1 << 31] * 2, [8, 12, 0, 4])

    def powers(self) -> np.ndarray:
        """With one share conjugated, a sum holds the real part of a bin and the imaginary part of its
        opposite, and the gap holds the other two. So a vector of powers takes no sum across lanes."""
        code, front, back, last = (
            self.code,
            self.points,
            self.code.register("back", "r3"),
            self.layer.points - 1,
        )
        backwards, places, steps = (
            self._face(front, back),
            *(self._load(self.table, moves=True) for _ in "ps"),
        )
        with looped(code, "bins", self.layer.points // 2 // self.lanes):
            even, odd = self._halves(self._load(front, moves=True), self._gathered(back, backwards))
            crossed, others = self._both(even, self._conjugate(odd))
            code.vrev64_32(swapped := self._take("swapped"), others)
            self._multiply(crossed, crossed, crossed)
            code.vfma_f32(crossed, swapped, swapped)
            code.vstrw_32(crossed, at(self.spare, places, "uxtw #2"))
            code.vadd_i32(places, places, steps)
            code.sub(back, back, 16)
        return self._after([0, 1 << 31] * 2, [8, 12, 0, 4], [1, last, 2, last - 1], [2, -2] * 2)

    def _after(self, *vectors: list[int]) -> np.ndarray:
        """The mirror step's table: these words, and then the bits of its twiddles."""
        return np.append(np.ravel(vectors).astype(np.uint32), self.layer.mirror_twiddles.view(np.uint32))

    def _face(self, front: Register, back: Register) -> Register:
        """Points the two at bins 1 and 2 and at their opposites. Gives the offsets that reverse those."""
        self.code.add_constant(back, front, (self.layer.points - self.lanes) * POINT_BYTES)
        self.code.add(front, front, POINT_BYTES)
        self.signs = self._load(self.table, moves=True)
        return self._load(self.table, moves=True)

    def _gathered(self, pointer: Register, offsets: Register) -> Register:
        self.code.vldrw_u32(value := self._take("far"), at(pointer, offsets))
        return value

    def _twiddled(self, value: Register) -> Register:
        twiddle, product = self._load(self.table, moves=True), self._take("product")
        self.code.vcmul_f32(product, value, twiddle, 0)
        self.code.vcmla_f32(product, value, twiddle, 90)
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

    def _store(self, value: Register, pointer: Register) -> None:
        self.code.vstrw_32(value, post(pointer, 16))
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

    def _prepare_scatter(self, radix: int) -> None:
        """An even count of butterflies makes the radix even too, so its pointers leave a holder free."""
        self.targets = self._legs("target", self.points, ("r8", "r9", "r10"), radix, 1)

    def _scatter(self, results: Sequence[Register]) -> None:
        offsets, size = self._take("offsets"), self._first_offsets(len(results)).itemsize
        self.code.emit("vldrh.u32" if size == 2 else "vldrw.u32", offsets, post(self.table, 4 * size))
        for result, target in zip(results, self.targets, strict=True):
            self.code.vstrw_32(result, at(target, offsets))
        self._release(*results, offsets)

    def _scatter_table(self, radix: int) -> np.ndarray:
        offsets = self._first_offsets(radix)
        return np.stack([offsets, offsets + 4], axis=1)
