"""Keeps the rows that earlier hops computed, and finds which hop would save more."""

from dataclasses import replace
from functools import partial

from tvm_cmsis_ext.layers import Graph, Layer
from tvm_cmsis_ext.layers.stream import LatestFrames, Streaming
from tvm_cmsis_ext.passes.rows.cutting import with_cuts
from tvm_cmsis_ext.passes.rows.demand import Cut, cuts_of
from tvm_cmsis_ext.passes.rows.motion import motions_of
from tvm_cmsis_ext.passes.rows.stops import stops_of
from tvm_cmsis_ext.passes.state import shift_histories_in_place
from tvm_cmsis_ext.passes.unused import remove_unused_layers

_LITTLE_SAVED = 0.9  # a hop with more than this share of the window's work is told of any shorter one


def keep_rows_between_hops(graph: Graph) -> Graph:
    """Replaces `LatestFrames` with a history of each tensor's rows, as short as its readers allow."""
    frames = next((layer for layer in graph.layers if isinstance(layer, LatestFrames)), None)
    if frames is None:
        return graph
    motions, hop, window = motions_of(graph), frames.hop, frames.window
    cuts = partial(cuts_of, graph, motions, keeps_early_rows=frames.keeps_early_rows)
    whole = max(_work(cuts(window)), 1)

    def share(other: int) -> float:
        return _work(cuts(other)) / whole

    stream = Streaming(frames.axis, window, hop, share(hop))
    periods = {motion.period for motion in motions.values()}
    others = {hop + step for period in periods for step in (-(hop % period), -hop % period)}
    others |= periods if stream.share_of_work > _LITTLE_SAVED else set()
    shares = [(share(other), other) for other in others if 0 < other < window]
    if shares and (best := min(shares))[0] < stream.share_of_work:
        stream = replace(stream, better=replace(stream, share_of_work=best[0], hop=best[1]))
    stream = replace(stream, stops=stops_of(graph, motions, hop))
    streamed = replace(with_cuts(graph, cuts(hop), motions), stream=stream)
    return remove_unused_layers(shift_histories_in_place(streamed))


def _work(cuts: dict[Layer, Cut | None]) -> float:
    return sum(
        (layer.macs or layer.output.size) * (sum(map(len, cut.computed)) / len(cut.axis.rows) if cut else 1)
        for layer, cut in cuts.items()
        if not isinstance(layer, LatestFrames)
    )
