"""Stands in for the functions of <math.h> that newlib cannot give us: those that set errno, which costs 1 kB
of static data, and those that hold the address of a table, which a loadable model cannot have."""

import math
import re
from collections.abc import Iterable
from decimal import Decimal
from fractions import Fraction
from functools import cache

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial, chebyshev

from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.codegen.writers import literals
from tvm_cmsis_ext.machine.unit import Unit

REPLACED = (
    *("acos", "acosh", "asin", "asinh", "atanh", "cosh", "erf", "exp", "exp10", "exp2", "expm1", "fmod"),
    *("hypot", "ldexp", "log", "log10", "log1p", "log2", "pow", "sinh", "sqrt", "tanh"),
    *("atan", "atan2", "cos", "nearbyint", "sin", "tan"),
)
_PARTS = ("fraction", "reduced_angle", "reduced_exp", "reduced_log", "turned_sine", "two_to")
_CALL = re.compile(rf"\b({'|'.join((*REPLACED, *_PARTS))})(f?)\(")
_ERF_LIMIT = 6  # from here on, erf is 1 in either precision


def with_own_maths(source: str, unit: Unit) -> str:
    """C that calls the functions of maths.c.j2 in place of the library's. Those are added to `unit`."""

    def redirected(call: re.Match[str]) -> str:
        name, suffix = call.groups()
        unit.helper(with_own_maths(_definition(name, suffix), unit))
        return f"tvm_cmsis_{call[0]}"

    return _CALL.sub(redirected, source)


@cache
def _definition(name: str, suffix: str) -> str:
    return render("kernels/maths.c.j2", name=name, f=suffix, real=_Precision(bool(suffix)), math=math)


def _pi(bits: int) -> Fraction:
    """Pi to at least `bits` places, by the series of Bailey, Borwein and Plouffe."""
    terms = ((4, 1), (-2, 4), (-1, 5), (-1, 6))
    one = 1 << bits + 16
    return Fraction(
        sum(a * (one >> 4 * k) // (8 * k + b) for k in range(bits // 4 + 4) for a, b in terms), one
    )


class _Precision:
    """The constants of float or double. Each series ends where its terms no longer show."""

    def __init__(self, is_single: bool) -> None:
        self.is_single = is_single
        self._limits = limits = np.finfo(np.float32 if is_single else np.float64)
        self.type, self.word = literals.c_type(limits.dtype.name), f"uint{limits.bits}_t"
        self.fraction_bits, self.bias = limits.nmant, limits.maxexp - 1

    def __call__(self, value: float) -> str:
        return literals.real(self._limits.dtype.type(value))

    def ln2_parts(self) -> tuple[str, str]:
        return self._parts(Fraction(Decimal(2).ln()))

    def quarter_turn_parts(self) -> tuple[str, str]:
        return self._parts(_pi(128) / 2)

    def _parts(self, value: Fraction) -> tuple[str, str]:
        """Two terms of `value`. The first is short enough that its product with any exponent is exact."""
        steps = 1 << (self.fraction_bits - self._limits.nexp)
        high = Fraction(round(value * steps), steps)
        return self(float(high)), self(float(value - high))

    def quarter_turns(self, digits: int) -> str:
        """2 / pi in base 256, from 8 places before the point to `digits` past the largest number's."""
        places = self._limits.maxexp // 8 + digits
        scaled = int(2 * 256**places / _pi(8 * places))
        return literals.initializer(np.frombuffer(scaled.to_bytes(8 + places, "big"), np.uint8))

    def sine_series(self, first_power: int) -> list[str]:
        """Taylor's terms of the sine from r^3, or of the cosine from r^2, in powers of r^2, within pi / 4."""
        powers = range(first_power, 11 if self.is_single else 18, 2)
        return self._descending((-1) ** (n // 2) / math.factorial(n) for n in powers)

    def atan_series(self) -> list[str]:
        """(atan(t) / t - 1) / t^2, in powers of t^2, for t within 1/2."""
        taylor = Polynomial([(-1) ** (n + 1) / (2 * n + 3) for n in range(30)])
        short = taylor.convert(domain=[0, 0.25], kind=Chebyshev).truncate(5 if self.is_single else 13)
        return self._descending(short.convert(kind=Polynomial).coef)

    def exp_series(self) -> list[str]:
        """(e^r - 1 - r) / r^2, for r within ln(2) / 2."""
        return self._descending(1 / math.factorial(n + 2) for n in range(6 if self.is_single else 12))

    def log_series(self) -> list[str]:
        """(2 atanh(s) / s - 2) / s^2, in powers of s^2, for s within 0.172."""
        return self._descending(2 / (2 * n + 3) for n in range(4 if self.is_single else 10))

    def erf_series(self) -> list[str]:
        """erf(x) / x - 1, in powers of x^2, for x within 1."""
        powers = range(11 if self.is_single else 19)
        terms = [2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in powers]
        return self._descending([terms[0] - 1, *terms[1:]])

    def erf_tail(self) -> tuple[int, str, list[str]]:
        """The limit of x, a variable that is -1 there and 1 at 1, and erfc(x) e^(x^2) in its powers."""
        scale, offset = 2 * _ERF_LIMIT / (_ERF_LIMIT - 1), (_ERF_LIMIT + 1) / (_ERF_LIMIT - 1)
        places = chebyshev.chebpts1(500)
        tail = [math.erfc(x) * math.exp(x * x) for x in scale / (places + offset)]
        terms = chebyshev.cheb2poly(chebyshev.chebfit(places, tail, 9 if self.is_single else 24))
        return _ERF_LIMIT, f"{self(scale)} / size - {self(offset)}", self._descending(terms)

    def _descending(self, terms: Iterable[float]) -> list[str]:
        return [self(term) for term in terms][::-1]
