"""Writes a .tflite file one operator at a time, calibrating each tensor on the values that it would hold."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers
from numpy.typing import ArrayLike

from tvm_cmsis_ext import importers
from tvm_cmsis_ext.importers.tflite.model import packed, packed_nibbles
from tvm_cmsis_ext.layers import Interval, Quantization

# The options tables that are not named after their operator.
_OPTIONS = {
    "AVERAGE_POOL_2D": "Pool2D",
    "MAX_POOL_2D": "Pool2D",
    "L2_POOL_2D": "Pool2D",
    "L2_NORMALIZATION": "L2Norm",
    "MEAN": "Reducer",
    "SUM": "Reducer",
    "REDUCE_MAX": "Reducer",
    "REDUCE_MIN": "Reducer",
    "REDUCE_PROD": "Reducer",
    "REDUCE_ALL": "Reducer",
    "REDUCE_ANY": "Reducer",
    "BATCH_MATMUL": "BatchMatMul",
    "SVDF": "SVDF",
    "UNIDIRECTIONAL_SEQUENCE_LSTM": "UnidirectionalSequenceLSTM",
}


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the model."""

    index: int
    sample: np.ndarray  # the real values that it holds for one random input
    dtype: str
    quantization: Quantization | None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.sample.shape


class ModelWriter:
    """`graph` and `model` are the flatbuffer's own objects: a test may edit them before `build`."""

    def __init__(self, seed: int = 0, dtype: str = "int8") -> None:
        self.rng = np.random.default_rng(seed)
        self.dtype = dtype  # int8, int16 or float32
        self.graph = _table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model = _table(
            "Model", version=3, operatorCodes=[], subgraphs=[self.graph], buffers=[_table("Buffer")]
        )

    def input(
        self, shape: Sequence[int], dtype: str | None = None, quantization: Quantization | None = None
    ) -> Value:
        dtype = dtype or self.dtype
        sample = self.rng.uniform(-self.rng.uniform(1, 4), self.rng.uniform(1, 4), shape)
        if quantization:
            sample = (
                self.rng.uniform(*Interval.of_type(dtype), shape) - quantization.zero_point
            ) * quantization.scale
        value = self.tensor(sample, dtype, quantization)
        self.graph.inputs.append(value.index)
        return value

    def constant(self, real: ArrayLike, quantization: Quantization | None = None) -> Value:
        """A constant of the model's type."""
        value = self.tensor(np.asarray(real, np.float64), self.dtype, quantization)
        stored = (
            value.quantization.codes(value.sample, self.dtype, ties_to_even=True)
            if value.quantization
            else value.sample
        )
        self._store(value, stored.astype(self.dtype))
        return value

    def stored(self, values: np.ndarray, scales: ArrayLike = (), zero_point: int = 0, axis: int = 0) -> Value:
        """A constant exactly as given, such as weights."""
        value = Value(len(self.graph.tensors), values, values.dtype.name, None)
        self._declare(value, np.ravel(scales), zero_point, axis)
        self._store(value, values)
        return value

    def pack_nibbles(self, value: Value) -> None:
        """Turns an int8 constant whose values fit into an int4 one."""
        self.graph.tensors[value.index].type = tflite.TensorType.INT4
        self._store(value, packed_nibbles(value.sample))

    def integers(self, values: ArrayLike) -> Value:
        return self.stored(np.asarray(values, np.int32))

    def tensor(self, sample: np.ndarray, dtype: str, quantization: Quantization | None = None) -> Value:
        """A new tensor. Unless told its quantization, it takes one that spans its sample."""
        if dtype in ("int8", "uint8", "int16"):
            quantization = quantization or self._calibrated(sample, dtype)
            low, high = (np.array(Interval.of_type(dtype)) - quantization.zero_point) * quantization.scale
            sample = np.clip(sample, low, high)
        value = Value(len(self.graph.tensors), np.asarray(sample), dtype, quantization)
        self._declare(
            value,
            [quantization.scale] if quantization else [],
            quantization.zero_point if quantization else 0,
            0,
        )
        return value

    def variable(self, name: str) -> Value:
        """The handle of a resource variable."""
        handle = self.tensor(np.zeros(()), "resource")
        return self.operator("VAR_HANDLE", [], handle, container="", sharedName=name)

    @contextmanager
    def subgraph(self) -> Iterator[int]:
        """Within the block, tensors and operators go to a new subgraph. Gives its number."""
        outer, self.graph = self.graph, _table("SubGraph", tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        yield len(self.model.subgraphs) - 1
        self.graph = outer

    def operator(self, name: str, inputs: Sequence[Value | None], *outputs: Value, **options: Any) -> Any:
        """Adds any builtin operator, with options named as in the schema. Returns its first output."""
        operator, table = (
            self._add(getattr(tflite.BuiltinOperator, name), None, inputs, outputs),
            _options_table(name),
        )
        if options or hasattr(tflite.BuiltinOptions, table):
            operator.builtinOptionsType = getattr(tflite.BuiltinOptions, table)
            operator.builtinOptions = _table(table, **options)
        return outputs[0] if outputs else None

    def custom(self, name: str, inputs: Sequence[Value], *outputs: Value, **options: Any) -> Value:
        """Adds a custom operator, with its options as a flexbuffer. Returns its first output."""
        operator = self._add(tflite.BuiltinOperator.CUSTOM, name, inputs, outputs)
        operator.customOptions = np.frombuffer(flexbuffers.Dumps(options), np.uint8) if options else None
        return outputs[0]

    def build(self, *outputs: Value) -> bytes:
        """The .tflite file. Without `outputs`, it has those of the last build."""
        self.graph.outputs = [value.index for value in outputs] or self.graph.outputs
        return packed(self.model)

    def module(self, *outputs: Value) -> Any:
        """The model as a TVM module, Relay or Relax."""
        return load_bytes(self.build(*outputs))

    def _add(
        self, number: int, custom: str | None, inputs: Sequence[Value | None], outputs: Sequence[Value]
    ) -> Any:
        codes = self.model.operatorCodes
        index = [*((code.builtinCode, code.customCode) for code in codes), (number, custom)].index(
            (number, custom)
        )
        if index == len(codes):
            codes.append(
                _table(
                    "OperatorCode",
                    builtinCode=number,
                    deprecatedBuiltinCode=min(number, 127),
                    customCode=custom,
                )
            )
        read, written = (
            [-1 if value is None else value.index for value in side] for side in (inputs, outputs)
        )
        self.graph.operators.append(_table("Operator", opcodeIndex=index, inputs=read, outputs=written))
        return self.graph.operators[-1]

    def _calibrated(self, sample: np.ndarray, dtype: str) -> Quantization:
        margin = self.rng.uniform(0.9, 1.2)  # so that some layers saturate a little
        reach = max(float(np.abs(sample).max(initial=0)), 1e-3) * (2 if sample.size < 8 else 1) * margin
        if dtype == "int16":
            return Quantization(float(np.float32(reach / 32767)), 0)
        if sample.size < 8:
            low, high = -reach, reach
        else:
            low, high = min(sample.min(), 0) * margin, max(sample.max(), 0) * margin
        scale = float(np.float32(max(high - low, 1e-3) / 255))
        return Quantization(scale, Interval.of_type(dtype).low + min(round(-low / scale), 255))

    def _declare(self, value: Value, scales: ArrayLike, zero_point: int, axis: int) -> None:
        kind = getattr(tflite.TensorType, value.dtype.upper())
        tensor = _table("Tensor", name=f"tensor{value.index}", shape=list(value.shape), type=kind)
        if count := np.size(scales):
            tensor.quantization = _table(
                "QuantizationParameters",
                scale=np.array(scales, np.float32),
                zeroPoint=np.full(count, zero_point, np.int64),
                quantizedDimension=axis,
            )
        self.graph.tensors.append(tensor)

    def _store(self, value: Value, values: np.ndarray) -> None:
        self.graph.tensors[value.index].buffer = len(self.model.buffers)
        self.model.buffers.append(_table("Buffer", data=np.frombuffer(values.tobytes(), np.uint8)))


def load_bytes(model: bytes, input_shapes: Any = None) -> Any:
    """Imports the contents of a .tflite file."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.tflite")
        path.write_bytes(model)
        return importers.load(path, input_shapes)


def option_names(operator: str) -> set[str]:
    """Every option that the schema gives a builtin operator."""
    table = _options_table(operator)
    return set(vars(_table(table))) if hasattr(tflite.BuiltinOptions, table) else set()


def _options_table(operator: str) -> str:
    return _OPTIONS.get(operator, operator.title().replace("_", "")) + "Options"


def _table(kind: str, /, **fields: Any) -> Any:
    from tflite_micro.tensorflow.lite.micro.python import schema_py_generated as schema  # an optional extra

    return getattr(schema, f"{kind}T")(**fields)
