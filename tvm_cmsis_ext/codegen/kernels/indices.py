"""Arithmetic on indices and flags, in C: there are few of them, and they may have 64 bits."""

from tvm_cmsis_ext.codegen.kernels.loops import Count, broadcast_loops, nested, stepped, turns
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.layers import IndexArithmetic, Layer
from tvm_cmsis_ext.layers.indices import DIVISIONS
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu, Isa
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
        counts = list(map(Count, output.shape))
        if output.row_axis is not None and any(map(layer.reach, range(len(layer.inputs)))):
            counts[output.row_axis] = Count.rows_of(output)
        loops = broadcast_loops(counts, output, layer.inputs)
        place, *places = stepped(loops, [""] * (1 + len(layer.inputs)))
        body = "".join(
            f"const {literals.c_type(tensor.dtype)} {name} = input{position}[{at}];\n"
            for position, (name, tensor, at) in enumerate(zip("abc", layer.inputs, places, strict=False))
        )
        result = _IN_C[layer.operation].format(unsigned=f"uint{8 * output.itemsize}_t")
        result = (
            f"({result}) != 0" if output.dtype == "bool" else f"({literals.c_type(output.dtype)})({result})"
        )
        is_slow = (layer.operation in DIVISIONS and self.cpu.isa is Isa.THUMB1) or (
            layer.operation == "astype"
            and "float32" in (layer.input.dtype, output.dtype)
            and not self.cpu.has_fpu
        )
        unit.compiled(guesses.INDEX_BY_LIBRARY if is_slow else guesses.INDEX, turns(loops))
        return nested(loops, f"{body}output[{place}] = {result};\n")


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    return [Indices(layer, cpu)] if isinstance(layer, IndexArithmetic) else []
