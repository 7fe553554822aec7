"""The pieces that patterns are made of."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass

from tvm.relax.dpl import DFPattern, is_op, wildcard

from tvm_cmsis_ext.layers import BinaryLayer, Clamp, Layer
from tvm_cmsis_ext.layers.elementwise import BroadcastingLayer
from tvm_cmsis_ext.layers.pooling import Reduction
from tvm_cmsis_ext.layers.products import MatrixProduct
from tvm_cmsis_ext.relax.match import Match
from tvm_cmsis_ext.relax.rewriting import axes_of

COMPILER = "cmsis_nn"  # Relay's name has a hyphen, which in Relax would leak into C symbols

Reader = Callable[[Match], Layer]


@dataclass(frozen=True, eq=False)
class Pattern:
    anchors: tuple[str, ...]  # a module that calls none of these operators has no match
    form: DFPattern
    read: Reader  # returns a checked layer, or raises Unsupported
    name: str = ""  # the table gives it that of its variable


def pattern(anchors: str, form: DFPattern) -> Callable[[Reader], Pattern]:
    """Makes a reader into a pattern."""
    return lambda read: Pattern(tuple(anchors.split()), form, read)


def plain(kind: type[Layer], operators: str, form: DFPattern, spelling: str) -> Pattern:
    """The pattern of a layer that has nothing but one operator's tensors, and its clips or its axes."""

    def read(match: Match) -> Layer:
        found = match.call(*operators.split())
        tensors = found.args if issubclass(kind, BroadcastingLayer | MatrixProduct) else [match.root]
        if issubclass(kind, Reduction):
            return match.layer(kind, *tensors, axes=tuple(sorted(set(axes_of(found)))))
        if issubclass(kind, BinaryLayer | Clamp):
            return match.layer(kind, *tensors, activation=match.activation)
        return match.layer(kind, *tensors)

    read.__doc__ = spelling
    return pattern(operators, form)(read)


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
