"""Elementwise functions of one 8-bit tensor, worked out at compile time for each of its 256 codes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm.relax import Call, Expr, op

from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.relax import qdq
from tvm_cmsis_ext.relax.expressions import array_of, constant, dtype_of, is_constant, operator_of, shape_of
from tvm_cmsis_ext.relax.match import clip_bounds
from tvm_cmsis_ext.relax.operands import Constant, Quantized, quantization_of
from tvm_cmsis_ext.relax.rewriting import behind, emit_once, operands, producer

BYTE_TYPES = ("int8", "uint8")

_erf = np.vectorize(math.erf)
_NAMED_AS_IN_NUMPY = (
    "add subtract multiply power maximum minimum negative abs sign floor ceil round square sqrt exp log"
    " sin cos tan sinh cosh tanh less less_equal greater greater_equal equal not_equal logical_and"
    " logical_or logical_not isnan isfinite where"
)

# The elementwise operators, as functions of a call and its operands' values.
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "astype": lambda call, x: x,
    "clip": lambda call, x: np.minimum(np.maximum(x, clip_bounds(call)[0]), clip_bounds(call)[1]),
    "divide": lambda call, x, y: x / y,
    "erf": lambda call, x: _erf(x),
    "rsqrt": lambda call, x: 1 / np.sqrt(x),
    "sigmoid": lambda call, x: 1 / (1 + np.exp(-x)),
    "nn.gelu": lambda call, x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "nn.gelu_tanh": lambda call, x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "nn.leakyrelu": lambda call, x: np.where(x < 0, x * float(call.attrs.alpha), x),
    "nn.relu": lambda call, x: np.maximum(x, 0),
    "nn.softplus": lambda call, x: np.logaddexp(0, x * float(call.attrs.beta)) / float(call.attrs.beta),
}
FUNCTIONS |= dict.fromkeys(_NAMED_AS_IN_NUMPY.split(), lambda call, *x: getattr(np, operator_of(call))(*x))


def all_codes(dtype: str) -> np.ndarray:
    low, high = Interval.of_type(dtype)
    return np.arange(low, high + 1).astype(dtype)


@dataclass(frozen=True, eq=False)
class Table:
    source: Expr
    values: np.ndarray  # for each code of the source, from the lowest

    @classmethod
    def of(cls, expr: Expr) -> "Table | None":
        """`expr` as a function of 8-bit codes. A table of a table is one table."""
        if (quantized := Quantized.of(expr)) and (table := cls.of(quantized.codes)):
            steps = table.values.astype(np.float32) - quantized.quantization.zero_point
            return cls(table.source, steps * quantized.quantization.scale)
        if (lookup := producer(expr, "take")) is not None:
            source = behind(behind(lookup.args[1], "subtract"), "astype")
            if source is not None and dtype_of(source) in BYTE_TYPES:  # the model's own casts are tables
                return cls(source, np.asarray(array_of(lookup.args[0])))
        is_bytes = dtype_of(expr) in BYTE_TYPES and not is_constant(expr)
        return cls(expr, all_codes(dtype_of(expr))) if is_bytes else None

    def unclamped(self) -> "Table":
        """This table as a function of the codes before a clamp, if its source is one."""
        clamp = producer(self.source, "clip")
        if clamp is None:
            return self
        codes, (low, high) = all_codes(dtype_of(clamp)).astype(int), map(int, clip_bounds(clamp))
        return Table(clamp.args[0], self.values[codes.clip(low, high) - codes[0]])

    def emit(self) -> Expr:
        """The cheapest way to compute it: nothing, a clamp, or a lookup."""
        codes, low, high = all_codes(dtype_of(self.source)), self.values[0], self.values[-1]
        key = (self.source, self.values.dtype, self.values.tobytes())
        if self.values.dtype == codes.dtype and np.array_equal(self.values, codes):
            return self.source
        if self.values.dtype == codes.dtype == np.int8 and np.array_equal(self.values, codes.clip(low, high)):
            return emit_once(key, lambda: op.clip(self.source, int(low), int(high)))
        return emit_once(key, lambda: qdq.lookup(self.source, self.values, int(codes[0])))


def recoded(codes: Expr, dtype: str) -> Expr:
    """Signed codes as unsigned ones of the same width, or the reverse. They differ by half their range."""
    if dtype_of(codes) == dtype:
        return codes
    if (values := array_of(codes)) is not None:
        return constant(with_other_sign(values, dtype))
    if table := Table.of(codes):
        return Table(table.source, with_other_sign(table.values, dtype)).emit()
    old, new = (Quantization(1, Interval.of_type(each).low + 2**15) for each in (dtype_of(codes), dtype))
    quantize = producer(codes, "quantize")
    if quantize is not None and quantization_of(quantize) == old:
        earlier = Quantized.of(quantize.args[0])
        if earlier and earlier.quantization == new:
            return earlier.codes
    return emit_once((codes, dtype), lambda: qdq.quantize(qdq.dequantize(codes, old), new, dtype))


def with_other_sign(codes: np.ndarray, dtype: str) -> np.ndarray:
    """An array of signed codes as unsigned ones of the same width, or the reverse."""
    return (codes.view(f"u{codes.itemsize}") ^ (1 << 8 * codes.itemsize - 1)).view(dtype)


def _sources(known: list[Constant | Table | None]) -> set[Expr]:
    return {item.source for item in known if isinstance(item, Table)}


def evaluate(call: Call) -> Expr | None:
    """An elementwise call as a constant or a table, if it reads only constants and at most one source."""
    if operator_of(call) not in FUNCTIONS:
        return None
    known = [Constant.of(operand) or Table.of(operand) for operand in operands(call)]
    if len(_sources(known)) > 1:  # x and relu(x), perhaps
        known = [item.unclamped() if isinstance(item, Table) else item for item in known]
    sources = _sources(known)
    if not all(known) or len(sources) > 1:
        return None
    arrays = [item.array if isinstance(item, Constant) else item.values for item in known if item]
    if sources:
        scalars = all(item.values.size == 1 for item in known if isinstance(item, Constant))
        if not scalars or shape_of(call) != shape_of(*sources):
            return None
        arrays = [array.ravel() for array in arrays]
    with np.errstate(all="ignore"):
        values = np.asarray(FUNCTIONS[operator_of(call)](call, *arrays)).astype(dtype_of(call))
    return Table(sources.pop(), values).emit() if sources else constant(values)
