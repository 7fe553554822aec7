"""Arithmetic on int32 and float32 values, written once for numpy, C and assembly.

A formula is a graph of operations. An integer node knows the bounds of its value, and the constructors use
them to drop or fold whatever cannot matter. A real node is rounded to float32, and nothing is folded.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Union

import numpy as np
from numpy.typing import ArrayLike

from tvm_cmsis_ext.layers.rescale import Rescale, doubling_high_multiply, wrap32
from tvm_cmsis_ext.layers.tensor import Interval

Term = Union["Formula", float]
INT32 = Interval.of_type("int32")
_OPERATIONS: dict[str, Callable[..., Any]] = {  # any other is numpy's of the same name
    "saturating_add": lambda a, b: np.clip(a + b, *INT32),
    "wide_add": operator.add,
    "high_multiply": doubling_high_multiply,
    "high_word": lambda a, b: a * b >> 32,
    "rounded_word": lambda a, b: a * b + 2**31 >> 32,
    "unsigned_divide": lambda a, b: a % 2**32 // b,
    "shift_left": operator.lshift,
    "shift_right": operator.rshift,
    "leading_zeros": lambda x: 32 - np.frexp(x % 2**32)[1],
    "and": operator.and_,
    "xor": operator.xor,
    "clamp": lambda value, low, high: np.minimum(np.maximum(value, low), high),
    "if_greater": lambda x, y, then, otherwise: np.where(x > y, then, otherwise),
    "if_at_least": lambda x, y, then, otherwise: np.where(x >= y, then, otherwise),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": np.vectorize(math.erf),
    "kept": np.asarray,
    "as_real": np.asarray,
}
_REDUCED_AXES = {"across": -1, "pooled": -2}


class Bounds(NamedTuple):
    """The limits of a real clamp. Either may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    def then(self, later: "Bounds") -> "Bounds":
        """The one clamp that equals this one followed by `later`."""
        return Bounds(*(min(max(end, later.low), later.high) for end in self))


@dataclass(frozen=True, eq=False)
class Formula:
    operation: str
    arguments: tuple["Formula", ...] = ()
    bounds: Interval = INT32
    is_real: bool = False
    value: Any = 0  # of a constant; the position of an operand; the operation that a reduction repeats
    table: np.ndarray | None = None  # of a lookup
    wraps: bool = False  # the exact result may not fit 32 bits

    @staticmethod
    def operand(position: int, bounds: Interval | None = None) -> "Formula":
        """An integer within `bounds`, or without them a real."""
        return Formula("operand", (), bounds or INT32, not bounds, position)

    @staticmethod
    def of(term: Term) -> "Formula":
        """An integer constant, unless it is a formula already."""
        if isinstance(term, Formula):
            return term
        value = int(wrap32(term))
        return Formula("constant", (), Interval(value, value), value=value)

    @staticmethod
    def real(term: Term) -> "Formula":
        """A real constant, unless it is a formula already."""
        if isinstance(term, Formula):
            return term
        with np.errstate(over="ignore"):
            return Formula("constant", is_real=True, value=float(np.float32(term)))

    def apply(self, operation: str, *others: Term) -> "Formula":
        """Reals also have sqrt, exp, log, tanh, sigmoid and erf.

        An operation on integers must take its extremes where its arguments take theirs.
        """
        if self.is_real:
            return Formula(operation, (self, *map(Formula.real, others)), is_real=True)
        arguments = (self, *map(Formula.of, others))
        corners = np.array(list(itertools.product(*(each.bounds for each in arguments))), np.int64)
        results = _function(operation)(*corners.T)
        bounds = Interval(int(results.min()), int(results.max()))
        if bounds.low == bounds.high:
            return Formula.of(bounds.low)
        wraps = bounds.low < INT32.low or bounds.high > INT32.high
        return Formula(operation, arguments, INT32 if wraps else bounds, wraps=wraps)

    # Either type

    def __add__(self, term: Term) -> "Formula":
        if self.is_real:
            return self.apply("add", term)
        other = Formula.of(term)
        if self.is_constant and not other.is_constant:
            return other + self
        if (offset := other.constant_of("add")) is not None:
            return self + other.arguments[0] + offset
        if (offset := self.constant_of("add")) is not None:
            inner = self.arguments[0]
            return inner + (offset + other.value) if other.is_constant else inner + other + offset
        if other.is_constant and (shift := self.constant_of("shift_right")) is not None:
            inner, offset = self.arguments[0], other.value << shift
            if inner.constant_of("add") is not None and inner.fits_with(offset):
                return (inner + offset) >> shift
        return self if other.bounds == (0, 0) else self.apply("add", other)

    def __sub__(self, term: Term) -> "Formula":
        if self.is_real or not Formula.of(term).is_constant:
            return self.apply("subtract", term)
        return self + -Formula.of(term).value

    def __rsub__(self, number: float) -> "Formula":
        return (Formula.real if self.is_real else Formula.of)(number) - self

    def __mul__(self, term: Term) -> "Formula":
        if self.is_real:
            return self.apply("multiply", term)
        other = Formula.of(term)
        if self.is_constant and not other.is_constant:
            return other * self
        if other.is_constant and (offset := self.constant_of("add")) is not None:
            return self.arguments[0] * other + offset * other.value
        if other.is_constant and (factor := self.constant_of("multiply")) is not None:
            return self.arguments[0] * (factor * other.value)
        return self if other.bounds == (1, 1) else self.apply("multiply", other)

    def __neg__(self) -> "Formula":
        return self.apply("negative") if self.is_real else 0 - self

    def __abs__(self) -> "Formula":
        if self.is_real:
            return self.apply("abs")
        sign = self >> 31
        return Formula("subtract", (self ^ sign, sign), Interval(0, max(map(abs, self.bounds))))

    def minimum(self, term: Term) -> "Formula":
        """A NaN in `self` stays."""
        if self.is_real:
            return self.if_greater(term, term, self)
        return self if self.bounds.high <= Formula.of(term).bounds.low else self.apply("minimum", term)

    def maximum(self, term: Term) -> "Formula":
        """A NaN in `self` stays."""
        if self.is_real:
            return Formula.real(term).if_greater(self, term, self)
        return self if self.bounds.low >= Formula.of(term).bounds.high else self.apply("maximum", term)

    def clamp(self, limits: Interval | Bounds) -> "Formula":
        is_idle = limits == Bounds() if self.is_real else self.is_within(limits)
        return self if is_idle else self.apply("clamp", *limits)

    # Reals

    def __truediv__(self, term: Term) -> "Formula":
        return self.apply("divide", term)

    def if_greater(self, other: Term, then: Term, otherwise: Term) -> "Formula":
        return self.apply("if_greater", other, then, otherwise)

    def if_at_least(self, other: Term, then: Term, otherwise: Term) -> "Formula":
        return self.apply("if_at_least", other, then, otherwise)

    def as_real(self) -> "Formula":
        return Formula("as_real", (self,), is_real=True)

    def reinterpreted(self) -> "Formula":
        """The bits of a real as an integer, or the real that has an integer's bits."""
        return Formula("reinterpret", (self,), is_real=not self.is_real)

    # Integers

    def __lshift__(self, shift: "Formula | int") -> "Formula":
        return self.apply("shift_left", shift) if isinstance(shift, Formula) else self * (1 << shift)

    def __rshift__(self, shift: "Formula | int") -> "Formula":
        return self.apply("shift_right", shift) if shift else self

    def __and__(self, term: "Formula | int") -> "Formula":
        mask = Formula.of(term)
        return Formula("and", (self, mask), Interval(0, mask.bounds.high) if mask.bounds.low >= 0 else INT32)

    def __xor__(self, term: "Formula | int") -> "Formula":
        other = Formula.of(term)
        span = 1 << max(abs(end) for end in (*self.bounds, *other.bounds)).bit_length()
        return Formula("xor", (self, other), Interval(-span, span - 1).then(INT32))

    def saturating_add(self, term: "Formula | int") -> "Formula":
        return self + term if not self.apply("add", term).wraps else self.apply("saturating_add", term)

    def high_multiply(self, multiplier: "Formula | int") -> "Formula":
        """self * multiplier / 2**31, ties rounded up. The two are not both -2**31."""
        return self.apply("high_multiply", multiplier)

    def high_word(self, multiplier: "Formula | int") -> "Formula":
        """self * multiplier / 2**32, rounded down."""
        return self.apply("high_word", multiplier)

    def leading_zeros(self) -> "Formula":
        """The zero bits above the highest one. The value is not zero."""
        return Formula("leading_zeros", (self,), Interval(0, 32 - max(self.bounds.low, 1).bit_length()))

    def look_up(self, table: np.ndarray) -> "Formula":
        """The entry of an integer table at this index."""
        assert self.is_within((0, len(table) - 1))
        return Formula("lookup", (self,), Interval(int(table.min()), int(table.max())), table=table)

    def rounding_shift(self, shift: int) -> "Formula":
        """self / 2**shift, ties rounded up."""
        if self.fits_with(1 << shift >> 1):
            return (self + (1 << shift >> 1)) >> shift
        return ((self >> (shift - 1)) + 1) >> 1 if shift else self

    def rescale(self, by: Rescale, left_shift: int = 0, negatives_matter: bool = True) -> "Formula":
        """`Rescale.apply` of self * 2**left_shift. If negatives do not matter, they may be one too high."""
        multiplier, right_shift = int(by.multipliers[0]), int(by.right_shifts[0])
        left_shift += int(by.left_shifts[0])
        most = 2**30 >> left_shift  # from here on the result is 2**29 or more, far beyond any code
        value = self.clamp(Interval(-most, most)) if by.saturates and by.left_shifts[0] else self
        shifted = value << left_shift
        factor, fraction = divmod(multiplier << left_shift, 1 << (31 + right_shift))
        if not fraction and not shifted.wraps:
            return value * factor
        product = shifted.high_multiply(multiplier)
        if right_shift and by.rounds_once:
            product -= (shifted * multiplier >> 30) & 1  # the bit that rounded it up
        elif right_shift and negatives_matter:
            # One less turns a negative tie away from zero. Zero rounds to zero with or without it.
            product += -1 if shifted.bounds.high <= 0 else shifted >> 31
        return product.rounding_shift(right_shift)

    def requantize(self, by: Rescale, zero_point: int, limits: Interval) -> "Formula":
        return (self.rescale(by, negatives_matter=limits.low < zero_point) + zero_point).clamp(limits)

    def known_within(self, bounds: Interval) -> "Formula":
        """The same value, with bounds that the caller can prove and interval arithmetic cannot."""
        return replace(self, bounds=bounds)

    # Reductions. They repeat "add", "saturating_add", or "maximum", which passes over a NaN. A total of
    # "wide_add" has 64 bits, and can only be stored.

    def across(self, operation: str, count: int = 1, start: "Formula | None" = None) -> "Formula":
        """One value for a whole run: numpy's last axis. At most `count` values meet, those in `start` too."""
        bounds = self.bounds if operation == "maximum" else Interval(*(end * count for end in self.bounds))
        wraps = operation == "add" and not self.is_real and bounds != bounds.then(INT32)
        arguments = (self, start) if start else (self,)
        bounds = bounds if bounds == bounds.then(INT32) else INT32
        return Formula("across", arguments, bounds, self.is_real, operation, wraps=wraps)

    def pooled(self, operation: str, count: int = 1, start: "Formula | None" = None) -> "Formula":
        """One value for a window of at most `count` cells. In numpy, they are the axis before the run."""
        return replace(self.across(operation, count, start), operation="pooled")

    @property
    def identity(self) -> "Formula":
        """What a reduction of no values would give."""
        if self.is_real:
            return Formula.real(-math.inf if self.value == "maximum" else 0)
        return Formula.of(self.bounds.low if self.value == "maximum" else 0)

    def kept(self) -> "Formula":
        """The same value. It waits in the output during a reduction, and so is not computed again."""
        return Formula("kept", (self,), self.bounds, self.is_real)

    # The graph

    @property
    def is_constant(self) -> bool:
        return self.operation == "constant"

    def constant_of(self, operation: str) -> int | None:
        """c, if this is `operation`(x, c) for a constant c."""
        matches = self.operation == operation and self.arguments[1].is_constant
        return self.arguments[1].value if matches else None

    @property
    def left_shift(self) -> int | None:
        """n, if this is an integer's product with 2**n."""
        factor = 0 if self.is_real else self.constant_of("multiply") or 0
        return factor.bit_length() - 1 if factor > 0 and factor.bit_count() == 1 else None

    def is_within(self, limits: tuple[float, float]) -> bool:
        return limits[0] <= self.bounds.low and self.bounds.high <= limits[1]

    def fits_with(self, offset: int) -> bool:
        return not self.wraps and self.is_within((INT32.low - offset, INT32.high - offset))

    def nodes(self, is_leaf: Callable[["Formula"], bool] = lambda node: False) -> list["Formula"]:
        """Every node once, each after its arguments. Nothing behind a leaf is visited."""
        found: dict[Formula, None] = {}

        def visit(node: Formula) -> None:
            if node not in found:
                for argument in () if is_leaf(node) else node.arguments:
                    visit(argument)
                found[node] = None

        visit(self)
        return list(found)

    def rewritten(self, change: Callable[["Formula"], "Formula"]) -> "Formula":
        """Passes each node to `change`, once its arguments have been."""
        new: dict[Formula, Formula] = {}
        for node in self.nodes():
            arguments = tuple(new[argument] for argument in node.arguments)
            new[node] = change(node if arguments == node.arguments else replace(node, arguments=arguments))
        return new[self]

    def of_operands(self, operands: Sequence["Formula"]) -> "Formula":
        return self.rewritten(lambda node: operands[node.value] if node.operation == "operand" else node)

    def evaluate(self, operands: Sequence[ArrayLike]) -> np.ndarray:
        values: dict[Formula, np.ndarray] = {}
        for node in self.nodes():
            arguments = [values[argument] for argument in node.arguments]
            if not arguments:
                exact = node.value if node.is_constant else operands[node.value]
            elif node.table is not None:
                exact = node.table[arguments[0]]
            elif node.operation in _REDUCED_AXES:
                terms, *start = arguments
                each = np.split(terms, terms.shape[axis := _REDUCED_AXES[node.operation]], axis)
                exact = functools.reduce(_function(node.value), [*start, *each])
            else:
                exact = _function(node.operation)(*arguments)
            exact = wrap32(exact) if node.wraps else exact
            values[node] = np.asarray(exact, np.float32 if node.is_real else np.int64)
        return np.broadcast_to(values[self], np.broadcast_shapes(*map(np.shape, operands)))


def _function(operation: str) -> Callable[..., np.ndarray]:
    return _OPERATIONS.get(operation) or getattr(np, operation)
