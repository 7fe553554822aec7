"""What a model's tensors hold while its window has only zero points, which is how a stream starts."""

import numpy as np

from tvm_cmsis_ext.layers import Graph, Tensor
from tvm_cmsis_ext.layers.stream import LatestFrames


class Silence:
    """Only the rows that touch no padding are meant: no others are kept from run to run."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        windows = (layer.output for layer in graph.layers if isinstance(layer, LatestFrames))
        self._values = {each.name: np.full(each.shape, each.zero_point, each.dtype) for each in windows}

    def of(self, tensor: Tensor) -> np.ndarray:
        if tensor.data is not None:
            return tensor.data.reshape(tensor.shape)
        if tensor.name not in self._values:
            layer = self._graph.producers[tensor.name]
            with np.errstate(all="ignore"):
                self._values[tensor.name] = layer.evaluate(*map(self.of, layer.inputs)).astype(tensor.dtype)
        return self._values[tensor.name].reshape(tensor.shape)
