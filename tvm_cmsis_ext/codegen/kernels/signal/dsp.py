"""Butterflies on one int16 point to a word."""

import numpy as np

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.signal.butterflies import ONE, POINT_BYTES, IntegerButterflies
from tvm_cmsis_ext.codegen.kernels.signal.routines import looped
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import Register, at, post

_REACH = scalar_reach(Isa.DSP, POINT_BYTES)


class DspButterflies(IntegerButterflies):
    isa, lanes, machines = Isa.DSP, 1, tuple(f"r{number}" for number in range(6, 13))
    sums = {  # noqa: RUF012
        "+": ["sadd16"],
        "-": ["ssub16"],
        "+i": ["sasx"],
        "-i": ["ssax"],
        "+/2": ["shadd16"],
        "-/2": ["shsub16"],
    }

    def first_round(self, radix: int) -> np.ndarray:
        code, table = self.code, self._first_offsets(radix)
        apart = self.layer.points // radix * POINT_BYTES
        self._divide_by(radix)
        for counts in self._first_loops(radix):
            legs, target = [self._take("leg") for _ in counts], self._take("target")
            code.emit("ldrh" if table.itemsize == 2 else "ldr", target, post(self.table, table.itemsize))
            with advancing({(source := Cursor(code, self.spare)): POINT_BYTES}):
                for index, (leg, present) in enumerate(zip(legs, counts, strict=True)):
                    if present:
                        code.emit("ldr" if present == 2 else "ldrh", leg, source.at(index * apart, _REACH))
                    else:
                        code.mov(leg, 0)
            code.add(target, target, self.points)
            results = self._butterfly(list(map(self._share, legs)))
            for index, result in enumerate(results):
                code.emit("str", result, at(target, index * POINT_BYTES))
            self._release(*results, target)
        return table

    def later_round(self, radix: int, span: int) -> np.ndarray:
        code, cursor, twiddles = self.code, Cursor(self.code, self.points), self.layer.twiddles(radix, span)
        groups, apart = self.layer.points // (4 * span), span * POINT_BYTES
        self._divide_by(4)
        with counted(code, "group", groups, self.spare):
            with looped(code, "butterflies", span), advancing({cursor: POINT_BYTES}):
                legs = [self._take("leg") for _ in range(4)]
                for index, leg in enumerate(legs):
                    code.ldr(leg, cursor.at(index * apart, _REACH))
                first, *others = map(self._share, legs)
                for index, result in enumerate(self._butterfly([first, *map(self._twiddled, others)])):
                    code.emit("str", result, cursor.at(index * apart, _REACH))
            if groups > 1:
                code.add_constant(self.points, self.points, 3 * apart)
                code.add_constant(self.table, self.table, -twiddles.nbytes)
        return twiddles

    def mirror(self) -> np.ndarray:
        code, front, back = self.code, self.points, self.spare
        self._divide_by(2)
        self._face(front, back, POINT_BYTES)
        with looped(code, "bins", self.layer.points // 2):
            code.ldr(near := self._take("near"), at(front))
            code.ldr(far := self._take("far"), at(back))
            near, far = self._mirrored(near, far)
            code.emit("str", near, post(front, POINT_BYTES))
            code.emit("str", far, post(back, -POINT_BYTES))
        return self.layer.mirror_twiddles

    def _divide_by(self, radix: int) -> None:
        """The fraction is doubled, so that a quotient is the upper half of its product."""
        registers = self.code.registers(fraction="r3", half_of_16_bits="r4", half_of_15_bits="r5")
        self.fraction, self.half_of_16_bits, self.half_of_15_bits = registers
        for register, value in zip(registers, (ONE // radix * 2, 1 << 15, 1 << 14), strict=True):
            self.code.load_constant(register, value)

    def _share(self, value: Register) -> Register:
        self.code.smlabb(real := self._take("real"), value, self.fraction, self.half_of_16_bits)
        self.code.smlatb(value, value, self.fraction, self.half_of_16_bits)
        self.code.pkhtb(value, value, real, "asr #16")
        self._release(real)
        return value

    def _twiddled(self, value: Register) -> Register:
        code, twiddle, real = self.code, self._take("twiddle"), self._take("real")
        code.ldr(twiddle, post(self.table, POINT_BYTES))
        code.smlsd(real, value, twiddle, self.half_of_15_bits)
        code.smladx(value, value, twiddle, self.half_of_15_bits)
        code.lsl(value, value, 1)
        code.pkhtb(value, value, real, "asr #15")
        self._release(twiddle, real)
        return value

    def _conjugate(self, value: Register) -> Register:
        self.code.uxth(real := self._take("real"), value)
        self.code.rsb(value, value, real, "lsl #1")
        self._release(real)
        return value

    def _merged(self, real: Register, imaginary: Register) -> Register:
        self.code.pkhbt(real, real, imaginary)
        self._release(imaginary)
        return real
