"""The pieces that patterns are made of."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm.relax.dpl import DFPattern, is_op, wildcard

from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.relax.match import Match

COMPILER = "cmsis_nn"  # Relay's name has a hyphen, which in Relax would leak into C symbols

Reader = Callable[[Match], Layer]


@dataclass(frozen=True, eq=False)
class Pattern:
    name: str
    anchors: tuple[str, ...]  # a module that calls none of these operators has no match
    form: DFPattern
    read: Reader  # returns a checked layer, or raises Unsupported


def pattern(anchors: str, form: DFPattern) -> Callable[[Reader], Pattern]:
    """Makes a reader into the pattern of its name."""
    return lambda read: Pattern(f"{COMPILER}.{read.__name__}", tuple(anchors.split()), form, read)


def call(operators: str, *operands: DFPattern) -> DFPattern:
    """A call to one of `operators`, whose first operands are as given."""
    calls = (
        is_op(f"relax.{name}")(*operands or [wildcard()], varg_default_wildcard=True)
        for name in operators.split()
    )
    return functools.reduce(operator.or_, calls)


def optional(operators: str, operand: DFPattern, *others: DFPattern) -> DFPattern:
    return call(operators, operand, *others) | operand


def real() -> DFPattern:
    """dequantize(codes)"""
    return call("dequantize")


def codes(result: DFPattern) -> DFPattern:
    """quantize(result)"""
    return call("quantize", result)


def clipped(result: DFPattern) -> DFPattern:
    return optional("clip nn.relu", result)


def activated_codes(result: DFPattern) -> DFPattern:
    """quantize(result), with an optional clip of the real values and another of the codes."""
    return optional("clip", codes(clipped(result)))
