"""Float kernels that are built from the weighted tiles."""

from tvm_cmsis_ext.codegen.kernels.floats.dense import AccumulatingFloatDense
from tvm_cmsis_ext.codegen.kernels.floats.matmul import FloatProducts
from tvm_cmsis_ext.layers import FloatFullyConnected, FloatMatMul, Layer
from tvm_cmsis_ext.machine.cpu import Cpu
from tvm_cmsis_ext.machine.kernel import Kernel


def candidates(layer: Layer, cpu: Cpu) -> list[Kernel]:
    match layer:
        case FloatFullyConnected() if AccumulatingFloatDense.suits(layer, cpu):
            return [AccumulatingFloatDense(layer, cpu)]
        case FloatMatMul():
            return [FloatProducts(layer, cpu)]
    return []
