"""The passes, in the order that they run."""

from collections.abc import Iterator

from tvm_cmsis_ext.layers import Graph, Layer, Loop
from tvm_cmsis_ext.passes.asymmetric import split_asymmetric_weights
from tvm_cmsis_ext.passes.constant_channels import fold_constant_channels
from tvm_cmsis_ext.passes.detection import detect_from_codes
from tvm_cmsis_ext.passes.floats import fuse_floats, repeat_depthwise_inputs
from tvm_cmsis_ext.passes.fusion import fuse_elementwise, fuse_pads, remove_idle_clamps
from tvm_cmsis_ext.passes.loops import hoist_projections, remove_unused_steps, with_body_rewritten
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.passes.packed import unpack_states
from tvm_cmsis_ext.passes.recurrent import lower_recurrent_layers, lower_unusual_recurrent_layers
from tvm_cmsis_ext.passes.repeats import merge_repeated_layers, share_weights
from tvm_cmsis_ext.passes.rewriting import Pass, each_layer
from tvm_cmsis_ext.passes.rings import index_long_histories
from tvm_cmsis_ext.passes.rows import keep_rows_between_hops, merge_slices, remove_unread_rows
from tvm_cmsis_ext.passes.signal import remove_energy_masks, view_sign_casts
from tvm_cmsis_ext.passes.sparsity import expect_dead_channels, expect_zeros
from tvm_cmsis_ext.passes.spectra import fuse_spectra
from tvm_cmsis_ext.passes.state import shift_histories_in_place
from tvm_cmsis_ext.passes.unused import remove_unused_channels, remove_unused_layers, trim_kernels
from tvm_cmsis_ext.passes.upsampling import merge_tiles
from tvm_cmsis_ext.passes.verifier import verified
from tvm_cmsis_ext.passes.views import (
    merge_transposes,
    remove_reshapes,
    stand_sequences_upright,
    unflatten_dense_inputs,
)


@each_layer
def _optimize_loop_bodies(layer: Layer, graph: Graph) -> Iterator[Layer]:
    if isinstance(layer, Loop):
        yield with_body_rewritten(layer, optimize)


_TIDYING: list[Pass] = [
    view_sign_casts,
    remove_reshapes,
    remove_energy_masks,
    remove_reshapes,
    remove_unused_layers,
    remove_unused_steps,
    _optimize_loop_bodies,
    hoist_projections,
]
_LOWERING: list[Pass] = [
    remove_reshapes,
    detect_from_codes,
    merge_tiles,
    lower_to_kernels,
    merge_transposes,
    fuse_spectra,
    fuse_pads,
    fuse_elementwise,
    remove_idle_clamps,
    fuse_floats,
    remove_reshapes,
    shift_histories_in_place,
    remove_unused_layers,
]
_DEAD_FILTERS: list[Pass] = [fold_constant_channels, remove_unused_channels]
_ROWS: list[Pass] = [
    keep_rows_between_hops,  # first: with its unread rows gone, a dilated layer would be a strided one
    remove_unread_rows,
    remove_unused_steps,
    remove_reshapes,
    unpack_states,  # now that parts which a later assignment replaces are gone
    shift_histories_in_place,
    remove_unused_layers,
]
_RESHAPING: list[Pass] = [
    index_long_histories,
    merge_slices,
    split_asymmetric_weights,
    trim_kernels,
    stand_sequences_upright,
    repeat_depthwise_inputs,
    unflatten_dense_inputs,
    expect_zeros,
    share_weights,
]


def passes_for(remove_dead_filters: bool = True, keep_shapes: bool = False) -> list[Pass]:
    """The passes to run. With `keep_shapes`, layers stay as the model has them, as a library expects."""
    if keep_shapes:
        return [lower_unusual_recurrent_layers, *_TIDYING, *_LOWERING, keep_rows_between_hops]
    if not remove_dead_filters:  # nor any other tensor: a check layer by layer needs them all
        lowering = [lower_recurrent_layers, *_TIDYING, *_LOWERING]
        return [*lowering, keep_rows_between_hops, *_RESHAPING, expect_dead_channels]
    lowering = [lower_recurrent_layers, *_TIDYING, merge_repeated_layers, *_LOWERING]
    return [*lowering, *_DEAD_FILTERS, *_ROWS, *_RESHAPING]


def optimize(graph: Graph, remove_dead_filters: bool = True, keep_shapes: bool = False) -> Graph:
    for rewrite in passes_for(remove_dead_filters, keep_shapes):
        graph = verified(rewrite, graph)
    return graph
