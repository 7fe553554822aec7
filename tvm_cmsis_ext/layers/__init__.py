"""The model as plain Python: one frozen dataclass a layer, with its support rules. No TVM here."""

from tvm_cmsis_ext.layers.attention import RescaledSoftmax
from tvm_cmsis_ext.layers.curves import Curve
from tvm_cmsis_ext.layers.detection import Detect
from tvm_cmsis_ext.layers.division import Divide, InverseRoot
from tvm_cmsis_ext.layers.elementwise import (
    Add,
    BinaryLayer,
    Maximum,
    Minimum,
    Multiply,
    PointwiseLayer,
    PRelu,
    SquaredDifference,
    Subtract,
)
from tvm_cmsis_ext.layers.fallback import Fallback
from tvm_cmsis_ext.layers.fine_sigmoid import FineSigmoid
from tvm_cmsis_ext.layers.floats import (
    FloatConv2D,
    FloatElementwise,
    FloatFullyConnected,
    FloatMatMul,
    FloatPool,
    FloatReduce,
    FloatResizeBilinear,
    FloatSoftmax,
    FloatTransposeConv2D,
)
from tvm_cmsis_ext.layers.graph import Graph
from tvm_cmsis_ext.layers.indexed import Gather, UpdateSlice
from tvm_cmsis_ext.layers.indices import IndexArithmetic
from tvm_cmsis_ext.layers.input_rows import InputRows
from tvm_cmsis_ext.layers.layer import IntegerLayer, Layer, WindowLayer
from tvm_cmsis_ext.layers.logic import Compare, Select
from tvm_cmsis_ext.layers.loop import Loop
from tvm_cmsis_ext.layers.movement import (
    Concatenate,
    Pad,
    Reshape,
    Resize,
    ResizeBilinear,
    ResizeNearest,
    Slice,
    Tile,
    Transpose,
)
from tvm_cmsis_ext.layers.normalization import L2Normalize, Normalize
from tvm_cmsis_ext.layers.pooling import (
    ArgMax,
    AveragePool,
    MaxPool,
    Mean,
    Pool,
    ReduceMax,
    RescaledAveragePool,
    Sum,
)
from tvm_cmsis_ext.layers.products import BatchMatMul, TransposeConv2D
from tvm_cmsis_ext.layers.ranking import Suppress, TopK
from tvm_cmsis_ext.layers.recurrent import Lstm, LstmCell, Svdf, TimeFilter
from tvm_cmsis_ext.layers.rescale import Rescale
from tvm_cmsis_ext.layers.softmax import LogSoftmax, Softmax
from tvm_cmsis_ext.layers.state import Duplicate, History, State
from tvm_cmsis_ext.layers.sums import AddMany, CumulativeSum
from tvm_cmsis_ext.layers.tensor import Interval, Quantization, Tensor
from tvm_cmsis_ext.layers.unary import (
    Absolute,
    Clamp,
    Dequantize,
    HardSwish,
    LeakyRelu,
    Logistic,
    Lookup,
    Quantize,
    Relu,
    Requantize,
    Tanh,
    UnaryLayer,
)
from tvm_cmsis_ext.layers.unquantized import Conv2DToFloat, FullyConnectedToFloat
from tvm_cmsis_ext.layers.user import UserFunction
from tvm_cmsis_ext.layers.weighted import Conv2D, FullyConnected, WeightedLayer
from tvm_cmsis_ext.layers.window import Reach, Sides, Window
