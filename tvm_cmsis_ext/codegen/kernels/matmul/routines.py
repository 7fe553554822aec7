"""The dot products of one int8 vector with each row of a matrix."""

from tvm_cmsis_ext.codegen.assembly import LR, Register, Routine, at, post
from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach
from tvm_cmsis_ext.targets.cpu import Isa

_PARAMETERS = ("int32_t *dots", "const int8_t *vector", "const int8_t *matrix", "int count")
_SLAB = 7 * 16  # the values of the vector that Helium's registers hold
_ROWS = 4  # of the matrix, that share each word of the vector on the DSP


def dot_products_routine(depth: int, isa: Isa) -> Routine:
    code = Routine("dot_products", isa, _PARAMETERS, f"Dot products of depth {depth}.")
    arguments = code.registers(dots="r0", vector="r1", matrix="r2", count="r3")
    (_helium if isa is Isa.HELIUM else _dsp)(code, depth, *arguments)
    return code


def _helium(
    code: Routine, depth: int, dots: Register, vector: Register, matrix: Register, count: Register
) -> None:
    """A slab of the vector stays in registers while every row passes."""
    dot, row = code.registers(dot="r12", row="q0")

    def slab(size: int, is_first: bool) -> None:
        held = {offset: code.register(f"held{n}", f"q{n + 1}") for n, offset in enumerate(range(0, size, 16))}

        def load(target: Register, base: Register, offset: int) -> None:
            is_partial = offset + 16 > size
            if is_partial:
                code.vpst()  # the masked lanes read as zero
            code.emit(f"vldrb{'t' * is_partial}.u8", target, at(base, offset))

        for offset, register in held.items():
            load(register, vector, offset)
        with code.hardware_loop("rows", count):
            if not is_first:
                code.ldr(dot, at(dots))
            for offset, register in held.items():
                load(row, matrix, offset)
                code.emit("vmladav.s8" if is_first and not offset else "vmladava.s8", dot, register, row)
            code.add_constant(matrix, matrix, depth)
            code.str(dot, post(dots, 4))
        if size < depth:
            code.sub(dots, dots, count, "lsl #2")
            code.load_constant(LR, depth)
            code.mls(matrix, count, LR, matrix)
            code.add(matrix, matrix, size)
            code.add(vector, vector, size)

    if depth % 16:
        code.mov(LR, depth % 16)
        code.vctp_8(LR)
    later_slabs = (depth - 1) // _SLAB
    slab(depth - later_slabs * _SLAB, is_first=True)
    if later_slabs:
        slabs = code.register("slabs", "r4")
        code.load_constant(slabs, later_slabs)
        with code.countdown("slab", slabs):
            slab(_SLAB, is_first=False)


def _dsp(
    code: Routine, depth: int, dots: Register, vector: Register, matrix: Register, count: Register
) -> None:
    """Four rows at a time, then the rest one by one."""
    sums = code.numbered("dot", ("r4", "r5", "r6", "r7"))
    even, odd, word, other, half = code.registers(even="r8", odd="r9", word="r10", other="r11", half="r12")
    reach = scalar_reach(code.isa, 4)

    def block(rows: int) -> None:
        source, values = Cursor(code, vector), Cursor(code, matrix)

        def four_values(offset: int) -> None:
            code.ldr(even, source.at(offset, reach))
            for first in range(0, rows, 2):
                pair = list(zip((word, other), range(first, rows), strict=False))
                for register, row in pair:
                    code.ldr(register, values.at(row * depth + offset, reach))
                if not first:
                    code.sxtb16(odd, even, "ror #8")
                    code.sxtb16(even, even)
                for register, row in pair:
                    code.sxtb16(half, register, "ror #8")
                    code.sxtb16(register, register)
                    code.smlad(sums[row], half, odd, sums[row])
                    code.smlad(sums[row], register, even, sums[row])

        for total in sums[:rows]:
            code.mov(total, 0)
        turns = depth // 16 if depth >= 32 else 0
        if turns:
            code.load_constant(LR, turns)
            with code.countdown("sixteen_values", LR), advancing({source: 16, values: 16}, turns):
                for offset in range(0, 16, 4):
                    four_values(offset)
        for offset in range(16 * turns, depth - 3, 4):
            four_values(offset)
        for offset in range(depth - depth % 4, depth):
            code.ldrsb(even, source.at(offset, reach))
            for row in range(rows):
                code.ldrsb(word, values.at(row * depth + offset, reach))
                code.mla(sums[row], word, even, sums[row])
        for total in sums[:rows]:
            code.str(total, post(dots, 4))
        source.move_to(0)
        values.move_to(rows * depth)

    for rows in (_ROWS, 1):
        top, test = code.new_label(f"by_{rows}"), code.new_label("test")
        code.b(test)
        code.place(top)
        block(rows)
        code.place(test)
        code.subs(count, count, rows)
        code.bge(top)
        code.add(count, count, rows)
