"""Runs a model in LiteRT."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tvm_cmsis_ext.errors import ModelError
from tvm_cmsis_ext.importers.quiet import without_logs
from tvm_cmsis_ext.importers.tflite.model import read
from tvm_cmsis_ext.quantizing.format import harmless


def interpreter_of(file: bytes, keeps_all: bool = False) -> Interpreter:
    with warnings.catch_warnings(), without_logs():
        warnings.simplefilter("ignore", UserWarning)  # on the memory that keeping all tensors takes
        return Interpreter(
            model_content=file,
            experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
            experimental_preserve_all_tensors=keeps_all,
        )


def one_run(file: bytes, shapes: Sequence[Sequence[int]]) -> dict[int, np.ndarray]:
    """The main graph's tensors on harmless inputs, which shows their shapes and the values of constants."""
    with running():
        interpreter = interpreter_of(file, keeps_all=True)
        for port, shape in zip(interpreter.get_input_details(), shapes, strict=True):
            interpreter.resize_tensor_input(port["index"], shape)
        interpreter.allocate_tensors()
        for port in interpreter.get_input_details():
            interpreter.set_tensor(port["index"], harmless(port["shape"], port["dtype"]))
        interpreter.invoke()
    values, count = {}, len(read(file).tensors)
    for each in interpreter.get_tensor_details():
        if each["index"] < count and np.dtype(each["dtype"]).kind in "biufc":
            try:
                values[each["index"]] = np.asarray(interpreter.get_tensor(each["index"]))
            except ValueError:  # nothing uses it, so it has no memory
                values[each["index"]] = np.zeros(each["shape"], each["dtype"])
    return values


@contextmanager
def running() -> Iterator[None]:
    try:
        yield
    except (ValueError, RuntimeError) as error:
        raise ModelError(f"quantizing needs to run the model, and LiteRT cannot: {error}") from error
