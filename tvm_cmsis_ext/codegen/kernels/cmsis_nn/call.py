"""A kernel that is one call into CMSIS-NN."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tvm_cmsis_ext.codegen.templates import render
from tvm_cmsis_ext.layers import Layer, Window
from tvm_cmsis_ext.machine import guesses
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel
from tvm_cmsis_ext.machine.unit import Unit

LONGEST_AXIS = 2**15 - 1  # the library keeps coordinates and some counts in 16 bits


class Declined(Exception):
    """The library lacks this layer, or gets it wrong. The message says which."""


@dataclass(frozen=True, eq=False)
class Struct:
    """A constant `cmsis_nn_<kind>`, passed by its address. A dict among the fields is a nested structure."""

    kind: str
    fields: dict[str, Any]
    name: str = ""  # structures of one name are defined once


@dataclass(frozen=True, eq=False)
class Array:
    """A constant array."""

    stem: str
    values: np.ndarray
    cast: str = ""  # for the fields that the library reads but does not declare const


@dataclass(frozen=True)
class Buffer:
    """What a function needs in its context, and how to ask the library for that size."""

    size: int
    query: str
    arguments: Sequence[Any]
    contents: Array | None = None  # if None, it is scratch


class LibraryCall(Kernel[Layer]):
    """Arguments are C expressions, integers, `Struct`s and `Array`s. A `buffer` comes before them."""

    takes_row_ranges = False
    returns_status = True
    c_stack_bytes = 768  # the library's own frames
    overread_bytes = 16

    def __init__(
        self,
        layer: Layer,
        cpu: Cpu,
        function: str,
        arguments: Sequence[Any],
        buffer: Buffer | None = None,
        note: str = "",
    ) -> None:
        super().__init__(layer, cpu)
        self.name, self.arguments, self.buffer, self.note = function, arguments, buffer, note
        self.scratch_bytes = buffer.size if buffer and not buffer.contents else 0

    def write(self, unit: Unit) -> str:
        unit.compiled(guesses.CMSIS_NN_PRODUCT, self.layer.macs)
        unit.compiled(guesses.CMSIS_NN_FINISH, self.layer.output.size)
        unit.include('"arm_nnfunctions.h"')
        spell = _Speller(unit)
        context = None
        if buffer := self.buffer:
            context = spell({"buf": buffer.contents or "scratch", "size": buffer.size})
            if buffer.query:
                unit.init_checks.append(
                    f"{buffer.query}({', '.join(map(spell, buffer.arguments))}) <= {buffer.size}"
                )
        arguments = [spell(argument) for argument in self.arguments]
        return render("kernels/cmsis_nn/call.c.j2", kernel=self, context=context, arguments=arguments)


class _Speller:
    """Writes arguments as C, defining what they point at in the unit."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.addresses: dict[Struct, str] = {}

    def __call__(self, value: Any) -> str:
        if isinstance(value, Array):
            return value.cast + self.unit.constant(value.stem, value.values)
        if isinstance(value, dict):
            return "{" + ", ".join(f".{field} = {self(inner)}" for field, inner in value.items()) + "}"
        if isinstance(value, Struct):
            if value not in self.addresses:
                name = value.name or f"{value.kind}_{len(self.unit.helpers)}"
                self.unit.helper(f"static const cmsis_nn_{value.kind} {name} = {self(value.fields)};")
                self.addresses[value] = f"&{name}"
            return self.addresses[value]
        return str(value)


def dims(*lengths: int) -> Struct:
    return Struct("dims", dict(zip("nhwc", lengths, strict=True)), "dims_" + "x".join(map(str, lengths)))


def tile(pair: Sequence[int]) -> dict[str, int]:
    return {"h": pair[0], "w": pair[1]}


def limits(low: int, high: int) -> dict[str, int]:
    return {"min": low, "max": high}


def suffix(layer: Layer) -> str:
    """s8 or s16, as the library's names end."""
    return f"s{8 * layer.input.itemsize}"


def require_short_axes(layer: Layer, window: Window) -> None:
    padded = (layer.input.shape[1 + axis] + sum(window.padding[axis::2]) for axis in (0, 1))
    if max(*padded, *window.stride, layer.input.channels, layer.output.channels) > LONGEST_AXIS:
        raise Declined(f"CMSIS-NN takes no axis longer than {LONGEST_AXIS}.")
