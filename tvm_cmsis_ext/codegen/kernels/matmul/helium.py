"""An int8 matmul on Helium: four columns at a time, down all the rows, finished as they are summed.

With zero points p and q, (a - p) . (b - q) = a . b - q * sum(a) - p * (sum(b) - q * depth). So each row and
each column has one term to add.
"""

from collections.abc import Sequence

from tvm_cmsis_ext.codegen.cursor import VECTOR_REACH, Cursor, advancing
from tvm_cmsis_ext.codegen.kernels.counted import counted
from tvm_cmsis_ext.codegen.kernels.matmul.kernel import MatMul
from tvm_cmsis_ext.codegen.kernels.weighted.helium.finish import VectorFinish, parameter_values
from tvm_cmsis_ext.codegen.kernels.weighted.requantization import Requantization
from tvm_cmsis_ext.layers import BatchMatMul
from tvm_cmsis_ext.machine.assembly import Routine
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
from tvm_cmsis_ext.machine.instruction import LR, Lane, Register, at, post
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_PARAMETERS = ("int8_t *output", "const int8_t *first", "const int8_t *second", "int32_t *row_terms")
_COLUMNS = 4
_DEEPEST = 512  # as the depth is unrolled


class HeliumMatMul(MatMul):
    variant = "_1x4"
    overread_bytes = 15

    @classmethod
    def ways(cls, layer: BatchMatMul, cpu: Cpu) -> list[Kernel]:
        fits = cpu.isa is Isa.HELIUM and layer.depth <= _DEEPEST and layer.output.channels >= _COLUMNS
        return [cls(layer, cpu, plan)] if fits and (plan := Requantization.of_products(layer)) else []

    def __init__(self, layer: BatchMatMul, cpu: Cpu, plan: Requantization) -> None:
        super().__init__(layer, cpu)
        self.plan, self.scratch_bytes = plan, 4 * self.height

    def _product(self, unit: Unit, pointers: list[str]) -> str:
        return unit.call(_Product(self.layer, self.plan).code, *pointers, "scratch")


class _Product:
    """The last 16 bytes of each column stay in a register, with zeros past its end."""

    def __init__(self, layer: BatchMatMul, plan: Requantization) -> None:
        self.finish = VectorFinish.of(plan)
        self.layer, self.depth, (self.height, self.width) = layer, layer.depth, layer.output.shape[-2:]
        self.p, self.q = (tensor.zero_point for tensor in layer.inputs)
        self.is_widened = self.depth <= 8  # halfwords hold b - q, so rows need no terms
        self.bits = 16 if self.is_widened else 8
        self.has_row_terms = bool(self.q) and not self.is_widened
        *self.streamed, self.last = range(0, self.depth, 16)
        summary = f"Multiplies {self.height} x {self.depth} by the transpose of {self.width} x {self.depth}."
        code = self.code = Routine("matmul", Isa.HELIUM, _PARAMETERS, summary)
        self.output, self.first, self.second = (
            Cursor(code, each) for each in code.registers(output="r0", first="r1", second="r2")
        )
        self.terms, self.zero_point, self.work, groups = code.registers(
            row_terms="r3", zero_point="r7", work="r12", groups="r9"
        )
        self.dots = code.numbered("dot", ("r4", "r6", "r8", "r10"))
        self.held = code.numbered("held", ("q0", "q1", "q2", "q3"))
        self.row, self.column, self.sums, self.column_terms = code.registers(
            row="q4", column="q5", sums="q6", column_terms="q7"
        )
        if self.depth % 16:
            code.mov(LR, self.depth % 16)
            code.emit(f"vctp.{self.bits}", LR)
        if self.has_row_terms:
            self._row_terms()
        _, *constants = parameter_values(plan).items()
        self.constants = {
            name: code.register(name, machine)
            for (name, _), machine in zip(constants, ("r5", "r11", "r12"), strict=False)
        }
        for name, (value,) in constants:
            code.load_constant(self.constants[name], value)
        code.load_constant(self.zero_point, layer.output.zero_point)
        steps = {self.output: _COLUMNS, self.first: 0, self.second: _COLUMNS * self.depth}
        with counted(code, "columns", -(-self.width // _COLUMNS), groups):
            with code.reorderable(), advancing(steps):
                self._columns()
            if overlap := -self.width % _COLUMNS:
                code.comment("The last four columns overlap those before.")
                code.cmp(groups, 2)
                code.itt("eq")
                code.subeq(self.output.register, self.output.register, overlap)
                code.subeq(self.second.register, self.second.register, overlap * self.depth)

    def _load(self, target: Register, source: Cursor, offset: int, is_last: bool = False) -> None:
        """Words reach farther than bytes, but must be aligned."""
        stem, lanes, reach = "vldrb", "s16" if self.is_widened else "u8", VECTOR_REACH
        if not (self.is_widened or self.depth % 4):
            stem, lanes, reach = "vldrw", "u32", range(-508, 509)
        address = source.walk_to(offset, reach)
        if is_last and self.depth % 16:
            self.code.vpst()  # the masked lanes read as zero
            stem += "t"
        self.code.emit(f"{stem}.{lanes}", target, address)

    def _row_terms(self) -> None:
        code, total = self.code, self.dots[0]
        code.load_constant(self.work, -self.q)
        with counted(code, "row_terms", self.height), advancing({self.first: self.depth}, self.height):
            for offset in (*self.streamed, self.last):
                self._load(self.row, self.first, offset, offset == self.last)
                code.emit("vaddva.s8" if offset else "vaddv.s8", total, self.row)
            code.mul(total, total, self.work)
            code.str(total, post(self.terms, 4))
        self.first.move_to(0)
        code.add_constant(self.terms, self.terms, -4 * self.height)

    def _columns(self) -> None:
        """A row is finished while the next is summed."""
        code = self.code
        for index, (held, dot) in enumerate(zip(self.held, self.dots, strict=True)):
            self._load(held, self.second, index * self.depth + self.last, is_last=True)
            if self.is_widened:
                code.load_constant(self.work, self.q)
                code.vpst()
                code.vsubt_i16(held, held, self.work)
            code.emit(f"vaddv.s{self.bits}", dot, held)
            for offset in self.streamed:
                self._load(self.column, self.second, index * self.depth + offset)
                code.vaddva_s8(dot, self.column)
        self._gather(self.column_terms, self.dots)
        for mnemonic, value in (
            ("vsub.i32", self.q * self.depth * self.has_row_terms),
            ("vmul.i32", -self.p),
        ):
            code.load_constant(self.work, value)
            code.emit(mnemonic, self.column_terms, self.column_terms, self.work)
        self._sum(0)
        if later := self.height - 1:
            self.second.move_to(0)
            steps = {self.output: self.width, self.first: self.depth, self.second: 0}
            with counted(code, "rows", later), advancing(steps, later):
                self._gather(self.sums, self.dots)
                self._sum(self.depth)
                self._finish()
        self._gather(self.sums, self.dots)
        self._finish()
        if self.has_row_terms:
            code.add_constant(self.terms, self.terms, -4 * self.height)

    def _gather(self, vector: Register, dots: Sequence[Register]) -> None:
        for lane in (0, 1):
            self.code.vmov(Lane(vector, lane + 2), Lane(vector, lane), dots[lane], dots[lane + 2])

    def _sum(self, start: int) -> None:
        code = self.code
        self._load(self.row, self.first, start + self.last)
        for dot, held in zip(self.dots, self.held, strict=True):
            code.emit(f"vmladav.s{self.bits}", dot, self.row, held)
        for turn, offset in enumerate(self.streamed):
            self._load(self.row, self.first, start + offset)
            to_and_fro = range(_COLUMNS)[:: -1 if turn % 2 else 1]  # keeps each step within a load's reach
            for index in to_and_fro:
                self._load(self.column, self.second, index * self.depth + offset)
                code.vmladava_s8(self.dots[index], self.row, self.column)

    def _finish(self) -> None:
        code, sums = self.code, self.sums
        if self.has_row_terms:
            code.ldr(self.work, post(self.terms, 4))
            code.vadd_i32(sums, sums, self.work)

        def fetch(name: str) -> Register:
            if name in ("left", "right"):
                code.vdup_32(self.row, self.constants[name])
                return self.row
            return self.constants.get(name, self.column_terms)

        self.finish.requantize(code, [sums], fetch, self.zero_point, self.column)
        self.finish.clamp(code, [sums], self.column, self.work)
        code.vstrb_32(
            sums, self.output.step(self.width) if self.width in VECTOR_REACH else at(self.output.register)
        )
