"""What Relax expressions become which layers. Each reader's docstring gives the form that it reads."""

from dataclasses import replace
from types import ModuleType

from tvm_cmsis_ext.relax.patterns import (
    arithmetic,
    conversions,
    floats,
    indices,
    movement,
    unquantized,
    weighted,
)
from tvm_cmsis_ext.relax.patterns.vocabulary import COMPILER, Pattern


def _patterns_in(*modules: ModuleType) -> tuple[Pattern, ...]:
    members = (member for module in modules for member in vars(module).items())
    return tuple(
        replace(each, name=f"{COMPILER}.{name}") for name, each in members if isinstance(each, Pattern)
    )


# A pattern takes its matches away from all later ones.
QUANTIZED_PATTERNS = _patterns_in(weighted, arithmetic, conversions, movement, unquantized)
FLOAT_PATTERNS = _patterns_in(floats)
INDEX_PATTERNS = _patterns_in(indices)
PATTERNS = QUANTIZED_PATTERNS + FLOAT_PATTERNS + INDEX_PATTERNS
