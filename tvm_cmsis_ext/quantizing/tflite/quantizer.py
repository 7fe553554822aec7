"""Calls ai-edge-quantizer, and runs the two models in LiteRT."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import ai_edge_quantizer
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from ai_edge_litert.tools import flatbuffer_utils

from tvm_cmsis_ext.data.samples import as_type_of
from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.input_shapes import InputShapes, resolve
from tvm_cmsis_ext.importers.quiet import without_logs
from tvm_cmsis_ext.importers.tflite.model import read
from tvm_cmsis_ext.layers import Graph, Quantization, Tensor
from tvm_cmsis_ext.quantizing.quantizer import (
    MASKING,
    NEGLIGIBLE,
    Quantizer,
    Runtime,
    Sample,
    Settings,
    Step,
    ranges_of,
)
from tvm_cmsis_ext.quantizing.tflite.recipe import recipe_for

_KERNELS = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
_SPLITTING = {"SPLIT": 1, "UNPACK": 0}  # the position of the whole


class TFLiteQuantizer(Quantizer):
    title, suffix = "ai-edge-quantizer", ".tflite"

    def __init__(self, path: Path, input_shapes: InputShapes) -> None:
        self.notes = []
        self._float = self._quantized = model_bytes(path)
        model = read(self._float)
        if any(tensor.is_quantized for tensor in model.tensors):
            raise ModelError(f"{path} is already quantized, wholly or in part: start from the float model")
        self.steps = [
            Step(each.name, [x.label for x in each.inputs if x], [x.label for x in each.outputs])
            for each in model.operators
        ]
        with _quantizing():
            interpreter = Interpreter(model_content=self._float, experimental_op_resolver_type=_KERNELS)
        declared = [
            (port["name"], [None if length < 0 else length for length in port["shape_signature"]])
            for port in interpreter.get_input_details()
        ]
        self._shapes = resolve(declared, input_shapes)
        interpreter = self._interpreter(self._float, with_inner_tensors=False)
        inputs = tuple(map(_tensor, interpreter.get_input_details()))
        outputs = tuple(map(_tensor, interpreter.get_output_details()))
        self.ends = Graph(inputs, outputs, (), tuple(tensor.name for tensor in inputs))

    def quantize(self, samples: Sequence[Sample], settings: Settings, folder: Path) -> bytes:
        ranges, masked = self._ranges(samples)
        model = flatbuffer_utils.read_model_from_bytearray(self._float)
        model.signatureDefs = model.signatureDefs or []  # the quantizer fails on None
        file, bodies = bytes(flatbuffer_utils.convert_object_to_bytearray(model)), model.subgraphs[1:]
        if in_loops := [tensor.name.decode() for body in bodies for tensor in body.tensors]:
            self.notes.append(
                "The model's loops stay in float. In Keras, unroll=True spells one out for int8."
            )
        limits = {
            name: {"min": np.array([low], "float32"), "max": np.array([high], "float32")}
            for name, (low, high) in ranges.items()
        }
        with _quantizing():
            recipe = recipe_for(settings, [*masked, *in_loops]).get_quantization_recipe()
            result = ai_edge_quantizer.Quantizer(file, recipe).quantize(limits, enable_progress_report=False)
        self._quantized = _with_whole_splits(result.quantized_model)
        return self._quantized

    def runtimes(self, with_inner_tensors: bool) -> tuple[Runtime, Runtime]:
        return self._runtime(self._float, with_inner_tensors), self._runtime(
            self._quantized, with_inner_tensors
        )

    def _ranges(self, samples: Sequence[Sample]) -> tuple[dict[str, tuple[float, float]], list[str]]:
        """Of each tensor, and the attention scores that are masked.

        The quantizer's own calibration needs a signature, and forgets all but the last few dozen samples.
        """
        run, masked = self._runtime(self._float, with_inner_tensors=True), set()
        scores = [step.inputs[0] for step in self.steps if step.operator == "SOFTMAX"]

        def with_soft_masks(sample: Sample) -> dict[str, np.ndarray]:
            tensors = dict(run(sample))
            for name in scores:
                if (values := tensors[name]).min() < MASKING <= values.max():
                    masked.add(name)
                    tensors[name] = values.clip(min=values[values >= MASKING].min() - NEGLIGIBLE)
            return tensors

        ranges = ranges_of(with_soft_masks, samples)
        # For a range of nothing, the next layer's bias would overflow.
        return {name: ends if any(ends) else (0, 1) for name, ends in ranges.items()}, sorted(masked)

    def _interpreter(self, model: bytes, with_inner_tensors: bool) -> Interpreter:
        with _quantizing():
            interpreter = Interpreter(
                model_content=model,
                experimental_op_resolver_type=_KERNELS,
                experimental_preserve_all_tensors=with_inner_tensors,
            )
            for port, shape in zip(interpreter.get_input_details(), self._shapes, strict=True):
                interpreter.resize_tensor_input(port["index"], shape)
            interpreter.allocate_tensors()
        return interpreter

    def _runtime(self, model: bytes, with_inner_tensors: bool) -> Runtime:
        interpreter = self._interpreter(model, with_inner_tensors)
        names = [output.name for output in self.ends.outputs]
        watched = dict(zip(names, interpreter.get_output_details(), strict=True))
        if with_inner_tensors:
            computed = {tensor.name for tensor in self.ends.inputs}.union(*(s.outputs for s in self.steps))
            computed &= {name for step in self.steps for name in step.inputs}  # a loop gives no others
            details = interpreter.get_tensor_details()
            watched = {each["name"]: each for each in details if each["name"] in computed} | watched
        inputs = {port["index"]: _tensor(port) for port in interpreter.get_input_details()}
        tensors = {name: (each["index"], _tensor(each)) for name, each in watched.items()}

        def run(sample: Sample) -> dict[str, np.ndarray]:
            for (index, tensor), values in zip(inputs.items(), sample, strict=True):
                interpreter.set_tensor(index, as_type_of(tensor, values))
            with _quantizing():
                interpreter.invoke()
            return {
                name: tensor.real(interpreter.get_tensor(index)) for name, (index, tensor) in tensors.items()
            }

        return run


def _with_whole_splits(file: bytes) -> bytes:
    """The quantizer leaves the parts that nothing reads in float, which no runtime takes."""
    model = flatbuffer_utils.read_model_from_bytearray(file)
    tensors = model.subgraphs[0].tensors
    for operator in model.subgraphs[0].operators:
        name = flatbuffer_utils.opcode_to_name(model, operator.opcodeIndex)
        if name in _SPLITTING:
            whole = tensors[operator.inputs[_SPLITTING[name]]]
            for part in (tensors[index] for index in operator.outputs if tensors[index].type != whole.type):
                part.type, part.quantization = whole.type, whole.quantization
    return bytes(flatbuffer_utils.convert_object_to_bytearray(model))


def _tensor(details: dict[str, Any]) -> Tensor:
    scale, zero_point = details["quantization"]
    shape, dtype = tuple(map(int, details["shape"])), np.dtype(details["dtype"]).name
    return Tensor(details["name"], shape, dtype, Quantization(scale, zero_point) if scale else None)


@contextmanager
def _quantizing() -> Iterator[None]:
    """Without its progress bars."""
    try:
        with warnings.catch_warnings(), without_logs(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore", UserWarning)  # on the memory that watching tensors takes
            yield
    except (ValueError, RuntimeError, KeyError) as error:
        raise ModelError(f"ai-edge-quantizer cannot quantize the model: {error}") from error
