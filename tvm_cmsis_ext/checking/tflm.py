"""TensorFlow Lite Micro's interpreter, as the reference for .tflite files."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import tflite

from tvm_cmsis_ext.checking import undefined
from tvm_cmsis_ext.checking.difference import (
    FLOAT_TOLERANCE,
    CannotRun,
    Comparison,
    Difference,
    Samples,
    Tensors,
)
from tvm_cmsis_ext.checking.rehearsal import rehearse
from tvm_cmsis_ext.errors import Error
from tvm_cmsis_ext.importers.c_array import model_bytes
from tvm_cmsis_ext.importers.quiet import without_stderr
from tvm_cmsis_ext.importers.tflite.model import Model, OperatorInfo, read

_ARENA_BYTES = 256 << 20  # only the pages that are used are mapped


def interpret(model: bytes, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The model's outputs. Like `inputs`, each has a leading axis of samples."""
    interpreter = Interpreter(model)
    samples = [interpreter.invoke(sample) for sample in zip(*inputs, strict=True)]
    return [np.stack(outputs) for outputs in zip(*samples, strict=True)]


def comparisons(path: Path, samples: Samples) -> Iterator[Comparison]:
    """Runs each sample in turn, keeping the model's state. A comparison holds until the next is asked for."""
    file = model_bytes(path)
    model = read(file)
    if any(operator.name == "SPACE_TO_BATCH_ND" for operator in model.operators):
        raise CannotRun("TFLM pads SPACE_TO_BATCH_ND with a value that it never sets")
    sizes = (each.inputs[-1] for each in every_operator(file)[len(model.operators) :] if each.name == "SLICE")
    if any(size and size.data is None for size in sizes):
        raise CannotRun("TFLM keeps a slice at its stored size when a loop changes that")
    samples = list(samples)
    _runtime()  # a missing TFLM is reported before the rehearsal, which needs Linux too
    rehearse(lambda: list(map(Interpreter(file).invoke, samples)))
    interpreter = Interpreter(file)

    def compare(
        expected: list[np.ndarray], outputs: Sequence[np.ndarray], tensors: Tensors
    ) -> list[Difference]:
        if tensors and computes_in_float(model):
            raise CannotRun(
                "roundings add up after a float layer, so each operator must be given our tensors"
            )
        return differences(model, interpreter.tensor, expected, outputs, tensors)

    for inputs in samples:
        outputs = interpreter.invoke(inputs)
        for operator in filter(undefined.is_division, model.operators):
            *operands, given = (interpreter.tensor(each.index) for each in operator.tensors)
            if not np.array_equal(undefined.defined_quotients(operator, operands, given), given):
                raise CannotRun("TFLM's DIV gives a value that is undefined")
        yield partial(compare, outputs)


@lru_cache(maxsize=1)
def every_operator(file: bytes) -> list[OperatorInfo]:
    """The operators of the main graph, and then those of the others."""
    graphs = range(tflite.Model.GetRootAs(file).SubgraphsLength())
    return [operator for number in graphs for operator in read(file, number).operators]


def differences(
    model: Model,
    expected_tensor: Callable[[int], np.ndarray],
    expected_outputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
    tensors: Tensors,
) -> list[Difference]:
    """Each of `tensors` that the model names, in the order given, then the outputs."""
    pairs = [
        (model.tensors[i].label, ours, expected_tensor(i)) for i, ours in by_index(model, tensors).items()
    ]
    for index, (values, expected) in enumerate(zip(outputs, expected_outputs, strict=True)):
        pairs.append((model.outputs[index].label or f"output {index}", values, expected))
    return [_difference(*pair, computes_in_float(model)) for pair in pairs]


def by_index(model: Model, tensors: Tensors) -> dict[int, np.ndarray]:
    """The tensors whose label names one tensor of the model."""
    uses = Counter(tensor.label for tensor in model.tensors)
    indices = {tensor.label: tensor.index for tensor in model.tensors}
    return {indices[label]: values for label, values in tensors.items() if uses[label] == 1}


def computes_in_float(model: Model) -> bool:
    """Whether any operator goes from float to float, which quantizing and dequantizing do not."""
    ends = (
        (operator.inputs[0], operator.outputs[0])
        for operator in every_operator(model.contents)
        if operator.inputs and operator.outputs
    )
    return any(first and {first.dtype, last.dtype} <= {"float32", "complex64"} for first, last in ends)


def _difference(label: str, actual: np.ndarray, expected: np.ndarray, in_float: bool) -> Difference:
    if expected.dtype.kind == "c":
        expected = np.ascontiguousarray(expected).view(np.float32)
    if actual.size != expected.size:
        raise CannotRun(
            f"cannot check {label!r}: TFLM gives it the shape {expected.shape}, not {actual.shape}"
        )
    share, steps = (FLOAT_TOLERANCE, 1) if in_float else (0.0, 0.0)
    return Difference.of(label, actual, expected, share, steps)


def _runtime() -> Any:
    try:
        from tflite_micro import runtime
    except ModuleNotFoundError:
        raise Error(
            "checking a .tflite file needs TFLM's interpreter, which is built only for x86-64 Linux: "
            "pip install --pre tflite-micro"
        ) from None
    return runtime


class Interpreter:
    def __init__(self, model: bytes) -> None:
        runtime = _runtime()
        from tvm_cmsis_ext.checking.patches import patched

        operators = read(model).operators if undefined.DETECTION.strip("'").encode() in model else ()
        self._detections = [each.outputs for each in operators if each.name == undefined.DETECTION]
        self.graph = tflite.Model.GetRootAs(model).Subgraphs(0)
        try:
            with without_stderr():  # it names each operator that it lacks, though a substitute may run it
                self._runtime: Any = runtime.Interpreter.from_bytes(
                    patched(model),
                    arena_size=_ARENA_BYTES,
                    intrepreter_config=runtime.InterpreterConfig.kPreserveAllTensors,
                )
        except RuntimeError as error:
            raise CannotRun(f"TensorFlow Lite Micro cannot run this model ({error})") from None

    def invoke(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        for index, values in enumerate(inputs):
            shape = tuple(map(int, self._runtime.get_input_details(index)["shape"]))
            if values.shape != shape:
                raise CannotRun(
                    f"TFLM runs input {index} only at its stored shape {shape}, not {values.shape}"
                )
            self._runtime.set_input(np.ascontiguousarray(values).reshape(shape), index)
        try:
            with without_stderr():
                self._runtime.invoke()
        except RuntimeError:
            raise CannotRun(
                "TensorFlow Lite Micro lacks one of this model's operators for its type"
            ) from None
        outputs = {
            self.graph.Outputs(i): self._runtime.get_output(i) for i in range(self.graph.OutputsLength())
        }
        for detection in self._detections:
            results = {each.index: self.tensor(each.index) for each in detection}
            undefined.clear_unused_detections(list(results.values()))
            outputs |= results
        return [np.array(outputs[index]) for index in self.graph.OutputsAsNumpy()]

    def tensor(self, index: int) -> np.ndarray:
        return np.array(self._runtime.GetTensor(index, 0)["tensor_data"])
