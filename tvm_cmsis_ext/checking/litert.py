"""LiteRT, whose reference kernels stand in for what TFLM lacks, and which runs models to be quantized."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tvm_cmsis_ext.errors import Error, ModelError
from tvm_cmsis_ext.importers.quiet import without_logs, without_stderr


class Runtime:
    """A model on LiteRT's own kernels, with no delegate."""

    kernels = "BUILTIN_WITHOUT_DEFAULT_DELEGATES"

    def __init__(self, file: bytes, shapes: Sequence[Sequence[int]] | None = None) -> None:
        """Given the inputs' `shapes`, it keeps every tensor of a run."""
        try:
            from ai_edge_litert.interpreter import Interpreter, OpResolverType
        except ModuleNotFoundError:
            raise Error(
                "TensorFlow Lite Micro cannot run this model alone, so checking it needs LiteRT too: "
                "pip install ai-edge-litert"
            ) from None
        # It warns of the memory that all tensors take, and of an int64 bias that is aligned to 4 bytes only.
        with self._running(), warnings.catch_warnings(), without_logs(), without_stderr():
            warnings.simplefilter("ignore", UserWarning)
            self.interpreter = Interpreter(
                model_content=file,
                experimental_op_resolver_type=OpResolverType[self.kernels],
                experimental_preserve_all_tensors=shapes is not None,
            )
            self.inputs = [port["index"] for port in self.interpreter.get_input_details()]
            for index, shape in zip(self.inputs, shapes or (), strict=False):
                self.interpreter.resize_tensor_input(index, shape)
            self.interpreter.allocate_tensors()
        self.outputs = [port["index"] for port in self.interpreter.get_output_details()]

    def invoke(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        with self._running():
            for index, values in zip(self.inputs, inputs, strict=True):
                if values.size:
                    self.interpreter.set_tensor(index, np.asarray(values))
            self.interpreter.invoke()
            return [np.asarray(self.interpreter.get_tensor(index)) for index in self.outputs]

    def refusal(self, cause: str) -> Error:
        return ModelError(f"quantizing needs to run the model, and LiteRT cannot: {cause}")

    @contextmanager
    def _running(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, ValueError) as error:
            raise self.refusal(str(error).strip()) from error


class Interpreter(Runtime):
    """Runs a model of one kind of operator on the reference kernels, for a check."""

    def __init__(self, file: bytes, operator: str) -> None:
        self.operator = operator
        if operator != "LOCAL_RESPONSE_NORMALIZATION":  # its reference kernel's window is one channel short
            self.kernels = "BUILTIN_REF"
        super().__init__(file)

    def refusal(self, cause: str) -> Error:
        message = f"cannot check this model: LiteRT cannot run its {self.operator} ({cause.splitlines()[0]})"
        if self.operator in ("GATHER", "GATHER_ND", "EMBEDDING_LOOKUP"):
            message += "; if an input holds indices, give valid ones with --input"
        return Error(message)
