"""Keeps minimum and maximum away from TVM's C back end, which can get them wrong."""

from types import ModuleType
from typing import Any


def as_selection(tir: ModuleType, extreme: Any, dtype: Any) -> Any:
    """A Min or Max of `tir`, TVM's module for either IR, as a comparison.

    The back end keeps their operands in variables, and reuses one after a store has changed its source.
    """
    left, right = tir.Var("left", dtype), tir.Var("right", dtype)
    choice = tir.Select(left < right if isinstance(extreme, tir.Min) else left > right, left, right)
    return tir.Let(left, extreme.a, tir.Let(right, extreme.b, choice))
