"""What Relax expressions become which layers. Each reader's docstring gives the form that it reads."""

from tvm_cmsis_ext.relax.patterns import arithmetic, conversions, movement, weighted
from tvm_cmsis_ext.relax.patterns.vocabulary import Pattern

# A pattern takes its matches away from all later ones.
PATTERNS: tuple[Pattern, ...] = tuple(
    member
    for module in (weighted, arithmetic, conversions, movement)
    for member in vars(module).values()
    if isinstance(member, Pattern)
)

__all__ = ["PATTERNS", "Pattern"]
