"""Float butterflies in Helium, two points to a vector."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.signal.floats.rounds import POINT_BYTES, FloatButterflies
from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Register, at, post
from tvm_cmsis_ext.machine.overlap import aside

_FEWEST_OVERLAPPED = 4  # turns
_EARLY = 3  # instructions
_SWAPPING = [12, 8, 4, 0]  # gathers two points backwards, each with its imaginary part first


class HeliumFloatButterflies(FloatButterflies):
    isa, lanes, machines = Isa.HELIUM, 2, tuple(f"q{number}" for number in range(8))
    holders = ("r11", "r10", "r9", "r8", "r3")
    longest_step = 508
    early: Sequence[str] = ()  # the registers that a turn writes first
    sums = {"+": ["vadd.f32"], "-": ["vsub.f32"], "+i": ["vcadd.f32", 90], "-i": ["vcadd.f32", 270]}  # noqa: RUF012

    def mirror(self) -> np.ndarray:
        code, front, back = self.code, self.points, self.spare
        swapping, backwards, self.signs = self._constants("swapping", "backwards", "signs")
        self._face(front, back, POINT_BYTES)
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
        self._face(front, back, POINT_BYTES)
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
