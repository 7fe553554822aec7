"""Exact graph rewrites: none changes an output bit."""

from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.passes.asymmetric import split_asymmetric_weights
from tvm_cmsis_ext.passes.constant_channels import fold_constant_channels
from tvm_cmsis_ext.passes.fusion import fold_pads, fuse_elementwise
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.passes.unused import remove_unused_channels, remove_unused_layers, trim_kernels
from tvm_cmsis_ext.passes.upsampling import merge_tiles
from tvm_cmsis_ext.passes.views import remove_reshapes, stand_sequences_upright, unflatten_dense_inputs


def optimize(graph: Graph, remove_dead_filters: bool = True, keep_shapes: bool = False) -> Graph:
    """With `keep_shapes`, layers stay as the model has them, which is what a library is tuned for."""
    graph = lower_to_kernels(merge_tiles(remove_reshapes(graph)))
    graph = remove_unused_layers(remove_reshapes(fuse_elementwise(fold_pads(graph))))
    if keep_shapes:
        return graph
    if remove_dead_filters:
        graph = remove_unused_channels(fold_constant_channels(graph))
    graph = trim_kernels(split_asymmetric_weights(graph))
    return unflatten_dense_inputs(stand_sequences_upright(graph))
