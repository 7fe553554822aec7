"""tanh from a table: half the cycles of the formula, for 2 kB of flash and an error of up to 2e-6."""

import numpy as np

from tvm_cmsis_ext.codegen.kernels.lanes.functions import ROUNDER
from tvm_cmsis_ext.layers.formula import Bounds, Formula

_STEPS = 32  # entries to a unit
_MIDDLE = 256
_PLACES = np.arange(-_MIDDLE, _MIDDLE) / _STEPS
_TABLE = np.array([-1, *np.tanh(_PLACES[1:-1]), 1], np.float32)


def has_tanh(formula: Formula) -> bool:
    return any(node.operation == "tanh" for node in formula.nodes())


def tabulated(formula: Formula) -> Formula:
    return formula.rewritten(lambda node: _tanh(*node.arguments) if node.operation == "tanh" else node)


def _tanh(x: Formula) -> Formula:
    """With t the nearest entry and r the way from its place, t + (1 - t^2) (r - t r^2 - r^3 / 3)."""
    x = x.clamp(Bounds(_PLACES[0], _PLACES[-1]))
    rounder = (ROUNDER + _MIDDLE) / _STEPS
    rounded = x + rounder
    entry = (rounded.reinterpreted() & len(_TABLE) - 1).look_up(_TABLE.view(np.int32)).reinterpreted()
    rest = x - (rounded - rounder)
    bend = rest.apply("multiply_add", 1 / 3, entry).apply("multiply_add", rest, -1) * rest
    return entry.apply("multiply_add", entry, -1).apply("multiply_add", bend, entry)
