"""Which call computes a layer, or why none does."""

from collections.abc import Callable
from typing import Any

from tvm_cmsis_ext import layers
from tvm_cmsis_ext.codegen.kernels.cmsis_nn import recurrent, unweighted, weighted
from tvm_cmsis_ext.codegen.kernels.cmsis_nn.call import Declined, LibraryCall
from tvm_cmsis_ext.layers.layer import IntegerLayer
from tvm_cmsis_ext.machine.cpu import Cpu

_CALLS: dict[type[layers.Layer], Callable[[Any, Cpu], LibraryCall]] = {
    layers.Conv2D: weighted.convolution,
    layers.FullyConnected: weighted.fully_connected,
    layers.MaxPool: unweighted.pool,
    layers.AveragePool: unweighted.pool,
    layers.Add: unweighted.add,
    layers.Multiply: unweighted.multiply,
    layers.Softmax: unweighted.softmax,
    layers.Pad: unweighted.pad,
    layers.Lstm: recurrent.lstm,
    layers.Svdf: recurrent.svdf,
}


def call_for(layer: layers.Layer, cpu: Cpu) -> LibraryCall:
    """The call that computes `layer` exactly. If there is none, `Declined` says why."""
    if type(layer) not in _CALLS:
        raise Declined(f"No CMSIS-NN function is called for {type(layer).__name__}.")
    has_int16 = any(tensor.dtype != "int8" for tensor in (*layer.inputs, layer.output))
    if isinstance(layer, IntegerLayer) and has_int16 and not layer.is_tflm:
        raise Declined("CMSIS-NN's int16 functions follow TFLM, with no zero points and shorter multipliers.")
    return _CALLS[type(layer)](layer, cpu)
