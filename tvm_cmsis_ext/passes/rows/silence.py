"""What a model's tensors hold while its window has only zero points, which is how a stream starts."""

from collections.abc import Collection

import numpy as np

from tvm_cmsis_ext.layers import Graph, Tensor


class Silence:
    """The values of the `moving` tensors in silence. Only steady rows are right, and only they are kept."""

    def __init__(self, graph: Graph, moving: Collection[str]) -> None:
        self._graph, self._moving, self._values = graph, moving, dict[str, np.ndarray]()

    def of(self, tensor: Tensor) -> np.ndarray:
        if tensor.data is not None:
            return tensor.data.reshape(tensor.shape)
        if tensor.name not in self._moving:
            return np.zeros(tensor.shape, tensor.dtype)
        if tensor.name not in self._values:
            layer = self._graph.producers[tensor.name]
            with np.errstate(all="ignore"):
                self._values[tensor.name] = layer.evaluate(*map(self.of, layer.inputs)).astype(tensor.dtype)
        return self._values[tensor.name].reshape(tensor.shape)
