"""Arithmetic on indices and flags."""

from tvm.relax.dpl import wildcard

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.layers import Layer
from tvm_cmsis_ext.layers.indices import DIVISIONS
from tvm_cmsis_ext.relax.expressions import operator_of
from tvm_cmsis_ext.relax.match import COMPARISONS, Match
from tvm_cmsis_ext.relax.patterns.vocabulary import call, pattern

_COMMUTING = "add multiply"  # TVM's matcher must be shown both of their operands
_LOGICAL = "equal not_equal logical_and logical_or logical_xor logical_not"
_OTHERS = " ".join(("subtract minimum maximum sign astype where", _LOGICAL, *DIVISIONS, *COMPARISONS))


@pattern(f"{_COMMUTING} {_OTHERS}", call(_COMMUTING, wildcard(), wildcard()) | call(_OTHERS))
def indices(match: Match) -> Layer:
    """add, subtract, multiply, a division, a comparison, minimum, maximum, sign, where, astype or a logical
    operator, of int32, int64 or bool; or a comparison of float32"""
    (operation,) = match.calls
    return match.layer(layers.IndexArithmetic, *operation.args, operation=operator_of(operation))
