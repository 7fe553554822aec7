"""The remainder of a float division that rounds down, in either IR."""

from typing import Any

Expr = Any


def floored_remainder(op: Any, dividend: Expr, divisor: Expr, zero: Expr) -> Expr:
    """C's fmod is exact, where TVM's x - floor(x / y) * y rounds, and is NaN for an infinite divisor."""
    rest = op.mod(dividend, divisor)
    has_wrong_sign = op.less(op.multiply(rest, op.sign(divisor)), zero)
    return op.where(has_wrong_sign, op.add(rest, divisor), rest)
