"""Fixes the shapes of a model's inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.limits import check_shape
from tvm_cmsis_ext.layers.naming import Key, position_of

Shape = tuple[int, ...]
InputShapes = Mapping[Any, Sequence[int]] | None  # by name or by position
_ONE_BATCH: Sequence[int] = [1]  # known by its identity: stands for a shape whose dynamic lengths are all 1


def with_states(given: InputShapes, states: Iterable[Key]) -> InputShapes:
    """Lets the inputs that are state have their batch along any axis, as an LSTM's is along the second."""
    return {**dict.fromkeys(states, _ONE_BATCH), **(given or {})} or None


def resolve(declared: Sequence[tuple[str, Sequence[int | None]]], given: InputShapes) -> list[Shape]:
    """The shape of each (label, shape) input, None being a dynamic length. A dynamic batch is 1."""
    labels = [label for label, _ in declared]
    given = given or {}
    states = {position_of(key, labels, "input") for key, shape in given.items() if shape is _ONE_BATCH}
    given = {key: shape for key, shape in given.items() if shape is not _ONE_BATCH}
    if unknown := [key for key in given if key not in labels and key not in range(len(labels))]:
        raise ModelError(f"the model has no input {unknown[0]!r}; its inputs are {labels}")
    usual = {at: [length or 1 for length in declared[at][1]] for at in states}
    return [
        _fixed(label, shape, given.get(label, given.get(position, usual.get(position))))
        for position, (label, shape) in enumerate(declared)
    ]


def _fixed(label: str, declared: Sequence[int | None], given: Sequence[int] | None) -> Shape:
    written = "x".join("?" if length is None else str(length) for length in declared)
    if given is None and None in declared[1:]:
        raise ModelError(f"input {label!r} has the dynamic shape {written}: fix it with --input-shape")
    shape = tuple(1 if length is None else int(length) for length in (declared if given is None else given))
    if len(shape) != len(declared) or any(old not in (None, new) for old, new in zip(declared, shape)):  # noqa: B905
        raise ModelError(f"input {label!r} has the shape {written}, which {shape} does not fit")
    if min(shape, default=1) < 1:
        raise ModelError(f"every length of input {label!r} must be positive, but its shape is {shape}")
    check_shape(label, shape)
    return shape
