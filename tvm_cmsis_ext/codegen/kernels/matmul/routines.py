"""The dot products of one vector with each row of a matrix: 32-bit for int8, 64-bit for int16."""

from abc import ABC, abstractmethod

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Isa
from tvm_cmsis_ext.machine.instruction import LR, Register, at, post

_PARAMETERS = ("void *dots", "const void *vector", "const void *matrix", "int count")


def dot_products_routine(depth: int, itemsize: int, isa: Isa) -> Routine:
    return (_Helium if isa is Isa.HELIUM else _Dsp)(depth, itemsize, isa).code


def row_counts(rows: int, itemsize: int) -> dict[str, int]:
    """How often each of the routine's loops runs."""
    together = 4 // itemsize
    return {"count": rows, f"by_{together}": rows // together, "by_1": rows % together}


class _DotProducts(ABC):
    def __init__(self, depth: int, itemsize: int, isa: Isa) -> None:
        code = self.code = Routine("dot_products", isa, _PARAMETERS, f"Dot products of depth {depth}.")
        self.dots, self.vector, self.matrix, self.count = code.registers(
            dots="r0", vector="r1", matrix="r2", count="r3"
        )
        self.is_wide, self.row_bytes = itemsize == 2, depth * itemsize
        self._emit()

    @abstractmethod
    def _emit(self) -> None: ...

    def _store(self, dot: list[Register]) -> None:
        self.code.emit("strd" if self.is_wide else "str", *dot, post(self.dots, 4 * len(dot)))


class _Helium(_DotProducts):
    """A slab of the vector stays in registers while every row passes."""

    SLAB_BYTES = 7 * 16

    def _emit(self) -> None:
        code = self.code
        if self.row_bytes % 16:
            code.mov(LR, self.row_bytes % 16)
            code.vctp_8(LR)
        later_slabs = (self.row_bytes - 1) // self.SLAB_BYTES
        self._slab(self.row_bytes - later_slabs * self.SLAB_BYTES, is_first=True)
        if later_slabs:
            with counted(code, "slab", later_slabs, code.register("slabs", "r6")):
                self._slab(self.SLAB_BYTES, is_first=False)

    def _slab(self, size: int, is_first: bool) -> None:
        code, row = self.code, self.code.register("row", "q0")
        dot = code.numbered("dot", ("r4", "r5") if self.is_wide else ("r12",))
        held = {offset: code.register(f"held{n}", f"q{n + 1}") for n, offset in enumerate(range(0, size, 16))}

        def load(target: Register, base: Register, offset: int) -> None:
            if offset + 16 > size:
                code.vpst()  # the masked lanes read as zero
                code.vldrbt_u8(target, at(base, offset))
            else:
                code.vldrb_u8(target, at(base, offset))

        for offset, register in held.items():
            load(register, self.vector, offset)
        with code.hardware_loop("rows", self.count, times="count"):
            if not is_first:
                code.emit("ldrd" if self.is_wide else "ldr", *dot, at(self.dots))
            for offset, register in held.items():
                load(row, self.matrix, offset)
                adds = "" if is_first and not offset else "a"
                code.emit(f"vmlaldav{adds}.s16" if self.is_wide else f"vmladav{adds}.s8", *dot, register, row)
            code.add_constant(self.matrix, self.matrix, self.row_bytes)
            self._store(dot)
        if size < self.row_bytes:
            code.sub(self.dots, self.dots, self.count, f"lsl #{len(dot) + 1}")
            code.load_constant(LR, self.row_bytes)
            code.mls(self.matrix, self.count, LR, self.matrix)
            code.add(self.matrix, self.matrix, size)
            code.add(self.vector, self.vector, size)


class _Dsp(_DotProducts):
    """Several rows at a time share each word of the vector. The rest go one by one."""

    def _emit(self) -> None:
        code = self.code
        sums = code.numbered("dot", ("r4", "r5", "r6", "r7"))
        groups = [sums[:2], sums[2:]] if self.is_wide else [[total] for total in sums]
        self.even, self.odd, self.half = code.registers(even="r8", odd="r9", half="r12")
        self.words = code.numbered("word", ("r10", "r11"))
        self.source, self.values = Cursor(code, self.vector), Cursor(code, self.matrix)
        self.reach = scalar_reach(code.isa, 4)
        for dots in (groups, groups[:1]):
            with code.reorderable(), code.while_left(self.count, len(dots)):
                self._rows(dots)

    def _rows(self, dots: list[list[Register]]) -> None:
        code, size = self.code, self.row_bytes
        start = self.source.position = self.values.position = 0
        for register in (register for dot in dots for register in dot):
            code.mov(register, 0)
        turn = 32 if self.is_wide else 16
        if (turns := size // turn) > 1:
            with counted(code, "words", turns), advancing({self.source: turn, self.values: turn}, turns):
                for offset in range(0, turn, 4):
                    self._word(dots, offset)
            start = turn * turns
        for offset in range(start, size - 3, 4):
            self._word(dots, offset)
        load, multiply = ("ldrsh", "smlal") if self.is_wide else ("ldrsb", "mla")
        for offset in range(size - size % 4, size, 1 + self.is_wide):
            code.emit(load, self.even, self.source.at(offset, self.reach))
            for row, dot in enumerate(dots):
                code.emit(load, self.half, self.values.at(row * size + offset, self.reach))
                code.emit(multiply, *dot, self.half, self.even, *([] if self.is_wide else dot))
        for dot in dots:
            self._store(dot)
        self.source.move_to(0)
        self.values.move_to(len(dots) * size)

    def _word(self, dots: list[list[Register]], offset: int) -> None:
        code = self.code
        code.ldr(self.even, self.source.at(offset, self.reach))
        for first in range(0, len(dots), 2):
            pair = list(zip(self.words, dots[first:], strict=False))
            for row, (word, _) in enumerate(pair, first):
                code.ldr(word, self.values.at(row * self.row_bytes + offset, self.reach))
            if not first and not self.is_wide:
                code.sxtb16(self.odd, self.even, "ror #8")
                code.sxtb16(self.even, self.even)
            for word, dot in pair:
                if self.is_wide:
                    code.smlald(*dot, word, self.even)
                    continue
                code.sxtb16(self.half, word, "ror #8")
                code.sxtb16(word, word)
                code.smlad(*dot, self.half, self.odd, *dot)
                code.smlad(*dot, word, self.even, *dot)
