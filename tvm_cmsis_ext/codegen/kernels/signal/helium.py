"""Butterflies on four int16 points at a time."""

from collections.abc import Sequence

import numpy as np

from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import ONE, POINT_BYTES, IntegerButterflies
from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Address, Register, at, post


class HeliumButterflies(IntegerButterflies):
    isa, lanes, machines = Isa.HELIUM, 4, tuple(f"q{number}" for number in range(8))
    sums = {  # noqa: RUF012
        "+": ["vadd.i16"],
        "-": ["vsub.i16"],
        "+i": ["vcadd.i16", 90],
        "-i": ["vcadd.i16", 270],
        "+/2": ["vhadd.s16"],
        "-/2": ["vhsub.s16"],
    }

    def first_round(self, radix: int) -> np.ndarray:
        code, table, count = self.code, self._first_offsets(radix), self.code.register("count", "r12")
        self._divide_by(radix)
        sources = self._legs("source", self.spare, ("r4", "r5", "r6"), radix, self.layer.points // radix)
        targets = self._legs("target", self.points, ("r7", "r8", "r9"), radix, 1)
        for counts in self._first_loops(radix):
            legs = [self._take("leg") for _ in counts]
            for leg, source, present in zip(legs, sources, counts, strict=True):
                if present == 2 * self.lanes:
                    code.vldrh_u16(leg, post(source, 16))
                elif present:
                    code.mov(count, present)
                    code.vctp_16(count)
                    code.vpst()
                    code.vldrht_u16(leg, at(source))
                else:
                    code.vmov_i16(leg, 0)
                self._share(leg)
            results, offsets = self._butterfly(legs), self._take("offsets")
            load = "vldrh.u32" if table.itemsize == 2 else "vldrw.u32"
            code.emit(load, offsets, post(self.table, self.lanes * table.itemsize))
            for result, target in zip(results, targets, strict=True):
                code.vstrw_32(result, at(target, offsets))
            self._release(*results, offsets)
        return table

    def later_round(self, radix: int, span: int) -> np.ndarray:
        code, twiddles = self.code, self.layer.twiddles(radix, span)
        self._divide_by(4)
        pointers = self._legs("leg_at", self.points, ("r4", "r5", "r6"), 4, span)
        if span < self.lanes:
            return self._narrow_round(pointers, twiddles)
        groups, left = self.layer.points // (4 * span), self.code.register("groups", "r12")
        code.mov(self.spare, self.table)
        with counted(code, "group", groups, left):
            with looped(code, "butterflies", span // self.lanes):
                self._join([at(each) for each in pointers], [post(each, 16) for each in pointers])
            code.mov(self.table, self.spare)
            for pointer in pointers if groups > 1 else ():
                code.add_constant(pointer, pointer, 3 * span * POINT_BYTES)
        return twiddles.reshape(-1, self.lanes, 3, 2).swapaxes(1, 2)

    def _narrow_round(self, pointers: Sequence[Register], twiddles: np.ndarray) -> np.ndarray:
        """A span of two fills half a vector, so two groups are gathered."""
        code, offsets = self.code, self._take("offsets")
        code.vldrw_u32(offsets, post(self.table, 16))
        with looped(code, "butterflies", self.layer.points // 16):
            places = [at(pointer, offsets) for pointer in pointers]
            self._join(places, places)
            code.sub(self.table, self.table, 3 * 16)
            for pointer in pointers:
                code.add(pointer, pointer, 16 * POINT_BYTES)
        words = POINT_BYTES * np.array([0, 1, 8, 9], "<i4")
        return np.append(words.view("<i2"), np.tile(twiddles, (2, 1, 1)).swapaxes(0, 1))

    def mirror(self) -> np.ndarray:
        code, front, back, word = self.code, self.points, self.spare, self.code.register("word", "r12")
        self._divide_by(2)
        self.signs, backwards = self._take("signs"), self._take("backwards")
        code.load_constant(word, 0xFFFF0001)
        code.vdup_32(self.signs, word)
        code.mov(word, 3 * POINT_BYTES)
        code.vddup_u32(backwards, word, POINT_BYTES)
        self._face(front, back, POINT_BYTES)
        with counted(code, "bins", self.layer.points // 2 // self.lanes):
            with code.reorderable():
                code.vldrw_u32(near := self._take("near"), at(front))
                code.vldrw_u32(far := self._take("far"), at(back, backwards))
                near, far = self._mirrored(near, far)
                code.vstrw_32(near, post(front, 16))
            code.comment("The middle bin is its own opposite, and keeps what is stored last.")
            code.vstrw_32(far, at(back, backwards))
            code.sub(back, back, 16)
        return self.layer.mirror_twiddles

    def _join(self, sources: Sequence[Address], targets: Sequence[Address]) -> None:
        legs: list[Register] = []
        for source in sources:
            self.code.vldrw_u32(leg := self._take("leg"), source)
            legs.append(self._twiddled(self._share(leg)) if legs else self._share(leg))
        for result, target in zip(self._butterfly(legs), targets, strict=True):
            self.code.vstrw_32(result, target)

    def _divide_by(self, radix: int) -> None:
        self.fraction = self.code.register("fraction", "r3")
        self.code.load_constant(self.fraction, ONE // radix)

    def _share(self, value: Register) -> Register:
        self.code.vqrdmulh_s16(value, value, self.fraction)
        return value

    def _twiddled(self, value: Register) -> Register:
        twiddle, product = self._take("twiddle"), self._take("product")
        self.code.vldrw_u32(twiddle, post(self.table, 16))
        self.code.vqrdmlsdh_s16(product, value, twiddle)
        self.code.vqrdmladhx_s16(product, value, twiddle)
        self._release(value, twiddle)
        return product

    def _wrapping_twiddled(self, value: Register) -> Register:
        code = self.code
        twiddle, real, imaginary, term = map(self._take, ("twiddle", "real", "imaginary", "term"))
        code.vldrw_u32(twiddle, post(self.table, 16))
        code.vmullb_s16(real, value, twiddle)
        code.vmullt_s16(term, value, twiddle)
        code.vrev32_16(twiddle, twiddle)
        code.vmullb_s16(imaginary, value, twiddle)
        code.vsub_i32(real, real, term)
        code.vmullt_s16(term, value, twiddle)
        code.vadd_i32(imaginary, imaginary, term)
        code.vrshrnb_i32(value, real, 15)
        code.vrshrnt_i32(value, imaginary, 15)
        self._release(twiddle, real, imaginary, term)
        return value

    def _conjugate(self, value: Register) -> Register:
        self.code.vmul_i16(value, value, self.signs)
        return value

    def _merged(self, real: Register, imaginary: Register) -> Register:
        self.code.vmovnb_i32(imaginary, real)
        self._release(real)
        return imaginary
