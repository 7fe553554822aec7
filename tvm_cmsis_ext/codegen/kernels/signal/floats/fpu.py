"""Float butterflies on the FPU, one point at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from tvm_cmsis_ext.codegen.kernels.signal.floats.rounds import POINT_BYTES, FloatButterflies
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Past, Register, at, post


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
            code.place(code.new_label("opposite"))  # the scheduler moves nothing across a label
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
    """For a core that issues two loads at once but a list alone, and fuses a product with a sum for nothing.

    A pointer moves once, as a turn ends.
    """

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

    def _twiddled(self, value: Register) -> Register:
        if self.layer.follows_tflm:
            return super()._twiddled(value)
        twiddle, (real, imaginary) = self._load(self.table, moves=True), self._parts(value)
        self._by_one(product := self._take("product"), twiddle, real)
        (cosine, sine), totals = self._parts(twiddle), self._parts(product)
        self.code.vfms_f32(totals[0], sine, imaginary)
        self.code.vfma_f32(totals[1], cosine, imaginary)
        self._release(value, twiddle)
        return product
