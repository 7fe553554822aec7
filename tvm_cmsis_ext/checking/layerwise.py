"""Compares a run with a runtime that computes each layer in float.

A right integer layer may round one step away from it, and such steps add up through a network with no
useful bound. So the runtime computes each tensor from our own earlier tensors, and may differ by one step.
"""

from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np

from tvm_cmsis_ext.checking.difference import FLOAT_TOLERANCE, Difference, Tensors
from tvm_cmsis_ext.relax.normal_form.tables import with_other_sign

# Returns the outputs and the named tensors. Every reader of a tensor in the mapping reads that in its place.
Runtime = Callable[[Sequence[str], Tensors], Tensors]


def compare(
    runtime: Runtime,
    output_labels: Sequence[str],
    outputs: Sequence[np.ndarray],
    tensors: Tensors,
    share: float = FLOAT_TOLERANCE,
) -> list[Difference]:
    """`tensors` are layers' outputs by label, in the layers' own layouts and types. A float may be
    wrong by `share` of its tensor's largest magnitude."""
    expected = runtime(list(tensors), {})
    alike = {label: _as_in_file(tensors[label], expected[label]) for label in tensors if label in expected}
    ours = {label: values for label, values in alike.items() if values is not None}
    if ours:
        expected = runtime(list(ours), ours)
    compared = [*ours.items(), *zip(output_labels, outputs, strict=True)]
    return [
        Difference.of(label, values, expected[label], share, int(_are_codes(expected[label])))
        for label, values in compared
    ]


def _as_in_file(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """Undoes a change of sign and the transposes; None if the layer only helps to compute `theirs`."""
    if theirs.dtype.name == f"u{ours.dtype.name}":
        ours = with_other_sign(ours, theirs.dtype.name)
    if ours.size != theirs.size or ours.dtype != theirs.dtype:
        return None
    ours = ours.squeeze()
    # Channels first is the likeliest order, so it comes first and wins a tie.
    orders = permutations(np.roll(range(ours.ndim), 1).tolist())
    layouts = (ours.transpose(order).reshape(theirs.shape) for order in orders)
    return min(layouts, key=lambda values: np.abs(values.astype(np.float64) - theirs).sum())


def _are_codes(values: np.ndarray) -> bool:
    return values.dtype.kind in "iu" and values.itemsize <= 2
