"""Arithmetic on indices and flags, in C: there are few of them, and they may have 64 bits."""

from tvm_cmsis_ext.codegen.kernels.loops import Count, broadcast_loops, nested, stepped
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import IndexArithmetic, Tensor
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

_IN_C = {
    "add": "({unsigned})a + ({unsigned})b",  # signed arithmetic may not wrap
    "subtract": "({unsigned})a - ({unsigned})b",
    "multiply": "({unsigned})a * ({unsigned})b",
    "divide": "a / b",
    "mod": "a % b",
    "floor_divide": "a / b - (a % b < 0)",
    "floor_mod": "a % b + (a % b < 0 ? b : 0)",
    "minimum": "a < b ? a : b",
    "maximum": "a > b ? a : b",
    "sign": "(a > 0) - (a < 0)",
    "astype": "a",
    "where": "a ? b : c",
}
_TESTS = {
    "equal": "a == b",
    "not_equal": "a != b",
    "less": "a < b",
    "less_equal": "a <= b",
    "greater": "a > b",
    "greater_equal": "a >= b",
    "logical_and": "a && b",
    "logical_or": "a || b",
    "logical_xor": "!a != !b",
    "logical_not": "!a",
}


class Indices(Kernel[IndexArithmetic]):
    call_depth = 3  # the library divides and converts 64 bits

    def __init__(self, layer: IndexArithmetic, cpu: Cpu) -> None:
        super().__init__(layer, cpu)
        self.name = f"portable_index_{layer.operation}"

    def write(self, unit: Unit) -> str:
        layer, output = self.layer, self.layer.output
        counts, kind = list(map(Count, output.shape)), literals.c_type(output.dtype)
        if output.row_axis is not None and any(map(layer.reach, range(len(layer.inputs)))):
            counts[output.row_axis] = Count.rows_of(output)
        loops = broadcast_loops(counts, output, layer.inputs)
        place, *places = stepped(loops, [""] * (1 + len(layer.inputs)))
        body = "".join(
            f"const {literals.c_type(tensor.dtype)} {name} = {_operand(tensor, position, at)};\n"
            for position, (name, tensor, at) in enumerate(zip("abc", layer.inputs, places, strict=False))
        )
        body += f"{kind} result = {self._step(layer.operation)};\n"
        for operation, constant in layer.then:
            operands = f"const {kind} a = result, b = {_literal(constant)};"
            body += f"{{ {operands} result = {self._step(operation)}; }}\n"
        return self.priced(unit, nested(loops, f"{body}output[{place}] = result;\n"))

    def _step(self, operation: str) -> str:
        """The C of one operation on `a`, `b` and `c`."""
        output = self.layer.output
        result = (_IN_C | _TESTS)[operation].format(unsigned=f"uint{8 * output.itemsize}_t")
        if output.dtype == "bool":
            return result if operation in _TESTS else f"({result}) != 0"
        return result if operation == "where" else f"({literals.c_type(output.dtype)})({result})"


def _operand(tensor: Tensor, position: int, place: str) -> str:
    """A lone integer is spelled out, or it would be loaded again after every store."""
    if tensor.data is not None and tensor.size == 1 and tensor.data.dtype.kind == "i":
        return _literal(tensor.data.item())
    return f"input{position}[{place}]"


def _literal(value: int) -> str:
    return "INT64_MIN" if value == -(2**63) else str(value)
