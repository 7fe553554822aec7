"""A summary's layers taken together, for models with more of them than a reader can scan."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from tvm_cmsis_ext.reports.summary import Summary

_FEWEST_LAYERS = 13
_SUMMED = [
    "macs",
    "instructions",
    "estimated_cycles",
    "measured_cycles",
    "share",
    "constant_bytes",
    "flash_bytes",
]


class Remark(NamedTuple):
    is_fallback: bool
    text: str  # untrusted
    layers: list[int]


def by_operator(layers: Sequence[Summary]) -> list[Summary]:
    """The sums for each operator, the costliest first. None where the layers are as quick to read."""
    members = defaultdict(list)
    for layer in layers:
        members[layer["operator"], layer["offloaded"]].append(layer)
    if len(layers) < _FEWEST_LAYERS or len(members) == len(layers):
        return []
    groups = map(_sum_of, members.values())
    return sorted(groups, key=lambda group: -group.get("estimated_cycles", group["macs"]))


def _sum_of(layers: list[Summary]) -> Summary:
    first = layers[0]
    group = {"operator": first["operator"], "offloaded": first["offloaded"], "count": len(layers)}
    group |= {key: sum(layer[key] for layer in layers) for key in _SUMMED if key in first}
    if "stall_cycles" in first:
        stalls = [layer["stall_cycles"] for layer in layers]
        group["stall_cycles"] = {kind: sum(each[kind] for each in stalls) for kind in stalls[0]}
        group["macs_per_cycle"] = group["macs"] / max(group["estimated_cycles"], 1)
    return group


def remarks(layers: Sequence[Summary]) -> list[Remark]:
    """Each fallback's reason and each kernel's note once, with the layers that it is about."""
    indices = defaultdict(list)
    for layer in layers:
        if not layer["offloaded"]:
            indices[True, layer["reason"]].append(layer["index"])
        elif layer.get("note"):
            indices[False, layer["note"]].append(layer["index"])
    return [Remark(is_fallback, text, about) for (is_fallback, text), about in indices.items()]


def spans(indices: Sequence[int]) -> str:
    """Layer numbers with their runs joined, such as "1, 2, 5-9"."""
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda at: at[1] - at[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs)
