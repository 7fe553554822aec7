"""Gives dense layers whose weights have a zero point the symmetric weights that fast kernels need."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tvm_cmsis_ext.layers import Concatenate, FullyConnected, Graph, Layer
from tvm_cmsis_ext.passes.rewriting import each_layer


def int8_shares(weights: np.ndarray) -> list[np.ndarray]:
    """The fewest arrays within int8's range that add up to `weights`."""
    parts = int(np.ceil(max(weights.max() / 127, weights.min() / -128, 1)))
    return [(weights + part) // parts for part in range(parts)]


@each_layer
def split_asymmetric_weights(layer: Layer, graph: Graph) -> Iterator[Layer]:
    """Repeats each input vector, and gives each repeat a share of the weights."""
    if not isinstance(layer, FullyConnected) or not layer.weight_zero_point:
        return
    shares, source = int8_shares(layer.filters), layer.input
    if len(shares) > 1:
        vectors = replace(source, shape=(source.size // layer.depth, layer.depth))
        shape = (vectors.shape[0], len(shares) * layer.depth)
        source = source.another("repeated", shape)
        yield Concatenate(inputs=(vectors,) * len(shares), output=source, label=layer.label, axis=1)
    yield replace(layer, inputs=(source,), weights=np.hstack(shares).astype(np.int8), weight_zero_point=0)
