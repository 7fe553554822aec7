"""The vocabulary of the ONNX and NNEF operator tables.

An operator, type or attribute compiles only if its format's table lists it. The differential tests read the
same tables, and compare each entry with the format's runtime.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class Like(tuple[Any, ...]):
    """Values on which an attribute is tested. It takes any other too."""

    def __new__(cls, *values: Any) -> "Like":
        return super().__new__(cls, values)


class OneOf(Like):
    """An attribute's only values. Each is tested."""


@dataclass(frozen=True)
class Signature:
    types: tuple[str, ...]  # of the operand at position `typed`
    attributes: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # each a OneOf or a Like
    typed: int = 0
    outputs: int | None = 1  # how many may be read; None for any number
    constants: tuple[int, ...] = ()  # the operands that must be known at compile time

    def attribute_fault(self, attributes: Mapping[str, Any]) -> str | None:
        """Names the first attribute or value that is not listed."""
        for name, value in attributes.items():
            listed = self.attributes.get(name)
            if listed is None:
                return f"attribute {name!a} is not supported"
            if isinstance(listed, OneOf) and value not in listed:
                return f"{name} = {value!a:.40} is not supported, only {', '.join(map(repr, listed))}"
        return None


def each(operators: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(operators.split(), signature)
