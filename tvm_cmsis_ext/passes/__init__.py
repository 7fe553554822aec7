"""Exact graph rewrites: none changes an output bit."""

from tvm_cmsis_ext.layers import Graph
from tvm_cmsis_ext.passes.lowering import lower_to_kernels
from tvm_cmsis_ext.passes.views import remove_reshapes


def optimize(graph: Graph, remove_dead_filters: bool = True) -> Graph:
    return lower_to_kernels(remove_reshapes(graph))
