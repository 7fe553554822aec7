"""A .tflite file as plain, validated data."""

import inspect
import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import flatbuffers
import numpy as np
import tflite
from flatbuffers import flexbuffers
from flatbuffers.number_types import Int32Flags

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers import input_shapes, limits
from tvm_cmsis_ext.importers.tflite import compression
from tvm_cmsis_ext.layers import Interval, Quantization
from tvm_cmsis_ext.layers.rounding import Rounding
from tvm_cmsis_ext.matching.ports import Interface, Port

CODE_TYPES = ("int8", "uint8", "int16")
NUMERIC_TYPES = (*CODE_TYPES, "int32", "int64", "uint32", "uint64", "float16", "float32", "bool")
CALLING = ("CALL_ONCE", "IF", "WHILE")  # the operators that run another subgraph


_TYPE_NAMES = {code: name.lower() for name, code in vars(tflite.TensorType).items() if name.isupper()}
_TYPE_NAMES |= {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}  # newer than `tflite`
_OPTIONS_TYPES = {
    code: getattr(tflite, name)
    for name, code in vars(tflite.BuiltinOptions).items()
    if name.endswith("Options")
}
_EMPTY_TABLE = (struct.pack("<HHi", 4, 4, 4), 4)  # a vtable without fields, and its table
_BUILTIN_CODE = 10  # its place in the vtable of an OperatorCode
_MAX_FIELDS = 16  # of an options table
# Stands for a scale of 0. It is the least float32, so it vanishes even beside a converter's tiniest scales.
_VANISHING_SCALE = 2.0**-149


@dataclass(frozen=True, eq=False)
class TensorInfo:
    index: int
    label: str
    shape: tuple[int, ...]  # as stored, which may be stale
    signature: tuple[int | None, ...]  # None for a dynamic length
    dtype: str
    scales: np.ndarray  # empty unless quantized
    zero_points: np.ndarray
    channel_axis: int
    data: np.ndarray | None
    is_sparse: bool
    is_variable: bool  # `data` is then its value after a reset
    is_packed: bool = False  # the file holds it as int4, and `data` as int8

    @property
    def is_quantized(self) -> bool:
        return self.scales.size > 0

    @property
    def holds_codes(self) -> bool:
        return self.is_quantized and self.dtype in CODE_TYPES

    @property
    def quantization(self) -> Quantization:
        if self.scales.size != 1:
            raise ModelError(f"tensor {self.label!r} needs one scale, but has {self.scales.size}")
        return Quantization(float(self.scales[0]), int(self.zero_points[0]))


@dataclass(frozen=True, eq=False)
class OperatorInfo:
    name: str  # such as CONV_2D; a custom operator has its own
    is_custom: bool
    inputs: tuple[TensorInfo | None, ...]  # None for an omitted one
    outputs: tuple[TensorInfo, ...]
    table: tflite.Operator

    @property
    def tensors(self) -> list[TensorInfo]:
        """The inputs that are not omitted, and then the outputs."""
        return [each for each in (*self.inputs, *self.outputs) if each]

    def options(self, name: str) -> Any:
        """The options of the given table type, or their defaults if the file has none."""
        options, table = getattr(tflite, name)(), self.table.BuiltinOptions()
        is_present = table is not None and self.table.BuiltinOptionsType() == getattr(
            tflite.BuiltinOptions, name
        )
        options.Init(*((table.Bytes, table.Pos) if is_present else _EMPTY_TABLE))
        return options

    @property
    def custom_options(self) -> Mapping[str, Any]:
        stored = _vector(self.table.CustomOptionsAsNumpy())
        return flexbuffers.Loads(stored.tobytes()) if stored.size else {}

    @property
    def chosen_options(self) -> Mapping[str, Any]:
        """The options that differ from their defaults, named as in the schema."""
        return _chosen_options(self.table)


@dataclass(frozen=True, eq=False)
class Model:
    """One subgraph: the main one, unless an operator of that has called it."""

    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    operators: tuple[OperatorInfo, ...]
    tensors: tuple[TensorInfo, ...]
    table: tflite.Model
    contents: bytes  # of the file
    number: int = 0

    def called(self, number: int) -> "Model":
        """The subgraph that one of its operators names. Calls only go to later ones, so none is endless."""
        if not self.number < number < self.table.SubgraphsLength():
            raise ModelError(f"it calls subgraph {number}, which is not among those that follow its own")
        return read(self.contents, number)

    @property
    def interface(self) -> Interface:
        inputs, outputs = (
            [Port(tensor.label, tensor.quantization if tensor.scales.size == 1 else None) for tensor in side]
            for side in (self.inputs, self.outputs)
        )
        return Interface(inputs, outputs, Rounding.TFLM)

    def input_shapes(self, given: input_shapes.InputShapes) -> list[input_shapes.Shape]:
        return input_shapes.resolve([(tensor.label, tensor.signature) for tensor in self.inputs], given)


def read(contents: bytes, number: int = 0) -> Model:
    if contents[4:8] != b"TFL3":
        raise ModelError("the file is not a TFLite model: it lacks the identifier TFL3")
    try:
        return _read_model(tflite.Model.GetRootAs(contents), contents, number)
    except ModelError:
        raise
    except (struct.error, IndexError, TypeError, ValueError) as error:
        raise ModelError("the TFLite file is truncated or corrupt") from error


def _read_model(table: tflite.Model, contents: bytes, number: int) -> Model:
    if not table.SubgraphsLength():
        raise ModelError("the TFLite file holds no graph")
    graph = table.Subgraphs(number)
    if 4 * max(graph.OperatorsLength(), graph.TensorsLength()) > len(contents):
        raise ValueError("a list is longer than the file")
    limits.check_count("operators", graph.OperatorsLength(), limits.MAX_OPERATORS)
    limits.check_count("tensors", graph.TensorsLength(), limits.MAX_TENSORS)
    buffer = partial(_read_buffer, table, contents)
    palettes = compression.palettes(table, buffer, number)
    tensors = tuple(
        _read_tensor(i, graph.Tensors(i), buffer(graph.Tensors(i).Buffer()), palettes.get(i))
        for i in range(graph.TensorsLength())
    )
    operators = tuple(
        _read_operator(graph.Operators(i), table, tensors) for i in range(graph.OperatorsLength())
    )
    inputs, outputs = (_listed(tensors, side) for side in (graph.InputsAsNumpy(), graph.OutputsAsNumpy()))
    if not outputs and not number:
        raise ModelError("the model has no outputs")
    return Model(inputs, outputs, operators, tensors, table, contents, number)


def _read_tensor(
    index: int, table: tflite.Tensor, stored: np.ndarray, palette: compression.Palette | None
) -> TensorInfo:
    label = _text(table.Name())
    shape = tuple(_vector(table.ShapeAsNumpy()).tolist())
    limits.check_shape(label, shape)
    signature = _vector(table.ShapeSignatureAsNumpy()).tolist()
    dynamic = [length < 0 for length in signature] if len(signature) == len(shape) else [False] * len(shape)
    dtype = _TYPE_NAMES.get(table.Type(), f"unknown (type {table.Type()})")
    is_sparse = table.Sparsity() is not None
    scales, zero_points, axis = _read_quantization(table.Quantization(), label, dtype)
    is_packed = dtype == "int4" and len(stored) > 0 and not (is_sparse or palette or table.IsVariable())
    if is_packed:
        dtype, stored = "int8", _unpacked(stored, math.prod(shape))
    if dtype not in NUMERIC_TYPES or is_sparse:
        data = None
    elif table.IsVariable():  # TFLM resets it, whatever the file holds
        data = np.full(shape, zero_points[0] if dtype == "int8" and scales.size else 0, dtype)
    elif palette:
        data = palette.expand(stored, label, dtype, shape, scales.size, axis)
    elif len(stored) or 0 in shape:
        if len(stored) != math.prod(shape) * np.dtype(dtype).itemsize:
            raise ModelError(f"tensor {label!r} is {dtype} of shape {shape}, but holds {len(stored)} bytes")
        data = np.frombuffer(stored, dtype).reshape(shape)
    else:
        data = None
    if dtype in CODE_TYPES:  # TFLM reads neither the scale nor the zero point of a bias
        scales = _checked_scales(scales, axis, label, data)
    signature = tuple(None if is_dynamic else n for n, is_dynamic in zip(shape, dynamic, strict=True))
    return TensorInfo(
        index,
        label,
        shape,
        signature,
        dtype,
        scales,
        zero_points,
        axis,
        data,
        is_sparse,
        table.IsVariable(),
        is_packed,
    )


def packed(model: Any) -> bytes:
    """The file for a model that is held as the schema's objects."""
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def packed_nibbles(codes: np.ndarray) -> np.ndarray:
    """Four-bit codes, two to a byte, the first in the low half."""
    nibbles = np.pad(codes.ravel() & 15, (0, codes.size % 2)).astype(np.uint8)
    return nibbles[::2] | nibbles[1::2] << 4


def _unpacked(stored: np.ndarray, count: int) -> np.ndarray:
    """A byte for each nibble, the low one first."""
    nibbles = np.stack([stored << 4, stored], axis=1).view(np.int8).ravel() >> 4
    return nibbles[: len(nibbles) - count % 2]


def _checked_scales(scales: np.ndarray, axis: int, label: str, data: np.ndarray | None) -> np.ndarray:
    """Some converters give the scale 0 to a constant, or a channel of one, that is all zeros."""
    if data is not None and not scales.all():
        channels = np.moveaxis(data, axis, 0) if scales.size > 1 else data
        is_blank = (scales == 0) & ~channels.reshape(scales.size, -1).any(axis=1)
        scales = np.where(is_blank, np.float32(_VANISHING_SCALE), scales)
    if (wrong := scales[~((scales > 0) & np.isfinite(scales))]).size:
        raise ModelError(f"tensor {label!r} has the scale {wrong[0]}, and scales must be finite and positive")
    return scales


def _read_buffer(model: tflite.Model, contents: bytes, index: int) -> np.ndarray:
    if index >= max(model.BuffersLength(), 1):
        raise IndexError
    buffer = model.Buffers(index) if model.BuffersLength() else None
    if buffer and buffer.Offset() > 1:  # newer converters put weights after the flatbuffer
        return np.frombuffer(
            contents, np.uint8, min(buffer.Size(), len(contents) + 1), buffer.Offset() % 2**63
        )
    return _vector(buffer.DataAsNumpy() if buffer else 0)


def _read_quantization(table: Any, label: str, dtype: str) -> tuple[np.ndarray, np.ndarray, int]:
    if table is None or "int" not in dtype:
        return np.empty(0, np.float32), np.empty(0, np.int64), 0
    scales, zero_points = _vector(table.ScaleAsNumpy()), _vector(table.ZeroPointAsNumpy())
    if zero_points.size not in (0, 1, scales.size) and scales.size:
        raise ModelError(f"tensor {label!r} has {scales.size} scales, but {zero_points.size} zero points")
    zero_points = np.resize(zero_points, scales.size)
    if dtype in CODE_TYPES:
        low, high = Interval.of_type(dtype)
        if (wrong := zero_points[(zero_points < low) | (zero_points > high)]).size:
            raise ModelError(f"tensor {label!r} has the zero point {wrong[0]}, which does not fit {dtype}")
    return scales, zero_points, table.QuantizedDimension()


def _read_operator(
    table: tflite.Operator, model: tflite.Model, tensors: Sequence[TensorInfo]
) -> OperatorInfo:
    if table.OpcodeIndex() >= model.OperatorCodesLength():
        raise IndexError
    code = model.OperatorCodes(table.OpcodeIndex())
    # A writer may set either field alone, and `BuiltinCode()` would give the old one for most operators.
    number = max(code._tab.GetSlot(_BUILTIN_CODE, 0, Int32Flags), code.DeprecatedBuiltinCode())
    is_custom = number == tflite.BuiltinOperator.CUSTOM
    name = tflite.BUILTIN_OPCODE2NAME.get(number, f"builtin operator {number}")
    if is_custom:
        name = repr(_text(code.CustomCode()))
    _chosen_options(table)  # so that a corrupt one fails now, and not in the middle of a conversion
    indices = _vector(table.InputsAsNumpy()).tolist()
    inputs = tuple(None if index == -1 else _listed(tensors, np.array([index]))[0] for index in indices)
    return OperatorInfo(name, is_custom, inputs, _listed(tensors, table.OutputsAsNumpy()), table)


def _chosen_options(operator: tflite.Operator) -> dict[str, Any]:
    table, kind = operator.BuiltinOptions(), _OPTIONS_TYPES.get(operator.BuiltinOptionsType())
    if table is None or kind is None:
        return {}
    given, defaults = _fields(kind, table.Bytes, table.Pos), _fields(kind, *_EMPTY_TABLE)
    chosen = {name: value for name, value in given.items() if value != defaults[name]}
    builder = flatbuffers.Builder(0)
    vars(inspect.getmodule(kind))["Start"](builder)  # reserves a slot for each field that the schema knows
    newer = range(len(builder.current_vtable), _MAX_FIELDS)
    return chosen | {f"number {slot}": "set" for slot in newer if table.Offset(4 + 2 * slot)}


def _fields(kind: type, contents: bytes, position: int) -> dict[str, Any]:
    options = kind()
    options.Init(contents, position)
    return {
        name[0].lower() + name[1:].removesuffix("AsNumpy"): np.asarray(accessor(options)).tolist()
        for name, accessor in vars(kind).items()
        if inspect.isfunction(accessor) and accessor.__code__.co_argcount == 1
        if not name.endswith(("Length", "IsNone"))
    }


def _listed(tensors: Sequence[TensorInfo], indices: np.ndarray | int) -> tuple[TensorInfo, ...]:
    if np.any(_vector(indices) < 0):
        raise IndexError
    return tuple(tensors[index] for index in _vector(indices).tolist())


def _text(stored: bytes | None) -> str:
    if b"\0" in (stored or b""):
        raise ValueError("a string runs past its terminator")
    return (stored or b"").decode(errors="replace")


def _vector(values: np.ndarray | int) -> np.ndarray:
    """flatbuffers gives 0 for a vector that is absent."""
    return values if isinstance(values, np.ndarray) else np.empty(0, np.int64)
