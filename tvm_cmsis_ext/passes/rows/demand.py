"""Decides, from the outputs back, which rows of each tensor a run computes and which it keeps."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from tvm_cmsis_ext.layers import Concatenate, Graph, Layer, Pad, Slice, Tensor
from tvm_cmsis_ext.layers.rows import Axis
from tvm_cmsis_ext.layers.stream import LatestFrames
from tvm_cmsis_ext.passes.rows.axes import covering, hull
from tvm_cmsis_ext.passes.rows.motion import Motion


class Want(NamedTuple):
    """Rows that a layer reads. With no axis, it reads the whole tensor."""

    tensor: Tensor
    axis: Axis | None = None
    rows: range = range(0)

    def within(self, axis: Axis) -> range:
        return axis.holding(self.axis, self.rows) if self.axis else axis.rows


class Cut(NamedTuple):
    """What becomes of a layer's output."""

    axis: Axis
    computed: list[range]  # each by a layer of its own
    kept: range = range(0)  # from run to run
    new: range = range(0)  # the end of those, which each run computes


def cuts_of(
    graph: Graph, motions: Mapping[str, Motion], hop: int, keeps_early_rows: bool = True
) -> dict[Layer, Cut | None]:
    """The cut of each layer that is still needed. A layer with no cut stays as it is."""
    wants: dict[str, list[Want]] = defaultdict(list)
    for tensor in (*graph.outputs, *(state.next for state in graph.states)):
        wants[tensor.name].append(Want(tensor))
    cuts: dict[Layer, Cut | None] = {}
    for layer in reversed(graph.layers):
        if any(wants[tensor.name] for tensor in layer.outputs):
            name = layer.output.name
            cuts[layer] = cut = _cut(layer, wants[name], motions.get(name), hop, keeps_early_rows)
            reads = [Want(tensor) for tensor in layer.inputs]
            if cut and not isinstance(layer, LatestFrames):
                reads = [want for rows in cut.computed for want in wants_of(layer, cut.axis.number, rows)]
            for want in reads:
                wants[want.tensor.name].append(want)
    return cuts


def wants_of(layer: Layer, axis: int, rows: range) -> Iterator[Want]:
    """What `rows` of the layer's output read. An input of which they read nothing is left out."""
    for tensor, taps in zip(layer.inputs, layer.taps(axis) or (), strict=True):
        if taps is None or (read := taps.read(rows)) == taps.source.rows:
            yield Want(taps.source.tensor if taps else tensor)
        elif read:
            yield Want(taps.source.tensor, taps.source, read)


def _cut(
    layer: Layer, wants: list[Want], motion: Motion | None, hop: int, keeps_early_rows: bool
) -> Cut | None:
    shift = motion and motion.shift(hop)
    axis = motion.axis if motion and shift else _axis_to_cut(layer, wants)
    if axis is None:
        return None
    rows = {row for want in wants for row in want.within(axis)}
    if isinstance(layer, LatestFrames):
        given = axis.rows[-hop:]
        return Cut(axis, [given], *(_history(rows, hop, given) if min(rows) < given.start else ()))
    direct = Cut(axis, covering(rows))
    if motion and shift and not _only_selects(layer, axis) and (steady := rows.intersection(motion.steady)):
        if not keeps_early_rows:
            steady.intersection_update(covering(steady)[-1])
        kept, new = _history(steady, shift, range(max(steady) - shift + 1, max(steady) + 1))
        computed = covering(rows.difference(kept).union(new))
        if len(new) < len(kept) and sum(map(len, computed)) < sum(map(len, direct.computed)):
            return Cut(axis, computed, kept, new)
    return direct


def _only_selects(layer: Layer, axis: Axis) -> bool:
    """Whether a layer's steady rows are its input's, whose other readers may then share one history."""
    if isinstance(layer, Concatenate):
        return layer.axis == axis.number
    return (
        isinstance(layer, Pad | Slice)
        and layer.input.size // layer.input.shape[axis.number] == axis.outer * axis.inner
    )


def _history(rows: set[int], shift: int, latest: range) -> tuple[range, range]:
    """The rows that are, or move to be, one of `rows`; and those of them that are among the `latest`."""
    kept = range(min(rows), latest.stop, math.gcd(shift, hull(rows).step * (len(rows) > 1)))
    return kept, kept[-(shift // kept.step) :]


def _axis_to_cut(layer: Layer, wants: list[Want]) -> Axis | None:
    """The axis along which the output is read in part; or else that along which a slice drops most."""
    if layer.more_outputs:
        return None
    axes = [want.axis.seen_in(layer.output) if want.axis else None for want in wants]
    options = [axes[0]] if axes[0] and all(axis == axes[0] for axis in axes) else []
    if isinstance(layer, Slice):
        shares = [len(taken) / length for taken, length in zip(layer.ranges, layer.input.shape, strict=True)]
        options += [Axis(layer.output, shares.index(min(shares)))] if min(shares, default=1) < 1 else []
    return next((axis for axis in options if layer.taps(axis.number)), None)
