"""An int8 matmul on DSP cores: both operands become halfwords less their zero points, for 2 x 2 tiles."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm_cmsis_ext.codegen.cursor import Cursor, advancing, scalar_reach, unroll
from tvm_cmsis_ext.codegen.kernels.arithmetic import add_arithmetic
from tvm_cmsis_ext.codegen.kernels.counted import counted, unrolled
from tvm_cmsis_ext.codegen.kernels.matmul.kernel import MatMul
from tvm_cmsis_ext.codegen.kernels.weighted.dsp.finish import ScalarFinish, ScaledFinish, UniformFinish
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import BatchMatMul
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import LR, Register, at, post
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_DEEPEST = 1024  # as a load reaches a tile's second row by its offset
_LONGEST_BODY = 16  # steps of two products, which the M4's cache holds twice over


class DspMatMul(MatMul):
    """The columns are widened a block at a time, and the rows again for each block."""

    variant = "_2x2"
    overread_bytes = 3

    @classmethod
    def ways(cls, layer: BatchMatMul, cpu: Cpu) -> list[Kernel]:
        fits = cpu.isa is Isa.DSP and layer.depth <= _DEEPEST and layer.output.channels < 4096
        plan = Requantization.of_products(layer)
        if not (fits and plan) or plan.left:
            return []
        width = layer.output.channels
        finish = ScaledFinish.of(plan, 0) or UniformFinish.of(plan) or ScalarFinish(plan)
        return [cls(layer, cpu, block, finish) for block in sorted({min(width, most) for most in (8, 32)})]

    def __init__(self, layer: BatchMatMul, cpu: Cpu, block: int, finish: ScalarFinish) -> None:
        super().__init__(layer, cpu)
        self.finish = finish
        self.block, self.padded_depth = block, layer.depth + -layer.depth % 4
        self.scratch_bytes = 2 * self.padded_depth * (2 + block)

    def _product(self, unit: Unit, pointers: list[str]) -> str:
        add_arithmetic(unit)
        first, second = (_widen(self.layer.depth, tensor.zero_point) for tensor in self.layer.inputs)
        blocks = -(-self.width // self.block)
        counts = {"by_2": self.width // 2 / blocks, "odd": self.width % 2 / blocks}

        def rows(count: int, times: int) -> str:
            if not times:
                return ""
            with unit.repeated(blocks * times):
                widened = unit.call(first, "pair", "first", count, count=count)
                tiles = _Tiles(self.layer, count, self.finish).code
                return widened + unit.call(tiles, "products", "pair", "columns", "count", **counts)

        return render(
            "kernels/matmul/widened.c.j2",
            kernel=self,
            pointers=pointers,
            widen_columns=unit.call(
                second, "columns", f"{pointers[2]} + x * DEPTH", "count", count=self.width
            ),
            pairs=rows(2, self.height // 2),
            last=rows(1, self.height % 2),
        )


def _widen(depth: int, zero_point: int) -> Routine:
    """Each word becomes its even bytes and then its odd ones. Zeros pad a vector to whole words."""
    parameters = ("int16_t *halves", "const int8_t *codes", "int count")
    code = Routine("widen", Isa.DSP, parameters, f"Widens vectors of {depth} codes.")
    halves, codes, count, offset, even, odd = code.registers(
        halves="r0", codes="r1", count="r2", offset="r3", even="r12", odd="r4"
    )

    def word(size: int) -> None:
        code.ldr(even, post(codes, size))
        code.sxtab16(odd, offset, even, "ror #8")
        code.sxtab16(even, offset, even)
        for register, kept in ((even, (size + 1) // 2), (odd, size // 2)):
            if kept == 1:
                code.uxth(register, register)
            elif not kept:
                code.mov(register, 0)
            code.str(register, post(halves, 4))

    code.load_constant(offset, (-zero_point & 0xFFFF) * 0x10001)
    with code.reorderable(), code.countdown("vector", count, times="count"):
        for steps in unrolled(code, "words", depth // 4, 8):
            for _ in steps:
                word(4)
        if depth % 4:
            word(depth % 4)
    return code


class _Tiles:
    """One or two rows, times `count` columns."""

    def __init__(self, layer: BatchMatMul, rows: int, finish: ScalarFinish) -> None:
        self.finish = finish
        self.layer, self.height, self.steps = layer, rows, 2 * -(-layer.depth // 4)
        parameters = ("int8_t *output", "const int16_t *rows", "const int16_t *columns", "int count")
        code = self.code = Routine(
            "matmul", Isa.DSP, parameters, f"Multiplies {rows} rows of depth {layer.depth}."
        )
        self.output, first, second, count = code.registers(output="r0", rows="r1", columns="r2", count="r3")
        self.first, self.second = Cursor(code, first), Cursor(code, second)
        self.sums = code.numbered("sum", ("r4", "r5", "r6", "r7"))
        self.words = code.numbered("word", ("r8", "r9", "r10", "r11"))
        self.constants = dict(
            zip(code.numbered("constant", ("r12", "lr")), finish.parameters().values(), strict=True)
        )
        self._load_constants(*self.constants)
        with code.reorderable():
            with code.while_left(count, 2):
                self._tile(2)
            if layer.output.channels % 2:
                code.beq(done := code.new_label("done"))
                with code.repeated("odd"):
                    self._tile(1)
                code.place(done)

    def _load_constants(self, *registers: Register) -> None:
        for register in registers:
            self.code.load_constant(register, self.constants[register][0])

    def _tile(self, width: int) -> None:
        code, size, reach = self.code, 4 * self.steps, scalar_reach(Isa.DSP, 4)
        rows, columns = self.words[: self.height], self.words[2 : 2 + width]
        places = [(y, x) for y in range(self.height) for x in range(width)]

        @contextmanager
        def loop(times: int, body: int) -> Iterator[None]:
            with (
                counted(code, "depth", times, LR),
                advancing({self.first: 4 * body, self.second: 4 * body}, times),
            ):
                yield
            self._load_constants(list(self.constants)[-1])

        self.first.position = self.second.position = 0
        for steps in unroll(self.steps, _LONGEST_BODY, loop, peeled=int(self.steps > _LONGEST_BODY)):
            for step in steps:
                for words, source in ((rows, self.first), (columns, self.second)):
                    for index, word in enumerate(words):
                        code.ldr(word, source.at(index * size + 4 * step, reach))
                for total, (y, x) in zip(self.sums, places, strict=False):
                    code.emit("smlad" if step else "smuad", total, rows[y], columns[x], *[total] * bool(step))
        for total in self.sums[: len(places)]:
            self.finish.apply(code, total, list(self.constants))
        for total, (y, x) in reversed(list(zip(self.sums, places, strict=False))):
            code.strb(
                total,
                at(self.output, y * self.layer.output.channels + x) if y or x else post(self.output, width),
            )
        self.first.move_to(0)
        self.second.move_to(width * size)
