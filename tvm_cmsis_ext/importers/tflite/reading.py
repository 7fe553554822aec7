"""What an operator's operands and options mean, whichever IR it is converted to."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import tflite

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import limits
from tvm_cmsis_ext.importers.input_shapes import Shape
from tvm_cmsis_ext.importers.tflite.dilation import DilatedConvolution
from tvm_cmsis_ext.importers.tflite.model import CALLING, CODE_TYPES, Model, OperatorInfo, TensorInfo
from tvm_cmsis_ext.layers import Quantization, Window

_ACTIVATIONS = {
    tflite.ActivationFunctionType.NONE: (-math.inf, math.inf),
    tflite.ActivationFunctionType.RELU: (0, math.inf),
    tflite.ActivationFunctionType.RELU6: (0, 6),
    tflite.ActivationFunctionType.RELU_N1_TO_1: (-1, 1),
}


@dataclass(frozen=True, eq=False)
class Reading(ABC):
    """One operator, with the shapes and constants that its inputs turned out to have."""

    operator: OperatorInfo
    expression: Callable[[TensorInfo], Any]  # a tensor's variable or constant
    op: ClassVar[Any]  # the IR's module of operators
    float_layer_types: ClassVar[tuple[str, ...]] = ()  # those that the IR's patterns take beside codes

    @abstractmethod
    def sliced(self, expr: Any, *bounds: list[int]) -> Any:
        """`bounds` are the axes, and then the starts, stops and steps along them."""

    @abstractmethod
    def dequantized(self, codes: Any, quantization: Quantization) -> Any: ...

    @abstractmethod
    def quantized(self, reals: Any) -> Any:
        """The codes of the operator's output."""

    @abstractmethod
    def constant(self, values: np.ndarray) -> Any: ...

    @abstractmethod
    def cast(self, expr: Any, dtype: str) -> Any: ...

    @abstractmethod
    def shape_of(self, tensor: TensorInfo) -> Shape: ...

    @abstractmethod
    def array_of(self, tensor: TensorInfo) -> np.ndarray | None: ...

    @property
    def output(self) -> TensorInfo:
        return self.operator.outputs[0]

    @property
    def is_quantized(self) -> bool:
        return self.output.dtype in CODE_TYPES

    def has_input(self, position: int) -> bool:
        return position < len(self.operator.inputs) and self.operator.inputs[position] is not None

    def tensor(self, position: int) -> TensorInfo:
        tensor = self.operator.inputs[position] if self.has_input(position) else None
        if tensor is None:
            raise ModelError(f"its input {position} is missing")
        return tensor

    def input(self, position: int = 0) -> Any:
        return self.expression(self.tensor(position))

    def real(self, position: int = 0) -> Any:
        tensor, expr = self.tensor(position), self.input(position)
        return self.dequantized(expr, tensor.quantization) if tensor.dtype in CODE_TYPES else expr

    def shape(self, position: int = 0, rank: int | None = None) -> Shape:
        shape = self.shape_of(self.tensor(position))
        if rank not in (None, len(shape)):
            raise ModelError(f"its input {position} must have {rank} axes, but has the shape {shape}")
        return shape

    def array(self, position: int) -> np.ndarray:
        return self.values_of(self.tensor(position))

    def values_of(self, tensor: TensorInfo) -> np.ndarray:
        if (values := self.array_of(tensor)) is None:
            position = self.operator.inputs.index(tensor)
            raise ModelError(f"its input {position} must be a constant, but is computed at run time")
        return values

    def integers(self, position: int) -> list[int]:
        return [int(value) for value in self.array(position).flat]

    def scalar(self, value: float) -> Any:
        """A constant of the first input's type."""
        return self.constant(np.array(value, self.tensor(0).dtype))

    def outline(self) -> np.ndarray:
        """An array of the input's shape that takes no memory, so that numpy can work out the output's."""
        return np.broadcast_to(np.False_, self.shape())


class TensorHooks:
    """How the conversions of TVM's own converter, in either IR, reach the operands of `node`.

    Tensors go by index, since names may repeat, and shapes are inferred, since stored ones may be stale.
    """

    file: Model
    node: Reading

    def has_expr(self, index: int) -> bool:
        return self.node.array_of(self.file.tensors[index]) is None

    def get_expr(self, index: int) -> Any:
        return self.node.expression(self.file.tensors[index])

    def get_tensor_expr(self, tensor: Any, is_sparse: bool = False) -> Any:
        return self.get_expr(tensor.tensor_idx)

    def get_tensor_value(self, tensor: Any, is_sparse: bool = False) -> np.ndarray:
        return self.node.values_of(self.file.tensors[tensor.tensor_idx])

    def get_tensor_shape(self, tensor: Any) -> Shape:
        return self.node.shape_of(self.file.tensors[tensor.tensor_idx])


def activation_bounds(function: int) -> tuple[float, float]:
    return _ACTIVATIONS[function]


def window_of(
    options: Any, size: Sequence[int], kernel: Sequence[int], dilation: Sequence[int] = (1, 1)
) -> Window:
    """The window of a convolution's or a pool's options over a (height, width) input."""
    modes = {tflite.Padding.SAME: "SAME", tflite.Padding.VALID: "VALID"}
    padding = modes[options.Padding()]
    window = Window.of(size, kernel, (options.StrideH(), options.StrideW()), dilation, padding)
    limits.check_count("cells in a window or stride", max(*window.extent, *window.stride), limits.MAX_WINDOW)
    if min(window.output_size(size)) < 1:
        raise ModelError(f"its window of {window.extent} does not fit its input of {tuple(size)}")
    return window


@dataclass(frozen=True)
class Convolution:
    options: Any
    to_ohwi: Shape  # the transposition of the stored weights
    window: Window
    filters: int
    groups: int
    unit_axis: int | None  # that a one-dimensional input gains first


def convolution_of(node: Reading) -> Convolution:
    is_depthwise = node.operator.name == "DEPTHWISE_CONV_2D"
    options = node.operator.options("DepthwiseConv2DOptions" if is_depthwise else "Conv2DOptions")
    to_ohwi = (3, 1, 2, 0) if is_depthwise else (0, 1, 2, 3)
    filters, *kernel, depth = (node.shape(1, rank=4)[axis] for axis in to_ohwi)
    unit_axis = None
    if isinstance(node.operator, DilatedConvolution):
        unit_axis = node.operator.unit_axis
        window = Window.of((), kernel, 1, node.operator.dilation, node.operator.padding)
    else:
        dilation = (options.DilationHFactor(), options.DilationWFactor())
        window = window_of(options, node.shape(rank=4)[1:3], kernel, dilation)
    channels = node.shape()[-1]
    if channels % depth or filters % (channels // depth) or (is_depthwise and depth != 1):
        raise ModelError(f"its weights of shape {node.shape(1)} do not fit its input of shape {node.shape()}")
    return Convolution(options, to_ohwi, window, filters, channels // depth, unit_axis)


def transposed_window(node: Reading, options: Any) -> tuple[Window, list[int]]:
    """The window of the convolution that a transposed one undoes, and the rows and columns it leaves over."""
    kernel, size = node.shape(1, rank=4)[1:3], node.integers(0)[1:3]
    forward = window_of(options, size, kernel)
    if forward.output_size(size) != node.shape(2, rank=4)[1:3]:
        raise ModelError(f"its output size {tuple(size)} does not fit its input of shape {node.shape(2)}")
    padded = [size[axis] + sum(forward.padding[axis::2]) for axis in (0, 1)]
    return forward, [(padded[axis] - kernel[axis]) % forward.stride[axis] for axis in (0, 1)]


def vectors_shape(node: Reading, options: Any) -> Shape:
    """The shape in which a fully connected layer reads its input."""
    (units, depth), shape = node.shape(1, rank=2), node.shape()
    if math.prod(shape) % depth:
        raise ModelError(f"its weights of shape {(units, depth)} do not fit its input of shape {shape}")
    keeps_axes = options.KeepNumDims() or len(shape) == 2 or len(shape) == len(node.output.shape)
    return shape if keeps_axes and shape[-1:] == (depth,) else (math.prod(shape) // depth, depth)


def bias_codes(node: Reading, options: Any, channels: int, position: int) -> np.ndarray:
    """A quantized layer's bias, zeros if it has none, in the type in which TFLM sums."""
    is_int16 = node.output.dtype == "int16"
    always_wide = is_int16 and node.operator.name in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
    if not node.has_input(position):
        is_wide = always_wide or (is_int16 and options.QuantizedBiasType() != tflite.TensorType.INT32)
        return np.zeros(channels, np.int64 if is_wide else np.int32)
    stored = node.array(position).ravel()
    if stored.dtype.kind != "i" or stored.size != channels:
        raise ModelError(
            f"it has {channels} filters, but a {stored.dtype} bias of shape {node.shape(position)}"
        )
    return stored.astype(np.int64) if always_wide else stored


def reduction_of(node: Reading) -> tuple[list[int], bool]:
    """The axes, which TFLite may list twice, and whether they are kept."""
    axes = range(len(node.shape()))
    reduced = sorted({axes[axis] for axis in node.integers(1)})
    return reduced, node.operator.options("ReducerOptions").KeepDims()


def checked_shape(model: Model, tensor: TensorInfo, dtype: str, shape: Shape) -> Shape:
    """The shape to give a result that its operator computes with this type and shape."""
    limits.check_shape(tensor.label, shape)
    if tensor.dtype == "complex64" and dtype == "float32" and shape[-1:] == (2,):
        return *checked_shape(model, tensor, tensor.dtype, shape[:-1]), 2
    is_stale = not tensor.shape or any(None in each.signature for each in (tensor, *model.inputs))
    is_view = len(shape) != len(tensor.shape) and math.prod(shape) == math.prod(tensor.shape)
    if dtype != tensor.dtype or not (is_stale or is_view or shape == tensor.shape):
        stored = f"{tensor.dtype} of shape {tensor.shape}"
        raise ModelError(f"its inputs give {dtype} of shape {shape}, but its output is {stored}")
    return shape if is_stale else tensor.shape


@contextmanager
def blaming(operator: OperatorInfo) -> Iterator[None]:
    """Names the operator in any error: for a malformed file, TVM raises every kind, in its own terms."""
    try:
        yield
    except Exception as error:
        label = operator.outputs[0].label if operator.outputs else ""
        operands = ", ".join(f"{each.dtype} {each.shape}" for each in operator.inputs if each)
        cause = f"its options and its operands, {operands}, do not fit each other"
        if isinstance(error, ModelError) and (error.__cause__ is None or operator.name in CALLING):
            cause = str(error)
        raise ModelError(f"{operator.name} {label!r} cannot be compiled: {cause}") from error
